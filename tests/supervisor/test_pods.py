"""What the supervisors of a run's pods do when nodes, starts, the volume or the time give out."""

import errno
import os
import signal
import socket
from pathlib import Path

import pytest

from tests.support.running import said, wait_until
from trainer.data import retries
from trainer.errors import Exit
from trainer.runs import checkpoints, files
from trainer.runs.control.attempt import Attempt, Failure, Mark
from trainer.supervisor import pod, rendezvous
from trainer.supervisor.limits import LimitError, PodLimits
from trainer.supervisor.rendezvous import Followers, JoinRequest, RendezvousState

SOON = 0.2 / 60  # in minutes
CLEAR = Followers.clear


class Killed(BaseException):
    """Ends a supervisor as SIGKILL would: nothing handles it."""


def finish(group):
    group.attempt.mark(Mark.FINISHED)
    return False


def save_when_asked(group):
    group.attempt.mark(Mark.TRAINING)
    if group.asked:
        group.attempt.mark(Mark.SAVED)
    return not group.asked


def test_a_node_that_vanishes_is_named_and_the_others_are_freed_and_the_run_resumes(pods, monkeypatch):
    # The follower posts its request as soon as the leader is there, and then never another word.
    monkeypatch.setattr(Followers, "clear", lambda self: JoinRequest(pods.run.control, 1).renew())

    def hang_in_a_collective(group):
        monkeypatch.setattr(rendezvous, "SILENCE_SECONDS", 0.0)
        return True

    pods.ranks, name = hang_in_a_collective, f"node 1 ({socket.gethostname()})"
    with pytest.raises(LimitError, match="did not join within") as raised:
        pods.lead(nodes=2, node_wait_minutes=SOON)
    assert f"{name} was lost" in said(pods.run) and str(raised.value).startswith(name)
    assert pods.run.result()["status"] == "failed" and pods.run.result()["error"] == str(raised.value)
    assert [group.ended for group in pods.started] == [True]

    monkeypatch.setattr(rendezvous, "SILENCE_SECONDS", 120.0)
    monkeypatch.setattr(Followers, "clear", CLEAR)
    pods.ranks, follower = finish, pods.follow()
    assert pods.lead(nodes=2, submission="second") == follower() == Exit.OK


def test_the_request_that_a_dead_pod_has_left_starts_no_attempt(pods):
    JoinRequest(pods.run.control, 1).renew()
    with pytest.raises(LimitError, match=r"^node 1 \(.+\) did not join"):
        pods.lead(nodes=2, node_wait_minutes=SOON)
    assert pods.started == []


def test_the_nodes_that_came_leave_with_the_leader_when_one_never_does(pods, monkeypatch):
    monkeypatch.setattr(Followers, "clear", lambda self: None)  # node 1 need not post again within SOON
    pods.run.update_result(status="stopped")  # as after a preemption
    follower = pods.follow(1, 3)
    wait_until((pods.run.control / "node-1.json").exists)
    with pytest.raises(LimitError, match=r"^node 2 did not join"):
        pods.lead(nodes=3, node_wait_minutes=SOON)
    assert follower() == Exit.FAILED and pods.run.result()["status"] == "failed"


def leave_a_follower_in_an_attempt(pods, **limits):
    """Do what a leader does up to the moment at which its node vanishes."""
    follower = pods.follow(**limits)
    ticket = wait_until(lambda: files.read_json(pods.run.control / "node-1.json"))["ticket"]
    Attempt(pods.run, "old").folder.mkdir()
    RendezvousState(pods.run.control).post(attempt="old", tickets=[ticket])
    wait_until(lambda: pods.started)
    return follower


def test_a_follower_whose_ranks_wait_for_a_vanished_leader_joins_its_replacement(pods):
    pods.ranks = lambda group: group.attempt.name == "old" or finish(group)
    follower = leave_a_follower_in_an_attempt(pods)
    assert pods.lead(nodes=2) == follower() == Exit.OK


def test_a_follower_does_not_wait_for_ever_for_a_vanished_leader(pods, monkeypatch):
    follower = leave_a_follower_in_an_attempt(pods, node_wait_minutes=60)
    monkeypatch.setattr(rendezvous.Silence, "seconds", lambda self, heartbeat: 3601)
    error = follower()
    assert str(error).startswith("node 0 did not join within 60 minutes") and pods.started[0].ended
    assert (pods.run.result()["status"], pods.run.result()["error"]) == ("failed", str(error))


def test_how_a_rank_died_on_another_node_reaches_the_user(pods):
    pods.words[1] = "rank 9 aborted: CUDA error: uncorrectable ECC error encountered"

    def ranks(group):
        if group.node == 0 and len(pods.started) == 2:
            group.attempt.report_loss(Failure("Connection reset by peer", 1, 0))
        return len(pods.started) < 2

    pods.ranks, follower = ranks, pods.follow()
    with pytest.raises(LimitError, match=r"gave up .*node 1: rank 9 aborted: CUDA error: uncorrectable ECC"):
        pods.lead(nodes=2, max_restarts=0)
    assert follower() == Exit.FAILED


def die():
    raise Killed


def test_starts_that_die_before_the_job_is_loaded_are_counted_and_back_off(pods):
    for _ in range(4):
        with pytest.raises(Killed):
            pods.lead(load=die)
    with pytest.raises(LimitError, match=r"gave up after 4 starts .* while it prepared the run"):
        pods.lead(load=die)
    assert pods.pauses == [5, 10, 20] and "lack of memory" in pods.run.result()["error"]
    assert said(pods.run).count("the start before failed") == 3


