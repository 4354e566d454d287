"""The operations that the CLI runs on the volume. This source is sent to a pod's Python on standard input.

It uses the standard library alone, so it works whichever rlk the image holds.
"""

import hashlib
import json
import os
import queue
import shutil
import subprocess
import sys
import tarfile
import tempfile
import threading
import uuid
from pathlib import Path


def exists(path: Path) -> None:
    """Print "yes" if the path exists, and otherwise "no"."""
    print("yes" if path.exists() else "no", end="")


def read(path: Path) -> None:
    """Write a file to standard output, or nothing if there is no such file."""
    if path.is_file():
        with path.open("rb") as file:
            shutil.copyfileobj(file, sys.stdout.buffer)


def remove(path: Path) -> None:
    """Remove a folder and all that it holds, if it exists."""
    if path.exists():
        shutil.rmtree(path)


def probe(path: Path) -> None:
    """Print the first thing that a run needs and the volume cannot do, or nothing."""
    path = path if path.is_dir() else path.parent
    folder, moved = (path / f".{uuid.uuid4().hex}.partial" for _ in range(2))
    action = "write"
    try:
        folder.mkdir()
        (folder / "file").write_text("a")
        action = "append to a file"
        with (folder / "file").open("a") as file:
            file.write("b")
        action = "rename a folder"
        folder.rename(moved)
        action = "keep a folder's time"
        os.utime(moved, (1e9, 1e9))
        if moved.stat().st_mtime != 1e9:
            print(action, end="")
    except OSError as error:
        print(f"{action} ({error.strerror})", end="")
    finally:
        for each in (folder, moved):
            shutil.rmtree(each, ignore_errors=True)


def receive(path: Path, count: str) -> None:
    """Unpack `count` files from a tar stream on standard input. The folder appears only when complete."""
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with tarfile.open(fileobj=sys.stdin.buffer, mode="r|") as archive:
            for _ in range(int(count)):
                member = archive.next()
                source = archive.extractfile(member) if member else None
                if member is None or source is None:
                    raise EOFError("the upload ended early")
                (partial / member.name).parent.mkdir(parents=True, exist_ok=True)
                with (partial / member.name).open("wb") as file:
                    shutil.copyfileobj(source, file)
        if not path.exists():
            partial.rename(path)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _files(path: Path, skipped: tuple[str, ...]) -> list[Path]:
    entries = [entry for entry in path.rglob("*") if entry.is_file() and not entry.is_symlink()]
    hidden = {*skipped, *(entry.name for entry in path.rglob(".*.partial"))}
    return sorted(entry for entry in entries if not hidden & set(entry.relative_to(path).parts))


def size(path: Path, *skipped: str) -> None:
    """Print the number of bytes in the files that `send` would send."""
    print(sum(file.stat().st_size for file in _files(path, skipped)), end="")


def send(path: Path, *skipped: str) -> None:
    """Write to standard output what the receiver lacks of a folder, without the entries named in `skipped`.

    A key stands for one version of one file. A line of JSON on standard input says how many bytes the
    receiver has of each key. Each file goes out as a line of JSON with its name, its key and the number of
    bytes that follow.
    """
    received, out = json.loads(sys.stdin.buffer.readline()), sys.stdout.buffer
    for file in _files(path, skipped):
        try:
            source = file.open("rb")
        except FileNotFoundError:  # a run that is training has removed an old checkpoint
            continue
        with source:
            name, stat = str(file.relative_to(path)), os.fstat(source.fileno())
            key = hashlib.sha256(json.dumps([name, stat.st_size, stat.st_mtime_ns]).encode()).hexdigest()
            left = stat.st_size - source.seek(received.get(key, 0))
            out.write(json.dumps([name, key, left]).encode() + b"\n")
            while left:
                if not (chunk := source.read(min(left, 2**20))):
                    raise EOFError(f"{name} was cut short while it was being sent")
                out.write(chunk)
                left -= len(chunk)


def rlk(path: Path) -> None:
    """Run rlk for the run in `path`, with the arguments and the input that a line of JSON gives.

    Each line that it prints goes out as JSON, with its stream's name. So does a sign of life while it is
    silent, since a load balancer closes an idle connection.
    """
    arguments, typed = json.loads(sys.stdin.buffer.readline())
    paths = os.pathsep.join(filter(None, [str(path / "packages"), os.environ.get("PYTHONPATH")]))
    with tempfile.TemporaryFile() as given:
        given.write(typed.encode())
        given.seek(0)
        process = subprocess.Popen(
            [sys.executable, "-m", "trainer.cli", *arguments],
            stdin=given,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            env=os.environ | {"PYTHONPATH": paths},
        )
    lines: queue.SimpleQueue[tuple[str, str] | None] = queue.SimpleQueue()

    def pass_on(name: str) -> None:
        for line in getattr(process, name):
            lines.put((name, line.decode(errors="replace").removesuffix("\n")))
        lines.put(None)

    for name in ("stdout", "stderr"):
        threading.Thread(target=pass_on, args=(name,), daemon=True).start()
    open_streams = 2
    while open_streams:
        try:
            message = lines.get(timeout=20)
        except queue.Empty:
            message = ("alive", "")
        if message:
            print(json.dumps(message), flush=True)
        else:
            open_streams -= 1
    print(json.dumps(["exit", process.wait()]), flush=True)


if __name__ == "__main__":
    globals()[sys.argv[1]](Path(sys.argv[2]), *sys.argv[3:])
