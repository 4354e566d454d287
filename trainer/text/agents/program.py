"""Run a user's agent once, be it a function or a command, and read what it returns."""

import copy
import inspect
import json
import math
import os
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from numbers import Real
from pathlib import Path
from typing import Any

from trainer.data.rows import Row
from trainer.engine.method import ToolError
from trainer.errors import InputError
from trainer.spec import command
from trainer.text.config.agent import SIGNATURE, AgentSettings
from trainer.text.config.images import in_openais_form
from trainer.usercode import isolation, loading, runner

_SHOWN_BYTES = 4000  # of the end of a failed command's output


@dataclass(frozen=True)
class Result:
    """What an agent has returned. Without an `answer`, rewards read the model's last reply."""

    reward: float | None = None
    answer: str | None = None


class Program:
    """A job's agent. Each rollout's plain function or command has a thread, since it waits for the model."""

    def __init__(self, settings: AgentSettings) -> None:
        """Import the function, or find the command's program."""
        # OpenAI's Agents SDK would upload each rollout as a trace.
        os.environ.setdefault("OPENAI_AGENTS_DISABLE_TRACING", "1")
        self._run: Callable[[dict[str, Any], str, str, int], Any]
        if settings.command:
            if not shutil.which(program := command.argv(settings.command)[0]):
                raise InputError(f"agent.command: the program '{program}' is not installed here")
            self._run = partial(_run_command, settings.command)
            return
        assert settings.function is not None
        isolation.key_random_functions()
        function = loading.load(settings.function)
        try:
            signature = inspect.signature(function)
            by_name = {"base_url", "api_key"} <= signature.parameters.keys()
            _call(signature.bind, by_name, {}, "", "", 0)
        except (TypeError, ValueError) as error:
            raise InputError(f"{settings.function}: {SIGNATURE} ({error})") from None
        self._run = partial(_call, function, by_name)

    async def run(self, row: Row, base_url: str, api_key: str, seed: int) -> Result:
        """Play one rollout, or raise `CallError`. Cancelling this ends the agent and its processes."""
        worker = runner.Worker()
        try:
            play = partial(self._run, copy.deepcopy(in_openais_form(dict(row))), base_url, api_key, seed)
            return _result(await runner.call(play, seed, None, worker), row)
        finally:
            worker.close()


def _call(function: Any, by_name: bool, row: dict[str, Any], base_url: str, api_key: str, seed: int) -> Any:
    return function(row, base_url=base_url, api_key=api_key) if by_name else function(row, base_url, api_key)


def _run_command(words: list[str], row: dict[str, Any], base_url: str, api_key: str, seed: int) -> Any:
    """Run a command, and return the JSON in its result file, if it has written one.

    The result is never read from its output, where an agent may well print what the model wrote.
    """
    with tempfile.TemporaryDirectory(prefix="rlk-agent-", ignore_cleanup_errors=True) as folder:
        given, output, result = (Path(folder, name) for name in ("row.json", "output.txt", "result.json"))
        given.write_text(json.dumps(row, default=str) + "\n")
        variables = command.environment(words) | {
            "OPENAI_BASE_URL": base_url,
            "OPENAI_API_BASE": base_url,  # as LiteLLM and LangChain call it
            "OPENAI_API_KEY": api_key,
            "ANTHROPIC_BASE_URL": base_url.removesuffix("/v1"),
            "ANTHROPIC_API_KEY": api_key,
            "RLK_RESULT_FILE": str(result),
            "RLK_SEED": str(seed % 2**32),
        }
        variables.pop("ANTHROPIC_AUTH_TOKEN", None)
        # Unlike a pipe, a file does not keep us waiting for a child that the command leaves behind.
        with given.open("rb") as stdin, output.open("w+b") as stdout:
            ended = subprocess.run(
                command.argv(words), stdin=stdin, stdout=stdout, stderr=stdout, env=variables
            )
            if ended.returncode:
                stdout.seek(max(0, stdout.seek(0, os.SEEK_END) - _SHOWN_BYTES))
                last = stdout.read().decode(errors="replace").strip()
                name = shlex.join(Path(word).name for word in words[:2])
                error = RuntimeError(
                    f"{name} exited with {ended.returncode}: {last.rpartition(chr(10))[2]:.300}"
                )
                error.add_note(last)
                raise error
        return json.loads(result.read_bytes()) if result.exists() else None


def _result(value: Any, row: Row) -> Result:
    """Return what an agent has returned as a reward and an answer, or end the run if it is neither."""
    fields = value if isinstance(value, dict) else {"answer" if isinstance(value, str) else "reward": value}
    reward, answer = fields.get("reward"), fields.get("answer")
    reward = reward.item() if getattr(reward, "shape", None) == () else reward  # type: ignore[union-attr]
    is_reward = reward is None or (isinstance(reward, Real) and not math.isinf(reward))
    if not (is_reward and isinstance(answer, str | None) and fields.keys() <= {"reward", "answer"}):
        raise ToolError(
            f"{row.where}: the agent returned {value!r:.80}; it must return nothing, a finite reward, its "
            "answer as text, or a mapping with `reward` and `answer`"
        )
    return Result(None if reward is None or math.isnan(reward) else float(reward), answer)
