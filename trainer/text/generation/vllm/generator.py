"""The vLLM engine: this rank's requests to the servers, and the weights that all ranks give them."""

import asyncio
import os
import threading
from collections.abc import Callable, Coroutine, Iterable, Sequence
from concurrent.futures import Future, wait
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import torch

from trainer.engine.method import Context, StopRequestedError
from trainer.engine.randomness import seed_for
from trainer.errors import InputError
from trainer.runs import files
from trainer.runs.directory import RunDirectory
from trainer.spec.cluster import SOCKETS, Servers
from trainer.text.config.job import TextJob
from trainer.text.data.rendering import Renderer
from trainer.text.generation.generator import MAX_GAP, Generator, Request
from trainer.text.generation.vllm import keepers, nccl
from trainer.text.generation.vllm.command import is_batch_invariant, serve_command
from trainer.text.generation.vllm.patches import PatchTransport
from trainer.text.generation.vllm.protocol import Mixture, first_scored
from trainer.text.generation.vllm.server import Probe, Server, ServerLostError, TransferError, Weights
from trainer.text.generation.vllm.weights import (
    AdapterTransport,
    Sent,
    ServedWeights,
    WeightTransport,
    WholeTransport,
    fits_an_adapter,
)
from trainer.text.memory.architecture import Architecture
from trainer.text.memory.servers import transports
from trainer.text.models.head import Distribution, Tokens
from trainer.text.models.routing import mixtures_of, route_shape
from trainer.text.models.trainable import TrainableModel
from trainer.text.types import Completion, Group, Prompt

T = TypeVar("T")

_PROBE_TOKENS = 48
_PROBE_TEXTS = (
    " The film is long, and the plot is thin, but 12 + 30 = 42 is the answer to the question." * 2,
    " If a train leaves at 9 and needs 75 minutes, it is late for a meeting that starts at 10." * 2,
)


