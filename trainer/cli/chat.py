"""The command that talks to a run's model: chat."""

import io
import json
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, redirect_stdout, suppress
from typing import TYPE_CHECKING, Annotated, Any

import typer

from trainer.cli.inference import Gpus, OnCluster, Remote, RunFolder, Step, flags
from trainer.cli.options import KubeContext, Namespace, Overrides, Stage
from trainer.errors import Exit, InputError, suggest

if TYPE_CHECKING:
    from trainer.text.config.job import TextJob
    from trainer.text.config.prompts import Message
    from trainer.text.eval.chat import Chat

commands = typer.Typer()

_ROWS_READ = 100  # to find the system prompt


@commands.command()
def chat(
    folder: RunFolder,
    system: Annotated[
        str | None, typer.Option(metavar="TEXT", help="The system prompt. [default: the run's]")
    ] = None,
    source: Annotated[
        str | None,
        typer.Option(
            metavar="NAME", help="The source of `data.mix` whose tools it gets. [default: the first by name]"
        ),
    ] = None,
    column: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME=VALUE", help="A column of each message's row, as YAML. Repeatable."),
    ] = None,
    overrides: Overrides = None,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print each reply's messages as a line of JSON.")
    ] = False,
    step: Step = None,
    stage: Stage = None,
    cluster: OnCluster = False,
    gpus: Gpus = None,
    namespace: Namespace = None,
    context: KubeContext = None,
) -> None:
    """Talk to a run's model, with its tools. Each line of standard input is a message."""
    import dataclasses

    from trainer.cli import models
    from trainer.launch.trained import Trained
    from trainer.spec.fields import replace
    from trainer.text.config.job import TextJob

    if remote := Remote.find(folder, cluster, namespace, context, gpus):
        if sys.stdin.isatty():
            raise InputError(
                "a cluster run takes its messages from a pipe; `rlk fetch` brings it here to talk to"
            )
        words = flags(system=system, source=source, column=column, set=overrides)
        words += flags(json=as_json, step=step, stage=stage)
        return remote.run("chat", words, typed=sys.stdin.read())
    columns = _columns(column or ())
    trained = Trained.find(folder, overrides or [], stage=stage, step=step)
    if not (isinstance(job := trained.job, TextJob) and job.passes_its_model_on):
        raise InputError(f"the model of {job.method} writes no replies; `rlk predict` gives it inputs")
    if not (own := _source(job, source, columns)).has_agent:
        # A chat forgets whole messages, where this would cut off its system prompt.
        trained = dataclasses.replace(trained, job=replace(job, ("data", "max_prompt_tokens"), None))
    elif system:
        raise InputError("--system has no effect on an agent, which writes its own prompts")
    models.fetch_to_predict(trained, quiet=as_json)

    from trainer.text.eval.chat import Chat

    with ExitStack() as stack:
        with redirect_stdout(sys.stderr):  # the user's code may print
            exported = stack.enter_context(models.opened(trained, []))
            system = _system_prompt(own) if system is None else system
        is_whole = _converse(Chat(own, exported, system, columns, _note), as_json=as_json)
    if not (is_whole or sys.stdin.isatty()):
        raise typer.Exit(Exit.BAD_INPUT)


def _source(job: "TextJob", name: str | None, columns: Mapping[str, Any]) -> "TextJob":
    """Return the source of a mixture that `--source` names, by default the first, or else the job itself."""
    if not (mix := job.data.mix):
        if name is not None:
            raise InputError("--source is for a run with `data.mix`, which this one lacks")
        return job
    if "source" in columns:
        raise InputError("--column source: choose the source of a mixture with --source")
    if name is None:
        name = next(iter(mix))
        _note(f"this has the tools and system prompt of the source {name}; --source takes {', '.join(mix)}")
    if name not in mix:
        raise InputError(f"--source: the run has no source '{name}'; {suggest(name, mix)}")
    return job.sources()[name]


def _converse(conversation: "Chat", *, as_json: bool) -> bool:
    """Answer each line of standard input, and return whether none of them was refused."""
    from trainer.cli.terminal import show
    from trainer.spec.masking import masked

    for note in conversation.notes:
        _note(note)
    is_whole = True
    for line in _lines():
        if line.strip() == "/exit":
            break
        if line.strip() == "/clear":
            conversation.clear()
            continue
        try:
            if line.startswith("/image "):
                conversation.attach(line.removeprefix("/image ").strip())
                continue
            with redirect_stdout(sys.stderr):
                messages = masked(conversation.reply(line))
        except InputError as error:  # the conversation so far is still worth going on with
            _note(f"error: {error}")
            is_whole = False
            continue
        show(json.dumps({"messages": messages}) if as_json else "\n".join(_as_lines(messages)))
    return is_whole


def _lines() -> Iterator[str]:
    """Yield the lines of standard input that are not blank, with a prompt and line editing on a terminal."""
    if isinstance(sys.stdin, io.TextIOWrapper):  # a byte that is no text then spoils only its own line
        sys.stdin.reconfigure(errors="surrogateescape")
    if is_typed := sys.stdin.isatty():
        with suppress(ImportError):
            import readline  # noqa: F401  # `input` uses it once it is imported
        _note("/clear forgets the conversation, and /exit or Ctrl-D ends it")
    with suppress(EOFError):
        while True:
            if (line := input("> " if is_typed else "").rstrip("\r")).strip():
                yield line


def _as_lines(messages: Sequence["Message"]) -> Iterator[str]:
    from trainer.text.config.prompts import function_of, reasoning_of, text_of

    for message in messages:
        if reasoning := reasoning_of(message):
            yield f"[reasoning] {reasoning}"
        if message["role"] != "assistant":
            yield f"[{'result' if message['role'] == 'tool' else message['role']}] {text_of(message)}"
        elif text_of(message) or not message.get("tool_calls"):
            yield text_of(message)
        for call in map(function_of, message.get("tool_calls") or ()):
            yield f"[call] {call['name']}({json.dumps(call['arguments'], ensure_ascii=False)})"


def _columns(given: Sequence[str]) -> Mapping[str, Any]:
    from pathlib import Path

    from trainer.spec import yaml_io

    columns = {}
    for name, equals, value in (each.partition("=") for each in given):
        if not (name and equals) or name == "prompt":
            raise InputError(f"--column {name}: expected NAME=VALUE, for another column than the prompt")
        columns[name] = yaml_io.parse(value, f"--column {name}", Path.cwd(), numbered=False).value
    return columns


def _system_prompt(job: "TextJob") -> str:
    """Return the system prompt that a run's rows share, or else its job's, and say which it is."""
    from trainer.inference import read_rows
    from trainer.text.config.prompts import is_chat
    from trainer.text.eval.chat import shared_system_prompt

    if job.has_agent:
        return ""
    # Held-out rows come first, since they are few and quick to read.
    split = [*job.eval_splits(), "train"][0]
    found: str | None = ""
    try:
        found = shared_system_prompt(filter(is_chat, read_rows(job, split)[:_ROWS_READ]))
    except InputError as error:
        _note(f"the rows cannot be read for their system prompt, which --system can give: {error}")
    if found is None:
        _note("the rows have several system prompts, so none of them is used; --system gives one")
    if system := found or (job.data.chat.system if job.data.chat else ""):
        _note(f"system prompt: {system}")
    return system


def _note(text: str) -> None:
    from trainer.cli.terminal import say
    from trainer.spec.secrets import redact

    say(redact(text))
