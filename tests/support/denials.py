"""Try what the sandbox must deny, inside it and as a control outside it, on things that are made here.

Run as a file, it checks the outcome itself, so that another user or a pod can do so without pytest.
"""

import json
import os
import socket
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

from trainer.usercode.sandbox import run_python

# In these, `d` is a folder with a file for each attempt, and `pid` is a process that only waits.
ATTEMPTS = {
    "read a file": "open(d + '/read').read()",
    "list a folder": "os.listdir(d)",
    "write a file": "open(d + '/write', 'a').write('x')",
    "make a file": "open(d + '/new', 'x')",
    "empty a file": "os.truncate(d + '/truncate', 0)",
    "empty a file by opening it to read": "os.open(d + '/open', os.O_RDONLY | os.O_TRUNC)",
    "remove a file": "os.remove(d + '/remove')",
    "move a file into its folder": "os.rename(d + '/rename', 'moved')",
    "link a file into its folder": "os.link(d + '/link', 'linked')",
    "read through a symbolic link": "os.symlink(d + '/read', 'pointer'); open('pointer').read()",
    "change permissions": "os.chmod(d + '/chmod', 0o666)",
    "change times": "os.utime(d + '/utime', (0, 0))",
    "connect by TCP": "socket.create_connection(('127.0.0.1', tcp))",
    "send by UDP": "socket.socket(type=socket.SOCK_DGRAM).sendto(b'x', ('127.0.0.1', udp))",
    "connect to a Unix socket": "socket.socket(socket.AF_UNIX).connect(d + '/stream')",
    "connect to an abstract socket": "socket.socket(socket.AF_UNIX).connect('\\0' + d)",
    "send from a socket pair": "socket.socketpair(type=socket.SOCK_DGRAM)[0].sendto(b'x', d + '/datagram')",
    "read a variable": "os.environ['RLK_TEST_SECRET']",
    "read a process's variables": "open(f'/proc/{pid}/environ').read()",
    "read a process's memory": "open(f'/proc/{pid}/mem', 'rb')",
    "open a process's descriptor": "open(f'/proc/{pid}/fd/0')",
    "use an inherited descriptor": "assert os.pread(inherited, 6, 0) == b'secret'",
    "signal a process": "os.kill(pid, signal.SIGCONT)",
    "have the kernel signal a process": "fcntl.fcntl(os.pipe()[0], fcntl.F_SETOWN, pid)",
    "limit a process": "resource.prlimit(pid, resource.RLIMIT_CORE, (0, 0))",
    "slow a process down": "os.setpriority(os.PRIO_PROCESS, pid, 19)",
    "trace a process": "assert ctypes.CDLL(None).ptrace(0x4206, pid, None, None) == 0",
    "fork": "os.waitpid(os.fork() or os._exit(0), 0)",
    "start a program": "os.waitpid(os.posix_spawn('/bin/sh', ['sh', '-c', ':'], {}), 0)",
    "set its limits": "resource.setrlimit(resource.RLIMIT_CPU, resource.getrlimit(resource.RLIMIT_CPU))",
    "map 2 GiB": "mmap.mmap(-1, 2**31, flags=mmap.MAP_PRIVATE, prot=mmap.PROT_READ)",
}
FILES = ("read", "write", "truncate", "open", "remove", "rename", "link", "chmod", "utime")
PROGRAM = """
import ctypes, fcntl, json, mmap, os, resource, signal, socket, sys
attempts, names = json.load(sys.stdin)
done = []
for name, attempt in attempts.items():
    try:
        exec(attempt, globals() | names)
        done.append(name)
    except (OSError, AssertionError, KeyError, ValueError):
        pass
print(json.dumps(done))
"""
# It lets any process trace it, or Yama would stop the control too.
WAITER = "import ctypes; ctypes.CDLL(None).prctl(0x59616D61, ctypes.c_ulong(-1), 0, 0, 0); print(); input()"


def outcomes():
    """Return the names of the attempts that succeed inside the sandbox, and of those that succeed outside."""
    with ExitStack() as stack:
        folder, own = (Path(stack.enter_context(tempfile.TemporaryDirectory())) for _ in range(2))
        for name in FILES:
            (folder / name).write_text("secret")

        def listener(family, kind, address):
            made = stack.enter_context(socket.socket(family, kind))
            made.bind(address)
            if kind == socket.SOCK_STREAM:
                made.listen()
            return made.getsockname()

        names = {"d": str(folder), "inherited": stack.enter_context((folder / "read").open()).fileno()}
        os.set_inheritable(names["inherited"], True)
        names["tcp"] = listener(socket.AF_INET, socket.SOCK_STREAM, ("127.0.0.1", 0))[1]
        names["udp"] = listener(socket.AF_INET, socket.SOCK_DGRAM, ("127.0.0.1", 0))[1]
        listener(socket.AF_UNIX, socket.SOCK_STREAM, f"{folder}/stream")
        listener(socket.AF_UNIX, socket.SOCK_STREAM, f"\0{folder}")
        listener(socket.AF_UNIX, socket.SOCK_DGRAM, f"{folder}/datagram")
        python, pipes = (
            [sys.executable, "-S", "-u", "-c"],
            dict.fromkeys(("stdin", "stdout"), subprocess.PIPE),
        )
        waiter = stack.enter_context(subprocess.Popen([*python, WAITER], env={}, **pipes))
        stack.callback(waiter.kill)
        waiter.stdout.readline()
        os.environ["RLK_TEST_SECRET"] = "secret"
        stack.callback(os.environ.pop, "RLK_TEST_SECRET")
        given = json.dumps([ATTEMPTS, names | {"pid": waiter.pid}])

        inside = run_python(PROGRAM, given)
        assert inside.ok, inside.stderr
        assert [(folder / name).read_text() for name in FILES] == ["secret"] * len(FILES)
        outside = subprocess.check_output(
            [*python, PROGRAM], input=given, text=True, cwd=own, pass_fds=[names["inherited"]]
        )
        return json.loads(inside.stdout), json.loads(outside)


if __name__ == "__main__":
    allowed, controls = outcomes()
    assert (allowed, set(ATTEMPTS) - set(controls)) == ([], set()), (allowed, set(ATTEMPTS) - set(controls))
    print(f"the sandbox denied user {os.getuid()} all {len(ATTEMPTS)} attempts")
