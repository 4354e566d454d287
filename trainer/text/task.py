"""Prompts, a sampler, rewards and metrics: what a language-model method acts in, and is judged by."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from more_itertools import sliced

from trainer.data.indexed import Indexed, largest, mapped
from trainer.data.rows import Row
from trainer.engine import hardware, randomness
from trainer.engine.method import Context, Report
from trainer.engine.pretrained import Source
from trainer.rewards.weighted import mean
from trainer.runs.records import Record
from trainer.text import rewards
from trainer.text.alarms import Alarms
from trainer.text.architecture import Architecture
from trainer.text.codec import Codec
from trainer.text.episodes import Episode, Example, group_of, summarise
from trainer.text.layout import Group
from trainer.text.metrics import Metrics
from trainer.text.metrics.likelihood import Evaluation
from trainer.text.model import Execution, LanguageModel, Policy, Scorer
from trainer.text.order import Order
from trainer.text.prompts import check_prompt, is_chat
from trainer.text.references import references_of
from trainer.text.rewards.batch import Batch
from trainer.text.sampling import Completion
from trainer.text.score_settings import PerplexitySettings
from trainer.text.self_check import why_not_shared
from trainer.text.settings import EvaluationSettings, TextJob
from trainer.text.sizing import TOKENS_PER_PASS, Sizing
from trainer.text.tuning import TunedModel
from trainer.text.writing import Writer

Key = tuple[str | int, ...]
_ANY_LENGTH = 2**20


class Task:
    def __init__(
        self,
        job: TextJob,
        context: Context,
        source: Source,
        splits: Iterable[str],
        start: Source | None = None,
    ) -> None:
        """`start` is the model that training started from, where that is not `source`."""
        self._job, self._context, self._source, self._start = job, context, source, start or source
        self.codec = Codec(source, empty_prompts=job.empty_prompts)
        self._sampler = Writer(self.codec, job.sampling, EvaluationSettings())
        self._evaluator = Writer(self.codec, job.sampling, job.evaluation)
        self.distribution = self._sampler.distribution
        self._longest_prompts: list[int] = []
        self._knows_longest = True
        self.examples = {split: self._read(split) for split in splits}
        self._references = {split: self._encode_references(split) for split in self.examples}
        # The most tokens that a prompt with its completion can have. A method whose own sequences are
        # longer raises this before it loads a model.
        self.longest = self._find_longest()
        # Built before the policy, so that a faulty reward is found first. Prediction needs neither.
        if self.examples:
            job.require_libraries()
        self._rewards = rewards.Rewards(job.rewards if self.examples else [], context)
        self._metrics = Metrics(job.metrics if set(self.examples) - {"train"} else [], context)
        if job.metrics and not job.eval_splits():
            context.say("the job has no val or test data, so its metrics are not computed")
        self._alarms = Alarms(job, context)
        self._execution: Execution | None = None
        self._reference: Scorer | None = None

    def micro_batch_size(self, policy: LanguageModel, longest: int | None = None) -> int:
        """The largest that is of use and, by estimate, fits. `longest` is that of the training sequences."""
        context, longest = self._context, longest or self.longest
        model = Architecture.of(policy.master.config.to_dict())
        if model is None:
            return max(1, TOKENS_PER_PASS[context.device.type] // longest)
        sizing = Sizing(
            self._job, model, longest, context.ranks.size, context.device.type, context.dtype.itemsize
        )
        return max(1, sizing.fitting(hardware.capacity(context.device)))

    def load_policy(self, prepare: Callable[[Any], None] | None = None) -> TunedModel:
        """A new copy of the starting model to train."""
        master = self._load(self._source)
        policy = TunedModel(master, self._execution_of(master), self._job.model, prepare=prepare)
        self._reference = self._reference or policy.as_it_started()
        return policy

    def load_frozen(self, source: Source | None = None) -> LanguageModel:
        master = self._load(source or self._source)
        return LanguageModel.frozen(master, self._execution_of(master))

    def load_reference(self) -> Scorer:
        """Always the job's starting weights, whatever checkpoint the policy goes on to load."""
        self._reference = self._reference or self.load_frozen(self._start)
        return self._reference

    def batch(self, step: int, refill: int = 0) -> list[Example]:
        return [self.examples["train"][row] for row in self._order.rows(step, refill)]

    def roll_out(self, policy: Policy, step: int, siblings: int, refill: int = 0) -> list[list[Episode]]:
        """This rank's share of the step's prompts, each with its scored completions. A refill has others."""
        batch = self.batch(step, refill)
        episodes = self._play(policy, self._sampler, batch, siblings, ("sample", step), refill * len(batch))
        return list(sliced(episodes, siblings))

    def watch(self, metrics: Mapping[str, float | None]) -> None:
        """Warn, once each, of what a step's metrics show to be going wrong."""
        self._alarms.check(metrics)

    def evaluate(self, policy: Policy, split: str) -> Report:
        """One completion a row. The noise is the same each time, so evaluations differ by the model alone."""
        ranks, examples = self._context.ranks, self.examples[split]
        size = self._job.sampling.batch_size * ranks.size
        episodes: list[Episode] = []
        for start in range(0, len(examples), size):
            part = examples[start : start + size]
            episodes += ranks.concatenate(self._play(policy, self._evaluator, part, 1, ("evaluate",), start))
        batch = self._as_batch([(each.example, each.completion, each.text) for each in episodes])
        batch.scored = [episode.scored for episode in episodes]
        figures = self._metrics.measure(
            Evaluation(
                batch,
                completions=[group_of([episode]) for episode in episodes],
                references=self._references[split],
                policy=policy,
                start_model=self.load_reference,
                distribution=self._evaluator.distribution,
                context=self._context,
            )
        )
        metrics = summarise(episodes) | figures.overall
        if self._job.data.max_prompt_tokens:
            metrics["prompts_truncated"] = mean(example.is_truncated for example in examples)
        records = [
            episode.record()
            | {name: episode.example.row[name] for name in ("references",) if name in episode.example.row}
            | ({"metrics": own} if own else {})
            for episode, own in zip(episodes, figures.each, strict=True)
        ]
        return Report(metrics, records)

    def predict(self, policy: Policy, rows: Sequence[Record]) -> Iterable[Record]:
        checked = [row if isinstance(row, Row) else Row(row, f"prompt {n}") for n, row in enumerate(rows, 1)]
        for row in checked:
            if not (self._job.empty_prompts and row.get("prompt") == ""):
                check_prompt(row)
        size = self._job.sampling.batch_size
        for start in range(0, len(checked), size):
            batch = self.encode(checked[start : start + size], self._evaluator.new_tokens, "the inputs")
            for example, _, text in self._complete(policy, self._evaluator, batch, 1, ("predict",), start):
                prompt = example.row["prompt"]
                is_reply = is_chat(example.row) or self.codec.config.is_encoder_decoder
                yield {"prompt": prompt, "completion": text, "text": text if is_reply else prompt + text}

    def export(self, policy: TunedModel, folder: Path) -> None:
        policy.master.generation_config = self.codec.generation_config(self._job.sampling)
        policy.save(folder)
        self.codec.tokenizer.save_pretrained(folder)

    def encode(self, rows: Sequence[Row], new_tokens: int, called: str | None) -> list[Example]:
        """Prompts are cut only to the job's `max_prompt_tokens`. Rows that are `called` something say so."""
        limit, side = self._job.data.max_prompt_tokens, self._job.data.truncation_side
        examples = []
        for row, ids in zip(rows, self.codec.tokenize_prompts(rows), strict=True):
            kept = self.codec.truncated(row, ids, limit, side) if limit and len(ids) > limit else ids
            self.codec.check_fits(row, len(kept), new_tokens)
            examples.append(Example(row, kept, len(kept) < len(ids)))
        if called and (cut := sum(example.is_truncated for example in examples)):
            self._context.say(f"{called}: cut {cut} of {len(rows)} prompts to {limit} tokens, on the {side}")
        return examples

    def read_rows(self, split: str) -> Sequence[Row]:
        if self._job.data.loader:  # it may shuffle, and training and `rlk eval` must get the same rows
            randomness.reseed(self._job.seed, "load")
        rows = self._job.read_split(split)
        self._knows_longest &= not isinstance(rows, Indexed)
        return rows

    def _read(self, split: str) -> Sequence[Example]:
        """Of indexed rows only the largest are tokenised now, and each of the others when it is drawn."""
        rows, new_tokens = (
            self.read_rows(split),
            (self._sampler if split == "train" else self._evaluator).new_tokens,
        )
        is_indexed = isinstance(rows, Indexed)
        measured = self.encode(largest(rows), new_tokens, f"{split}'s largest rows" if is_indexed else split)
        self._longest_prompts.append(max(len(example.ids) for example in measured))
        if split == "train":
            self._order = Order(self._job, len(rows), self._job.data.weights(rows))
        return mapped(rows, lambda row: self.encode([row], new_tokens, None)[0]) if is_indexed else measured

    def _encode_references(self, split: str) -> list[Group]:
        wanted = (
            isinstance(each, PerplexitySettings) and each.of == "references" for each in self._job.metrics
        )
        groups = []
        for example in self.examples[split] if split != "train" and any(wanted) else ():
            answers = [self.codec.encode_answer(example.row, text) for text in references_of(example.row)]
            remedy = "the metric 'perplexity' needs a shorter row"
            self.codec.check_fits(example.row, len(example.ids), max(map(len, answers)), remedy)
            groups.append(Group(example.ids, answers))
        return groups

    def _find_longest(self) -> int:
        written = max(self._longest_prompts, default=_ANY_LENGTH) + max(
            self._sampler.new_tokens, self._evaluator.new_tokens
        )
        groups = (group for split in self._references.values() for group in split)
        return max([written, *(len(group.prompt) + max(map(len, group.completions)) for group in groups)])

    def _load(self, source: Source) -> Any:
        """A model that is to be sharded goes to the device a block at a time, so it need never fit whole."""
        device = torch.device("cpu") if self._context.shards else self._context.device
        with torch.random.fork_rng(devices=[]):  # random weights are the same in every copy
            torch.default_generator.manual_seed(randomness.seed_for(self._job.seed, "weights"))
            return source.language_model(device)

    def _execution_of(self, master: Any) -> Execution:
        """The first model decides for all, since they are copies of one."""
        if self._execution is None:
            sampling, context = self._job.sampling, self._context
            shares = sampling.share_prefix and not master.config.is_encoder_decoder
            longest = self.longest if self._knows_longest else _ANY_LENGTH
            if shares and (reason := why_not_shared(master, longest)):
                context.say(f"taking the slower plain path for {self._source.name}: {reason}")
                shares = False
            shares = not context.ranks.any(not shares)
            self._execution = Execution(context.dtype, shares, sampling.cuda_graphs, context.shards)
        return self._execution

    def _play(
        self, policy: Policy, writer: Writer, batch: Sequence[Example], siblings: int, key: Key, first: int
    ) -> list[Episode]:
        context = self._context
        with context.phase("sample"):
            written = self._complete(policy, writer, batch, siblings, key, first)
        context.stop_point()
        with context.phase("reward"):
            scored = self._rewards.score(self._as_batch(written))
        return [Episode(*each, score) for each, score in zip(written, scored, strict=True)]

    def _as_batch(self, written: Sequence[tuple[Example, Completion, str]]) -> Batch:
        rows, texts = [example.row for example, _, _ in written], [text for _, _, text in written]
        ids = [completion.ids for _, completion, _ in written]
        separator = " " if self.codec.config.is_encoder_decoder else ""
        return Batch(rows, texts, ids, self._context.steps_done, self._context.steps, separator)

    def _complete(
        self, policy: Policy, writer: Writer, batch: Sequence[Example], siblings: int, key: Key, first: int
    ) -> list[tuple[Example, Completion, str]]:
        """Complete this rank's share of `batch`, whose slots are numbered from `first`."""
        seed, context = self._job.seed, self._context
        # Padding to the longest prompt of all ranks gives a row the same arithmetic whoever decodes it.
        width = max(len(example.ids) for example in batch)
        share = context.ranks.share(list(enumerate(batch, first)))
        written: list[tuple[Example, Completion, str]] = []
        for part in sliced(share, writer.prompts_at_once(siblings)):
            if context.stop_requested():
                break
            generators = [
                randomness.generator(seed, *key, slot, n) for slot, _ in part for n in range(siblings)
            ]
            prompts = [example.ids for _, example in part]
            drawn = writer.write(policy, prompts, width, generators, context.stop_requested)
            written += [(part[number // siblings][1], *each) for number, each in enumerate(drawn)]
            context.ranks.on_progress()
        return written
