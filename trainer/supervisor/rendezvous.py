"""How the nodes of a run find each other on the shared volume, at the start and after every loss.

A torchrun group cannot take a replacement node, so all nodes start again together. Each follower posts a join
request with a random id, which the files call its ticket. When the leader sees an unused ticket from every
follower, it lists them in the rendezvous state. A follower whose ticket is listed starts torchrun. When that
ends it posts a new ticket, which also tells the leader that the attempt is over.
"""

import socket
import time
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from trainer.data.retries import is_transient
from trainer.runs import files

T = TypeVar("T")

POLL_SECONDS = 0.25
HEARTBEAT_SECONDS = 2.0
SILENCE_SECONDS = 120.0  # above the minute for which NFS may show a stale file


def polled(check: Callable[[], T]) -> Callable[[], T | None]:
    """Wrap `check` so that it runs at most once in `POLL_SECONDS`. A call that is skipped returns None.

    A volume that does not answer gives None too, since that says nothing about the run.
    """
    due = 0.0

    def poll() -> T | None:
        nonlocal due
        if time.monotonic() < due:
            return None
        try:
            return check()
        except OSError as error:
            if not is_transient(error):
                raise
            return None
        finally:
            due = time.monotonic() + POLL_SECONDS

    return poll


class Silence:
    """Times how long a heartbeat has stayed the same, by this machine's clock, as machines may disagree."""

    def __init__(self) -> None:
        self._heartbeat: object = None
        self._since = time.monotonic()

    def seconds(self, heartbeat: object) -> float:
        """Note the heartbeat's present value, and return the seconds since it last changed."""
        if heartbeat != self._heartbeat:
            self._heartbeat, self._since = heartbeat, time.monotonic()
        return time.monotonic() - self._since


class RendezvousState:
    """The file in which the leader announces the current attempt, or how the run ended."""

    def __init__(self, control: Path) -> None:
        self._path = control / "orders.json"

    def read(self) -> dict[str, Any]:
        """Return the leader's latest announcement, or {} if it has made none."""
        return files.read_json(self._path)

    def post(self, **orders: Any) -> None:
        """Replace the announcement with these fields."""
        files.write_json(self._path, orders, durable=False)


class JoinRequest:
    """A follower's request to take part in the next attempt, which also carries its heartbeat."""

    def __init__(self, control: Path, node: int) -> None:
        self._path = control / f"node-{node}.json"
        self._beat_at, self._is_failing = 0.0, False
        self.issued: list[str] = []

    @property
    def current(self) -> str:
        """The ticket that this follower posted last."""
        return self.issued[-1]

    def renew(self) -> None:
        """Post a new ticket, to ask for a place in the next attempt."""
        self.issued.append(uuid.uuid4().hex)
        self._beat_at = 0.0
        self.heartbeat()

    def heartbeat(self) -> None:
        """Write the request again, at most once in `HEARTBEAT_SECONDS`. A write that fails only warns."""
        if time.time() - self._beat_at < HEARTBEAT_SECONDS:
            return
        self._beat_at = time.time()
        posted = {"ticket": self.current, "pulse": self._beat_at, "host": socket.gethostname()}
        try:
            files.write_json(self._path, posted, durable=False)
            self._is_failing = False
        except OSError as error:
            if not self._is_failing:
                print(f"warning: cannot write {self._path}: {error.strerror}; trying again", flush=True)
            self._is_failing = True

    def withdraw(self) -> None:
        """Remove the request, unless a pod that replaces this one has posted its own."""
        if files.read_json(self._path).get("ticket") == self.current:
            self._path.unlink(missing_ok=True)


class Followers:
    """The leader's view of the followers' join requests."""

    def __init__(self, control: Path, nodes: int) -> None:
        self._paths = {node: control / f"node-{node}.json" for node in range(1, nodes)}
        self._silences = {node: Silence() for node in self._paths}
        self._hosts: dict[int, str | None] = {}

    def tickets(self) -> dict[int, str | None]:
        """Return each follower's ticket, or None if it has none or its heartbeat has stopped."""
        tickets = {}
        for node, path in self._paths.items():
            try:
                posted = files.read_json(path)
            except OSError:  # the followers cannot have written either
                self._silences = {node: Silence() for node in self._paths}
                raise
            self._hosts[node] = posted.get("host", self._hosts.get(node))
            alive = self._silences[node].seconds(posted) < SILENCE_SECONDS
            tickets[node] = posted.get("ticket") if alive else None
        return tickets

    def clear(self) -> None:
        """Remove all requests, since a dead pod's looks like any other. A live follower posts a new one."""
        self.tickets()  # for the pods' names
        for path in self._paths.values():
            path.unlink(missing_ok=True)

    def name(self, node: int) -> str:
        """Return a node's name for a message, with its pod's if it has ever posted a request."""
        return f"node {node} ({host})" if (host := self._hosts.get(node)) else f"node {node}"
