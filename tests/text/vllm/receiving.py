"""Give recorded requests to the receiving code of the vLLM that rlk is written for: `receiving.py FILE`.

That release has no CPU build. So this runs its Python source in the environment of an older one, with a flat
table of tensors in place of a model, and writes what the table holds after each update.
"""

import math
import pickle
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch
import vllm
from fastapi import FastAPI
from fastapi.testclient import TestClient
from safetensors.torch import load_file
from vllm.distributed.weight_transfer import nccl_engine, sparse_disk_engine
from vllm.entrypoints.openai.completion.protocol import CompletionRequest
from vllm.entrypoints.rl.online.api_router import router as transfer_routes
from vllm.entrypoints.serve.dev.cache.api_router import router as cache_routes
from vllm.entrypoints.serve.dev.sleep.api_router import router as sleep_routes
from vllm.model_executor import model_loader
from vllm.model_executor.model_loader import reload

CPU = torch.device("cpu")


class Table(dict):
    def load_weights(self, tensors):
        self.update({name: each.clone() for name, each in tensors})

    __hash__ = object.__hash__


def halves(shape):
    """Return the boxes in which a worker holds a tensor: two, so that each index must find its own."""
    rest, middle = [(0, size) for size in shape[1:]], shape[0] // 2
    return [((0, middle), *rest), ((middle, shape[0]), *rest)] if middle else [((0, 1), *rest)]


def patched(base, updates):
    """Yield the table after each update of the backend `sparse_disk`."""
    stored = {
        name: each for file in Path(base).glob("*.safetensors") for name, each in load_file(file).items()
    }
    table = Table({name: torch.zeros_like(each) for name, each in stored.items()})
    plan = SimpleNamespace(
        get_boxes=lambda name: halves(table[name].shape),
        get_dest=lambda name: [(box, table[name][slice(*box[0])]) for box in halves(table[name].shape)],
        entries={name: SimpleNamespace(writes=()) for name in table},
    )
    loader = mock.create_autospec(model_loader.default_loader.DefaultModelLoader, instance=True)
    loader.get_all_weights = lambda *_: stored.items()
    engine = sparse_disk_engine.SparseDiskWeightTransferEngine(None, mock.Mock(), CPU, table)
    with (
        mock.patch.object(model_loader, "get_model_loader", lambda _: loader),
        mock.patch.object(model_loader.default_loader, "DefaultModelLoader", type(loader)),
        mock.patch.multiple(reload, check_plannable=mock.DEFAULT, plan_loads=lambda *_: plan),
        mock.patch("vllm.v1.kv_offload.cpu.platforms.factory.get_device_runtime"),
    ):
        yield from replayed(engine, updates, table)


def broadcast(contents, updates):
    """Yield the table after each update of the backend `nccl`, whose broadcasts bring the `contents`."""

    def receive(tensor, src, stream):
        count, kind, content = next(contents)
        assert (src, count, kind) == (0, math.prod(tensor.shape), type_of(tensor.dtype))
        tensor.view(-1).copy_(torch.frombuffer(bytearray(content), dtype=tensor.dtype))

    from vllm.distributed.device_communicators.pynccl_wrapper import ncclDataTypeEnum

    table, type_of = Table(), ncclDataTypeEnum.from_torch
    engine = nccl_engine.NCCLWeightTransferEngine(None, mock.Mock(), CPU, table)
    with (
        mock.patch.object(nccl_engine, "worker_init_process_group", lambda *_: mock.Mock(broadcast=receive)),
        mock.patch.object(torch.accelerator, "current_stream"),
    ):
        yield from replayed(engine, updates, table)


def replayed(engine, requests, table):
    """Post each request to vLLM's own routes, which hand its body to the `engine`."""
    app, client = FastAPI(), mock.AsyncMock()
    for routes in (transfer_routes, cache_routes, sleep_routes):
        app.include_router(routes)
    app.state.engine_client, client.get_weight_version.return_value = client, "default"
    client.init_weight_transfer_engine.side_effect = lambda request: engine.init_transfer_engine(
        engine.parse_init_info(request.init_info)
    )
    client.update_weights.side_effect = lambda request: engine.receive_weights(
        engine.parse_update_info(request.update_info)
    )
    for path, body in requests:
        if path == "/v1/completions":
            assert not CompletionRequest(**body).model_extra
        elif path not in ("/health", "/version", "/v1/models"):
            answer = TestClient(app).request("GET" if body is None else "POST", path, json=body)
            assert answer.status_code == 200, (path, answer.text)
        if path == "/finish_weight_update":
            client.finish_weight_update.assert_awaited_with(body["weight_version"])
            yield {name: each.flatten().view(torch.uint8).numpy().tobytes() for name, each in table.items()}


def check_arguments(commands):
    from vllm.entrypoints.common.cli_args import make_arg_parser
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    with mock.patch.object(vllm.platforms.current_platform, "device_type", "cpu"):
        parser = make_arg_parser(FlexibleArgumentParser())
    for command in commands:
        parser.parse_args(command["arguments"])
        assert {name for name in command["environment"] if name.startswith("VLLM_")} <= set(dir(vllm.envs))


if __name__ == "__main__":
    file = Path(sys.argv[1])
    given = pickle.loads(file.read_bytes())
    check_arguments(given["commands"])
    found = {"version": vllm.__version__, "patches": list(patched(given["base"], given["patches"]))}
    found["nccl"] = list(broadcast(iter(given["broadcasts"]), given["nccl"]))
    file.write_bytes(pickle.dumps(found))
