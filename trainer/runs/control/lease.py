"""One writer for a run directory.

A file lock decides between processes on one machine, and is freed the moment its holder dies. Not every
shared file system carries such a lock between machines, so the holder also renews a lease, which others
honour until it expires. Between machines the lease alone decides: NFSv3 keeps the lock of a machine that has
vanished for ever.

filelock's `SoftFileLease` does not serve here: a new process must watch an unchanged lease for its whole
duration, so it can neither refuse a second writer at once nor take over an expired lease at once.
"""

import fcntl
import os
import socket
import threading
import uuid
from contextlib import suppress
from pathlib import Path
from typing import Any

from trainer.data.retries import retried
from trainer.errors import InputError
from trainer.runs import files

LEASE_SECONDS = 60.0


class LeaseHeldError(InputError):
    """Another process holds the lease on the run directory."""


class Lease:
    """The exclusive right to write a run directory, kept in its control/ folder."""

    def __init__(self, control: Path) -> None:
        self._folder, self._record = control, control / "hold.json"
        self._lock_file = control / "hold.lock"
        self._token = uuid.uuid4().hex
        self._released = threading.Event()

    def acquire(self) -> None:
        """Take the lease and keep renewing it in a thread, or raise `LeaseHeldError`."""
        self._folder.mkdir(parents=True, exist_ok=True)
        is_locked = self._try_lock()
        holder = files.read_json(self._record)
        if not holder or (holder.get("machine") == _machine() and is_locked is not None):
            held = is_locked is False
        else:
            held = not self._claim(holder)
            if not held and is_locked is False:  # a lock is on the file and not on its name
                self._file.close()
                self._lock_file.unlink(missing_ok=True)
                held = self._try_lock() is False
        if held:
            self._file.close()
            raise LeaseHeldError(
                f"{self._folder.parent} is being written by process {holder.get('pid', '?')} on "
                f"{holder.get('host', 'this machine')}. Stop that run, or choose another directory. "
                f"The hold of a machine that died expires after {LEASE_SECONDS:.0f} seconds."
            )
        holder = {
            "token": self._token,
            "machine": _machine(),
            "host": socket.gethostname(),
            "pid": os.getpid(),
        }
        files.write_json(self._record, holder)
        threading.Thread(target=self._renew, daemon=True).start()

    def is_lost(self) -> bool:
        """Return whether another writer took over, because this one stalled until its lease expired."""
        return files.read_json(self._record).get("token", self._token) != self._token

    def renewed_at(self) -> int | None:
        """Return when the holder, whoever it is, last renewed the lease; None if nobody holds it."""
        return files.modified_at(self._record)

    def release(self) -> None:
        """Give up the lease, without disturbing a writer that has taken it over."""
        self._released.set()
        try:
            if not self.is_lost():
                self._record.unlink(missing_ok=True)
        finally:
            self._file.close()

    def _try_lock(self) -> bool | None:
        """Return whether the file lock was got, or None on a file system without locks."""
        self._file = retried(lambda: self._lock_file.open("a"))
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        except OSError:
            return None
        return True

    def _claim(self, holder: dict[str, Any]) -> bool:
        """Return whether the holder's lease has expired, and this process is the one to take it over."""
        retried(self._lock_file.touch)  # the volume's clock decides, as machines may disagree
        now, renewed = files.modified_at(self._lock_file), self.renewed_at()
        if now is None or renewed is None or (periods := int((now - renewed) / 1e9 / LEASE_SECONDS)) < 1:
            return False
        try:  # Only one process can make a folder. If that one dies here, the next period has a new name.
            (self._folder / f"takeover-{renewed}-{periods}").mkdir()
        except FileExistsError:
            return False
        return files.read_json(self._record) == holder

    def _renew(self) -> None:
        while not self._released.wait(LEASE_SECONDS / 10):
            with suppress(OSError):
                if self.is_lost():
                    return
                os.utime(self._record)


def _machine() -> str:
    """Return an id of the running kernel, which the containers of one node share."""
    boot_id = Path("/proc/sys/kernel/random/boot_id")
    return boot_id.read_text().strip() if boot_id.exists() else socket.gethostname()
