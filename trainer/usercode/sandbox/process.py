"""Start sandboxed programs, watch them, and collect what they have written."""

import functools
import importlib.util
import marshal
import math
import os
import resource
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from types import CodeType
from typing import IO, Literal

import psutil

from trainer.errors import RlkError, first_line
from trainer.runs.provenance import share_of_cores
from trainer.usercode.sandbox import launcher, paths, syscalls

MAX_FILE_BYTES = 32 * 2**20  # of each file, and so of the standard output too
MAX_THREADS = 256
EXTRA_IDLE_SECONDS = 5.0  # a program may sleep for this much longer than it may compute
_MAX_OPEN_FILES, _STACK_BYTES = 256, 64 * 2**20
_POLL_SECONDS = 0.1
_ENVIRONMENT = {
    "LANG": "C.UTF-8",
    "PYTHONHASHSEED": "0",
    "TZ": "UTC",
    # Each further thread or arena would take address space, by the number of the machine's cores.
    "MALLOC_ARENA_MAX": "1",
    "MKL_NUM_THREADS": "1",
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
}

Limit = Literal["time", "output", "threads"]


class SandboxError(RlkError):
    """The sandbox could not be set up, and the program has not run."""


@dataclass(frozen=True)
class Limits:
    """The seconds of CPU time and the address space that a program may use."""

    seconds: float = 10.0
    memory_mb: int = 1024

    def __post_init__(self) -> None:
        if not (0 < self.seconds < math.inf and self.memory_mb > 0):
            raise ValueError(f"the sandbox's limits must be positive and finite, which {self} are not")


@dataclass(frozen=True)
class Program:
    """Python source, with all that it is given."""

    code: str
    stdin: str | bytes = ""
    files: Mapping[str, str | bytes] = field(default_factory=dict)  # for its scratch folder, by name
    seed: int = 0
    echo: bool = False  # whether a last expression prints its value
    modules: Sequence[str] = ()  # those of rlk that it may import, each after those that it imports


@dataclass(frozen=True)
class SandboxResult:
    """What a sandboxed program has written, and how it ended."""

    stdout: str
    stderr: str
    returncode: int  # minus the signal's number, if one ended it
    limit: Limit | None = None  # that ended it. A program that is out of memory gets a `MemoryError`

    @property
    def ok(self) -> bool:
        """Whether the program ended by itself, with the status 0."""
        return self.returncode == 0


def run_python(
    code: str,
    stdin: str = "",
    *,
    files: Mapping[str, str | bytes] | None = None,
    timeout_seconds: float = Limits.seconds,
    memory_mb: int = Limits.memory_mb,
    seed: int = 0,
) -> SandboxResult:
    """Run Python source in the sandbox, and return what it printed and how it ended.

    `files` are written into its scratch folder first, `timeout_seconds` counts CPU time, and `seed` fixes its
    random numbers. This raises `SandboxError` where the sandbox does not work, and the code is then not run.
    """
    return run(Program(code, stdin, files or {}, seed), Limits(timeout_seconds, memory_mb))


def run(program: Program, limits: Limits, cancelled: threading.Event | None = None) -> SandboxResult:
    """Run one program. It is killed once `cancelled` is set."""
    with _slots(), ExitStack() as stack:
        process = _Process(stack, program, limits)
        _wait([process], limits, cancelled)
        return process.result()


def run_pair(
    leader: Program, follower: Program, limits: Limits, cancelled: threading.Event | None = None
) -> tuple[SandboxResult, SandboxResult]:
    """Run two programs, each in a sandbox of its own, until the leader ends.

    The two arguments of each are descriptors: a pipe that it reads from the other, and one that it writes to.
    """
    with _slots(), ExitStack() as stack:
        with ExitStack() as ends:  # a program must see the pipe's end when the other has gone
            down, up = _pipe(ends), _pipe(ends)
            first = _Process(stack, leader, limits, (up[0], down[1]))
            second = _Process(stack, follower, limits, (down[0], up[1]))
        _wait([first, second], limits, cancelled)
        return first.result(), second.result()


@contextmanager
def serving(
    program: Program, limits: Limits
) -> Iterator[tuple[IO[bytes], IO[bytes], "subprocess.Popen[bytes]"]]:
    """Keep a program running, and yield a pipe to it, a pipe from it, and its process.

    Its two arguments are the descriptors of those pipes. This is for rlk's own code with untrusted input:
    nothing watches its threads or its sleep, and it must limit the time of each request by itself. The
    kernel ends it when the thread that started it ends.
    """
    with ExitStack() as stack:
        with ExitStack() as ends:
            down, up = _pipe(ends), _pipe(ends)
            process = _Process(stack, program, limits, (down[0], up[1]))
            requests = stack.enter_context(os.fdopen(os.dup(down[1]), "wb", buffering=0))
            replies = stack.enter_context(os.fdopen(os.dup(up[0]), "rb"))
        yield requests, replies, process.popen


