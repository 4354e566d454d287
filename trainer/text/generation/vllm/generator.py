"""The vLLM engine: this rank's requests to the servers, and the weights that all ranks give them."""

import asyncio
import json
import os
import threading
from collections.abc import Coroutine, Iterable, Sequence
from concurrent.futures import Future, wait
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import torch

from trainer.engine.method import Context, StopRequestedError
from trainer.engine.randomness import seed_for
from trainer.errors import InputError
from trainer.runs import files
from trainer.runs.directory import RunDirectory
from trainer.spec.cluster import SOCKETS
from trainer.text.config.job import TextJob
from trainer.text.data.rendering import Renderer
from trainer.text.generation.generator import MAX_GAP, Generator, Request
from trainer.text.generation.vllm import weights
from trainer.text.generation.vllm.server import Probe, Server, Weights
from trainer.text.memory.architecture import Architecture
from trainer.text.models.head import Distribution, Tokens
from trainer.text.models.trainable import TrainableModel
from trainer.text.types import Completion, Group, Prompt

T = TypeVar("T")

_PROBE_TOKENS = 48
_PROBE_TEXTS = (
    " The film is long, and the plot is thin, but 12 + 30 = 42 is the answer to the question." * 2,
    " If a train leaves at 9 and needs 75 minutes, it is late for a meeting that starts at 10." * 2,
)
_LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)  # those that vLLM has room for


