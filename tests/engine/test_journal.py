"""The journal by itself: what a later start and a replay find in it."""

import errno
import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from trainer.engine import journal as module, randomness
from trainer.engine.distributed.ranks import Ranks
from trainer.engine.journal import Journal, Recording
from trainer.errors import InputError
from trainer.runs.journal import JournalFolder, UnknownRequestError

ALONE = Ranks.alone(torch.device("cpu"))


@pytest.fixture
def folder(tmp_path):
    return JournalFolder(tmp_path / "journal")


def start(folder, checkpoint=0, identity="job", recording=None):
    journal = Journal(folder.path, recording)
    journal.open(ALONE, checkpoint, identity)
    return journal


def take(journal, step, answers, *, finishes=True):
    """Ask for each of a step's `answers`, and return the requests for which a call had to be made."""
    journal.begin("train", step)
    called = [request for request in answers if journal.find(7, request) is None]
    for request in called:
        journal.record(7, request, answers[request], is_failure=answers[request] == "error")
    if finishes:
        journal.finish(step)
    journal.wait()
    return called


def replay(folder, name="replay"):
    recording = Recording(folder, folder.matching(folder.sha256()))
    return start(JournalFolder(folder.path.with_name(name)), recording=recording)


def test_outside_of_training_nothing_is_kept():
    journal = Journal()
    journal.record(1, "a", 5)
    assert journal.find(1, "a") is None


def test_a_resume_makes_only_the_unfinished_calls_and_ends_with_the_unbroken_journal(folder):
    steps = {1: {"a": 1}, 2: {"a": 2, "b": 3}, 3: {"a": 4, "b": 5, "c": 6}}
    unbroken = start(other := JournalFolder(folder.path.with_name("unbroken")))
    killed = start(folder)
    for step, answers in steps.items():
        take(unbroken, step, dict(reversed(answers.items())))
        take(killed, step, answers, finishes=step < 3)
    torn = folder.file("train-000003", 1, 0)
    torn.write_bytes(torn.read_bytes()[:-1])

    resumed = start(folder, checkpoint=1)
    assert [take(resumed, step, steps[step]) for step in (2, 3)] == [[], ["c"]]
    assert folder.sha256() == other.sha256() and not torn.exists()
    again = replay(folder)
    assert [take(again, step, answers) for step, answers in steps.items()] == [[], [], []]


def test_a_resume_reads_only_the_steps_that_it_repeats(folder, monkeypatch):
    first, read = start(folder), []
    for step in range(1, 6):
        take(first, step, {"a": step})
    original = JournalFolder.read
    monkeypatch.setattr(JournalFolder, "read", lambda *given: read.append(given[1]) or original(*given))
    resumed = start(folder, checkpoint=4)
    assert (take(resumed, 5, {"a": 5}), take(resumed, 6, {"a": 6})) == ([], ["a"])
    assert set(read) == {"train-000005"}


def test_a_failure_is_reused_only_from_a_step_that_was_finished(folder):
    first = start(folder)
    take(first, 1, {"a": "error"})
    take(first, 2, {"a": "error", "b": 1}, finishes=False)
    start(folder)  # which is killed at once
    resumed = start(folder)
    assert (take(resumed, 1, {"a": "error"}), take(resumed, 2, {"a": 0, "b": 1})) == ([], ["a"])


@pytest.mark.parametrize("cause", ["identity", "abandoned", "another answer"])
def test_answers_from_another_course_are_not_reused(folder, cause):
    first = start(folder)
    for step in (1, 2, 3):
        take(first, step, {"a": step})
    if cause == "abandoned":
        start(folder, 1).abandon("a test")
    if cause == "another answer":
        take(start(folder, 1), 2, {"a": 2, "b": 0})
    resumed = start(folder, 1, "other" if cause == "identity" else "job")
    assert take(resumed, 3, {"a": 9}) == ["a"]
    assert folder.read_checked(folder.finished()["train-000001"])


