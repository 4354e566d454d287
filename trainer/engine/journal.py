"""One rank's use of the journal: it records what code outside the trainer answered, and answers from it.

    answer = context.journal.find(seed, request, "the judge on row 3")
    if answer is None:
        answer = ask_the_service(request)
        context.journal.record(seed, request, answer)

A start copies each answer that it reuses into its own files. So the files of the start that finished a
segment hold exactly the answers that the run learned from, and a replay reads only those.
"""

import hashlib
import json
import os
import re
import shutil
import threading
from collections import Counter, deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from more_itertools import flatten, map_reduce

from trainer.data.retries import retried
from trainer.engine.distributed.ranks import Ranks
from trainer.errors import RlkError
from trainer.runs import files
from trainer.runs.journal import (
    SETUP,
    JournalFolder,
    UnknownRequestError,
    hash_line,
    hash_segment,
    line_of,
    segment_name,
    step_of,
)
from trainer.runs.records import Record
from trainer.spec.masking import masked

_AHEAD: ContextVar[str | None] = ContextVar("the segment of work that runs ahead", default=None)
_FAILED = "!"  # ends the key of a failed call's entry
_WAS_FINISHED = "finished"  # a file in the folder of a segment that a resume has taken out of the index


class AbandonedError(RlkError):
    """A resume has left the course that the journal holds, and must start from its checkpoint without it."""


@dataclass(frozen=True)
class Recording:
    """The journal that a replay answers from, and the index's records of its segments."""

    folder: JournalFolder
    segments: dict[str, Record]


@dataclass
class _Segment:
    """This rank's view of a step or an evaluation in progress."""

    name: str
    known: dict[str, bytes]  # the lines of earlier starts, or of the run that is replayed, by key
    was_finished: bool  # whether the known lines are all that a start needed to finish it
    answered: Counter[str] = field(default_factory=Counter)  # how often each request has been
    line_hashes: list[bytes] = field(default_factory=list)
    has_news: bool = False  # whether an answer is not among the known ones