class VllmGenerator(Generator):
    """This sends each completion to a server as a request of its own, with its own seed.

    Servers that rlk starts belong to a node, and serve its ranks. Those at a `url` serve all ranks.
    """

    is_remote = True

    def __init__(
        self,
        job: TextJob,
        context: Context,
        policy: TrainableModel,
        renderer: Renderer,
        prompt: Sequence[int],
        length: int | None,
    ) -> None:
        """`prompt` opens the text by which updates are proved, and `length` is the longest sequence."""
        sockets, urls = list(filter(None, os.environ.get(SOCKETS, "").split(","))), job.sampling.urls
        if context.folder is None or not (urls or sockets):
            raise InputError(
                "sampling.engine: vllm needs `rlk run` or `rlk submit` to start it, or a sampling.url"
            )
        self._context, self.policy = context, policy
        run, ranks = RunDirectory(context.folder.absolute()), context.ranks
        # This rank's place among those that share its servers, and the number of the first of these.
        place = ranks.rank if urls else int(os.environ.get("LOCAL_RANK", ranks.rank))
        sharing = ranks.world_size if urls else int(os.environ.get("LOCAL_WORLD_SIZE", ranks.world_size))
        first = ranks.rank // sharing * len(sockets)
        self._logs = [] if urls else [run.logs / f"vllm-{first + n}.log" for n in range(len(sockets))]
        self._servers = [
            Server(address, job.sampling.vllm, None if urls else self._logs[n], context.say)
            for n, address in enumerate(urls or sockets)
        ]
        self._own = range(place, len(self._servers), sharing)
        self._adapts = job.sampling.vllm.weights == "auto" and weights.fits_an_adapter(policy)
        self._transport: weights.WeightTransport = weights.FileTransport(
            run.control / "vllm", ranks, policy, renderer.tokenizer, adapts=self._adapts, with_base=not urls
        )
        config = policy.master.config
        self._command = serve_command(job, config, context.device, context.dtype, length, adapts=self._adapts)
        # A keeper starts its server anew when the command changes, as it does for another stage's model.
        self._command["of"] = job.model.model_dump(mode="json")
        most = min(_PROBE_TOKENS, (length or renderer.positions or _PROBE_TOKENS) - 1)
        self._probes = [
            Probe([*prompt[-most // 2 :], *renderer.encode_after("", text)][:most], (), ())
            for text in _PROBE_TEXTS
        ]
        self._loop, self._slots = asyncio.new_event_loop(), asyncio.Semaphore(job.sampling.max_sequences)
        threading.Thread(target=self._loop.run_forever, name="vllm", daemon=True).start()
        self._running: set[Future[Any]] = set()
        self._group_size = job.load().siblings
        self._may_stop = False  # a stop before training ends the ranks at once
        self.sync_weights()
        (version,) = self._wait_for([self._servers[0].version()])
        promise = (
            "not started by rlk"
            if urls
            else "batch-invariant"
            if is_batch_invariant(job, config, context.device)
            else None
        )
        context.software["vllm"] = f"{ranks.gather(version)[0]}, {promise or 'not batch-invariant'}"
        self._may_stop = True

    async def generate(self, request: Request) -> Completion:
        # A group goes to one server, which computes its prompt once and has its earlier turns in its cache.
        server = self._servers[request.number // self._group_size % len(self._servers)]
        begun, seed, params = request.begun, request.seed, request.params
        # A server counts its noise and its limits from the end of what it is sent.
        seed, most = (
            seed_for(seed, len(begun.ids)) if begun.ids else seed,
            params.max_new_tokens - len(begun.ids),
        )
        least = min(most, max(0, params.processor.min_new_tokens - len(begun.ids)))
        rest = replace(params, max_new_tokens=most, processor=replace(params.processor, min_new_tokens=least))

        async def complete() -> Completion:
            async with self._slots:
                return await server.complete(request.prompt.then(begun.ids).ids, seed, rest)

        new = await asyncio.wrap_future(self._submit(complete()))
        whole = Completion(begun.ids + new.ids, begun.log_probs + new.log_probs, new.stopped)
        return params.stop.cut(whole) if begun.ids and params.stop else whole  # one may span two rounds

    def sync_weights(self) -> None:
        """Send the policy, have every server load it, and prove that each one has."""
        if self.synced_version == self.policy.version:
            return
        with self._context.phase("sample/sync"):
            self.synced_version, ranks = None, self._context.ranks
            named_tensors = weights.named_tensors(self.policy, adapts=self._adapts)
            sent = self._transport.send(named_tensors, self.policy.version)
            probes = [Probe(each.ids, self._scores(each.ids), each.scores) for each in self._probes]
            new = Weights(sent, probes, MAX_GAP[self._context.dtype])
            for n in self._own if self._logs else ():  # a server that dies starts again on these weights
                model = {"model": str(sent.model), "log": str(self._logs[n])}
                files.write_json(command_file(self._servers[n].address), self._command | model, durable=False)
            self._wait_for(each.update(new, loads=n in self._own) for n, each in enumerate(self._servers))
            if ranks.any(self._is_stopping()):
                raise StopRequestedError
            self.synced_version, self._probes = self.policy.version, probes
            self._transport.keep_only(sent)

    def release(self) -> None:
        for each in list(self._running):
            each.cancel()

    def close(self) -> None:
        """Drop all requests, stop the servers that rlk has started, and remove their weights."""
        self.release()
        self._may_stop = False
        self._wait_for(each.close() for each in self._servers)
        self._loop.call_soon_threadsafe(self._loop.stop)
        for n in self._own if self._logs else ():
            command_file(self._servers[n].address).unlink(missing_ok=True)
        self._transport.keep_only(None)

    @torch.no_grad()
    def _scores(self, ids: Sequence[int]) -> list[float]:
        groups = [Group(Prompt([ids[0]]), [list(ids[1:])])]
        output, tokens = self.policy.predict(groups), Tokens.of(groups, self.policy.device)
        return Distribution(stop_ids=()).logprobs(output, tokens).full.tolist()

    def _is_stopping(self) -> bool:
        return self._may_stop and self._context.stop_requested()

    def _submit(self, work: Coroutine[Any, Any, T]) -> Future[T]:
        future = asyncio.run_coroutine_threadsafe(work, self._loop)
        self._running.add(future)
        future.add_done_callback(self._running.discard)
        return future

    def _wait_for(self, work: Iterable[Coroutine[Any, Any, T]]) -> list[T]:
        """Run some coroutines together. Each has a time limit of its own, so waiting counts as progress."""
        futures = [self._submit(each) for each in work]
        while wait(futures, 1).not_done:
            if self._is_stopping():  # a server may take longer to come back than a stop allows
                return []
            self._context.ranks.on_progress()
        return [each.result() for each in futures]


def is_batch_invariant(job: TextJob, config: Any, device: torch.device) -> bool:
    """Say whether the servers are asked for kernels whose bits do not depend on what else they decode."""
    asked, model = job.sampling.vllm.batch_invariant, Architecture.of(config.to_dict())
    if asked == "auto":  # vLLM has no such kernels for recurrent layers, and would refuse to start
        asked = job.train.deterministic and not (model and model.is_recurrent)
    return asked and device.type == "cuda"


def serve_command(
    job: TextJob, config: Any, device: torch.device, dtype: torch.dtype, length: int | None, *, adapts: bool
) -> dict[str, Any]:
    """Return the `arguments` of `vllm serve` but for the model, and its further `environment`.

    `config` is the model's, and `length` is the longest sequence, or None for as long as fits.
    """
    arguments = [
        "--served-model-name=policy",
        f"--dtype={str(dtype).removeprefix('torch.')}",
        f"--max-model-len={length or 'auto'}",
        f"--tensor-parallel-size={job.sampling.vllm.gpus}",
        "--logprobs-mode=processed_logprobs",
        "--generation-config=vllm",
        "--disable-uvicorn-access-log",
        *["--trust-remote-code"] * job.model.trust_remote_code,
        # The served folder has the job's tokenizer, but no processor of images or sound.
        *["--language-model-only"] * (config.get_text_config() is not config),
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
    return {"arguments": [*arguments, *job.sampling.vllm.args], "environment": environment}


def command_file(socket: str) -> Path:
    """Return the file that the keeper of the server at a socket watches."""
    return Path(f"{socket}.json")
