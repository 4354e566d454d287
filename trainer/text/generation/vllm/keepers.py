"""Start the keepers of a node's vLLM servers as children of this process."""

import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

from trainer.assets import CHART
from trainer.errors import InputError
from trainer.spec.cluster import SERVER_GPUS, SOCKETS, Servers
from trainer.text.memory.servers import missing_program

# A server has a process group and allocators of its own, which must not take a rank's settings for theirs.
_OF_A_RANK = re.compile(
    r"(LOCAL_|GROUP_|ROLE_)?(RANK|WORLD_SIZE)|ROLE_NAME|MASTER_(ADDR|PORT)|TORCH_?ELASTIC_.*"
    r"|PYTORCH_(CUDA_)?ALLOC_CONF|MALLOC_.*|NCCL_DEBUG_FILE"
)


def gpu_names(count: int) -> list[str]:
    """Return the names that CUDA_VISIBLE_DEVICES has for this process's first GPUs."""
    return os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(count)))).split(",")[:count]


def command_file(socket: str) -> Path:
    """Return the file that the keeper of the server at a socket watches."""
    return Path(f"{socket}.json")


@contextmanager
def local_servers(servers: Servers, gpus: Sequence[str]) -> Iterator[dict[str, str]]:
    """Start a keeper for each server, on the last of the `gpus`, and yield the variables that the ranks need.

    The sockets lie in a folder that only this user may enter, since a server's control routes take no login.
    """
    if not servers.count:
        yield {}
        return
    if program := missing_program():
        raise InputError(
            f"sampling.engine: there is no command '{program}'. Install vLLM in an environment of its own, "
            "and put it on PATH or name it in RLK_VLLM; or give the sampling.url of a running server"
        )
    inherited = {name: value for name, value in os.environ.items() if not _OF_A_RANK.fullmatch(name)}
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="rlk-")))
        sockets = [str(folder / f"vllm-{n}.sock") for n in range(servers.count)]
        taken = gpus[-servers.count * servers.gpus_each :]
        for number, socket in enumerate(sockets):
            own = ",".join(taken[number * servers.gpus_each :][: servers.gpus_each])
            keeper = subprocess.Popen(
                [sys.executable, "-I", str(CHART / "vllm_keeper.py"), socket, "--until-eof"],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                env=inherited | {"CUDA_VISIBLE_DEVICES": own},
                start_new_session=True,
            )
            stack.enter_context(keeper)  # which closes the pipe, and waits
        yield {SERVER_GPUS: str(servers.gpus_each), SOCKETS: ",".join(sockets)}
