"""Scores row by row: the pass rates of `rlk eval`, and the verdict of `rlk compare --scores`."""

import dataclasses
import gc
import json
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Any

from trainer.cli import models
from trainer.cli.terminal import say, show
from trainer.data.rows import Row
from trainer.errors import InputError, suggest
from trainer.launch import comparable
from trainer.runs import files, records
from trainer.runs.records import Record
from trainer.runs.reporting.console import number
from trainer.runs.scores import CONFIDENCE, PairedScores, ScoredRow, difference
from trainer.spec import refs
from trainer.spec.fields import CodeRef, Ref, replace, walk
from trainer.spec.job import Job
from trainer.spec.masking import masked
from trainer.text.config.job import TextJob
from trainer.text.config.prompts import text_of

if TYPE_CHECKING:
    from trainer.engine.method import StepOutput

_MORE_SAMPLES = "--set evaluation.samples=8"
_ROWS_SHOWN = 10


def check_pass_rates_file(job: Job, file: Path) -> None:
    """Refuse `--pass-rates` before a model loads, if there would be none or they could not be written."""
    if not isinstance(job, TextJob):
        raise InputError(f"--pass-rates is for a model that completes prompts, which {job.method}'s does not")
    if job.evaluation.samples == 1:
        raise InputError(f"--pass-rates needs several samples of each row; add {_MORE_SAMPLES}")
    if file.is_dir() or not file.parent.is_dir():
        raise InputError(f"--pass-rates: {file} must be a file in a folder that exists")
    if any(refs.local_path(ref) == file.absolute() for _, ref in walk(job) if isinstance(ref, Ref)):
        raise InputError(f"--pass-rates: {file} is one of the job's inputs; choose another file")


def show_pass_rates(
    model: models.Model, reports: Mapping[str, "StepOutput"], file: Path | None, tell: Callable[[str], None]
) -> None:
    """Tell how many rows are never, sometimes and always solved, and write each row's pass rate to `file`."""
    if not isinstance(job := model.job, TextJob):
        return
    settings, lines = job.evaluation, []
    if settings.samples == 1:
        if isinstance(model, models.Untrained) and comparable.has_rewards(job):
            say(f"with {_MORE_SAMPLES}, this also gives pass@k and the rows that are solved")
        return
    for split, report in reports.items():
        rows = _rows_of(job, report)
        passed = [row.passed(settings.named_pass_reward, settings.pass_threshold) for row in rows]
        never, always = passed.count(0), passed.count(settings.samples)
        unequal = sum(len(set(row.scores(None))) > 1 for row in rows)
        tell(
            f"{split}: of {len(rows)} rows with {settings.samples} samples each, {never} are never solved, "
            f"{len(rows) - never - always} sometimes and {always} always; {unequal} have unequal rewards"
        )
        lines += [
            _place(split, row)
            | {"pass_rate": count / settings.samples, "passed": count, "samples": settings.samples}
            | {"reward": row.mean(None), "prompt": row.samples[0]["prompt"]}
            for row, count in zip(rows, passed, strict=True)
        ]
    if file:
        files.write_text(file, records.to_lines(masked(lines)))
        say(f"each row's pass rate is in {file}")


def compare_scores(
    sources: tuple[str, str],
    metric: str,
    split: str,
    rows: int | None,
    overrides: Sequence[str],
    *,
    as_json: bool,
) -> None:
    """Score two models on the same rows with the same noise, and print which is better."""
    (first, splits), (second, others) = (_find(source, overrides, split, rows) for source in sources)
    ours, theirs = (
        comparable.rewarded(each.job, name) for each, name in zip((first, second), sources, strict=True)
    )
    if sorted(splits) != sorted(others):
        raise InputError(
            f"the two have other splits, {', '.join(splits)} and {', '.join(others)}; name one with --split"
        )
    if theirs.seed != ours.seed and models.is_a_start(second) and theirs.model.weights == "random":
        raise InputError(f"{sources[1]} has random weights that follow from its seed, so name it first")
    second = dataclasses.replace(second, job=(theirs := replace(theirs, ("seed",), ours.seed)))
    comparable.refuse_other_rewards(ours, theirs)
    scorers = [comparable.row_scorer(job, metric) for job in (ours, theirs)]
    read = [_read(model, job, splits) for model, job in ((first, ours), (second, theirs))]
    for pair in zip(*read, strict=True):
        comparable.refuse_other_rows(*pair)
    notes = comparable.other_conditions(ours, theirs)
    scored = [_score(first, ours, splits, rows)]
    gc.collect()  # reference cycles would keep the first model in memory beside the second
    scored.append(_score(second, theirs, splits, rows))
    paired = {
        name: [
            _place(name, a)
            | {"prompt": a.samples[0]["prompt"]}
            | _side("first", a, scorers[0])
            | _side("second", b, scorers[1])
            for a, b in zip(scored[0][name], scored[1][name], strict=True)
        ]
        for name in splits
    }
    every = [row for own in paired.values() for row in own]
    if not (whole := _summary(every)):
        known = {
            f"rewards/{name}" for own in scored[0].values() for name in own[0].samples[0].get("rewards", ())
        }
        raise InputError(f"no row has a '{metric}' from both models; {suggest(metric, ['reward', *known])}")
    if left_out := len(every) - whole["rows"]:
        notes.append(f"{left_out} rows are left out, since one of the two got no score for them")
    changed = [row for row in every if _change(row)]
    record = {"first": sources[0], "second": sources[1], "metric": metric, "confidence": CONFIDENCE} | whole
    record["splits"] = {name: _summary(own) for name, own in paired.items()}
    record |= {"notes": notes, "changed": sorted(changed, key=lambda row: -abs(_change(row)))}
    record = masked(record)
    if as_json:
        print(json.dumps(record, indent=2))
    else:
        show("\n".join(_as_lines(record)))


