"""One vLLM server as a rank sees it: waiting for it, giving it weights, proving them, and asking again."""

import asyncio
import json
import os
import re
import statistics
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import aiohttp

from trainer.engine.method import ServerError
from trainer.errors import first_line
from trainer.text.config.sampling import VllmSettings
from trainer.text.generation.generator import SamplingParams
from trainer.text.generation.vllm import protocol
from trainer.text.generation.vllm.weights import Sent
from trainer.text.types import Completion

T = TypeVar("T")

TRIES = 4
POLL_SECONDS = 0.25
_FAILED_STARTS = 3
_EXITED = "rlk: vllm serve exited"  # as charts/rlk/vllm_keeper.py logs it
_FLAGS = "VLLM_SERVER_DEV_MODE=1 and VLLM_ALLOW_RUNTIME_LORA_UPDATING=1"


class UnavailableError(Exception):
    """The server is down, has lost an adapter, or has failed on one request."""


class RefusedError(Exception):
    """The server has refused a request, and would do so again."""


@dataclass(frozen=True)
class Probe:
    """Some tokens, and the trainer's log-probabilities of them."""

    ids: Sequence[int]
    scores: Sequence[float]
    earlier_scores: Sequence[float]  # under the version of the weights before, if there is one


@dataclass(frozen=True)
class Weights:
    """One version of the policy, and the probes by which a server proves that it has it."""

    sent: Sent
    probes: Sequence[Probe]
    tolerance: float  # the largest mean difference that rounding explains