@pytest.mark.parametrize("fresh", ["a checkpoint", "a submission"])
def test_progress_or_a_resume_starts_the_count_again(pods, fresh):
    with pytest.raises(Killed):
        pods.lead(load=die, max_restarts=0)
    if fresh == "a checkpoint":
        checkpoints.folder_for(pods.run.checkpoints, 1).mkdir(parents=True)
    pods.ranks = finish
    assert pods.lead(max_restarts=0, submission="first" if fresh == "a checkpoint" else "second") == Exit.OK


def test_a_stop_while_the_run_is_prepared_is_not_counted(pods):
    for _ in range(2):
        assert pods.lead(load=lambda: signal.raise_signal(signal.SIGTERM), max_restarts=0) == Exit.STOPPED


def test_an_unforeseen_error_of_the_supervisor_is_kept_on_the_volume(pods):
    with pytest.raises(MemoryError):
        pods.lead(load=lambda: bytes(2**62))
    assert pods.run.result()["error"].startswith("MemoryError")


def test_the_running_time_adds_up_over_pods_and_only_a_resume_resets_it(pods):
    record = pods.run.control / "running-time.json"

    def preempted(group):
        if group.looks == 1:
            signal.raise_signal(signal.SIGTERM)
        return save_when_asked(group)

    pods.ranks = preempted
    files.write_json(record, {"submission": "first", "seconds": 1800})
    assert pods.lead(time_limit_seconds=3600) == Exit.STOPPED
    assert 1800 < files.read_json(record)["seconds"] < 2400

    pods.ranks = save_when_asked
    files.write_json(record, {"submission": "first", "seconds": 3599.9})
    for _ in range(2):
        with pytest.raises(LimitError, match="reached its time limit of 1 hours"):
            pods.lead(time_limit_seconds=3600)
    assert pods.run.result()["status"] == "failed" and len(pods.started) <= 2
    assert all(group.asked for group in pods.started)

    pods.ranks = finish
    assert pods.lead(time_limit_seconds=3600, submission="second") == Exit.OK


def test_a_pod_reads_its_limits_before_the_job(tmp_path, monkeypatch):
    monkeypatch.setattr(pod, "CONFIG", tmp_path)
    monkeypatch.setenv("RLK_SUBMISSION", "abc")
    monkeypatch.setenv("RLK_TIME_LIMIT_SECONDS", "7200")
    (tmp_path / "job.yaml").write_text("method: not-installed\ntrain: {max_restarts: 7, epochs: 2}\n")
    assert pod._limits("hash") == PodLimits("abc", 7, 60, 7200)


def test_a_save_may_take_all_of_the_grace_period_whatever_the_hang_timeout(pods):
    def save_slowly(group):
        if group.looks == 1:
            group.attempt.mark(Mark.TRAINING)
            signal.raise_signal(signal.SIGTERM)
        return group.looks < 10 or save_when_asked(group)

    pods.ranks = save_slowly
    assert pods.lead(hang_timeout_minutes=1e-6) == Exit.STOPPED
    assert pods.started[0].attempt.has(Mark.SAVED)


def test_a_save_is_killed_when_the_grace_period_is_over(pods):
    def never_end(group):
        group.attempt.mark(Mark.TRAINING)
        signal.raise_signal(signal.SIGTERM)
        return True

    pods.ranks = never_end
    assert pods.lead(grace=0.1) == Exit.STOPPED and pods.started[0].ended


def test_one_nodes_stop_reaches_the_ranks_of_all_and_costs_no_restart(pods):
    def ranks(group):
        if len(pods.started) > 2:
            return finish(group)
        group.attempt.mark(Mark.TRAINING)
        if group.node == 1:
            pods.followers[0][1]._on_signal(signal.SIGTERM, None)
        elif len(pods.started) == 2 and all(each.asked for each in pods.started):
            group.attempt.mark(Mark.SAVED)
            assert first() == Exit.STOPPED
            pods.follow()
        return not group.attempt.has(Mark.SAVED)

    pods.ranks, first = ranks, pods.follow()
    assert pods.lead(nodes=2, max_restarts=0) == Exit.OK and pods.pauses == []


@pytest.mark.parametrize("number", [errno.ESTALE, errno.EIO])
def test_a_volume_that_stops_answering_for_a_while_costs_no_restart(pods, monkeypatch, number):
    """The outage outlasts the retries, and takes in the follower's pulses."""
    monkeypatch.setattr(retries, "PAUSES_SECONDS", (0.0,))
    monkeypatch.setattr(rendezvous, "HEARTBEAT_SECONDS", 0.0)
    outage, failed = [], set()

    def failing(real):
        def call(path, *arguments):
            if outage:
                failed.add(real.__name__)
                raise OSError(number, os.strerror(number))
            return real(path, *arguments)

        return call

    def ranks(group):
        if group.node == 0 and len(pods.started) == 2 and pods.started[1].looks:
            group.at = getattr(group, "at", 0) + 1
            outage[:] = [True] * (group.at < 5 or len(failed) < 2)
            if group.at > 10 and not outage:
                finish(group)
        return not group.attempt.has(Mark.FINISHED)

    for name in ("read_bytes", "write_bytes"):
        monkeypatch.setattr(Path, name, failing(getattr(Path, name)))
    pods.ranks, follower = ranks, pods.follow()
    assert pods.lead(nodes=2, max_restarts=0) == follower() == Exit.OK
    assert len(pods.started) == 2