class VllmGenerator(Generator):
    """This sends each completion to a server as a request of its own, with its own seed.

    Servers that rlk starts belong to a node, and serve its ranks. Those at a `url` serve all ranks.
    Colocated ones share the ranks' GPUs, and are awake only from `sync_weights` to `release`.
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
        self._job, self._context, self.policy, self._length = job, context, policy, length
        ranks, urls, self._is_colocated = context.ranks, job.sampling.urls, job.sampling.vllm.colocate is True
        if context.folder is None or not (urls or self._is_colocated or os.environ.get(SOCKETS)):
            raise InputError(
                "sampling.engine: vllm needs `rlk run` or `rlk submit` to start it, or a sampling.url"
            )
        run, self._keepers = RunDirectory(context.folder.absolute()), ExitStack()
        # This rank's place among those that share its servers.
        place = ranks.rank if urls else int(os.environ.get("LOCAL_RANK", ranks.rank))
        sharing = ranks.world_size if urls else int(os.environ.get("LOCAL_WORLD_SIZE", ranks.world_size))
        addresses = urls or self._sockets(place, sharing)
        first, count = ranks.rank // sharing * len(addresses), len(addresses)
        self._logs = [] if urls else [run.logs / f"vllm-{first + n}.log" for n in range(count)]
        self._mixture = _mixture_of(policy) if job.sampling.routing_replay else None
        self._servers = [
            Server(
                address,
                job.sampling.vllm,
                None if urls else self._logs[n],
                context.say,
                self._mixture,
                renderer.images,
            )
            for n, address in enumerate(addresses)
        ]
        # NCCL cannot join two processes on one GPU, so a colocated server is fed from the next one's GPUs.
        owners = [
            (n + 1) % count * sharing // count if self._is_colocated else n % sharing for n in range(count)
        ]
        self._own = [server for server, owner in zip(self._servers, owners, strict=True) if owner == place]
        most = min(_PROBE_TOKENS, (length or renderer.positions or _PROBE_TOKENS) - 1)
        opening = list(prompt[-most // 2 :])
        if images := renderer.images:
            opening = images.between("a", images.probe, "")
            most += len(opening)
            self._length = length and max(length, most + 1)
        self._probes = [
            Probe([*opening, *renderer.encode_after("", text)][:most], (), ()) for text in _PROBE_TEXTS
        ]
        self._loop, self._slots = asyncio.new_event_loop(), asyncio.Semaphore(job.sampling.max_sequences)
        threading.Thread(target=self._loop.run_forever, name="vllm", daemon=True).start()
        self._running: set[Future[Any]] = set()
        self._group_size = job.load().siblings
        self._may_stop = False  # a stop before training ends the ranks at once
        try:
            self._choose_a_transport(ServedWeights(policy, renderer.tokenizer, ranks), run.control / "vllm")
            (version,) = self._wait_for([self._servers[0].version()])
            self.release()
        except BaseException:
            self._disconnect()
            self._keepers.close()
            raise
        is_invariant = is_batch_invariant(job, policy.master.config, context.device)
        promise = "not started by rlk" if urls else "not " * (not is_invariant) + "batch-invariant"
        context.software["vllm"] = f"{ranks.gather(version)[0]}, {promise}"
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
        whole = Completion(
            begun.ids + new.ids, begun.log_probs + new.log_probs, new.stopped, routes=new.routes
        )
        return params.stop.cut(whole) if begun.ids and params.stop else whole  # one may span two rounds

    def sync_weights(self) -> None:
        """Send the policy, have every server load it, and prove that each one has."""
        if self.synced_version == self.policy.version:
            return
        with self._context.phase("sample/sync"):
            self.synced_version, transport = None, self._transport
            probes = [Probe(each.ids, self._scores(each.ids), each.scores) for each in self._probes]
            sent = transport.send()
            for server in self._servers:
                server.expect(Weights(sent, probes, MAX_GAP[self._context.dtype]))
            self._tell_the_keepers(sent)
            self._free_the_gpus()
            self._together(lambda: self._wait_for(each.get_ready() for each in self._own))
            if isinstance(transport, nccl.NcclTransport):
                self._together(transport.broadcast)
                self._free_the_gpus()
            self._together(lambda: self._wait_for(each.update() for each in self._own))
            self.synced_version, self._probes = self.policy.version, probes
            transport.keep_only(sent)

    def release(self) -> None:
        """Drop all requests. Colocated servers then sleep, once all ranks have drawn their completions."""
        self._drop_requests()
        if self._is_colocated:
            self.synced_version = None
            self._context.ranks.gather(None)
            self._wait_for(each.sleep() for each in self._own)
            self._context.ranks.gather(None)

    def close(self) -> None:
        """Drop all requests, stop the servers that rlk has started, and remove their weights."""
        self._disconnect()
        for server in self._own if self._logs else ():
            keepers.command_file(server.address).unlink(missing_ok=True)
        self._transport.keep_only(None)
        self._keepers.close()

    def _sockets(self, place: int, sharing: int) -> list[str]:
        """Return the sockets of this node's servers. Its first rank starts the keepers of colocated ones."""
        if not self._is_colocated:
            return os.environ[SOCKETS].split(",")
        ranks, count, variables = self._context.ranks, self._job.sampling.vllm.servers, dict[str, str]()
        gpus, count = sharing * (self._context.device.type == "cuda"), 1 if count == "auto" else count
        if place == 0:
            started = keepers.local_servers(Servers(count, gpus // count, True), keepers.gpu_names(gpus))
            variables = self._keepers.enter_context(started)
        return ranks.gather(variables)[ranks.rank - place][SOCKETS].split(",")

    def _choose_a_transport(self, weights: ServedWeights, root: Path) -> None:
        """Take the first of the job's transports by which the first update reaches every server."""
        context, size = self._context, self._job.sampling.vllm.gpus
        gpus = (1 if size == "auto" else size) * (context.device.type == "cuda")
        servers = Servers(len(self._logs), gpus, self._is_colocated)
        names = transports(self._job, servers, adapts=fits_an_adapter(self.policy))
        for name, following in zip(names, [*names[1:], None], strict=True):
            try:
                self._use(name, weights, root, gpus)
                self.sync_weights()
                break
            except TransferError as error:
                if following is None:
                    raise
                context.fall_back(f"falling back to sampling.vllm.weights={following}: {error}")
                self._transport.keep_only(None)
        if self._is_colocated or name == "nccl":
            for server in self._servers:
                server.comes_back = False
            assert self._servers[0].weights
            self._tell_the_keepers(self._servers[0].weights.sent)

    def _use(self, name: str, weights: ServedWeights, root: Path, gpus: int) -> None:
        """Make a transport, and the command of the servers that take weights from it."""
        context, config = self._context, self.policy.export_stream.model.config
        kinds: dict[str, Callable[[ServedWeights, Path], WeightTransport]] = {
            "adapter": partial(AdapterTransport, with_base=bool(self._logs)),
            "nccl": nccl.NcclTransport,
            "patches": PatchTransport,
            "whole": WholeTransport,
        }
        self._transport = transport = kinds[name](weights, root)
        options = {"adapts": name == "adapter", "routes": bool(self._mixture)}
        self._command = serve_command(
            self._job, config, context.device, context.dtype, self._length, **options
        )
        self._command["arguments"][:0] = transport.arguments
        # A keeper starts its server anew when this changes, since one may be left in the middle of an update.
        self._command["of"] = transport.folder.name
        if isinstance(transport, nccl.NcclTransport):
            self._together(partial(self._link, transport, gpus))

    def _link(self, transport: nccl.NcclTransport, gpus: int) -> None:
        def post(server: Server, route: str, body: Any) -> Future[None]:
            return self._submit(server.transfer(route, body))

        context, is_a_sidecar = self._context, "RLK_POD_RUN" in os.environ and not self._is_colocated
        for server in self._own:
            shared_folder = Path(server.address).parent if is_a_sidecar else None
            self._command["environment"] |= nccl.server_environment(shared_folder)
            transport.links += [
                nccl.Link(partial(post, server), gpus, context.device, context.ranks.on_progress)
            ]

    def _tell_the_keepers(self, sent: Sent) -> None:
        """Say what the keepers of this rank's servers are to start, now or once a server has died."""
        for server, log in zip(self._servers, self._logs, strict=False):
            if server in self._own:
                own = {"model": str(sent.model), "log": str(log), "restarts": server.comes_back}
                files.write_json(keepers.command_file(server.address), self._command | own, durable=False)

    def _free_the_gpus(self) -> None:
        """Give colocated servers the memory that any rank's allocator holds in reserve."""
        if self._is_colocated and self._context.device.type == "cuda":
            torch.cuda.synchronize()
            torch.cuda.empty_cache()
            self._context.ranks.gather(None)

    def _together(self, work: Callable[[], object]) -> None:
        """Do this rank's part of a transfer. If any rank's part fails, or a stop comes, all ranks raise."""
        try:
            work()
            cause = None
        except TransferError as error:
            cause = str(error)
        causes, stops = zip(*self._context.ranks.gather((cause, self._is_stopping())), strict=True)
        if any(stops):
            raise StopRequestedError
        if cause := next(filter(None, causes), None):
            raise (TransferError if self._servers[0].comes_back else ServerLostError)(cause)

    def _disconnect(self) -> None:
        self._drop_requests()
        self._may_stop = False
        self._wait_for(each.close() for each in self._servers)
        self._loop.call_soon_threadsafe(self._loop.stop)

    def _drop_requests(self) -> None:
        for each in list(self._running):
            each.cancel()

    @torch.no_grad()
    def _scores(self, ids: Sequence[int]) -> list[float]:
        first = first_scored(ids)
        groups = [Group(Prompt(ids[:first]), [list(ids[first:])])]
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


def _mixture_of(policy: TrainableModel) -> Mixture | None:
    """Return the sizes of the policy's routes, if it is a mixture of experts that can follow them."""
    config = policy.master.config
    shape, model = route_shape(config), Architecture.of(config.to_dict())
    return Mixture(*shape, model.experts) if shape and model and mixtures_of(policy.master) else None
