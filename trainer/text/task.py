"""Prompts, a sampler and rewards: what an on-policy method acts in."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from trainer.data.rows import Row
from trainer.engine import randomness
from trainer.engine.method import Context, Report
from trainer.runs.records import Record
from trainer.text import rewards
from trainer.text.codec import Codec
from trainer.text.distribution import Distribution
from trainer.text.layout import Group
from trainer.text.model import LanguageModel, Policy, why_not_shared
from trainer.text.pretrained import Source
from trainer.text.prompts import check_prompt, is_chat
from trainer.text.rewards.batch import Batch, Scored
from trainer.text.sampling import Completion, sample
from trainer.text.settings import TextJob


@dataclass(frozen=True)
class Example:
    row: Row
    ids: list[int]


@dataclass(frozen=True)
class Episode:
    example: Example
    completion: Completion
    text: str
    scored: Scored

    def record(self) -> Record:
        own = {
            "prompt": self.example.row["prompt"],
            "completion": self.text,
            "completion_ids": self.completion.ids,
        }
        return (
            own
            | {"reward": self.scored.reward, "rewards": self.scored.parts}
            | {
                name: value
                for name, value in self.scored.extra.items()
                if name not in (*own, "reward", "step")
            }
        )


def group_of(siblings: Sequence[Episode]) -> Group:
    return Group(siblings[0].example.ids, [episode.completion.ids for episode in siblings])


def summarise(episodes: Sequence[Episode]) -> dict[str, float | None]:
    return rewards.summarise([episode.scored for episode in episodes]) | {
        "completion_length": rewards.mean(len(episode.completion.ids) for episode in episodes),
        "truncated": rewards.mean(not episode.completion.stopped for episode in episodes),
    }


class Task:
    def __init__(self, job: TextJob, context: Context, source: Source, splits: Iterable[str]) -> None:
        self._job, self._context, self._source = job, context, source
        self.codec = Codec(source, empty_prompts=job.empty_prompts)
        self.distribution = Distribution(
            self.codec.stop_ids, job.sampling.temperature, job.sampling.min_new_tokens
        )
        self.examples = {split: self._encode(job.read_split(split)) for split in splits}
        # Built before the policy, so that a faulty reward is found first. Prediction needs none.
        self._rewards = rewards.Rewards(job.rewards if self.examples else [], context)
        self._warned = False
        self._shares_prefix: bool | None = None

    @property
    def longest(self) -> int:
        """The most tokens that a prompt with its completion can have."""
        prompts = (len(example.ids) for examples in self.examples.values() for example in examples)
        return max(prompts, default=2**20) + self._job.sampling.max_new_tokens

    def sequences_per_pass(self) -> int:
        """A micro-batch of about 4,096 tokens on a GPU and 2,560 on a CPU."""
        return max(1, (4096 if self._context.device.type == "cuda" else 2560) // self.longest)

    def load_master(self, *, eager: bool = False) -> Any:
        """The job's starting weights in fp32. Only `eager` attention has a second derivative."""
        with torch.random.fork_rng(devices=[]):  # random weights are the same in every copy
            torch.default_generator.manual_seed(randomness.seed_for(self._job.seed, "weights"))
            options = {"attn_implementation": "eager"} if eager else {}
            return self._source.language_model(self._context.device, **options)

    def load_policy(
        self, *, eager: bool = False, prepare: Callable[[Any], None] | None = None
    ) -> LanguageModel:
        """A new trainable copy. `prepare` may change the fp32 model in place: freeze layers, add adapters."""
        master = self.load_master(eager=eager)
        shares_prefix = self._can_share_prefix(master)
        if prepare:
            prepare(master)
        return LanguageModel(master, self._context.dtype, shares_prefix=shares_prefix)

    def load_reference(self, policy: LanguageModel) -> LanguageModel:
        """Always the job's starting weights, whatever checkpoint the policy goes on to load."""
        return LanguageModel.frozen(
            self.load_master(), self._context.dtype, shares_prefix=policy.shares_prefix
        )

    def roll_out(self, policy: Policy, step: int, siblings: int) -> list[list[Episode]]:
        """This rank's share of the step's prompts, each with its scored completions."""
        job, train = self._job, self.examples["train"]
        batch = [
            train[row] for row in randomness.batch_rows(job.seed, step, job.train.batch_size, len(train))
        ]
        episodes = self._play(policy, batch, siblings, ("sample", step), 0)
        return [episodes[start : start + siblings] for start in range(0, len(episodes), siblings)]

    def warn_if_cut_off(self, episodes: Sequence[Episode]) -> None:
        settings = self._job.sampling
        cut = sum(not episode.completion.stopped for episode in episodes)
        if (
            cut >= 0.9 * len(episodes)
            and settings.min_new_tokens < settings.max_new_tokens
            and not self._warned
        ):
            self._warned = True
            self._context.say(
                f"warning: {cut} of {len(episodes)} completions were cut off at {settings.max_new_tokens} "
                "tokens. If they should end by themselves, raise sampling.max_new_tokens."
            )

    def evaluate(self, policy: Policy, split: str) -> Report:
        """One completion a row. The noise is the same each time, so evaluations differ by the model alone."""
        ranks, examples = self._context.ranks, self.examples[split]
        size = self._job.sampling.batch_size * ranks.size
        episodes: list[Episode] = []
        for start in range(0, len(examples), size):
            episodes += ranks.concatenate(
                self._play(policy, examples[start : start + size], 1, ("evaluate",), start)
            )
        return Report(summarise(episodes), [episode.record() for episode in episodes])

    def predict(self, policy: Policy, rows: Sequence[Record]) -> Iterable[Record]:
        checked = [row if isinstance(row, Row) else Row(row, f"prompt {n}") for n, row in enumerate(rows, 1)]
        for row in checked:
            if not (self._job.empty_prompts and row.get("prompt") == ""):
                check_prompt(row)
        size = self._job.sampling.batch_size
        for start in range(0, len(checked), size):
            batch = self._encode(checked[start : start + size])
            for example, completion in self._complete(policy, batch, 1, ("predict",), start):
                prompt, text = example.row["prompt"], self.codec.decode(completion.ids)
                yield {
                    "prompt": prompt,
                    "completion": text,
                    "text": text
                    if is_chat(example.row) or self.codec.config.is_encoder_decoder
                    else prompt + text,
                }

    def export(self, policy: LanguageModel, folder: Path) -> None:
        policy.master.generation_config = self.codec.generation_config(self._job.sampling)
        policy.master.save_pretrained(folder)
        self.codec.tokenizer.save_pretrained(folder)

    def _can_share_prefix(self, master: Any) -> bool:
        if self._shares_prefix is None:
            self._shares_prefix = self._job.sampling.share_prefix and not master.config.is_encoder_decoder
            if self._shares_prefix and (reason := why_not_shared(master, self.longest)):
                self._context.say(f"taking the slower plain path for {self._source.name}: {reason}")
                self._shares_prefix = False
        return self._shares_prefix

    def _encode(self, rows: Sequence[Row]) -> list[Example]:
        encoded = self.codec.encode_prompts(rows, self._job.sampling.max_new_tokens)
        return [Example(row, ids) for row, ids in zip(rows, encoded, strict=True)]

    def _play(
        self,
        policy: Policy,
        batch: Sequence[Example],
        siblings: int,
        key: tuple[str | int, ...],
        first: int,
    ) -> list[Episode]:
        context = self._context
        with context.phase("sample"):
            pairs = self._complete(policy, batch, siblings, key, first)
        context.stop_point()
        with context.phase("reward"):
            ids = [completion.ids for _, completion in pairs]
            texts = [self.codec.decode(row) for row in ids]
            rows = [example.row for example, _ in pairs]
            scored = self._rewards.score(Batch(rows, texts, ids, context.steps_done, context.steps))
        return [Episode(*pair, text, score) for pair, text, score in zip(pairs, texts, scored, strict=True)]

    def _complete(
        self,
        policy: Policy,
        batch: Sequence[Example],
        siblings: int,
        key: tuple[str | int, ...],
        first: int,
    ) -> list[tuple[Example, Completion]]:
        """Complete this rank's share of `batch`, whose slots are numbered from `first`."""
        seed, settings, context = self._job.seed, self._job.sampling, self._context
        # Padding to the longest prompt of all ranks gives a row the same arithmetic whoever decodes it.
        width = max(len(example.ids) for example in batch)
        share = context.ranks.share(list(enumerate(batch, first)))
        at_once = max(1, settings.batch_size // siblings)
        pairs: list[tuple[Example, Completion]] = []
        for start in range(0, len(share), at_once):
            if context.stop_requested():
                break
            part = share[start : start + at_once]
            shape = ([example.ids for _, example in part], siblings, width, settings.max_new_tokens)
            generators = [
                randomness.generator(seed, *key, slot, n) for slot, _ in part for n in range(siblings)
            ]
            drawn = sample(
                policy.decoder(*shape),
                self.distribution,
                generators,
                siblings,
                settings.max_new_tokens,
                give_up=context.stop_requested,
            )
            pairs += [(part[number // siblings][1], completion) for number, completion in enumerate(drawn)]
            context.ranks.on_progress()
        return pairs


class ExportedPolicy:
    def __init__(
        self,
        job: TextJob,
        context: Context,
        folder: Path,
        splits: Iterable[str],
        steer: Callable[[Task, LanguageModel], Policy] | None = None,
    ) -> None:
        """`steer` wraps the exported language model in the method's own policy."""
        source = Source(str(folder), trust_remote_code=job.model.trust_remote_code)
        self.task = Task(job, context, source, splits)
        model = self.task.load_policy()
        self.policy: Policy = steer(self.task, model) if steer else model

    def evaluate(self, split: str) -> Report:
        return self.task.evaluate(self.policy, split)

    def predict(self, rows: Sequence[Record]) -> Iterable[Record]:
        return self.task.predict(self.policy, rows)