def _find(
    source: str, overrides: Sequence[str], split: str, rows: int | None
) -> tuple[models.Model, list[str]]:
    """Return the model that RUN, RUN@STEP or a job file names, and the splits to score."""
    name, at, step = source.rpartition("@")
    has_step = bool(at) and not Path(source).exists()
    path = Path(name if has_step else source)
    model = models.find(path, overrides, stage=None, step=step if has_step else None, split=split)
    return models.to_score(model, path, split, rows)


def _read(model: models.Model, job: TextJob, splits: list[str]) -> list[Sequence[Row]]:
    from trainer import inference

    with redirect_stdout(sys.stderr), _own_modules(job), models.users_code(model):
        return [inference.read_rows(job, split) for split in splits]


def _score(
    model: models.Model, job: TextJob, splits: list[str], rows: int | None
) -> dict[str, list[ScoredRow]]:
    from trainer import inference

    models.fetch_to_score(model, quiet=True)
    with redirect_stdout(sys.stderr), _own_modules(job), models.opened(model, splits) as exported:
        return {split: _rows_of(job, inference.evaluate(exported, job, split, rows)) for split in splits}


@contextmanager
def _own_modules(job: Job) -> Iterator[None]:
    """Forget a job's code afterwards, since the next job may import other files by the same names."""
    path = list(sys.path)
    yield
    code = (refs.local_path(ref) for _, ref in walk(job) if isinstance(ref, CodeRef))
    own = {str(file) for each in code if each for file in refs.code_files(each)}
    for name, module in list(sys.modules.items()):
        if getattr(module, "__dict__", {}).get("__file__") in own:
            del sys.modules[name]
    sys.path[:] = path


def _rows_of(job: TextJob, report: "StepOutput") -> list[ScoredRow]:
    samples = report.samples
    if any("@beta=" in name for name in report.metrics):  # ILQL's first beta stands for the model
        samples = [each for each in samples if each["beta"] == samples[0]["beta"]]
    return ScoredRow.all_of(samples, job.evaluation.samples)


def _place(split: str, row: ScoredRow) -> Record:
    return {"split": split} | {key: row.samples[0][key] for key in ("row", "source")}


def _side(name: str, row: ScoredRow, score: Callable[[ScoredRow], float | None]) -> Record:
    return {name: score(row), f"{name}_completions": [each["completion"] for each in row.samples]}


def _change(row: Record) -> float:
    return 0 if None in (row["first"], row["second"]) else difference(row["first"], row["second"])


def _summary(rows: Sequence[Record]) -> dict[str, Any] | None:
    """Return the comparison of some rows as JSON data, or None if none of them has two scores."""
    pairs = [(row["first"], row["second"]) for row in rows if None not in (row["first"], row["second"])]
    if not pairs:
        return None
    found = PairedScores.of(pairs)
    return {
        "better": found.better,
        "rows": found.rows,
        "scores": [found.first, found.second],
        "difference": difference(found.first, found.second),
        "interval": found.interval,
        "p_value": found.p_value,
    }


def _as_lines(record: Record) -> Iterator[str]:
    def verdict(own: Record | None) -> str:
        if own is None:
            return "no row has a score from both"
        outcome = f"{record[own['better']]} is better" if own["better"] else "no clear difference"
        ends = " to ".join(f"{end:+.4g}" for end in own["interval"] or ())
        sureness = f" ({CONFIDENCE:.0%} interval {ends}, p = {own['p_value']:.2g})" if ends else ""
        means = " -> ".join(map(number, own["scores"]))
        change = f"{own['difference']:+.4g} over {_rows(own['rows'])}"
        return f"{outcome}: {record['metric']} {means}, {change}{sureness}"

    changed = record["changed"]
    yield f"{record['first']} -> {record['second']}"
    yield verdict(record)
    if len(record["splits"]) > 1:
        yield from (f"  {name}: {verdict(own)}" for name, own in record["splits"].items())
    yield from (f"note: {note}" for note in record["notes"])
    for title, rows in (
        ("rose", [row for row in changed if _change(row) > 0]),
        ("fell", [row for row in changed if _change(row) < 0]),
    ):
        more = "; these changed most, and --json has all" if len(rows) > _ROWS_SHOWN else ""
        yield f"{_rows(len(rows))} {title}{more}"
        for row in rows[:_ROWS_SHOWN]:
            prompt = row["prompt"] if isinstance(row["prompt"], str) else text_of(row["prompt"][-1])
            place = f"{row['source']}: {row['row']}" if row["source"] else row["row"]
            scores = f"{number(row['first'])} -> {number(row['second'])}"
            yield f"  {place}  {scores}  {' '.join(prompt.split()):.60}"


def _rows(count: int) -> str:
    return f"{count} {'row' if count == 1 else 'rows'}"