def cores() -> int:
    """Return how many programs this rank runs at once."""
    return share_of_cores(int(os.environ.get("LOCAL_WORLD_SIZE", 1)))


_slots = functools.cache(lambda: threading.BoundedSemaphore(cores()))


class _Process:
    """A program that has been started. Closing `stack` kills it and removes its files."""

    def __init__(self, stack: ExitStack, program: Program, limits: Limits, pipes: Sequence[int] = ()) -> None:
        if sys.platform != "linux":
            raise SandboxError(f"the sandbox needs Linux, and this is {sys.platform}")
        self.limit: Limit | None = None
        self._packages = paths.view().packages
        self._scratch = stack.enter_context(_scratch_folder(program))
        self._stdout, self._stderr = _memory_file(stack), _memory_file(stack)
        status, status_end = os.pipe()
        self._status = stack.enter_context(os.fdopen(status, "rb"))
        with ExitStack() as given:
            given.callback(os.close, status_end)
            try:
                bpf, ruleset = syscalls.compiled_filter(), paths.ruleset(self._scratch)
            except (ImportError, OSError, RuntimeError) as error:
                raise SandboxError(f"the sandbox cannot be set up: {_cause(error)}") from error
            given.callback(os.close, ruleset)
            request = {
                "parent": os.getpid(),
                "limits": _resource_limits(limits),
                "seconds": float(limits.seconds),
                "ruleset": ruleset,
                "filter": bpf,
                "status": status_end,
                "pipes": tuple(pipes),
                "packages": self._packages,
                "modules": [(name, _code_of(name)) for name in program.modules],
                "seed": int(program.seed),
                "echo": program.echo,
            }
            descriptor = _memory_file(given, marshal.dumps(request)).fileno()
            # Some interpreters find libpython only by this variable. The launcher removes it.
            loader = {name: os.environ[name] for name in ["LD_LIBRARY_PATH"] if name in os.environ}
            self.popen = subprocess.Popen(
                # Without -S, each .pth file would run, and would put its checkout on the path.
                [sys.executable, "-S", "-P", "-B", "-X", "utf8", launcher.__file__, str(descriptor)],
                stdin=_memory_file(given, _bytes(program.stdin)),
                stdout=self._stdout,
                stderr=self._stderr,
                pass_fds=(descriptor, ruleset, status_end, *pipes),
                cwd=self._scratch,
                env=_ENVIRONMENT | loader | dict.fromkeys(("HOME", "TMPDIR"), str(self._scratch)),
                start_new_session=True,  # a Ctrl-C that asks the run to stop must not fail its last programs
            )
        stack.callback(self._end)

    def result(self) -> SandboxResult:
        """End the program if it still runs, and return its result without the paths that vary by run."""
        # This waits for a launcher that is still starting.
        is_confined = self._status.read(len(launcher.CONFINED)) == launcher.CONFINED
        self._end()
        stdout, stderr, code = self._text(self._stdout), self._text(self._stderr), self.popen.returncode
        if not is_confined:
            cause = stderr.strip().rpartition("\n")[2] or f"its launcher ended with the status {code}"
            raise SandboxError(f"the sandbox cannot be set up: {cause}")
        for folder in (*self._packages, str(Path(os.__file__).parent)):
            stderr = stderr.replace(f"{folder}/", "")
        by_signal: dict[int, Limit] = {
            -signal.SIGPROF: "time",
            -signal.SIGXCPU: "time",
            -signal.SIGXFSZ: "output",
        }
        return SandboxResult(stdout, stderr, code, by_signal.get(code, self.limit) if code < 0 else None)

    def _text(self, file: IO[bytes]) -> str:
        text = os.pread(file.fileno(), os.fstat(file.fileno()).st_size, 0).decode(errors="replace")
        return text.replace(f"{self._scratch}/", "").replace(str(self._scratch), ".")

    def _end(self) -> None:
        self.popen.kill()
        self.popen.wait()


