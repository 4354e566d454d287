"""From rows to token sequences to learn: one for each reference of a prompt, and one for a dialogue."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from trainer.data.rows import Row
from trainer.engine.method import Context
from trainer.errors import InputError
from trainer.methods.sft.settings import SftJob
from trainer.text.config.prompts import Message, is_chat
from trainer.text.config.references import is_exchange, reference_in
from trainer.text.data.rendering import Renderer
from trainer.text.types import Example, Group

_REMEDY = "shorten the row, or cut it with data.max_prompt_tokens or data.max_completion_tokens"


@dataclass(frozen=True)
class Target:
    """One token sequence to learn, and the row that it comes from."""

    row: Row
    group: Group  # with one completion
    # A dialogue's earlier answers, if its template leaves no one sequence that holds them all.
    earlier: tuple[Group, ...] = ()

    @property
    def groups(self) -> tuple[Group, ...]:
        """All of its sequences, which are learned in the same step."""
        return (*self.earlier, self.group)


def targets_of(
    examples: Sequence[Example], job: SftJob, codec: Renderer, context: Context, split: str | None
) -> list[Target]:
    """Return the examples' targets. If `split` is given, tell the user how many of them were cut."""
    if job.algorithm.loss_on == "all" and codec.config.is_encoder_decoder:
        raise InputError(
            "algorithm.loss_on: an encoder-decoder model never predicts its prompt; use 'completion'"
        )
    limit, targets, cut = job.data.max_completion_tokens, [], 0
    for example in examples:
        for sequences in _sequences(example, job, codec):
            groups, is_cut = [], False
            for prompt, *rest in sequences:
                completion = [token for part in rest for token in part]
                scored = [turn % 2 == 0 for turn, part in enumerate(rest) for _ in part]
                # What is cut loses its stop token too: the model must not learn to stop in mid-sentence.
                is_cut |= limit is not None and len(completion) > limit
                completion, scored = completion[:limit], scored[:limit]
                codec.check_fits(example.row, len(prompt), len(completion), _REMEDY)
                if job.algorithm.loss_on == "all":
                    groups.append(Group(prompt[:1], [prompt[1:] + completion]))
                else:
                    groups.append(Group(prompt, [completion], None if all(scored) else [scored]))
            cut += is_cut
            targets.append(Target(example.row, groups[-1], tuple(groups[:-1])))
    if cut and split:
        context.say(f"{split}: cut {cut} of {len(targets)} completions to {limit} tokens")
    return targets


def count_targets(row: Row) -> int:
    """Return how many targets a row gives, without tokenising it."""
    return len(row["references"])


def _chats(row: Row) -> list[tuple[list[Message], int]]:
    """Return the whole chat of each of a row's targets, and the number of its first message to learn."""
    prompt, references = row["prompt"], row["references"]
    messages, completion = row.get("messages"), row.get("completion")
    if isinstance(messages, list) and messages[: len(prompt)] == prompt and len(messages) > len(prompt):
        are_calls = (each["role"] == "tool" or each.get("tool_calls") for each in messages[len(prompt) : -1])
        if all(are_calls) and references == [reference_in(messages[-1])]:
            return [(messages, 1)]
    # A message may have more than the text that stands for it among the references.
    given = [completion] if isinstance(completion, dict) else completion
    if isinstance(given, list) and given and all(isinstance(each, dict) and "role" in each for each in given):
        answers = [given] if is_exchange(given) else [[each] for each in given]
        if references == [reference_in(each[-1]) for each in answers]:
            return [([*prompt, *each], len(prompt)) for each in answers]
    return [([*prompt, {"role": "assistant", "content": text}], len(prompt)) for text in references]


def _sequences(example: Example, job: SftJob, renderer: Renderer) -> Iterator[list[list[list[int]]]]:
    """Yield each target's sequences. A sequence is the ids of a prompt, an answer, a prompt and so on."""
    row, limit = example.row, job.data.max_prompt_tokens
    if not is_chat(row):
        for reference in row["references"]:
            yield [[example.ids, renderer.encode_answer(row, reference)]]
        return
    for messages, first in _chats(row):
        sequences = renderer.encode_answers(row, messages, first)
        if not sequences:
            raise row.error("every answer has the weight 0, so there is nothing to learn; remove the row")
        if job.algorithm.loss_on == "all" and any("weight" in each for each in messages):
            raise row.error("an answer has the weight 0, but algorithm.loss_on: all learns every token")
        if renderer.config.is_encoder_decoder and sum(map(len, sequences)) > 2:
            raise row.error("an encoder-decoder model learns one answer at a time; give each its own row")
        for parts in sequences:
            if limit and len(parts[0]) > limit:
                parts[0] = renderer.truncated(row, parts[0], limit, job.data.truncation_side)
        yield sequences
