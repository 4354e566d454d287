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
