"""Supervisors of several nodes in one process, on a real folder, with stand-ins for torchrun and the job."""

import signal
import threading
import time
from types import SimpleNamespace

import pytest

from trainer.runs.directory import RunDirectory
from trainer.spec.sections import TrainSettings
from trainer.supervisor import follower, leader, limits, rendezvous, torchrun, watch
from trainer.supervisor.limits import PodLimits
from trainer.supervisor.signals import Signals
from trainer.supervisor.torchrun import Placement


class Pods:
    """`ranks` is called each time that a supervisor looks at its ranks, and returns whether they live."""

    def __init__(self, folder):
        self.run, self.started, self.pauses, self.words = RunDirectory(folder), [], [], {}
        self.ranks = lambda group: True
        self.followers = []

    def torchrun(self, attempt, place):
        group = SimpleNamespace(attempt=attempt, node=place.node, asked=False, ended=False, looks=0)

        def is_whole():
            group.looks += 1
            return self.ranks(group)

        self.started.append(group)
        return SimpleNamespace(
            is_whole=is_whole,
            end=lambda patience: setattr(group, "ended", True),
            ask_to_stop=lambda: setattr(group, "asked", True),
            ask_for_stacks=lambda: None,
            last_error=lambda: self.words.get(place.node, torchrun.LOST),
        )

    def lead(self, nodes=1, load=None, grace=60, hang_timeout_minutes=30, **given):
        pod = PodLimits(**{"submission": "first"} | given)
        train = TrainSettings(max_restarts=pod.max_restarts, hang_timeout_minutes=hang_timeout_minutes)
        signals = Signals(grace)
        with signals.listening():
            supervisor = leader.Leader(self.run, Placement(1, nodes), signals, pod_job="job", limits=pod)
            return supervisor.supervise(load or (lambda: SimpleNamespace(job=SimpleNamespace(train=train))))

    def follow(self, node=1, nodes=2, **given):
        """Start a follower in a thread. The function returned waits for its exit code or its error."""
        signals, outcome = Signals(60), []

        def work():
            try:
                place = Placement(1, nodes, node)
                outcome.append(follower.follow(self.run, place, signals, "job", PodLimits(**given)))
            except Exception as error:
                outcome.append(error)

        def wait():
            thread.join(120)
            return outcome[0]

        thread = threading.Thread(target=work, daemon=True)
        self.followers.append((thread, signals))
        thread.start()
        return wait


@pytest.fixture
def pods(tmp_path, monkeypatch):
    made = Pods(tmp_path / "run")

    def sleep(seconds):
        if seconds >= limits._FIRST_PAUSE_SECONDS:
            made.pauses.append(seconds)
        time.sleep(0.005)

    for module in (leader, follower):
        monkeypatch.setattr(module, "Torchrun", made.torchrun)
    monkeypatch.setattr(leader, "time", SimpleNamespace(sleep=sleep, monotonic=time.monotonic))
    monkeypatch.setattr(
        leader, "prepare", lambda launch, run, out: run.update_result(status="running") or True
    )
    monkeypatch.setattr(rendezvous, "POLL_SECONDS", 0.0)
    monkeypatch.setattr(rendezvous, "HEARTBEAT_SECONDS", 0.05)
    monkeypatch.setattr(watch, "_REPORT_SECONDS", 60)
    yield made
    for thread, signals in made.followers:
        signals._on_signal(signal.SIGTERM, None)
        thread.join(60)
