"""The generation servers that run beside a job's ranks, as the launcher and the chart need to know them."""

from dataclasses import dataclass

from trainer.errors import InputError

# The variable through which the ranks learn the sockets of their node's servers, with commas between them.
SOCKETS = "RLK_VLLM_SOCKETS"


@dataclass(frozen=True)
class Servers:
    """The servers of one node: how many there are, and the GPUs of each."""

    count: int = 0
    gpus_each: int = 0

    @classmethod
    def within(cls, gpus: int, count: int | None, gpus_each: int) -> "Servers":
        """Divide a node's `gpus`, of which the ranks get the rest. By default the servers take about half."""
        if not gpus:
            return cls(count or 1)
        servers = cls(count or max(1, gpus // 2 // gpus_each), gpus_each)
        if servers.gpus >= gpus:
            raise InputError(
                f"sampling.engine: vLLM takes {servers.gpus} of a node's {gpus} GPUs, which leaves none to "
                "train on; use more GPUs, lower sampling.vllm.servers, or give a sampling.url"
            )
        return servers

    @property
    def gpus(self) -> int:
        """The number of GPUs that a node's servers take together."""
        return self.count * self.gpus_each
