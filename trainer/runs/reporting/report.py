"""One HTML page about some runs. It loads nothing, and the only scripts that it may run are its own."""

import base64
import hashlib
import json
import re
import statistics
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

import jinja2
from markupsafe import Markup, escape
from more_itertools import map_reduce

from trainer.runs.records import Record
from trainer.runs.reporting.console import number, printable
from trainer.runs.reporting.curves import Curves
from trainer.runs.reporting.relations import Relations, Seeds
from trainer.runs.reporting.run_view import RunView
from trainer.runs.reporting.transcripts import IMAGE
from trainer.spec.secrets import redact

_PAGE = Path(__file__).with_name("page")
_MOST_THUMBNAILS = 1000  # of about 5 kB each
_SCRIPTS = ("common.js", "address.js", "transcripts.js", "rollouts.js", "charts.js")
_BOKEH_SCRIPTS = ("bokeh.min.js", "bokeh-api.min.js")
_COLOURS = (
    *("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9"),  # Okabe and Ito's
    *("#8c564b", "#9467bd", "#9a9a00", "#808080"),
)


def page(runs: Sequence[RunView]) -> str:
    """Render the HTML report of some runs."""
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_PAGE), autoescape=True, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters |= {"cell": _cell, "prose": _prose, "mean": statistics.fmean}
    relations = Relations(runs)
    curves = Curves(relations)
    data = _data(relations, curves)
    scripts = [*_bokeh(), "\n".join((_PAGE / name).read_text("utf-8") for name in _SCRIPTS)]
    return environment.get_template("report.html").render(
        runs=runs,
        relations=relations,
        curves=curves,
        data=data,
        scripts=scripts,
        script_hashes=[base64.b64encode(hashlib.sha256(each.encode()).digest()).decode() for each in scripts],
        findings=_findings(relations),
        verdicts=map_reduce(
            (place for place, run in enumerate(runs) if run.verdict), lambda place: runs[place].verdict
        ),
        latest=[name for name in curves.leading if any(run.latest(name) for run in runs)],
        scores=list(dict.fromkeys(key for run in runs for key in run.scores)),
        sources={
            source: list(dict.fromkeys(key for run in runs for key in run.scores_of(source)))
            for source in dict.fromkeys(source for run in runs for source in run.sources)
        },
        phases=list(dict.fromkeys(name for run in runs for name in run.phases)),
        slowest=max(sum(run.phases.values()) for run in runs) or 1,
    )


def _bokeh() -> list[str]:
    """Return the scripts of BokehJS. They are found by their package's files, as importing it is slow."""
    folder = Path(str(metadata.distribution("bokeh").locate_file("bokeh/server/static/js")))
    return [(folder / name).read_text("utf-8") for name in _BOKEH_SCRIPTS]


def _data(relations: Relations, curves: Curves) -> Record:
    """Return all that the page's script reads."""
    runs, names, origins, seeds_of = relations.runs, relations.names, relations.origins, relations.seeds_of
    # What is drawn at first gets the first colours: each set of seeds, and each run that is in none.
    order = sorted(range(len(runs)), key=seeds_of.__contains__)
    colours = [_COLOURS[n % len(_COLOURS)] for n in range(len(relations.seeds) + len(runs))]
    data: Record = {
        "runs": [
            run.browsed()
            | {
                "name": _cell(names[place]),
                "colour": colours[len(relations.seeds) + order.index(place)],
                "seeds": seeds_of.get(place),
                "branchesAt": run.first_step if origins[place] else None,
                "isParent": any(each and each.parent == place for each in origins),
                "samples": run.samples,
                "findings": [
                    {"title": _cell(each.heading), "detail": _cell(each.detail), "evidence": each.evidence}
                    for each in run.findings
                ],
            }
            for place, run in enumerate(runs)
        ],
        "seeds": [
            {"name": _cell(each.name), "colour": colour}
            for each, colour in zip(relations.seeds, colours, strict=False)
        ],
        "splits": sorted(
            dict.fromkeys(record["split"] for run in runs for record in run.records),
            key=lambda split: split != "train",
        ),
        "colours": _COLOURS,
        "window": curves.window,
        "charts": [curves.charts[name] for name in (*curves.leading, *curves.others)],
    }
    return data | {"thumbnails": _thumbnails(runs, data["runs"])}


def _thumbnails(runs: Sequence[RunView], shown: Sequence[Record]) -> dict[str, str]:
    """Return the small copies of the first images that the page names, as base64 JPEG by those names."""
    found = {}
    for run, own in zip(runs, shown, strict=True):
        if (run.run.samples / "images").is_dir():
            names = dict.fromkeys(IMAGE.findall(json.dumps([own["samples"], own["findings"], own["groups"]])))
            for name in list(names)[: _MOST_THUMBNAILS // len(runs)]:
                if (file := run.run.thumbnail(name)).is_file():
                    found[name] = base64.b64encode(file.read_bytes()).decode()
    return found


def _findings(relations: Relations) -> list[tuple[Seeds | None, list[tuple[int, int]]]]:
    """Merge the findings that the seeds of a job share.

    Each entry has the seeds, if its run is among any, and the places of each run and of its finding.
    """
    merged: dict[Any, tuple[Seeds | None, list[tuple[int, int]]]] = {}
    for place, run in enumerate(relations.runs):
        seeds = relations.seeds[relations.seeds_of[place]] if place in relations.seeds_of else None
        for index, finding in enumerate(run.findings):
            kind = seeds.places[0] if seeds else place, finding.heading, finding.metrics
            merged.setdefault(kind, (seeds, []))[1].append((place, index))
    return list(merged.values())


def _cell(value: Any) -> str:
    """Format a value as text that has no secret and no control character."""
    return printable(redact(number(value)))


def _prose(text: str) -> Markup:
    """Escape a message, and set what it has in backticks as code."""
    return Markup(re.sub(r"`([^`]+)`", r"<code>\1</code>", str(escape(_cell(text)))))
