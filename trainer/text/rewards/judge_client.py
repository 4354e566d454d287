"""Ask an OpenAI-compatible server many questions, a limited number at a time, and retry each by itself.

A request waits as long as `Retry-After` says, or else for 1, 2, 4 and so on seconds. A 429 pauses the rank's
other requests too.
"""

import asyncio
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from email.utils import parsedate_to_datetime
from urllib.parse import urlsplit

import httpx2
import tenacity

from trainer.engine.method import RewardError
from trainer.errors import first_line
from trainer.spec.endpoint import bearer_header
from trainer.spec.secrets import redact
from trainer.text.config.judge import JudgeSettings
from trainer.text.config.prompts import text_of
from trainer.usercode import runner

_PATH = "/chat/completions"
_LONGEST_BACKOFF_SECONDS, _LONGEST_PAUSE_SECONDS = 60, 600
_RETRIES_OF_AN_UNKNOWN_ADDRESS = 3  # a misspelt URL should not take minutes to show
_OF_ONE_REQUEST = (400, 413, 422)  # such as a prompt that is too long, or that a filter blocks
_REMEDIES = {
    401: "check `api_key_env` and the key in that variable",
    403: "check `api_key_env` and the key in that variable",
    404: "check `model`, and `url`, which usually ends in /v1",
}


@dataclass(frozen=True)
class Reply:
    """What the judge wrote, and why no verdict may be read from it, if there is such a cause."""

    text: str
    fault: str | None = None
    is_refused: bool = False


class _TransientError(Exception):
    """A request has failed in a way that another try may mend, after `seconds` if the server has said so."""

    def __init__(self, cause: str, seconds: float | None = None, *, is_rate_limit: bool = False) -> None:
        super().__init__(cause)
        self.seconds, self.is_rate_limit = seconds, is_rate_limit