class Journal:
    """The answers of tools, environments, agents and rewards. Any thread may call `find` and `record`.

    An entry's key is made of the step or evaluation in progress, a seed that stands for the call's place in
    it, a hash of the request, and the number of equal requests that were answered there before.
    """

    def __init__(self, folder: Path | None = None, recording: Recording | None = None) -> None:
        """Without a `folder` the journal keeps nothing. With a `recording` it answers from that alone."""
        self._folder, self._recording = JournalFolder(folder) if folder else None, recording
        self._lock, self._current, self._open = threading.Lock(), SETUP, dict[str, _Segment]()
        self._left_over: set[str] = set()  # the segments that earlier starts have begun, and this one repeats
        self._is_indexed = False
        self._ranks: Ranks | None = None
        self._start = 0
        self._fence: Callable[[], None] = lambda: None
        self._writer = ThreadPoolExecutor(1, "journal")  # its own, as a slow tracker must not hold entries up
        self._pending: deque[tuple[str, bytes]] = deque()
        self._sizes: Counter[str] = Counter()
        self._error: Exception | None = None
        # Whether a resume must play its environments again, even in a step that had been finished.
        self.needs_live_environments = False

    @property
    def is_kept(self) -> bool:
        """Whether answers are recorded, which they are not outside of training."""
        return self._folder is not None

    @property
    def replays(self) -> bool:
        """Whether every answer comes from the journal of another run."""
        return self._recording is not None

    @property
    def reaches(self) -> int | None:
        """The last step of which earlier starts have left answers to reuse, if they have left any."""
        return max(map(step_of, self._left_over), default=None)

    def stands_in_for_environments(self) -> bool:
        """Say whether the segment in progress needs no instance of an environment.

        An instance cannot take over half way through a rollout, so the whole segment must be known.
        """
        with self._lock:
            return self.replays or (
                self.is_kept and self._segment().was_finished and not self.needs_live_environments
            )

    def abandon(self, cause: str) -> AbandonedError:
        """Have the next start reuse nothing after its checkpoint, and return an error that brings one."""
        if self._folder:
            files.write_json(self._folder.path / "start.json", {"start": self._start})
        return AbandonedError(f"the resume has taken another course than the journal: {cause}")

    def find(self, seed: int, request: Any, description: str = "a request") -> Any:
        """Return the recorded answer to a request, or None if the call must be made and then recorded.

        `request` is JSON data with all that the answer depends on; only its hash is kept. In a replay a miss
        raises `UnknownRequestError`, whose message names the request by its `description`.
        """
        if not self._folder:
            return None
        with self._lock:
            segment = self._segment()
            if segment.known:
                digest = hash_request(seed, request)
                key = _key(digest, segment.answered[digest])
                failed = segment.known.get(key + _FAILED) if segment.was_finished else None
                if line := segment.known.get(key, failed):
                    self._add(segment, digest, line)
                    return json.loads(line)[1]
        if self._recording:
            raise UnknownRequestError(_unknown(description, segment.name, self._recording))
        return None

    def record(self, seed: int, request: Any, value: Any, *, is_failure: bool = False) -> None:
        """Record the answer to a request: any JSON data but None. It is written in the background.

        Secrets are masked, so mask a text before the model reads it too. Whatever killed the run may have
        caused a failure, so a resume reuses an answer with `is_failure` only if its step had been finished.
        """
        assert value is not None
        if not self._folder:
            return
        digest, value = hash_request(seed, request), masked(value)
        with self._lock:
            segment = self._segment()
            key = _key(digest, segment.answered[digest]) + _FAILED * is_failure
            line = line_of(key, value)
            segment.has_news |= segment.known.get(key) != line
            self._add(segment, digest, line)

    @contextmanager
    def of_step(self, step: int) -> Iterator[None]:
        """Count the calls of this thread and its tasks towards a training step, which may not have begun."""
        token = _AHEAD.set(segment_name("train", step))
        try:
            yield
        finally:
            _AHEAD.reset(token)

    def open(self, ranks: Ranks, step: int, identity: str, fence: Callable[[], None] = lambda: None) -> None:
        """Begin to write, after the checkpoint of `step`. Every rank calls this, once the method is built.

        `identity` is a hash of all that decides the run's bits. What a start with another one has left after
        the checkpoint is deleted. `fence` raises if another attempt has taken the directory over.
        """
        if not self._folder:
            return
        self._start, self._left_over, self._is_indexed = ranks.run_on_main(
            partial(self._rewind, step, identity)
        )
        self._ranks, self._fence = ranks, fence
        self._writer.submit(self._write)
        self.finish(step)

    def begin(self, split: str, step: int) -> None:
        """Count the calls from now on towards a training step, or an evaluation after that step."""
        self._current = segment_name(split, step)

    def finish(self, step: int) -> None:
        """Put the segment in progress into the index, once the run is at `step`. Every rank calls this."""
        if not (self._folder and self._ranks):
            return
        self._raise_if_failed()
        with self._lock:
            segment = self._open.pop(self._current, None) or _Segment(self._current, {}, False)
        name, is_training = segment.name, segment.name.startswith("train-")
        if segment.line_hashes:
            self._writer.submit(partial(self._flush, name))
        # A resume does not repeat an evaluation that is logged, even if no checkpoint has followed it.
        if not is_training:
            self.wait()
        hashes, news = zip(*self._ranks.gather((segment.line_hashes, segment.has_news)), strict=True)
        # After other answers the run takes another course, to which the later entries do not belong.
        superseded = set(self._left_over) if is_training and any(news) else self._left_over & {name}
        self._left_over = self._left_over - superseded
        self._is_indexed |= any(hashes)
        # A stage that records nothing has no index, and a start that asks nothing adds no line to one.
        if (any(hashes) or (self._is_indexed and name != SETUP)) and self._ranks.is_main:
            sha256 = hash_segment(flatten(hashes))
            record = {"step": step, "segment": name, "start": self._start, "sha256": sha256}
            self._writer.submit(partial(self._enter, record, superseded | ({name} & {SETUP})))

    def lacks(self, split: str, step: int) -> bool:
        """Say whether this is a replay of a run that did not evaluate a split at a step."""
        segments = self._recording.segments if self._recording else {}
        return bool(segments) and segment_name(split, step) not in segments

    def wait(self) -> None:
        """Wait until this rank's segments are on disk, and raise if one could not be written.

        That includes those of later steps, since a checkpoint may hold tokens that follow from their answers.
        """
        if self._ranks:
            self._writer.submit(self._flush)
        self.drain()
        self._raise_if_failed()

    def drain(self) -> None:
        """Wait until all that was recorded so far has been written, or has failed to be."""
        if self._ranks:
            self._writer.submit(lambda: None).result()

    def _segment(self) -> _Segment:
        name = _AHEAD.get() or self._current
        if name not in self._open:
            self._open[name] = self._load(name)
        return self._open[name]

    def _load(self, name: str) -> _Segment:
        if self._recording:
            record = self._recording.segments.get(name)
            return _Segment(name, self._recording.folder.read_checked(record) if record else {}, True)
        if name not in self._left_over:  # so that a step does not wait for the volume
            return _Segment(name, {}, False)
        assert self._folder is not None
        was_finished = _WAS_FINISHED in (files.names_in(self._folder.path / name) or ())
        return _Segment(name, self._folder.read(name), was_finished)

    def _add(self, segment: _Segment, digest: str, line: bytes) -> None:
        segment.answered[digest] += 1
        segment.line_hashes.append(hash_line(line))
        self._pending.append((segment.name, line))
        if self._ranks:
            self._writer.submit(self._write)

    def _rewind(self, step: int, identity: str) -> tuple[int, set[str], bool]:
        """Return this start's number, the segments that it may reuse, and whether the index has any."""
        folder = self._folder
        assert folder is not None
        before, indexed = files.read_json(folder.path / "start.json"), folder.finished()
        kept = {name for name, record in indexed.items() if record["step"] <= step}
        names = {name for name in files.names_in(folder.path) or () if name.rpartition("-")[2].isdecimal()}
        left_over = {name for name in names - kept if step_of(name) >= step}
        if before.get("identity") != identity:
            for name in left_over:
                shutil.rmtree(folder.path / name)
            left_over = set()
        for name in left_over & indexed.keys():
            if folder.is_whole(indexed[name]):  # a kill may have come before another rank's last write
                (folder.path / name / _WAS_FINISHED).touch()
        folder.index.rewind(step)
        start = 1 + max([before.get("start", 0), *(record["start"] for record in indexed.values())])
        files.write_json(folder.path / "start.json", {"start": start, "identity": identity})
        return start, left_over, bool(kept)

    def _path(self, segment: str) -> Path:
        assert self._folder and self._ranks
        return self._folder.file(segment, self._start, self._ranks.rank)

    @contextmanager
    def _in_the_background(self) -> Iterator[None]:
        """Keep the first error of a write for `wait` and `finish` to raise."""
        try:
            yield
        except Exception as error:
            self._error = self._error or error

    def _write(self) -> None:
        """Append all pending lines, so that a slow volume builds up no backlog."""
        pending = [self._pending.popleft() for _ in range(len(self._pending))]
        with self._in_the_background():
            for name, lines in map_reduce(pending, lambda each: each[0], lambda each: each[1]).items():
                content = b"".join(lines)
                retried(partial(_write_at, self._path(name), self._sizes[name], content))
                self._sizes[name] += len(content)

    def _flush(self, finished: str | None = None) -> None:
        """Sync the file of a `finished` segment, or else those of all that are still being written."""
        with self._in_the_background():
            for path in map(self._path, [finished] if finished else self._sizes):
                for each in (path, path.parent, path.parent.parent):
                    files.sync(each)
            self._sizes.pop(finished or "", None)

    def _enter(self, record: Record, superseded: set[str]) -> None:
        """Add a segment to the index, and delete what earlier starts wrote in the `superseded` segments."""
        assert self._folder is not None
        with self._in_the_background():
            self._raise_if_failed()
            self._fence()
            self._folder.index.append([record])
            self._folder.index.sync()
            for name in superseded:
                (self._folder.path / name / _WAS_FINISHED).unlink(missing_ok=True)
                for start, path in self._folder.files_by_start(name):
                    if start != self._start:
                        with suppress(FileNotFoundError):
                            path.unlink()

    def _raise_if_failed(self) -> None:
        if self._error:
            raise self._error


