"""A job's prompts as tokens: every split's examples, and the batch of each step."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from importlib import metadata
from itertools import chain
from pathlib import Path

from more_itertools import interleave_evenly

from trainer.data.images import images_in
from trainer.data.indexed import Indexed, joined, largest, mapped
from trainer.data.rows import Row
from trainer.engine import randomness
from trainer.engine.method import Context
from trainer.errors import InputError
from trainer.pretrained import PretrainedSource
from trainer.spec import inputs, refs
from trainer.spec.fields import Ref, map_refs
from trainer.spec.yaml_io import Key, dotted
from trainer.text.config.agent import UNSEEN_PROMPT_TOKENS, likely_request
from trainer.text.config.job import TextJob
from trainer.text.config.prompts import TokenSequence
from trainer.text.config.references import references_of
from trainer.text.config.scores import PERPLEXITY_WINDOW, PerplexitySettings
from trainer.text.data.order import Curriculum, DataOrder
from trainer.text.data.rendering import Renderer
from trainer.text.data.tool_template import ToolTemplate
from trainer.text.tools.toolbox import Toolbox
from trainer.text.types import Example, Group, Prompt

# An export says under this key of its tokenizer's configuration whether it was trained on chats.
_TRAINED_ON_CHATS = "rlk_trained_on_chats"
_IMAGES = "model.images"


class PromptDataset:
    """The prompts of some of a job's splits, as tokens. Building it loads the tokenizer, and no model.

    `examples` holds each split's prompts. `longest_prompt` is exact unless `has_unmeasured_rows`: of a file
    too large to hold, only the largest rows are tokenised now, and each of the others when it is drawn.

    A mixture has such a data set for each of its `sources`, and joins their examples. Any other job is its
    own only source.
    """

    def __init__(
        self,
        job: TextJob,
        context: Context,
        splits: Iterable[str] | None = None,
        source: PretrainedSource | None = None,
    ) -> None:
        """By default it reads all the splits, with the tokenizer of the job's model."""
        self.job, self._say = job, context.say
        self._note = ".".join(filter(None, [_TRAINED_ON_CHATS, job.source_name]))
        self.source = source or PretrainedSource.of(job.model)
        if reads_images := self.source.with_towers or self._reads_images(context):
            self.source = replace(self.source, with_towers=True)
            context.software["pillow"] = metadata.version("pillow")
        located = map_refs(job, partial(self._located, ("tools", "environment", "agent", "data.chat")))
        self.toolbox = Toolbox(located, context, reads_images=reads_images) if job.uses_tools else None
        self.agent = located.agent if job.has_agent else None
        self.renderer = Renderer(
            self.source,
            empty_prompts=job.empty_prompts,
            say=context.say,
            chat=located.data.chat,
            tools=self.toolbox.schemas if self.toolbox else None,
            processor=job.model.processor if reads_images else None,
        )
        self.renderer.fix_date(job.data.date, partial(_settled_date, context))
        self.tool_template = None
        if job.uses_tools or job.has_agent:
            self.tool_template = ToolTemplate(self.renderer, context.say, for_an_agent=job.has_agent)
        self.sources: dict[str | None, PromptDataset] = {job.source_name: self}
        self.curriculum: Curriculum | None = None
        # An environment's `reset` adds to a prompt.
        self.longest_prompt, self._has_unmeasured_rows = 0, job.uses_tools and bool(job.environment)
        wanted = list(job.splits() if splits is None else splits)
        if job.data.mix:
            self._join_sources(context, wanted)
        else:
            self._read_splits(wanted)

    def _reads_images(self, context: Context) -> bool:
        """Settle `model.images`. Only for a multimodal model does `auto` look at the rows."""
        job = self.job
        asked = context.settled.get(_IMAGES, context.pinned.get(_IMAGES, "auto"))
        asked = asked if job.model.images == "auto" else job.model.images
        if asked == "auto" and not (job.may_read_images and hasattr(self.source.config(), "vision_config")):
            return bool(job.model.processor)  # which is then refused
        if asked == "auto":
            splits = (job.source_of(split) for split in job.splits() if "." in split or not job.data.mix)
            own = chain(splits, ((each, "train") for each in job.sources().values() if job.data.mix))
            rows = (row for source, split in own for row in _rows_of(source, split))
            asked = bool(job.model.processor) or any(any(images_in(row)) for row in rows)
        if hasattr(self.source.config(), "vision_config"):
            context.settled[_IMAGES] = asked
        return bool(asked)

    def _read_splits(self, splits: Sequence[str]) -> None:
        job = self.job
        self.examples = {split: self._read(split) for split in splits}
        if job.has_agent:  # it writes its own prompts
            self._has_unmeasured_rows = not job.data.max_prompt_tokens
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

    def _join_sources(self, context: Context, splits: Sequence[str]) -> None:
        self.sources, self.examples, self.references, self.windows = {}, {}, {}, {}
        for name, job in self.job.sources().items():
            own = {each: each.partition(".")[0] for each in splits if each.partition(".")[2] in ("", name)}
            self.sources[name] = part = PromptDataset(job, context, dict.fromkeys(own.values()), self.source)
            # What a source notes of its rows goes into the export, which has the mixture's tokenizer.
            self.renderer.tokenizer.init_kwargs |= part.renderer.tokenizer.init_kwargs
            part.renderer.tokenizer.init_kwargs = self.renderer.tokenizer.init_kwargs
            self.longest_prompt = max(self.longest_prompt, part.longest_prompt)
            for split, called in own.items():
                self.examples[split] = joined([self.examples.get(split, []), part.examples[called]])
                self.references[split], self.windows[split] = part.references[called], part.windows[called]

    def of_split(self, split: str) -> "PromptDataset":
        """Return the source that a split belongs to."""
        return self.sources.get(split.partition(".")[2], self)

    @property
    def has_unmeasured_rows(self) -> bool:
        """Whether a prompt may be longer than `longest_prompt`."""
        return any(each._has_unmeasured_rows for each in self.sources.values())

    @property
    def longest(self) -> int:
        """The most tokens that a prompt can have with a completion or a reference; 0 without any prompts."""
        windows = (groups for split in self.windows.values() for groups in split.values())
        groups = chain(*self.references.values(), *windows)
        written = max(map(self.job.new_tokens, ("train", "val")))
        referenced = (len(group.prompt.ids) + max(map(len, group.completions)) for group in groups)
        return max([self.longest_prompt + written, *referenced]) if self.examples else 0

    def batch(self, step: int, refill: int = 0) -> list[Example]:
        """Return the training prompts of a step. Each `refill` is a further batch for the same step."""
        drawn: list[Iterable[Example]] = [
            [replace(each.examples["train"][row], number=row) for row in each._order.rows(step, refill)]
            for each in self.sources.values()
        ]
        return list(interleave_evenly(drawn))  # so that each rank gets its share of each source

    def read_rows(self, split: str) -> Sequence[Row]:
        """Return a split's checked rows, for a method that turns them into tokens by itself."""
        rows = _rows_of(self.job, split)
        self._has_unmeasured_rows |= isinstance(rows, Indexed)
        if self.toolbox and rows[0].get("tools"):
            self._say(f"{rows[0].where}: the job's own tools take the place of the column `tools`")
        if split == "train" and self.renderer.tokenizer.chat_template:
            self.renderer.tokenizer.init_kwargs[self._note] = self.job.has_agent or _holds_a_chat(rows[0])
        return rows

    def is_trained_on_chats(self) -> bool:
        """Say whether the training rows are chats. They are read only if the tokenizer has no note of it."""
        tokenizer = self.renderer.tokenizer
        if self.job.data.chat or self.job.has_turns:
            return True
        if tokenizer.chat_template and self._note not in tokenizer.init_kwargs:
            try:
                job = map_refs(self.job, partial(self._located, ("data.train", "data.loader")))
                return _holds_a_chat(job.read_split("train")[0])
            except InputError:
                self._say("the training data is not here, so text is not taken for a user's turn in a chat")
        return tokenizer.init_kwargs.get(self._note, False)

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
        limit, side = self.job.data.max_prompt_tokens, self.job.data.truncation_side
        name = self.job.source_name
        if self.job.has_agent:  # a row's prompt is only a guess of what its agent will send
            ids = self.renderer.tokenize_prompts(list(map(likely_request, rows)))
            return [
                Example(row, Prompt(each[:limit]), source=name) for row, each in zip(rows, ids, strict=True)
            ]
        prompts = self.renderer.encode_prompts(rows, new_tokens, self.job.data)
        examples = [
            Example(row, Prompt(each.prompt), each.is_cut, name)
            for row, each in zip(rows, prompts, strict=True)
        ]
        if called and (cut := sum(example.is_truncated for example in examples)):
            self._say(f"{called}: cut {cut} of {len(rows)} prompts to {limit} tokens, on the {side}")
        return examples

    def _read(self, split: str) -> Sequence[Example]:
        job, rows, new_tokens = self.job, self.read_rows(split), self.job.new_tokens(split)
        is_indexed = isinstance(rows, Indexed)
        measured = self.encode(largest(rows), new_tokens, f"{split}'s largest rows" if is_indexed else split)
        self.longest_prompt = max(self.longest_prompt, *(len(example.ids) for example in measured))
        if split == "train":
            self.curriculum = Curriculum(job, len(rows)) if job.data.curriculum else None
            self._order = self.curriculum or DataOrder(job, len(rows), job.data.weights(rows))
        return mapped(rows, lambda row: self.encode([row], new_tokens, None)[0]) if is_indexed else measured

    def _encode_references(self, split: str) -> list[Group]:
        wanted = (
            isinstance(each, PerplexitySettings) and each.of == "references" and not each.stride
            for each in self.job.metrics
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


def _rows_of(job: TextJob, split: str) -> Sequence[Row]:
    if job.data.loader:  # it may shuffle, and training and `rlk eval` must get the same rows
        randomness.reseed(job.seed, "load")
    return job.read_split(split)


def _settled_date(context: Context, today: str) -> str:
    """Return the day of the run's first start, and pin it, so that a resume or a rerun has equal prompts."""
    day: str = context.ranks.gather(context.pinned.get("data.date", today))[0]
    context.settled["data.date"] = day
    return day


def _holds_a_chat(row: Row) -> bool:
    values = (row.get(column) for column in ("prompt", "messages", "dialogue", "chosen"))
    return any(isinstance(value, list) and value and isinstance(value[0], dict) for value in values)