class JudgeClient:
    """The connection of one rank to a judge's server."""

    def __init__(self, settings: JudgeSettings, title: str, heartbeat: Callable[[], object]) -> None:
        """`title` stands for the judge in messages."""
        self._settings, self._title, self._heartbeat = settings, f"{title} at {settings.url}", heartbeat
        self._headers = bearer_header(settings.api_key_env, title)
        url = urlsplit(settings.url)
        self._url = url._replace(path=url.path.rstrip("/").removesuffix(_PATH) + _PATH).geturl()
        self._certificates = httpx2.create_ssl_context()
        self._answered, self._paused_until, self._has_connected = 0, 0.0, False

    def check(self) -> None:
        """Raise unless the server takes a trivial request. After that, a refusal concerns one request."""
        if not self._answered and (reply := self.ask(["Reply with the word OK."])[0]).is_refused:
            raise RewardError(
                f"{self._title} refuses every request; check `model` and `params`: {reply.fault}"
            )

    def ask(self, questions: Sequence[str]) -> list[Reply]:
        """Return the reply to each question, or raise `RewardError` if one cannot be had."""

        def beat() -> bool:  # every wait has a limit of its own, so this hides no hang
            self._heartbeat()
            return False

        return runner.run(self._ask_all(questions), beat) or []

    async def _ask_all(self, questions: Sequence[str]) -> list[Reply]:
        most = self._settings.max_concurrent
        slots, limits = asyncio.Semaphore(most), httpx2.Limits(max_connections=most)
        async with httpx2.AsyncClient(
            headers=self._headers, timeout=None, limits=limits, verify=self._certificates
        ) as http:

            async def ask(question: str) -> Reply:
                async with slots:
                    return await self._with_retries(http, question)

            try:
                async with asyncio.TaskGroup() as group:
                    tasks = [group.create_task(ask(question)) for question in questions]
            except ExceptionGroup as failures:
                raise failures.exceptions[0] from None
        return [task.result() for task in tasks]

    async def _with_retries(self, http: httpx2.AsyncClient, question: str) -> Reply:
        failures, answered = 0, self._answered

        def note(state: tenacity.RetryCallState) -> None:
            nonlocal failures, answered
            # While other requests get through, a rate limit only means that it was not this one's turn.
            failures += not (_error_of(state).is_rate_limit and self._answered > answered)
            answered = self._answered

        def is_spent(state: tenacity.RetryCallState) -> bool:
            is_unknown = not self._has_connected and failures > _RETRIES_OF_AN_UNKNOWN_ADDRESS
            return is_unknown or failures > self._settings.retries

        def seconds(state: tenacity.RetryCallState) -> float:
            asked = _error_of(state).seconds
            return min(2 ** max(failures - 1, 0), _LONGEST_BACKOFF_SECONDS) if asked is None else asked

        def announce(state: tenacity.RetryCallState) -> None:
            error, wait = _error_of(state), state.upcoming_sleep
            if error.is_rate_limit:  # the limit holds for the other requests too
                self._paused_until = max(self._paused_until, time.monotonic() + wait)
            print(f"{self._title}: {error}; trying again in {wait:.3g} seconds", file=sys.stderr)

        retrying = tenacity.AsyncRetrying(
            retry=tenacity.retry_if_exception_type(_TransientError),
            after=note,
            stop=is_spent,
            wait=seconds,
            before_sleep=announce,
            reraise=True,
        )
        try:
            return await retrying(self._request, http, question)
        except _TransientError as error:
            raise RewardError(f"{self._title} has failed on try {failures}, the last: {error}") from None

    async def _request(self, http: httpx2.AsyncClient, question: str) -> Reply:
        settings = self._settings
        body = {"model": settings.model, "messages": [{"role": "user", "content": question}]}
        while (pause := self._paused_until - time.monotonic()) > 0:
            await asyncio.sleep(pause)
        try:
            async with asyncio.timeout(settings.timeout_seconds):
                response = await http.post(self._url, json=body | settings.params)
        except TimeoutError:
            raise _TransientError(f"no answer within timeout_seconds, {settings.timeout_seconds:g}") from None
        except httpx2.RequestError as error:
            raise _TransientError(redact(first_line(error))) from None
        self._has_connected = True
        return self._read(response)

    def _read(self, response: httpx2.Response) -> Reply:
        status = response.status_code
        if status == 200:
            with suppress(ValueError, LookupError, TypeError, AttributeError):
                choice = response.json()["choices"][0]
                text, reason = redact(text_of(choice["message"])), choice.get("finish_reason")
                self._answered += 1
                if reason == "length":  # any verdict in it is a draft
                    return Reply(text, "it was cut off; raise max_tokens under `params`")
                return Reply(text)
        cause = f"HTTP {status}: {' '.join(redact(response.text).split()):.400}"
        if status in _OF_ONE_REQUEST:
            return Reply("", cause, is_refused=True)
        # Gateways report the failure of the server behind them with the status 200.
        if (
            status in (408, 409, 429)
            or (status >= 500 and status != 501)
            or (status == 200 and self._answered)
        ):
            raise _TransientError(cause, _retry_after(response), is_rate_limit=status == 429)
        remedy = _REMEDIES.get(status, "check `url`, which usually ends in /v1")
        raise RewardError(f"{self._title} gave no chat completion; {remedy}. It answered {cause}")


def _error_of(state: tenacity.RetryCallState) -> _TransientError:
    error = state.outcome and state.outcome.exception()
    assert isinstance(error, _TransientError)
    return error


def _retry_after(response: httpx2.Response) -> float | None:
    """Return the seconds that a response asks to wait, which its header gives as a number or as a date."""
    header = response.headers.get("retry-after", "")
    for read in (float, lambda date: parsedate_to_datetime(date).timestamp() - time.time()):
        with suppress(ValueError):
            return min(max(0.0, read(header)), _LONGEST_PAUSE_SECONDS)
    return None
