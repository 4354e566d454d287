"""The vLLM engine: this rank's requests to the servers, and the weights that all ranks give them."""

import asyncio
import os
import shutil
import threading
import uuid
from collections.abc import Callable, Coroutine, Iterable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import torch

from trainer.engine.checkpoint.folders import write_atomically
from trainer.engine.method import Context, StopRequestedError
from trainer.errors import InputError
from trainer.runs import files
from trainer.runs.directory import RunDirectory
from trainer.spec.cluster import SOCKETS
from trainer.text.config.job import TextJob
from trainer.text.data.rendering import Renderer
from trainer.text.generation.generator import Generator, Request, RequestOutput, SamplingParams
from trainer.text.generation.selection import MAX_GAP
from trainer.text.generation.turns import Turn
from trainer.text.generation.vllm import weights
from trainer.text.generation.vllm.command import command_file, is_batch_invariant, serve_command
from trainer.text.generation.vllm.server import Probe, Server, Weights
from trainer.text.models.distribution import Distribution
from trainer.text.models.trainable import TrainableModel
from trainer.text.types import Completion, Group

T = TypeVar("T")

_POLL_SECONDS = 0.05
_PROBE_TOKENS = 48
_PROBE_TEXTS = (
    " The film is long, and the plot is thin, but 12 + 30 = 42 is the answer to the question." * 2,
    " If a train leaves at 9 and needs 75 minutes, it is late for a meeting that starts at 10." * 2,
)


class VllmGenerator(Generator):
    """This sends each completion to a server as a request of its own, with its own seed.

    Servers that rlk starts belong to a node, and serve its ranks. Those at a `url` serve all ranks.
    """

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
        self._context, self.policy, self._tokenizer = context, policy, renderer.tokenizer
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
        self._own, self._place = range(place, len(self._servers), sharing), place
        self._adapts = job.sampling.vllm.weights == "auto" and weights.fits_an_adapter(policy)
        self._root, self._base = run.control / "vllm", list[Path]()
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
        self._pending: dict[Future[Completion], tuple[Request, int]] = {}
        self._running: set[Future[Any]] = set()
        self._sent = 0
        self.synced_version: int | None = None
        # Called before the weights change, so that what is sampled in the background can finish first.
        self.before_sync: Callable[[], None] = lambda: None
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

    def add_request(self, request: Request) -> None:
        self._sent += 1  # a group goes to one server, which computes its prompt once
        for index, seed in enumerate(request.seeds):
            self._pending[self.start(request.prompt, seed, request.params, self._sent)] = request, index

    def start(
        self, prompt: Sequence[int], seed: int, params: SamplingParams, turn: int
    ) -> Future[Completion]:
        """Begin one completion. Requests with the same `turn` go to the same server."""

        async def complete() -> Completion:
            async with self._slots:
                return await self._servers[(self._place + turn) % len(self._servers)].complete(
                    prompt, seed, params
                )

        return self._submit(complete())

    def step(self, should_stop: Callable[[], bool] = lambda: False) -> list[RequestOutput]:
        done = wait(self._pending, _POLL_SECONDS, FIRST_COMPLETED).done
        return [RequestOutput(*self._pending.pop(each), each.result()) for each in done]

    def sync_weights(self) -> None:
        """Write the policy to the volume, have every server load it, and prove that each one has."""
        self.before_sync()
        if self.synced_version == self.policy.version:
            return
        with self._context.phase("sample/sync"):
            self.synced_version, ranks = None, self._context.ranks
            if self._adapts and self._logs and not self._base:
                self._base = [self._write(lambda folder: self._write_whole(folder, with_adapters=False))]
            folder = self._write(self._write_adapter if self._adapts else self._write_whole)
            probes = [Probe(each.ids, self._scores(each.ids), each.scores) for each in self._probes]
            new = Weights(folder, self._adapts, probes, MAX_GAP[self._context.dtype])
            for n in self._own if self._logs else ():  # a server that dies starts again on these weights
                model = {"model": str([*self._base, folder][0]), "log": str(self._logs[n])}
                files.write_json(command_file(self._servers[n].address), self._command | model, durable=False)
            self._wait_for(each.update(new, loads=n in self._own) for n, each in enumerate(self._servers))
            if ranks.any(self._is_stopping()):
                raise StopRequestedError
            self.synced_version, self._probes = self.policy.version, probes
            for old in set(self._root.iterdir()) - {folder, *self._base} if ranks.is_main else ():
                shutil.rmtree(old, ignore_errors=True)

    def release(self) -> None:
        self._pending.clear()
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
        if self._context.ranks.is_main:
            shutil.rmtree(self._root, ignore_errors=True)

    @torch.no_grad()
    def _scores(self, ids: Sequence[int]) -> list[float]:
        return Distribution(stop_ids=()).score(self.policy, [Group([ids[0]], [list(ids[1:])])])[0].tolist()

    def _write(self, fill: Callable[[Path | None], None]) -> Path:
        """Have rank 0 fill a new folder with the others' help. No name recurs, so no cache can be stale."""
        ranks = self._context.ranks
        folder = self._root / ranks.gather(uuid.uuid4().hex[:12])[0]
        if ranks.is_main:
            write_atomically(folder, fill)
        else:
            fill(None)
        ranks.gather(None)
        return folder

    def _write_adapter(self, folder: Path | None) -> None:
        weights.write_adapter(self.policy, folder)

    def _write_whole(self, folder: Path | None, *, with_adapters: bool = True) -> None:
        weights.write_whole(self.policy, self._tokenizer, folder, with_adapters=with_adapters)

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


class ServerTurns:
    """This decodes the turns of rollouts that come and go at any time, as `TurnDecoder` does, by a server."""

    def __init__(self, generator: VllmGenerator, params: SamplingParams) -> None:
        self._generator, self._params, self._pending = generator, params, dict[Future[Completion], int]()

    @property
    def is_idle(self) -> bool:
        """Whether there is no turn to decode."""
        return not self._pending

    def add(self, turn: Turn) -> None:
        """Send a turn to the server that has its rollout's earlier turns in its cache."""
        params = replace(self._params, max_new_tokens=turn.max_new_tokens)
        self._pending[self._generator.start(turn.context, turn.seed, params, turn.number)] = turn.number

    def step(self) -> list[tuple[int, Completion]]:
        """Wait for a moment, and return the turns that have ended, each with its rollout's number."""
        done = wait(self._pending, _POLL_SECONDS, FIRST_COMPLETED).done
        return [(self._pending.pop(each), each.result()) for each in done]

    def finish(self, number: int) -> None:
        """Do nothing, since the server's cache forgets a rollout by itself."""
