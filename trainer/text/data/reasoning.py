"""Split what a model wrote into its reasoning and the rest, which holds its calls or its answer."""

from typing import NamedTuple

CUE_TOKENS = 32  # this much of a prompt's end shows whether it has opened the reasoning
# The marker that opens reasoning, the one that closes it, and the field of a message that holds it.
_MARKERS = (
    ("<think>", "</think>", "reasoning_content"),
    ("[THINK]", "[/THINK]", "reasoning_content"),  # Magistral
    ("<seed:think>", "</seed:think>", "reasoning_content"),
    ("<|channel>thought", "<channel|>", "reasoning_content"),  # Gemma 4
    ("<|channel|>analysis<|message|>", "<|end|>", "thinking"),  # gpt-oss
)
_NEXT_MESSAGE, _FINAL_CHANNEL = "<|start|>assistant", "<|channel|>final<|message|>"


class Reply(NamedTuple):
    """A completion in parts. `fields` has any reasoning under the name that its template reads."""

    fields: dict[str, str]
    rest: str


def split_reasoning(text: str, cue: str = "") -> Reply:
    """Split a completion that follows the text `cue`. Reasoning that never ends leaves no rest."""
    for opening, closing, field in _MARKERS:
        if text.lstrip().startswith(opening) or cue.rstrip().endswith(opening):
            reasoning, _, rest = text.partition(closing)
            rest = rest.removeprefix(_NEXT_MESSAGE).removeprefix(_FINAL_CHANNEL)
            return Reply({field: reasoning.strip().removeprefix(opening).strip()}, rest.lstrip())
    return Reply({}, text.removeprefix(_FINAL_CHANNEL))


def with_reasoning(answer: str, content: str, cue: str) -> str | None:
    """Put back the reasoning that a template has stripped from a message's `content` to write `answer`.

    DeepSeek's templates strip it even from the last answer, though the model writes it after the text `cue`.
    Return None if nothing was stripped.
    """
    for opening, closing, _ in _MARKERS:
        reasoning, found, said = (each.strip() for each in content.rpartition(closing))
        if found and closing not in answer and said in answer and reasoning:
            is_open = cue.rstrip().endswith(opening)
            written = content.strip().removeprefix(opening).lstrip() if is_open else content.strip()
            return written + answer[answer.index(said) + len(said) :]
    return None
