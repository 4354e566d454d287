"""One vLLM server as a rank sees it: waiting for it, giving it weights, proving them, and asking again."""

import asyncio
import fcntl
import json
import os
import re
import statistics
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import aiohttp

from trainer.engine.distributed.ranks import PeerLostError
from trainer.engine.method import ServerError
from trainer.errors import first_line
from trainer.text.config.prompts import image_places
from trainer.text.config.sampling import VllmSettings
from trainer.text.generation.generator import SamplingParams
from trainer.text.generation.vllm import protocol
from trainer.text.generation.vllm.patches import number_of
from trainer.text.generation.vllm.weights import Sent
from trainer.text.types import Completion

if TYPE_CHECKING:
    from trainer.text.data.image_processor import ImageProcessor

T = TypeVar("T")

TRIES = 4
POLL_SECONDS = 0.25
_FAILED_STARTS = 3
_TOKENS_IN_A_TIME_LIMIT = 4096
_UNKNOWN_BACKEND = "Invalid weight transfer backend"  # as a release without it logs
_EXITED = "rlk: vllm serve exited"  # as charts/rlk/vllm_keeper.py logs it
_NO_ROUTES = "Value error, AuxOutput Connector"  # as one logs that cannot return routes, such as a CPU's
_FLAGS = "VLLM_SERVER_DEV_MODE=1 and VLLM_ALLOW_RUNTIME_LORA_UPDATING=1"


class TransferError(ServerError):
    """A server cannot take weights in the way that was tried, though it may in another."""