def test_environments_are_stood_in_for_only_in_a_step_whose_every_entry_has_arrived(folder):
    first = start(folder)
    for step in (1, 2, 3):
        take(first, step, {"a": 1, "b": 2}, finishes=step < 3)
    cut = folder.file("train-000002", 1, 0)
    cut.write_bytes(cut.read_bytes().splitlines(keepends=True)[0])
    resumed, found = start(folder), []
    for step in (1, 2, 3):
        resumed.begin("train", step)
        found.append(resumed.stands_in_for_environments())
    assert found == [True, False, False]


def test_equal_requests_keep_their_own_answers_by_segment_seed_and_order(folder):
    journal, asked = start(folder), [("train", 1, 1), ("train", 1, 1), ("train", 1, 2), ("val", 1, 1)]
    for number, (split, step, seed) in enumerate(asked):
        journal.begin(split, step)
        journal.record(seed, "a", number)
        if number >= 2:
            journal.finish(step)
    journal.wait()
    again, found = replay(folder), []
    for split, step, seed in asked:
        again.begin(split, step)
        found.append(again.find(seed, "a"))
    assert found == [0, 1, 2, 3]
    with pytest.raises(
        UnknownRequestError, match=r"at step 1 \(val\): the journal has no answer to the test"
    ):
        again.find(1, "a", "the test")


def test_threads_record_at_once_and_work_that_is_ahead_counts_towards_its_own_step(folder):
    journal = start(folder)
    journal.begin("train", 1)

    def record(number):
        with journal.of_step(1 + number % 2):
            journal.record(number, "a", number)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(record, range(200)))
    journal.finish(1)
    take(journal, 2, {})
    again = replay(folder)
    for step in (1, 2):
        again.begin("train", step)
        assert all(again.find(number, "a") == number for number in range(step - 1, 200, 2))


def test_neither_a_request_nor_a_secret_is_written(folder, monkeypatch):
    monkeypatch.setenv("SERVICE_TOKEN", "a-long-enough-value")
    take(start(folder), 1, {"the question": {"text": "it is a-long-enough-value"}})
    written = folder.file("train-000001", 1, 0).read_text()
    assert "it is [secret]" in written and "question" not in written


def test_a_lock_from_an_earlier_stop_covers_the_opening_and_a_changed_entry_is_refused(folder):
    journal = start(folder)
    take(journal, 1, {"a": 1})
    earlier = folder.sha256()
    take(journal, 2, {"a": 2})
    assert list(folder.matching(earlier)) == ["train-000001"]
    with pytest.raises(InputError, match="does not have the hash that the lock holds"):
        folder.matching("0" * 64)
    file = folder.file("train-000002", 1, 0)
    file.write_text(file.read_text().replace(",2]", ",3]"))
    with pytest.raises(InputError, match="train-000002 is not what the run recorded"):
        take(replay(folder), 2, {"a": 2})


def test_a_write_that_fails_in_the_background_is_raised_before_a_checkpoint(folder, monkeypatch):
    def fail(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    journal = start(folder)
    monkeypatch.setattr(module, "_write_at", fail)
    journal.record(1, "a", 1)
    with pytest.raises(OSError, match="No space"):
        journal.wait()


def test_the_global_generators_go_on_from_their_saved_states():
    def draw():  # each of the first two keeps half of a pair of normal draws
        return random.gauss(0, 1), np.random.randn(), torch.randn(1).item(), random.random(), np.random.rand()

    draw()
    states, expected = randomness.global_states(), [draw(), draw()]
    randomness.reseed("other")
    randomness.set_global_states(states)
    assert [draw(), draw()] == expected


def test_an_attempt_that_has_been_replaced_adds_nothing_to_the_index(folder):
    def fence():
        raise RuntimeError("a newer attempt has taken over")

    journal = Journal(folder.path)
    journal.open(ALONE, 0, "job", fence)
    with pytest.raises(RuntimeError, match="a newer attempt"):
        take(journal, 1, {"a": 1})
    assert folder.sha256() is None
