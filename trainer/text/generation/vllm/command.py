"""The command line and the variables with which rlk starts `vllm serve`."""

import json
from typing import Any

import torch

from trainer.text.config.job import TextJob
from trainer.text.memory.architecture import Architecture

_LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)  # those that vLLM has room for


def is_batch_invariant(job: TextJob, config: Any, device: torch.device) -> bool:
    """Say whether the servers are asked for kernels whose bits do not depend on what else they decode."""
    asked, model = job.sampling.vllm.batch_invariant, Architecture.of(config.to_dict())
    if asked == "auto":  # vLLM has no such kernels for recurrent layers, and would refuse to start
        asked = job.train.deterministic and not (model and model.is_recurrent)
    return asked and device.type == "cuda"


def serve_command(
    job: TextJob,
    config: Any,
    device: torch.device,
    dtype: torch.dtype,
    length: int | None,
    *,
    adapts: bool,
    routes: bool = False,
) -> dict[str, Any]:
    """Return the `arguments` of `vllm serve` but for the model, and its further `environment`.

    `config` is the model's, and `length` is the longest sequence, or None for as long as fits. With `routes`,
    each answer says which experts the model chose.
    """
    settings = job.sampling.vllm
    arguments = [
        "--served-model-name=policy",
        f"--dtype={str(dtype).removeprefix('torch.')}",
        f"--max-model-len={length or 'auto'}",
        f"--tensor-parallel-size={1 if settings.gpus == 'auto' else settings.gpus}",
        "--logprobs-mode=processed_logprobs",
        "--generation-config=vllm",
        "--disable-uvicorn-access-log",
        *["--trust-remote-code"] * job.model.trust_remote_code,
        # The served folder has the job's tokenizer, but no processor of images or sound.
        *["--language-model-only"] * (config.get_text_config() is not config),
        *["--enable-return-routed-experts", "--enable-prefix-caching"] * routes,  # the first needs the second
        *["--enable-sleep-mode"] * (settings.colocate is True and device.type == "cuda"),
    ]
    environment = {
        "VLLM_SERVER_DEV_MODE": "1",
        "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1",
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_MAX_STOP_STRINGS": "65536",  # or else 4
        "VLLM_DISABLE_COMPILE_CACHE": "1",  # its key has the served folder's name, which never recurs
        "HF_HUB_OFFLINE": "1",
        "VLLM_HOST_IP": "127.0.0.1",  # its processes meet on loopback
        "GLOO_SOCKET_IFNAME": "lo",
    }
    if adapts and job.model.lora:
        rank = next((each for each in _LORA_RANKS if each >= job.model.lora.r), job.model.lora.r)
        arguments += ["--enable-lora", f"--max-lora-rank={rank}"]
    if job.model.config:
        arguments += [f"--hf-overrides={json.dumps(job.model.config)}"]
    if is_batch_invariant(job, config, device):
        environment["VLLM_BATCH_INVARIANT"] = "1"
    if device.type == "cpu":  # where it shares the cores and the memory with the ranks
        arguments += ["--enforce-eager"]
        environment |= {"VLLM_CPU_KVCACHE_SPACE": "1", "VLLM_CPU_OMP_THREADS_BIND": "nobind"}
    return {"arguments": [*arguments, *settings.args], "environment": environment}
