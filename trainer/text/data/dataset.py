"""A job's prompts as tokens: every split's examples, and the batch of each step."""

import math
from collections.abc import Iterable, Sequence
from functools import partial
from itertools import chain
from pathlib import Path

import numpy as np

from trainer.data.indexed import Indexed, largest, mapped
from trainer.data.rows import Row
from trainer.engine import randomness
from trainer.engine.method import Context
from trainer.errors import InputError
from trainer.pretrained import PretrainedSource
from trainer.spec import inputs, refs
from trainer.spec.fields import Ref, map_refs
from trainer.spec.job import Job
from trainer.spec.yaml_io import Key, dotted
from trainer.text.config.agent import UNSEEN_PROMPT_TOKENS, likely_request
from trainer.text.config.job import TextJob
from trainer.text.config.prompts import TokenSequence
from trainer.text.config.references import references_of
from trainer.text.config.scores import PERPLEXITY_WINDOW, PerplexitySettings
from trainer.text.data.rendering import Renderer
from trainer.text.data.tool_template import ToolTemplate
from trainer.text.tools.toolbox import Toolbox
from trainer.text.types import Example, Group, Prompt

# An export says under this key of its tokenizer's configuration whether it was trained on chats.
_TRAINED_ON_CHATS = "rlk_trained_on_chats"


class DataOrder:
    """The training rows of each step: shuffled epochs, or independent draws in proportion to weights."""

    def __init__(self, job: Job, rows: int, weights: Sequence[float] | None) -> None:
        self._seed, self._size, self._rows = job.seed, job.train.batch_size, rows
        self._cumulative = None if weights is None else np.cumsum(np.divide(weights, max(weights)))

    def rows(self, step: int, refill: int = 0) -> list[int]:
        """Return a step's row numbers. A refill is a further batch, which does not move the epoch on."""
        if self._cumulative is None and not refill:
            return randomness.batch_rows(self._seed, step, self._size, self._rows)
        points = randomness.generator(self._seed, "order", step).random((refill + 1, self._size))[refill]
        if self._cumulative is None:
            return (points * self._rows).astype(int).tolist()
        return np.searchsorted(self._cumulative, points * self._cumulative[-1], side="right").tolist()