def _wait(processes: Sequence[_Process], limits: Limits, cancelled: threading.Event | None) -> None:
    """Wait for the first process, with a thread that watches all of them."""
    ended = threading.Event()
    arguments = (processes, limits, ended, cancelled or threading.Event())
    threading.Thread(target=_watch, args=arguments, name="sandbox", daemon=True).start()
    try:
        processes[0].popen.wait()
    finally:
        ended.set()


def _watch(
    processes: Sequence[_Process], limits: Limits, ended: threading.Event, cancelled: threading.Event
) -> None:
    """Enforce what no resource limit can: the number of threads, and the time spent asleep.

    The clock runs only while all processes are asleep, so waiting for a busy machine's cores costs nothing.
    """
    idle_seconds, used = 0.0, dict[int, float]()
    while not ended.wait(_POLL_SECONDS):
        is_idle, limits_hit = True, dict[_Process, Limit]()
        for process in processes:
            with suppress(psutil.Error):
                facts = psutil.Process(process.popen.pid)
                before, used[facts.pid] = used.get(facts.pid), sum(facts.cpu_times()[:2])
                if before != used[facts.pid] or facts.status() in ("running", "disk-sleep"):
                    is_idle = False
                if used[facts.pid] > limits.seconds + 1:  # it has turned off its timer
                    limits_hit[process] = "time"
                if facts.num_threads() > MAX_THREADS:
                    limits_hit[process] = "threads"
        idle_seconds += _POLL_SECONDS * is_idle
        if idle_seconds > limits.seconds + EXTRA_IDLE_SECONDS:
            limits_hit = dict.fromkeys(processes, "time")
        for process in processes if cancelled.is_set() else limits_hit:
            process.limit = limits_hit.get(process)
            process.popen.kill()


def _resource_limits(limits: Limits) -> dict[int, tuple[int, int]]:
    seconds, memory = math.ceil(limits.seconds) + 2, int(limits.memory_mb * 2**20)
    return {
        resource.RLIMIT_AS: (memory, memory),
        resource.RLIMIT_CORE: (0, 0),
        resource.RLIMIT_CPU: (seconds, seconds + 1),
        resource.RLIMIT_FSIZE: (MAX_FILE_BYTES, MAX_FILE_BYTES),
        resource.RLIMIT_NOFILE: (_MAX_OPEN_FILES, _MAX_OPEN_FILES),
        resource.RLIMIT_STACK: (_STACK_BYTES, sys.maxsize),
    }


@contextmanager
def _scratch_folder(program: Program) -> Iterator[Path]:
    folder = Path(tempfile.mkdtemp(prefix="rlk-sandbox-")).resolve()
    try:
        if launcher.MAIN in program.files:
            raise ValueError(f"'{launcher.MAIN}' is the program itself; give the file another name")
        for name, content in {**program.files, launcher.MAIN: program.code}.items():
            if folder not in (path := (folder / name).resolve()).parents:
                raise ValueError(f"the file '{name}' would lie outside the scratch folder")
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(_bytes(content))
        yield folder
    finally:
        try:
            shutil.rmtree(folder)
        except (OSError, RecursionError):  # it has folders without permissions, or thousands deep
            for command in (["chmod", "-R", "u+rwx"], ["rm", "-rf"]):
                subprocess.run([*command, folder], capture_output=True, check=False)


def _memory_file(stack: ExitStack, content: bytes = b"") -> IO[bytes]:
    """Return a file without a name. Unlike a pipe, it needs no reader, and it has a size and a size limit."""
    file = stack.enter_context(os.fdopen(os.memfd_create("sandbox"), "w+b"))
    file.write(content)
    file.seek(0)
    return file


def _bytes(content: str | bytes) -> bytes:
    return content if isinstance(content, bytes) else content.encode(errors="replace")


def _pipe(stack: ExitStack) -> tuple[int, int]:
    ends = os.pipe()
    for end in ends:
        stack.callback(os.close, end)
    return ends


@functools.cache
def _code_of(module: str) -> CodeType:
    spec = importlib.util.find_spec(module)
    assert spec is not None and spec.origin is not None
    return compile(Path(spec.origin).read_bytes(), Path(spec.origin).name, "exec", dont_inherit=True)


def _cause(error: Exception) -> str:
    if "libseccomp" in str(error):
        return "libseccomp is not installed; on Debian and Ubuntu, its package is libseccomp2"
    if "landlock_create_ruleset" in str(error):
        assert isinstance(error, OSError)
        return (
            f"Landlock is not available ({error.strerror}). It needs Linux 5.13 or later with `landlock` in "
            "/sys/kernel/security/lsm, and in a container, a seccomp profile that allows its calls"
        )
    return first_line(error)
