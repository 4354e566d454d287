import json
from xml.etree import ElementTree

import pytest

from trainer.errors import InputError
from trainer.runs.lock import Environment, Lock, Results, thinned
from trainer.runs.reporting import console
from trainer.runs.reporting.compare import as_junit, as_markdown, as_text, compare


def lock(*, ranks=1, shift=0.0, weights="w", data="d" * 64, path="inputs/a.txt", **job):
    environment = Environment(ranks=ranks, nodes=1, hardware={}, settings={}, software={"torch": "2"})
    curve = [
        {"step": n, "split": "train", "reward": n / 20 + shift * (n >= 3), "loss": shift}
        for n in range(1, 21)
    ]
    curve[0]["loss"] = curve[1]["loss"] = 0
    results = Results(
        method="rloo",
        environments={0: environment},
        headline=["reward"],
        step=20,
        weights_sha256=weights,
        curve=curve,
    )
    return Lock(job={"seed": 0, "data": {"train": path}} | job, inputs={"data.train": data}, stages=[results])


def test_paths_and_harmless_settings_are_no_difference():
    comparison = compare(lock(), lock(path="/elsewhere/b.txt", notes="again"))
    assert (comparison.matches, comparison.check, comparison.settings) == (True, "bit for bit", [])


def test_in_the_same_environment_any_bit_counts():
    assert str(compare(lock(), lock(shift=1e-12)).drift).startswith("step 3 (train), reward")
    assert compare(lock(), lock(weights="other")).drift.metric == "weights_sha256"
    assert compare(lock(), lock(shift=1e-12, weights="other"), steps=2).matches


def test_in_another_environment_a_tolerance_is_used_and_named():
    near = compare(lock(), lock(ranks=3, shift=0.1))
    assert near.matches
    assert "within a tolerance" in as_text(near) and "ranks: 1 -> 3" in as_text(near)
    assert compare(lock(), lock(ranks=3, shift=0.3)).drift.where == "step 8 (train)"
    assert not compare(lock(), lock(ranks=3, shift=0.1), tolerance=0).matches
    assert compare(lock(), lock(ranks=3)).check == "bit for bit"


@pytest.mark.parametrize("change", [{"data": "e" * 64}, {"seed": 1}])
def test_a_tolerance_never_excuses_another_job(change):
    assert not compare(lock(), lock(ranks=3, shift=1e-6, **change)).matches


def test_reports_keep_a_settings_text_as_text():
    comparison = compare(lock(), lock(shift=1, label="</pre><script>\x1b[2J"))
    assert "<script>" not in as_markdown(comparison) and "\x1b" not in as_text(comparison)
    suite = ElementTree.fromstring(as_junit(comparison))
    assert suite.get("failures") == "1" and "</pre><script>" in suite.find("testcase/failure").text


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format": 2}, "needs a newer rlk"),
        ({"job": 1}, "not a lock: job"),
        ({"files": {"inputs/../x": []}}, "outside"),
    ],
)
def test_a_bad_lock_is_refused(change, message):
    with pytest.raises(InputError, match=message):
        Lock.parse(json.dumps(lock().model_dump() | change).encode(), "lock")


def test_files_come_out_of_a_lock_as_they_went_in(tmp_path):
    contents = {"text": "é\r\n\n".encode(), "deep/binary": bytes(range(256)), "empty": b""}
    stored = lock()
    for name, content in contents.items():
        stored.embed(f"inputs/{name}", content)
    stored.write(tmp_path / "lock.json")
    Lock.read(tmp_path / "lock.json").extract(tmp_path)
    assert {name: (tmp_path / name).read_bytes() for name in contents} == contents


def test_a_step_line_reads_back():
    line = console.step_line(3, 40, {"reward": 0.25, "kl": None, "tokens_per_second": 1234.5}, 3725)
    assert line == "step 3/40  reward 0.25  kl -  tokens/s 1234  left 1:02:05"
    latest = {"reward": 0.25, "tokens/s": 1234}
    assert console.parse_step_line(line) == {"step": 3, "steps": 40, "latest": latest, "seconds_left": 3725}


def test_a_long_runs_lock_is_thinned_and_still_compares_with_a_whole_one():
    def long(steps, keep, *, odd=None):
        made = lock()
        curve = [{"step": n, "split": "train", "reward": int(n == odd)} for n in range(1, steps + 1)]
        made.stages[0].step, made.stages[0].curve = steps, keep(curve, steps)
        return made

    assert len(long(195_312, thinned).stages[0].curve) == 10_000 + 900 + 95 + 1
    whole, thin = long(10_234, lambda curve, _: curve), long(10_234, thinned)
    assert compare(whole, thin).matches and compare(thin, whole).matches
    assert compare(thin, long(10_123, thinned), steps=10_123).matches
    for step in (9_999, 10_100, 10_234):
        assert compare(thin, long(10_234, thinned, odd=step)).drift.where == f"step {step} (train)"