class PromptDataset:
    """The prompts of some of a job's splits, as tokens. Building it loads the tokenizer, and no model.

    `examples` holds each split's prompts. `longest_prompt` is exact unless `has_unmeasured_rows`: of a file
    too large to hold, only the largest rows are tokenised now, and each of the others when it is drawn.
    """

    def __init__(
        self,
        job: TextJob,
        context: Context,
        splits: Iterable[str] | None = None,
        source: PretrainedSource | None = None,
    ) -> None:
        """By default it reads all the splits, with the tokenizer of the job's model."""
        self._job, self._say = job, context.say
        self.source = source or PretrainedSource.of(job.model)
        located = map_refs(job, partial(self._located, ("tools", "environment", "agent", "data.chat")))
        self.toolbox = Toolbox(located, context) if job.uses_tools else None
        self.agent = located.agent if job.has_agent else None
        self.renderer = Renderer(
            self.source,
            empty_prompts=job.empty_prompts,
            say=context.say,
            chat=located.data.chat,
            tools=self.toolbox.schemas if self.toolbox else None,
        )
        self.renderer.fix_date(job.data.date, partial(_settled_date, context))
        self.tool_template = None
        if job.has_turns:
            self.tool_template = ToolTemplate(self.renderer, context.say, for_an_agent=job.has_agent)
        # An environment's `reset` adds to a prompt.
        self.longest_prompt, self.has_unmeasured_rows = 0, job.uses_tools and bool(job.environment)
        self.examples = {split: self._read(split) for split in (job.splits() if splits is None else splits)}
        if job.has_agent:  # it writes its own prompts
            self.has_unmeasured_rows = not job.data.max_prompt_tokens
            positions = (self.renderer.positions or math.inf) - job.sampling.max_new_tokens
            guess = max(self.longest_prompt, 1, min(self.longest_prompt + UNSEEN_PROMPT_TOKENS, positions))
            self.longest_prompt = job.data.max_prompt_tokens or int(guess)
        # For the metric `perplexity`, each evaluated row's reference answers.
        self.references = {split: self._encode_references(split) for split in self.examples}
        strides = {
            each.stride for each in job.metrics if isinstance(each, PerplexitySettings) and each.stride
        }
        self.windows = {
            split: {stride: self._slide(split, stride) for stride in strides if split != "train"}
            for split in self.examples
        }

    @property
    def longest(self) -> int:
        """The most tokens that a prompt can have with a completion or a reference; 0 without any prompts."""
        windows = (groups for split in self.windows.values() for groups in split.values())
        groups = chain(*self.references.values(), *windows)
        written = max(map(self._job.new_tokens, ("train", "val")))
        referenced = (len(group.prompt.ids) + max(map(len, group.completions)) for group in groups)
        return max([self.longest_prompt + written, *referenced]) if self.examples else 0

    def batch(self, step: int, refill: int = 0) -> list[Example]:
        """Return the training prompts of a step. Each `refill` is a further batch for the same step."""
        return [self.examples["train"][row] for row in self._order.rows(step, refill)]

    def read_rows(self, split: str) -> Sequence[Row]:
        """Return a split's checked rows, for a method that turns them into tokens by itself."""
        if self._job.data.loader:  # it may shuffle, and training and `rlk eval` must get the same rows
            randomness.reseed(self._job.seed, "load")
        rows = self._job.read_split(split)
        self.has_unmeasured_rows |= isinstance(rows, Indexed)
        if self.toolbox and rows[0].get("tools"):
            self._say(f"{rows[0].where}: the job's own tools take the place of the column `tools`")
        if split == "train" and self.renderer.tokenizer.chat_template:
            self.renderer.tokenizer.init_kwargs[_TRAINED_ON_CHATS] = self._job.has_agent or _holds_a_chat(
                rows[0]
            )
        return rows

    def is_trained_on_chats(self) -> bool:
        """Say whether the training rows are chats. They are read only if the tokenizer has no note of it."""
        tokenizer = self.renderer.tokenizer
        if self._job.data.chat or self._job.has_turns:
            return True
        if tokenizer.chat_template and _TRAINED_ON_CHATS not in tokenizer.init_kwargs:
            try:
                job = map_refs(self._job, partial(self._located, ("data.train", "data.loader")))
                return _holds_a_chat(job.read_split("train")[0])
            except InputError:
                self._say("the training data is not here, so text is not taken for a user's turn in a chat")
        return tokenizer.init_kwargs.get(_TRAINED_ON_CHATS, False)

    def _located(self, settings: tuple[str, ...], key: Key, ref: Ref) -> str:
        """Return the path of a file of one of the `settings`, which a run may name relative to its folder."""
        if not dotted(key).startswith(settings) or refs.local_path(ref):
            return ref
        is_copy = ref.startswith(f"{inputs.FOLDER}/")
        return refs.locate(ref, Path(self.source.name).parent if is_copy else Path.cwd())

    def encode(self, rows: Sequence[Row], new_tokens: int, called: str | None) -> list[Example]:
        """Tokenise prompts that must leave room for `new_tokens`, cut only to `data.max_prompt_tokens`.

        If any is cut, the user is told, with the name that the rows are `called`.
        """
        limit, side = self._job.data.max_prompt_tokens, self._job.data.truncation_side
        if self._job.has_agent:  # a row's prompt is only a guess of what its agent will send
            ids = self.renderer.tokenize_prompts(list(map(likely_request, rows)))
            return [Example(row, Prompt(each[:limit])) for row, each in zip(rows, ids, strict=True)]
        prompts = self.renderer.encode_prompts(rows, new_tokens, self._job.data)
        examples = [
            Example(row, Prompt(each.prompt), each.is_cut) for row, each in zip(rows, prompts, strict=True)
        ]
        if called and (cut := sum(example.is_truncated for example in examples)):
            self._say(f"{called}: cut {cut} of {len(rows)} prompts to {limit} tokens, on the {side}")
        return examples

    def _read(self, split: str) -> Sequence[Example]:
        job, rows, new_tokens = self._job, self.read_rows(split), self._job.new_tokens(split)
        is_indexed = isinstance(rows, Indexed)
        measured = self.encode(largest(rows), new_tokens, f"{split}'s largest rows" if is_indexed else split)
        self.longest_prompt = max(self.longest_prompt, *(len(example.ids) for example in measured))
        if split == "train":
            self._order = DataOrder(job, len(rows), job.data.weights(rows))
        return mapped(rows, lambda row: self.encode([row], new_tokens, None)[0]) if is_indexed else measured

    def _encode_references(self, split: str) -> list[Group]:
        wanted = (
            isinstance(each, PerplexitySettings) and each.of == "references" and not each.stride
            for each in self._job.metrics
        )
        groups = []
        for example in self.examples[split] if split != "train" and any(wanted) else ():
            answers = [self.renderer.encode_answer(example.row, text) for text in references_of(example.row)]
            remedy = "the metric 'perplexity' needs a shorter row"
            self.renderer.check_fits(example.row, len(example.ids), max(map(len, answers)), remedy)
            groups.append(Group(example.prompt, answers))
        return groups

    def _slide(self, split: str, stride: int) -> list[Group]:
        """Return windows over a split's joined references, which score each token but the first once."""
        window = min(self.renderer.positions or PERPLEXITY_WINDOW, PERPLEXITY_WINDOW)
        if self.renderer.config.is_encoder_decoder:
            raise InputError(
                f"perplexity: a stride needs a causal model, and {self.source.name} has an encoder"
            )
        if stride >= window:
            raise InputError(
                f"perplexity: the stride must be below the {window} positions of {self.source.name}"
            )
        text = "\n\n".join(each for example in self.examples[split] for each in references_of(example.row))
        ids = self.renderer.tokenizer(text, verbose=False)["input_ids"]
        if len(ids) < 2:
            raise InputError(f"perplexity: the references of {split} have only one token")
        spans = ((max(start, 1), start + stride) for start in range(0, len(ids), stride))
        return [
            Group(Prompt(ids[max(0, end - window) : start]), [ids[start:end]])
            for start, end in spans
            if start < end
        ]


def group_of(sequence: TokenSequence) -> Group:
    """Return a sequence as the group of one completion that a model scores."""
    return Group(
        Prompt(sequence.prompt), [sequence.completion], None if all(sequence.scored) else [sequence.scored]
    )


def _settled_date(context: Context, today: str) -> str:
    """Return the day of the run's first start, and pin it, so that a resume or a rerun has equal prompts."""
    day: str = context.ranks.gather(context.pinned.get("data.date", today))[0]
    context.settled["data.date"] = day
    return day


def _holds_a_chat(row: Row) -> bool:
    values = (row.get(column) for column in ("prompt", "messages", "dialogue", "chosen"))
    return any(isinstance(value, list) and value and isinstance(value[0], dict) for value in values)