class ServerLostError(ServerError, PeerLostError):
    """A server has died that only all ranks together can bring back. They save, and are started again."""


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
        self,
        address: str,
        settings: VllmSettings,
        log: Path | None,
        say: Callable[[str], None],
        mixture: protocol.Mixture | None = None,
        images: "ImageProcessor | None" = None,
    ) -> None:
        """`log` is that of a server which rlk has started."""
        self.address, self._settings, self._log, self._say = address, settings, log, say
        self.title = f"the vLLM server {log.stem.removeprefix('vllm-') if log else f'at {address}'}"
        self.weights: Weights | None = None
        self._images = images
        self.comes_back = True  # whether it starts again after it has died, and can then find its weights
        self._session: aiohttp.ClientSession | None = None
        self._model, self._recovering, self._recoveries = "", asyncio.Lock(), 0
        self._mixture, self._is_asleep, self._earlier_adapter = mixture, False, ""

    def expect(self, weights: Weights) -> None:
        """Take answers only from these weights from now on."""
        is_the_same_process = self.weights and self._sent.model.parent == weights.sent.model.parent
        self._earlier_adapter = self._adapter if is_the_same_process else ""
        self._is_asleep &= bool(is_the_same_process)
        self.weights = weights

    async def get_ready(self) -> None:
        """Wait for the server. If it shares the ranks' GPUs, have it take room for its weights alone."""
        await self._retried(self._wait_until_healthy, recover=False)
        if self._settings.colocate is True:
            await self.sleep()  # one that has just started holds its KV cache, beside which little else fits
            await self._retried(lambda: self._ask("/wake_up?tags=weights", {}), recover=False)

    async def update(self) -> None:
        """Have the server load the expected weights, and return once they are proved."""

        async def load() -> None:
            await self._wait_until_healthy()
            await self._load()
            if self._is_asleep:
                await self._ask("/wake_up?tags=kv_cache", {})
                self._is_asleep = False
            await self._prove()

        await self._retried(load, recover=False)
        if self._earlier_adapter:
            with suppress(UnavailableError, RefusedError):  # a restart has dropped it already
                await self._ask("/v1/unload_lora_adapter", {"lora_name": self._earlier_adapter})

    async def sleep(self) -> None:
        """Free the server's GPUs. It keeps a model that takes adapters on the host, and drops any other."""
        if not self._is_asleep:
            route = f"/sleep?level={1 if self._adapter else 2}"

            async def ask() -> None:
                await self._wait_until_healthy()
                await self._ask(route, {})

            await self._retried(ask, recover=False)
            self._is_asleep = True

    async def transfer(self, route: str, body: Any) -> None:
        """Make one request of a transfer over NCCL, which cannot be made twice."""
        try:
            await self._ask(route, body, 60 * self._settings.start_minutes)
        except (UnavailableError, RefusedError) as error:
            raise TransferError(f"{self.title} has failed: {error}{self._last_error()}") from None

    async def complete(self, prompt: Sequence[int], seed: int, params: SamplingParams) -> Completion:
        """Return a completion. Its seed makes a second try the same draw as the first."""
        if self._images and image_places(prompt):  # importance weights correct for what this changes
            prompt = self._images.without_sampled_placeholders(prompt)

        async def ask() -> Completion:
            answer = await self._generate(protocol.completion_request(prompt, seed, params))
            return protocol.completion_in(answer, prompt, params, self._mixture)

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

    @property
    def _sent(self) -> Sent:
        assert self.weights
        return self.weights.sent

    @property
    def _adapter(self) -> str:
        return self._sent.adapter.name if self._sent.adapter else ""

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
            except (RefusedError, protocol.UnusableError) as error:
                raise ServerError(f"{self.title} cannot be used: {error}") from None
            await asyncio.sleep(POLL_SECONDS)
        kind = ServerError if recover or not self._sent.label else TransferError
        raise kind(f"{self.title} has failed {TRIES} times in a row: {cause}{self._last_error()}")

    async def _recover(self, cause: Exception) -> None:
        """Wait for a server that may have started again, and make sure of its weights."""
        self._say(f"warning: {self.title} is asked again, since {cause}")
        await self._wait_until_healthy()
        async with self._alone():
            if self._sent.label and await self._label() != self._sent.label:
                if not self.comes_back:
                    raise ServerLostError(f"{self.title} has lost its weights{self._last_error()}")
                await self._load()
            try:
                await self._prove()
            except (ServerError, UnavailableError):
                if self._sent.label:  # it has said that it has them, so loading them again cannot help
                    raise
                await self._load()
                await self._prove()
        self._recoveries += 1

    @asynccontextmanager
    async def _alone(self) -> AsyncIterator[None]:
        """Keep the node's other ranks from loading too, since a server takes one update at a time."""
        with Path(f"{self.address}.lock" if self._log else os.devnull).open("w") as file:
            if self._log:
                await asyncio.to_thread(fcntl.flock, file, fcntl.LOCK_EX)
            yield

    async def _wait_until_healthy(self) -> None:
        began, exits, has_said = time.monotonic(), None, False
        while True:
            try:
                await self._ask("/health", seconds=30)
                # The server of an earlier start answers until its keeper has read the new command.
                if self._log and (await self._started_from()).parent != self._sent.model.parent:
                    raise UnavailableError("it still serves an earlier model")
                return
            except (UnavailableError, RefusedError) as error:
                cause = error
            if not self.comes_back:
                raise ServerLostError(f"{self.title} has died: {cause}{self._last_error()}")
            last_start = self._log_tail().rpartition("rlk: starting")[2]
            if self._sent.label and _UNKNOWN_BACKEND in last_start and str(self._sent.model) in last_start:
                raise TransferError(f"{self.title} lacks the transfer backend, which came with vLLM 0.36")
            if _NO_ROUTES in last_start and str(self._sent.model) in last_start:
                raise ServerError(
                    f"{self.title} cannot say which experts it chose{self._last_error()}. A run with "
                    "sampling.routing_replay=false does without that"
                )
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
        sent = self._sent
        try:
            if sent.adapter:
                await self._load_adapter(sent.adapter)
                return
            if sent.label:
                await self._finish_transfer(sent)
            else:
                reload = {"method": "reload_weights", "kwargs": {"weights_path": str(sent.model)}}
                await self._ask("/collective_rpc", reload)
            if not await self._field("/reset_prefix_cache", lambda answer: answer["success"], {}):
                raise UnavailableError("it kept the keys and values of its earlier weights")
            if sent.last_patch is not None and not self._is_asleep:
                await self._ask("/resume", {})
        except (RefusedError, UnavailableError) as error:
            needs = f"; it must be able to read {sent.model}, and needs {_FLAGS}" * (not self._log)
            needs += "; sampling.vllm.weights=whole sends no adapter" * bool(sent.adapter)
            raise type(error)(f"{error}{needs}") from None

    async def _finish_transfer(self, sent: Sent) -> None:
        """Have the server apply its patches, or finish what NCCL has brought, and label its weights."""
        if (label := await self._label()) == sent.label:  # an earlier try has done it
            return
        if sent.last_patch is not None:
            if not self._is_asleep:  # other ranks may be asking one that has started again
                await self._ask("/pause?mode=abort", {})
            folder = sent.model.parent
            if not label.startswith(folder.name):  # it has just started, from the base that was newest then
                info = {"patch_dir": str(folder), "base_version": number_of(await self._started_from())}
                await self._ask("/init_weight_transfer_engine", {"init_info": info})
            await self._ask("/start_weight_update", {})
            await self._ask("/update_weights", {"update_info": {"version": sent.last_patch}})
        await self._ask("/finish_weight_update", {"weight_version": sent.label})

    async def _load_adapter(self, folder: Path) -> None:
        """Load an adapter. The prefix cache keeps adapters apart by their names, and no name recurs."""
        try:
            # With `load_inplace`, vLLM 0.32 would read the adapter's files again at every decode step.
            await self._ask("/v1/load_lora_adapter", {"lora_name": folder.name, "lora_path": str(folder)})
        except RefusedError:  # as it is when an earlier try, or another rank's, has loaded it
            names = await self._field("/v1/models", lambda answer: [each["id"] for each in answer["data"]])
            if folder.name not in names:
                raise

    async def _label(self) -> str:
        return str(await self._field("/weight_info", lambda answer: answer["weight_version"]))

    async def _started_from(self) -> Path:
        return Path(await self._field("/v1/models", lambda answer: answer["data"][0]["root"]))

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
        if not self._model:
            self._model = await self._field("/v1/models", lambda answer: answer["data"][0]["id"])
        label, limits = self._sent.label, max(1, body["max_tokens"] / _TOKENS_IN_A_TIME_LIMIT)
        body = (
            body
            | {"model": self._adapter or self._model}
            | ({"return_weight_versions": True} if label else {})
        )
        seconds = 60 * self._settings.request_minutes * limits
        if self._images and image_places(body["prompt"]):
            asked = protocol.with_images(body, self._images, label or self._sent.model.name)
            answer = protocol.as_a_completion(
                await self._ask("/inference/v1/generate", asked, seconds), body["prompt"]
            )
        else:
            answer = await self._ask("/v1/completions", body, seconds)
        # A server that has started again answers at once, from the weights that it started with.
        if label and protocol.labels_in(answer) != {label}:
            raise UnavailableError("it has answered from other weights")
        return answer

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
        errors = re.findall(r"(?:\w+Error:|error:|Value error,) .*", self._log_tail())
        # The front end ends with a remark that the engine has failed, which says less than the engine does.
        telling = [each for each in errors if "initialization failed" not in each] or errors
        return (f". {telling[-1]:.400}" if telling else "") + (f"; see {self._log}" if self._log else "")


def _distance(first: Sequence[float], second: Sequence[float]) -> float:
    return statistics.fmean(abs(a - b) for a, b in zip(first, second, strict=True))
