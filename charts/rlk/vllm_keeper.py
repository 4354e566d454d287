"""Keep one `vllm serve` running on a Unix socket: `vllm_keeper.py SOCKET [--until-eof]`.

The trainer says what to serve in SOCKET.json, once it has written the weights. A server that exits is started
again, unless `restarts` is false there. This runs in vLLM's own image, so it uses the standard library alone.
"""

import contextlib
import json
import os
import shlex
import signal
import subprocess
import sys
import threading
from pathlib import Path

POLL_SECONDS = 0.2
PAUSE_SECONDS = 1  # after an exit


def asked(socket: str) -> dict | None:
    try:
        return json.loads(Path(f"{socket}.json").read_text())
    except (OSError, ValueError):
        return None


def needs_another_server(now: dict | None, before: dict) -> bool:
    changeable = {"model": None, "restarts": None}
    return now is None or now | changeable != before | changeable


def say(log: str, line: bytes) -> None:
    """Write a line for `kubectl logs`, and into the run directory."""
    with contextlib.suppress(OSError):
        os.write(1, line)
    with contextlib.suppress(OSError), Path(log).open("ab") as file:
        file.write(line)


def serve(socket: str, wanted: dict, ending: threading.Event) -> None:
    """Run one server until it exits, is no longer the one that is asked for, or the keeper ends."""
    Path(socket).unlink(missing_ok=True)
    program, log = shlex.split(os.environ.get("RLK_VLLM", "vllm")), wanted["log"]
    command = [*program, "serve", wanted["model"], *wanted["arguments"], "--uds", socket]
    say(log, f"rlk: starting {shlex.join(command)}\n".encode())
    try:
        server = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env=wanted["environment"] | dict(os.environ),
            start_new_session=True,  # so that its engine and workers can be ended with it
        )
    except OSError as error:
        return say(log, f"OSError: {error}\nrlk: vllm serve exited at once\n".encode())
    copying = threading.Thread(target=lambda: [say(log, line) for line in server.stdout], daemon=True)
    copying.start()
    while server.poll() is None and not ending.wait(POLL_SECONDS):
        if needs_another_server(asked(socket), wanted):
            break
    code = server.poll()
    with contextlib.suppress(ProcessLookupError):
        os.killpg(server.pid, signal.SIGKILL)
    server.wait()
    copying.join(1)
    if code is not None:
        say(log, f"rlk: vllm serve exited with the code {code}\n".encode())


def main() -> None:
    socket, ending = sys.argv[1], threading.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: ending.set())
    if "--until-eof" in sys.argv:  # the pipe closes however the supervisor ends
        threading.Thread(target=lambda: (os.read(0, 1), ending.set()), daemon=True).start()
    while not ending.wait(POLL_SECONDS):
        if (wanted := asked(socket)) and wanted.get("restarts", True):
            serve(socket, wanted, ending)
            ending.wait(PAUSE_SECONDS)


if __name__ == "__main__":
    main()
