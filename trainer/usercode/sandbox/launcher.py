"""The first code of a sandboxed process: it confines itself, and then runs `main.py` of its scratch folder.

It is run as a file in a fresh interpreter. Every program pays for its imports, so they are few.
"""

import _signal  # type: ignore[import-not-found]  # `signal` would import `enum`
import ctypes
import marshal
import os
import random
import resource
import site
import sys
from _ast import Expr, Interactive, Module, PyCF_ONLY_AST
from types import CodeType, ModuleType

MAIN = "main.py"
CONFINED = b"confined"

_PR_SET_PDEATHSIG, _PR_SET_SECCOMP, _PR_SET_NO_NEW_PRIVS = 1, 22, 38
_SECCOMP_MODE_FILTER, _LANDLOCK_RESTRICT_SELF = 2, 446


class _Filter(ctypes.Structure):
    _fields_ = (("instructions", ctypes.c_ushort), ("program", ctypes.c_char_p))


def _confine(parent: int, limits: dict[int, tuple[int, int]], ruleset: int, bpf: bytes) -> None:
    libc = ctypes.CDLL(None, use_errno=True)

    def call(purpose: str, function: str, *arguments: int) -> None:
        if libc[function](*map(ctypes.c_ulong, (*arguments, 0, 0, 0, 0)[:5])):
            sys.exit(f"{purpose}: {os.strerror(ctypes.get_errno())}")

    call("cannot end with the trainer", "prctl", _PR_SET_PDEATHSIG, _signal.SIGKILL)
    if os.getppid() != parent:
        sys.exit("the trainer has ended")
    for kind, wanted in limits.items():
        most = resource.getrlimit(kind)[1]
        soft, hard = (each if most == resource.RLIM_INFINITY else min(each, most) for each in wanted)
        resource.setrlimit(kind, (soft, hard))
    call("cannot give up privileges", "prctl", _PR_SET_NO_NEW_PRIVS, 1)
    call("Landlock was refused", "syscall", _LANDLOCK_RESTRICT_SELF, ruleset)
    os.close(ruleset)
    program = _Filter(len(bpf) // 8, bpf)
    call("seccomp was refused", "prctl", _PR_SET_SECCOMP, _SECCOMP_MODE_FILTER, ctypes.addressof(program))


def _seed(seed: int) -> None:
    """Fix `random`, and the entropy from which `numpy.random`, `uuid` and `secrets` start."""
    random.seed(seed)
    entropy = random.Random(seed + 1).randbytes
    vars(os)["urandom"] = vars(random)["_urandom"] = entropy


def _compile(echo: bool) -> list[CodeType]:
    """Compile the program. With `echo`, a last expression prints its value, as it does in a notebook."""
    with open(MAIN, "rb") as file:  # noqa: PTH123
        source = file.read()
    if not echo:
        return [compile(source, MAIN, "exec")]
    tree = compile(source, MAIN, "exec", PyCF_ONLY_AST)
    assert isinstance(tree, Module)
    last = [tree.body.pop()] if tree.body and isinstance(tree.body[-1], Expr) else []
    return [compile(tree, MAIN, "exec"), compile(Interactive(last), MAIN, "single")]


def _module(name: str) -> dict[str, object]:
    sys.modules[name] = ModuleType(name)
    return vars(sys.modules[name])


def main() -> None:
    """Read the request that `process.py` has written, and carry it out."""
    with os.fdopen(int(sys.argv[1]), "rb") as file:
        request = marshal.loads(file.read())
    _confine(request["parent"], request["limits"], request["ruleset"], request["filter"])
    os.write(request["status"], CONFINED)
    os.close(request["status"])

    os.environ.pop("LD_LIBRARY_PATH", None)
    sys.argv = [MAIN, *map(str, request["pipes"])]
    sys.path[:] = ["", *sys.path, *request["packages"]]
    site.setquit()
    _seed(request["seed"])
    for name, code in request["modules"]:
        exec(code, _module(name))
    # These three end the process. The trainer may have ignored or blocked them, and Python ignores the last.
    fatal = (_signal.SIGPROF, _signal.SIGXCPU, _signal.SIGXFSZ)
    for number in fatal:
        _signal.signal(number, _signal.SIG_DFL)
    _signal.pthread_sigmask(_signal.SIG_SETMASK, ())
    _signal.setitimer(_signal.ITIMER_PROF, request["seconds"])
    names = _module("__main__")
    names["__file__"] = MAIN
    try:
        for code in _compile(request["echo"]):
            exec(code, names)
    except SystemExit:
        raise
    except BaseException as error:  # Python would print the launcher's frames too
        frames = error.__traceback__
        while frames and frames.tb_frame.f_globals is globals():
            frames = frames.tb_next
        sys.excepthook(type(error), error.with_traceback(frames), frames)
        sys.exit(1)


if __name__ == "__main__":
    main()
