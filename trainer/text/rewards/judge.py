"""The reward `judge`: a model behind an OpenAI-compatible server scores completions, or ranks a group."""

import sys
from functools import cache, cached_property

from more_itertools import map_reduce

from trainer.engine import randomness
from trainer.engine.method import Context, RewardError
from trainer.text.config.judge import JudgeSettings
from trainer.text.rewards.batch import RewardBatch
from trainer.text.rewards.judge_client import JudgeClient, Reply
from trainer.text.rewards.judge_prompt import Question, Transcript, transcript_of

# So many unreadable verdicts in a row stop the run: before the first readable one, and after it.
_PATIENCE_AT_FIRST, _PATIENCE = 8, 64
_KEPT_CHARACTERS = 2000  # of the end of a reply, in the samples

# A question, with the numbers of the completions that each of its answers stands for.
_Case = tuple[Question, list[list[int]]]


class Judge:
    """This gives each completion a reward from 0 to 1, and abstains where it cannot read the verdict."""

    def __init__(self, settings: JudgeSettings, context: Context) -> None:
        self._settings, self._context, self._say_once = settings, context, cache(context.say)
        self._name = settings.name or settings.default_name()
        self._title = f"the judge '{settings.name}'" if settings.name else "the judge"
        self._has_read, self._has_warned, self._unreadable_in_a_row = False, False, 0
        if context.folder and not context.replays:  # an export builds the rewards too, and never calls them
            self._client.check()

    @cached_property
    def _client(self) -> JudgeClient:
        return JudgeClient(self._settings, self._title, self._context.ranks.on_progress)

    def __call__(self, batch: RewardBatch) -> list[float | None]:
        answers = list(map(transcript_of, batch.messages or batch.answers))
        scores: list[float | None] = [None] * len(answers)
        if self._settings.mode == "rank":
            cases = self._rankings(batch, answers, scores)
        else:
            cases = [(self._question(batch, n, [answer]), [[n]]) for n, answer in enumerate(answers)]
        # Equal completions are asked about once, or the judge's noise would give one of them an advantage.
        texts = list(dict.fromkeys(question.text for question, _ in cases))
        self._client.check()
        replies = dict(zip(texts, self._client.ask(texts), strict=True))
        are_read: dict[str, bool] = {}
        for question, members in cases:
            reply = replies[question.text]
            rewards = None if reply.fault else question.read(reply.text, list(map(len, members)))
            are_read[question.text] = rewards is not None
            for place, numbers in enumerate(members):
                for n in numbers:
                    scores[n] = rewards[place] if rewards else None
                    batch.scored[n].logged.append((f"{self._name}/unreadable", float(rewards is None)))
                    batch.scored[n].extra[f"{self._name}_reply"] = (
                        reply.text[-_KEPT_CHARACTERS:] or reply.fault
                    )
        self._watch([replies[text] for text in texts if not are_read[text]], any(are_read.values()))
        return scores

    def _question(self, batch: RewardBatch, number: int, answers: list[Transcript]) -> Question:
        row = batch.rows[number]
        columns = tuple(self._settings.shown_columns(row))
        return Question(self._settings, transcript_of(row["prompt"]), columns, answers)

    def _rankings(
        self, batch: RewardBatch, answers: list[Transcript], scores: list[float | None]
    ) -> list[_Case]:
        """Return a case for each group. One whose answers are all equal gets its `scores` without a case."""
        if batch.groups is None:
            raise RewardError(f"{self._title} ranks groups, and these completions come in none")
        cases = []
        for numbers in map_reduce(range(len(answers)), batch.groups.__getitem__).values():
            alike = map_reduce(numbers, answers.__getitem__)
            # The order follows from the step and the texts, so it is random, and the same in a rerun.
            order = sorted(alike, key=lambda each: randomness.seed_for(batch.steps_done, ascii(each)))
            if len(order) > 1:
                cases.append((self._question(batch, numbers[0], order), [alike[each] for each in order]))
            elif len(numbers) > 1:
                for n in numbers:
                    scores[n] = 0.5
            else:
                self._say_once(
                    f"{self._title} ranks groups, so it abstains where a prompt has one completion; for "
                    "evaluation, add a judge with mode: score to `metrics`"
                )
        return cases

    def _watch(self, unreadable: list[Reply], has_read: bool) -> None:
        """Warn of the first verdict that cannot be read, and raise once there have been too many in a row."""
        self._has_read |= has_read
        self._unreadable_in_a_row = 0 if has_read else self._unreadable_in_a_row + len(unreadable)
        if not unreadable:
            return
        cause = unreadable[-1].fault or f"it ends in {unreadable[-1].text[-300:]!r}"
        if self._unreadable_in_a_row >= (_PATIENCE if self._has_read else _PATIENCE_AT_FIRST):
            raise RewardError(
                f"{self._title} has given {self._unreadable_in_a_row} replies in a row without a verdict "
                f"that can be read. The last: {cause}"
            )
        if not self._has_warned:
            self._has_warned = True
            warning = (
                f"warning: a reply of {self._title} has no verdict that can be read, so the judge abstains; "
                f"custom/{self._name}/unreadable has the share of those. The reply: {cause}"
            )
            if self._context.ranks.is_main:
                self._context.say(warning)
            else:
                print(warning, file=sys.stderr)
