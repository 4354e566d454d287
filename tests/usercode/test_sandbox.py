"""What the sandbox denies, what it allows, its limits, and that it never runs a program unconfined."""

import json
import os
import re
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

import psutil
import pytest

from tests.support import denials
from tests.support.running import rlk_here, wait_until
from trainer import sdk
from trainer.assets import JOBS, ROOT
from trainer.errors import InputError
from trainer.runs.directory import RunDirectory
from trainer.usercode import sandbox
from trainer.usercode.sandbox import process, run_python, syscalls

NOBODY = {"user": 65534, "group": 65534, "extra_groups": []}
# As a container's profile or an old kernel would, this refuses one system call, and then uses the sandbox.
WITHOUT_A_CALL = """
import errno, sys, pyseccomp
from trainer.usercode import sandbox
rules = pyseccomp.SyscallFilter(pyseccomp.ALLOW)
rules.add_rule(pyseccomp.ERRNO(errno.ENOSYS), sys.argv[1], *map(eval, sys.argv[2:]))
rules.load()
for use in (sandbox.check, lambda: sandbox.run_python("open(input(), 'w')", sys.stdin.read())):
    try:
        use()
    except Exception as error:
        print(type(error).__name__, error)
"""


@pytest.fixture(scope="module")
def outcomes():
    return denials.outcomes()


@pytest.fixture
def unchecked():
    sandbox.check.cache_clear()
    yield
    sandbox.check.cache_clear()


def readable(*files):
    """Return those of some files that a sandboxed program can open."""
    program = """
for name in input().split():
    try: print(open(name).name)
    except PermissionError: pass
"""
    result = run_python(program, " ".join(map(str, files)))
    assert result.ok, result.stderr
    assert [Path(each) for each in result.stdout.split()] == list(filter(sandbox.is_readable, files))
    return [Path(each) for each in result.stdout.split()]


def write(path, text=""):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def as_nobody(*arguments):
    """Run Python as an ordinary user, for whom root's own interpreter may be out of reach."""
    if os.getuid():
        return subprocess.run([sys.executable, *arguments], capture_output=True, text=True)
    packages = [str(ROOT), *(each for each in sys.path if each.endswith("-packages"))]
    options = {"env": {"PYTHONPATH": os.pathsep.join(packages), "PATH": os.defpath}, "cwd": "/", **NOBODY}
    for python in (sys.executable, f"/usr/bin/python3.{sys.version_info.minor}"):
        try:
            subprocess.run(
                [python, "-c", "import trainer, psutil"], check=True, capture_output=True, **options
            )
        except (OSError, subprocess.CalledProcessError):
            continue
        return subprocess.run([python, *arguments], capture_output=True, text=True, **options)
    pytest.skip("needs an interpreter and a checkout that an ordinary user can read")


@pytest.mark.parametrize("attempt", denials.ATTEMPTS)
def test_it_denies_what_succeeds_outside(outcomes, attempt):
    inside, outside = outcomes
    assert attempt in outside and attempt not in inside


def test_an_ordinary_user_gets_the_same_denials_and_no_folder_is_left_behind():
    program = f"""
import os, runpy
from trainer.usercode.sandbox import run_python
runpy.run_path({denials.__file__!r}, run_name="__main__")
made = run_python("import os; os.mkdir('a', 0o300); open('a/b', 'w'); print(*os.getcwd())")
assert made.ok and not os.path.exists(made.stdout.strip()[::2])
"""
    done = as_nobody("-c", program)
    assert f"denied user {os.getuid() or 65534} all" in done.stdout and not done.returncode, done.stderr


def test_it_cannot_replace_itself_with_another_program():
    program = "import os; os.execv('/bin/sh', ['sh', '-c', 'echo ran'])"
    assert subprocess.check_output([sys.executable, "-Sc", program]) == b"ran\n"
    assert "PermissionError" in run_python(program).stderr