class Server:
    """A server at a URL or a Unix socket. Its methods run on one event loop."""

    def __init__(
        self, address: str, settings: VllmSettings, log: Path | None, say: Callable[[str], None]
    ) -> None:
        """`log` is that of a server which rlk has started."""
        self.address, self._settings, self._log, self._say = address, settings, log, say
        self.title = f"the vLLM server {log.stem.removeprefix('vllm-') if log else f'at {address}'}"
        self.weights: Weights | None = None
        self._session: aiohttp.ClientSession | None = None
        self._model, self._recovering, self._recoveries = "", asyncio.Lock(), 0

    async def update(self, weights: Weights, *, loads: bool) -> None:
        """Expect new weights from now on. The one rank that `loads` them returns once they are proved."""
        before, self.weights = self.weights, weights
        if not loads:
            return

        async def load() -> None:
            await self._wait_until_healthy()
            await self._load()
            await self._prove()

        await self._retried(load, recover=False)
        if before and before.sent.adapter:
            with suppress(UnavailableError, RefusedError):  # a restart has dropped it already
                await self._ask("/v1/unload_lora_adapter", {"lora_name": before.sent.adapter})

    async def complete(self, prompt: Sequence[int], seed: int, params: SamplingParams) -> Completion:
        """Return a completion. Its seed makes a second try the same draw as the first."""

        async def ask() -> Completion:
            answer = await self._generate(protocol.completion_request(prompt, seed, params))
            return protocol.completion_in(answer, prompt, params)

        return await self._retried(ask)

    async def version(self) -> str:
        """Return vLLM's version."""

        async def ask() -> str:
            await self._wait_until_healthy()
            return str(await self._field("/version", lambda answer: answer["version"]))

        return await self._retried(ask, recover=False)

    async def close(self) -> None:
        """Close the connections, at which the server drops their requests."""
        if self._session:
            await self._session.close()

    async def _retried(self, work: Callable[[], Awaitable[T]], *, recover: bool = True) -> T:
        cause: Exception | None = None
        recoveries = self._recoveries
        for _ in range(TRIES):
            try:
                if recover:
                    async with self._recovering:  # no request goes to a server whose weights are in doubt
                        if cause and recoveries == self._recoveries:  # one request does this for all
                            await self._recover(cause)
                        recoveries = self._recoveries
                return await work()
            except (UnavailableError, protocol.MalformedError) as error:
                cause = error
            except (RefusedError, protocol.CutShortError) as error:
                raise ServerError(f"{self.title} cannot be used: {error}") from None
            await asyncio.sleep(POLL_SECONDS)
        raise ServerError(f"{self.title} has failed {TRIES} times in a row: {cause}{self._last_error()}")

    async def _recover(self, cause: Exception) -> None:
        """Wait for a server that may have started again, and make sure of its weights."""
        self._say(f"warning: {self.title} is asked again, since {cause}")
        await self._wait_until_healthy()
        try:
            await self._prove()
        except (ServerError, UnavailableError):
            await self._load()
            await self._prove()
        self._recoveries += 1

    async def _wait_until_healthy(self) -> None:
        began, exits, has_said = time.monotonic(), None, False
        while True:
            try:
                await self._ask("/health", seconds=30)
                return
            except (UnavailableError, RefusedError) as error:
                cause = error
            now = self._log_tail().count(_EXITED)
            exits, waited = now if exits is None else min(exits, now), time.monotonic() - began
            if now - exits >= _FAILED_STARTS:
                raise ServerError(
                    f"{self.title} has failed to start {_FAILED_STARTS} times{self._last_error()}"
                )
            if waited > 60 * self._settings.start_minutes:
                raise ServerError(
                    f"{self.title} is not ready after {self._settings.start_minutes:g} minutes "
                    f"(sampling.vllm.start_minutes): {cause}{self._last_error()}"
                )
            if waited > 5 and not has_said:
                self._say(f"waiting for {self.title}")
                has_said = True
            await asyncio.sleep(POLL_SECONDS)

    async def _load(self) -> None:
        assert self.weights
        sent = self.weights.sent
        try:
            if sent.adapter:
                await self._load_adapter(sent)
                return
            await self._ask(sent.route, sent.body)
            if not await self._field("/reset_prefix_cache", lambda answer: answer["success"], {}):
                raise UnavailableError("it kept the keys and values of its earlier weights")
        except (RefusedError, UnavailableError) as error:
            needs = f"; it must be able to read {sent.model}, and needs {_FLAGS}" * (not self._log)
            needs += "; sampling.vllm.weights=whole sends no adapter" * bool(sent.adapter)
            raise type(error)(f"{error}{needs}") from None

    async def _load_adapter(self, sent: Sent) -> None:
        """Load an adapter. The prefix cache keeps adapters apart by their names, and no name recurs."""
        try:
            await self._ask(sent.route, sent.body)
        except RefusedError:  # as it is when an earlier try, or another rank's, has loaded it
            names = await self._field("/v1/models", lambda answer: [each["id"] for each in answer["data"]])
            if sent.adapter not in names:
                raise

    async def _prove(self) -> None:
        """Raise unless the server scores a probe as the trainer does. Its own "success" proves nothing."""
        assert self.weights
        cause = "they fit the weights from before the update"
        # Rounding alone can make one probe look stale, so the next has to confirm that.
        for probe in self.weights.probes:
            found = await self._scores(probe.ids)
            gap = _distance(found, probe.scores)
            # A small update moves the scores by less than the tolerance, so ask too which version is nearer.
            if probe.earlier_scores and 2 * _distance(found, probe.earlier_scores) + 1e-4 < gap:
                continue
            if gap <= self.weights.tolerance:
                return
            cause = (
                "it has loaded the weights wrongly, or runs another model or precision. A model with tied "
                """embeddings may need --hf-overrides '{"tie_word_embeddings": false}'"""
            )
            break
        raise ServerError(
            f"after an update, the log-probabilities of {self.title} are {gap:.2g} a token away from the "
            f"trainer's, so nothing was sampled from it: {cause}"
        )

    async def _scores(self, ids: Sequence[int]) -> Sequence[float]:
        found, is_processed = protocol.scores_in(await self._generate(protocol.scoring_request(ids)), ids)
        if not is_processed:
            raise RefusedError(
                "it reports raw log-probabilities; start it with --logprobs-mode processed_logprobs"
            )
        return found

    async def _generate(self, body: dict[str, Any]) -> Any:
        assert self.weights
        if not self._model:
            self._model = await self._field("/v1/models", lambda answer: answer["data"][0]["id"])
        model = self.weights.sent.adapter or self._model
        return await self._ask("/v1/completions", body | {"model": model})

    async def _field(self, path: str, pick: Callable[[Any], Any], body: Any = None) -> Any:
        answer = await self._ask(path, body)
        try:
            return pick(answer)
        except (LookupError, TypeError):
            raise protocol.MalformedError(f"its answer to {path} is {answer!r:.200}") from None

    async def _ask(self, path: str, body: Any = None, seconds: float | None = None) -> Any:
        """Return the answer to a GET, or to a POST of `body`: its JSON, or else its text."""
        is_url, seconds = "://" in self.address, seconds or 60 * self._settings.request_minutes
        if self._session is None:
            # A connection for each request, since the server closes idle ones at any moment.
            options: Any = {"limit": 0, "force_close": True}
            connector = (
                aiohttp.TCPConnector(**options) if is_url else aiohttp.UnixConnector(self.address, **options)
            )
            key = os.environ.get("VLLM_API_KEY")
            self._session = aiohttp.ClientSession(
                connector=connector, headers={"Authorization": f"Bearer {key}"} if key else {}
            )
        url = (self.address.rstrip("/").removesuffix("/v1") if is_url else "http://localhost") + path
        try:
            async with self._session.request(
                "GET" if body is None else "POST", url, json=body, timeout=aiohttp.ClientTimeout(seconds)
            ) as response:
                status, text = response.status, await response.text(errors="replace")
        except TimeoutError:
            raise UnavailableError(f"it did not answer {path} in {seconds:g} seconds") from None
        except (aiohttp.ClientError, OSError) as error:
            raise UnavailableError(f"it cannot be reached: {first_line(error)}") from None
        if status >= 400:
            is_passing = status >= 500 or status == 429 or (status, path) == (404, "/v1/completions")
            raise (UnavailableError if is_passing else RefusedError)(
                f"it answered {path} with {status}: {text:.400}"
            )
        with suppress(ValueError):
            return json.loads(text)
        return text

    def _log_tail(self) -> str:
        with suppress(OSError):
            if self._log:
                with self._log.open("rb") as file:
                    file.seek(max(0, file.seek(0, os.SEEK_END) - 2**21))
                    return file.read().decode(errors="replace")
        return ""

    def _last_error(self) -> str:
        errors = re.findall(r"(?:\w+Error|error): .*", self._log_tail())
        # The front end ends with a remark that the engine has failed, which says less than the engine does.
        telling = [each for each in errors if "initialization failed" not in each] or errors
        return (f". {telling[-1]:.400}" if telling else "") + (f"; see {self._log}" if self._log else "")


def _distance(first: Sequence[float], second: Sequence[float]) -> float:
    return statistics.fmean(abs(a - b) for a, b in zip(first, second, strict=True))