def _write_at(path: Path, offset: int, content: bytes) -> None:
    """Write at a known offset, so that a second try replaces whatever the first has written."""
    if not offset:
        path.parent.mkdir(parents=True, exist_ok=True)
    with os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT, 0o666), "wb") as file:
        file.seek(offset)
        file.write(content)
        file.truncate()


def hash_request(seed: int, request: Any) -> str:
    """Return 128 bits that stand for a request at a place."""
    return hashlib.sha256(json.dumps([seed, request], default=_plain).encode()).hexdigest()[:32]


def _plain(value: Any) -> Any:
    """Return what stands for an object in a request. It must be the same in every process."""
    if isinstance(value, set | frozenset):
        return sorted(map(repr, value))
    if hasattr(value, "tobytes"):  # an array or an image, whose text leaves most of it out
        return hashlib.sha256(value.tobytes()).hexdigest()
    return re.sub(r" at 0x[0-9a-fA-F]+", "", str(value))


def _key(digest: str, repeats: int) -> str:
    return f"{digest}+{repeats}" if repeats else digest


def _unknown(description: str, segment: str, recording: Recording) -> str:
    """Say where a replay has stopped, and what may have caused it."""
    split, step = segment.rpartition("-")[0], step_of(segment)
    place = "its start" if segment == SETUP else f"step {step} ({split})"
    stopped = f"the replay stopped at {place}: the journal has no answer to {description}."
    if segment not in recording.segments:
        return f"{stopped} The run recorded nothing there."
    before = step - (split == "train")
    return (
        f"{stopped} The run did not ask that, so it had other samples. The data, the settings, the software, "
        "the hardware or, without train.exact, the number of ranks may differ."
        + f" With --steps {before}, the replay compares the steps before this one."
        * (before > 0)
    )