def test_a_program_has_its_files_threads_and_the_usual_libraries():
    program = """
import asyncio, resource, sqlite3, sys, tempfile, threading, helper, numpy
resource.setrlimit(resource.RLIMIT_STACK, (2**27, 2**27))
sqlite3.connect("a.db").execute("create table t (a)")
with tempfile.TemporaryDirectory() as folder:
    open(folder + "/a", "w").close()
thread = threading.Thread(target=print, args=[helper.VALUE, open("in/put", "rb").read(), open(0).read()])
thread.start(), thread.join()
print(asyncio.run(asyncio.to_thread(numpy.linalg.det, numpy.eye(2))), __name__)
print("é", file=sys.stderr)
exit(3)
"""
    result = sdk.run_python(program, "ß", files={"helper.py": "VALUE = 7", "in/put": b"\xff"})
    assert result == sdk.SandboxResult("7 b'\\xff' ß\n1.0 __main__\n", "é\n", 3)


def test_the_packages_are_readable_and_nothing_around_them(tmp_path, monkeypatch):
    """The project has a virtual environment in it, with rlk installed, and a run with `requirements`."""
    site, run = tmp_path / ".venv/lib/python3.11/site-packages", RunDirectory(tmp_path / "runs/a")
    allowed = [write(site / "installed.py", "A = 1"), write(run.packages / "required.py", "B = 2")]
    denied = [
        write(run.lock),
        write(tmp_path / "train.jsonl"),
        write(tmp_path / "packages/ours.py"),
        write(tmp_path / "checkout/editable.py"),
        write(site / "trainer/_assets/jobs/train.jsonl"),
        ROOT / "pyproject.toml",
        JOBS / "code.yaml",
    ]
    write(site / "editable.pth", str(tmp_path / "checkout"))
    (site / "linked").symlink_to(tmp_path / "checkout")
    for folder in (tmp_path, site, run.packages, tmp_path / "packages", tmp_path / "checkout"):
        monkeypatch.syspath_prepend(folder)
    monkeypatch.chdir(tmp_path)
    assert readable(*allowed, *denied, site / "linked/editable.py") == allowed
    program = "import installed, required; print(installed.A, required.B); open(required.__file__, 'a')"
    result = run_python(program)
    assert result.stdout == "1 2\n" and result.stderr.endswith("Permission denied: 'required.py'\n")
    # Only the filter stops this before Linux 6.2, and it answers before Landlock does.
    emptied = run_python(f"import os; os.open({str(allowed[0])!r}, os.O_RDONLY | os.O_TRUNC)")
    assert "Operation not permitted" in emptied.stderr and allowed[0].read_text() == "A = 1"


def test_the_same_program_gives_the_same_answer():
    program = """
import os, random, tempfile, uuid
print({"a", "b", "c", "d", "e"}, hash("a"), random.random(), uuid.uuid4(), os.getcwd(), tempfile.gettempdir())
import json; json.loads(open(os.path.abspath(__file__)).read())
"""
    first = run_python(program)
    assert first == run_python(program) and first.stdout != run_python(program, seed=1).stdout
    assert first.stderr.splitlines()[1] == '  File "main.py", line 4, in <module>'
    assert '"json/decoder.py"' in first.stderr and '"/' not in first.stderr


@pytest.mark.parametrize(
    ("program", "seconds", "limit"),
    [
        ("while True: pass", 0.05, "time"),
        ("9 ** 9 ** 9 ** 9", 0.05, "time"),
        pytest.param(
            "import signal; signal.setitimer(signal.ITIMER_PROF, 0)\nwhile True: pass",
            0.05,
            "time",
            marks=pytest.mark.long,
        ),
        ("while True: print('x' * 2**20)", 10, "output"),
        (
            "import threading, time; threading.stack_size(2**16)\n"
            "for _ in range(300): threading.Thread(target=time.sleep, args=[999]).start()",
            10,
            "threads",
        ),
    ],
)
def test_a_program_ends_at_its_limit(program, seconds, limit):
    result = run_python(program, timeout_seconds=seconds)
    assert (result.ok, result.limit) == (False, limit)


def test_time_counts_as_cpu_time_and_sleep_has_a_limit_of_its_own(monkeypatch):
    assert run_python("import time; time.sleep(0.4)", timeout_seconds=0.2).ok
    monkeypatch.setattr(process, "EXTRA_IDLE_SECONDS", 0)
    assert run_python("import time; time.sleep(999)", timeout_seconds=0.2).limit == "time"


def test_memory_is_limited():
    assert run_python("bytes(2**28)", memory_mb=256).stderr.endswith("MemoryError\n")
    assert run_python("bytes(2**28)", memory_mb=512).ok


def test_a_cancelled_program_leaves_no_process_descriptor_or_folder(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    me, cancelled = psutil.Process(), threading.Event()
    children, descriptors = set(me.children()), me.num_fds()
    assert run_python("import os\nfor _ in range(1100): os.mkdir('a'); os.chdir('a')").ok
    cancelled.set()
    assert not sandbox.run(sandbox.Program("while True: pass"), sandbox.Limits(300), cancelled).ok
    assert set(me.children()) <= children and me.num_fds() <= descriptors and not list(tmp_path.iterdir())


def test_a_program_ends_with_a_trainer_that_is_killed(tmp_path):
    program = """
from trainer.usercode.sandbox import run_python
run_python("import time; open('up', 'w'); time.sleep(999)", timeout_seconds=999)
"""
    with subprocess.Popen(
        [sys.executable, "-c", program], env=os.environ | {"TMPDIR": str(tmp_path)}
    ) as trainer:
        wait_until(lambda: list(tmp_path.glob("*/up")))
        (child,) = psutil.Process(trainer.pid).children()
        trainer.kill()
    wait_until(lambda: has_ended(child))
    assert has_ended(child)


def has_ended(child):
    try:
        return child.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize("name", ["../outside", "/outside", "main.py"])
def test_a_file_must_have_a_name_of_its_own_in_the_scratch_folder(name):
    with pytest.raises(ValueError, match=name):
        run_python("", files={name: ""})


@pytest.mark.parametrize(
    ("refused", "cause"),
    [
        (["landlock_create_ruleset"], "Landlock is not available (Function not implemented). It needs Linux"),
        (["landlock_restrict_self"], "Landlock was refused"),
        (["prctl", "pyseccomp.Arg(0, pyseccomp.EQ, 22)"], "seccomp was refused"),
    ],
)
def test_without_a_part_of_it_no_program_runs(tmp_path, refused, cause):
    command = [sys.executable, "-c", WITHOUT_A_CALL, *refused]
    checked, ran = subprocess.check_output(command, input=str(tmp_path / "ran"), text=True).splitlines()
    assert checked.startswith(f"InputError the sandbox cannot be set up: {cause}")
    assert ran.startswith("SandboxError") and not (tmp_path / "ran").exists()


def test_the_check_notices_a_sandbox_that_does_not_hold(unchecked, monkeypatch):
    allow_all = (0x7FFF0000 << 32 | 6).to_bytes(8, "little")  # BPF for `return SECCOMP_RET_ALLOW`
    monkeypatch.setattr(syscalls, "compiled_filter", lambda: allow_all)
    with pytest.raises(InputError, match="could change other files' permissions, make sockets, signal other"):
        sandbox.check()


def test_the_doctor_tests_it(project, unchecked, monkeypatch):
    def finding():
        findings = json.loads(rlk_here("doctor", "--json", code=1).stdout)
        return next((each["level"], each["finding"]) for each in findings if "sandbox" in each["finding"])

    def missing():
        raise RuntimeError("Unable to find libseccomp")

    assert finding() == ("ok", "the sandbox works on this machine")
    sandbox.check.cache_clear()
    monkeypatch.setattr(syscalls, "compiled_filter", missing)
    level, text = finding()
    assert level == "note" and "libseccomp2" in text


def test_the_manuals_reward_works():
    names = {}
    exec(re.search(r"```python\n(.*?)```", (ROOT / "docs/guides/code.md").read_text(), re.DOTALL)[1], names)
    programs = ["print(*sorted(input().split()))", "print(input())"]
    assert names["sorts"](programs, [[2, 1]] * 2) == [1, 0]
