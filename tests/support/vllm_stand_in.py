"""A stand-in for `vllm serve`, on transformers. tests/text/vllm/test_protocol.py holds it to a real server.

As a program it takes the same command line. It imports nothing of the tests, so that a pod can run it.
"""

import argparse
import base64
import copy
import io
import json
import math
import pickle
import socket
import socketserver
import tempfile
import threading
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from http.server import BaseHTTPRequestHandler
from pathlib import Path

import numpy as np
import PIL.Image
import torch
import transformers
from safetensors import safe_open
from safetensors.torch import load_file
from transformers import AutoConfig, AutoProcessor, AutoTokenizer

_NCCL_TYPES = {"int64": 4, "float32": 7, "bfloat16": 9}
_LOADING = threading.Lock()  # transformers changes torch's defaults while it builds a model


class RefusalError(Exception):
    pass


class Engine:
    """`faults` is called with each request's path, body and answer, and returns the answer to send."""

    def __init__(self, folder, length=None, arguments=()):
        self.folder, self.arguments, self.tokenizer = folder, arguments, AutoTokenizer.from_pretrained(folder)
        self.config = AutoConfig.from_pretrained(folder)
        self.backend = json.loads(_option(arguments, "weight-transfer-config") or "{}").get("backend")
        self.returns_routes, self.rotates_experts = "--enable-return-routed-experts" in arguments, False
        self.in_place, self.adapters_read, self.asked = {}, 0, []
        self.start_again()
        self.length = length or self.config.get_text_config().max_position_embeddings
        self.faults, self.lock, self.is_processed = lambda path, body, answer: answer, threading.Lock(), True

    def start_again(self):
        """Become what a new process would be."""
        self.models, self.tensors, self.label, self.sleeping = {}, {}, "default", set()
        self._transfer, self._is_updating, self._is_paused = None, False, False
        if "--load-format=dummy" not in self.arguments:
            self.reload(self.folder)

    def reload(self, folder):
        files = Path(folder).glob("*.safetensors")
        self.tensors = {name: each.clone() for file in files for name, each in load_file(file).items()}
        self._load(AutoConfig.from_pretrained(folder))

    def _load(self, config):
        with _LOADING:
            kind, copies = getattr(transformers, config.architectures[0]), copy.deepcopy(self.tensors)
            model, found = kind.from_pretrained(
                None, config=config, state_dict=copies, output_loading_info=True
            )
        _require(not found["missing_keys"], f"the update did not load {found['missing_keys']}")
        self.models["policy"] = model.eval()

    def answer(self, path, body):
        self.asked.append(path)
        match path:
            case "/health":
                return ""
            case "/version":
                return {"version": "0.0.0"}
            case "/v1/models":
                return {
                    "data": [{"id": name, "root": str(self.folder)} for name in {"policy": 0} | self.models]
                }
            case "/weight_info":
                return {"weight_version": self.label}
            case "/pause?mode=abort" | "/resume":
                self._is_paused = path != "/resume"
                return {}
            case "/sleep?level=1" | "/sleep?level=2":
                self.sleeping = {"weights", "kv_cache"}
                self.models = self.models if path.endswith("1") else {}
                return {}
            case "/wake_up?tags=weights" | "/wake_up?tags=kv_cache":
                self.sleeping = self.sleeping - {path.partition("=")[2]}
                return {}
            case "/init_weight_transfer_engine" if self.backend:
                receiver = _Patches if self.backend == "sparse_disk" else _Broadcasts
                self._transfer = receiver(self, **body["init_info"])
                return {}
            case "/start_weight_update":
                _require(
                    not self._is_updating and "weights" not in self.sleeping, "it cannot start an update"
                )
                self._is_updating = True
                return {}
            case "/update_weights":
                _require(self._is_updating and self._transfer, "no update has been started")
                self._transfer.receive(**body["update_info"])
                return {}
            case "/finish_weight_update":
                _require(self._is_updating, "no update has been started")
                self._load(self.config)
                self._is_updating, self.label = False, body["weight_version"]
                return {}
            case "/v1/completions" if self.sleeping or self._is_paused:
                raise RefusalError(503, "it is paused")
            case "/reset_prefix_cache":
                return {"success": True}
            case "/collective_rpc" if body["method"] == "reload_weights":
                self.reload(body["kwargs"]["weights_path"])
                return {"results": [None]}
            case "/v1/load_lora_adapter":
                name, folder = body["lora_name"], Path(body["lora_path"])
                if name in self.models and not body.get("load_inplace"):
                    raise RefusalError(400, f"the adapter {name} is loaded already")
                self.models[name] = self._adapted(folder)
                self.in_place |= {name: folder} if body.get("load_inplace") else {}
                return "Success"
            case "/v1/unload_lora_adapter" if self.models.pop(body["lora_name"], None):
                return "Success"
            case "/v1/completions" if body["model"] in self.models:
                if folder := self.in_place.get(body["model"]):  # vLLM 0.32 does this at every decode step
                    self.models[body["model"]] = self._adapted(folder)
                return {"choices": [self._complete(self.models[body["model"]], body)]}
            case "/inference/v1/generate" if "--language-model-only" not in self.arguments:
                return self._with_images(body)
        raise RefusalError(404, "does not exist")

    def _with_images(self, body):
        """Expand each placeholder with the served processor, and answer in this route's own form."""
        files = (base64.b64decode(each["url"].partition(",")[2]) for each in body["content_parts"])
        pixels = AutoProcessor.from_pretrained(self.folder)(
            text=[self.tokenizer.decode(body["token_ids"])],
            images=[[PIL.Image.open(io.BytesIO(each)) for each in files]],
            return_tensors="pt",
        )
        prompt, _ = pixels.pop("input_ids")[0].tolist(), pixels.pop("attention_mask")
        asked = body["sampling_params"] | {"prompt": prompt, "return_weight_versions": True}
        choice = self._complete(partial(self.models[body["model"]], **pixels), asked)
        choice["logprobs"] = {"content": [{"logprob": each} for each in choice["logprobs"]["token_logprobs"]]}
        return {name: choice.pop(name) for name in ("prompt_token_ids", "prompt_logprobs")} | {
            "choices": [choice]
        }

    @torch.no_grad()
    def _adapted(self, folder):
        self.adapters_read += 1
        model, config = (
            copy.deepcopy(self.models["policy"]),
            json.loads((folder / "adapter_config.json").read_text()),
        )
        tensors = load_file(folder / "adapter_model.safetensors")
        for name, a in tensors.items():
            if name.endswith(".lora_A.weight"):
                layer = model.get_submodule(
                    name.removeprefix("base_model.model.").removesuffix(".lora_A.weight")
                )
                layer.weight += config["lora_alpha"] / config["r"] * tensors[name.replace("_A", "_B")] @ a
        return model

    @torch.no_grad()
    def _complete(self, model, body):
        prompt, ids, logprobs, reason, stops = body["prompt"], [], [], None, body.get("stop_token_ids", [])
        most = min(body["max_tokens"], self.length - len(prompt))
        if most < max(1, body.get("min_tokens", 0)):
            raise RefusalError(400, f"The context of {self.length} tokens leaves too little room.")
        generator = torch.Generator().manual_seed(body["seed"])
        while reason is None and len(ids) < most:
            with self._routing(getattr(model, "func", model)) as routes:
                logits = model(torch.tensor([prompt + ids])).logits[0].float()
            scores = self._processed(
                logits[-1].clone(), body, stops if len(ids) < body.get("min_tokens", 0) else []
            )
            token = (
                scores.argmax()
                if body["temperature"] == 0
                else scores.exp().multinomial(1, generator=generator)
            )
            ids.append(token.item())
            logprobs.append((scores if self.is_processed else logits[-1].log_softmax(-1))[token].item())
            text = self.tokenizer.decode(prompt[-1:] + ids).removeprefix(self.tokenizer.decode(prompt[-1:]))
            reason = (
                ids[-1]
                if ids[-1] in stops
                else next((each for each in body.get("stop", ()) if each in text), None)
            )
        given = zip(prompt[1:], logits.log_softmax(-1), strict=False)
        np.save(file := io.BytesIO(), np.stack(routes, 1).astype(np.uint8) if routes else [])
        spans = [{"version": self.label, "start": 0, "end": len(ids)}]
        return {
            "routed_experts": base64.b64encode(file.getvalue()).decode() if self.returns_routes else None,
            "weight_versions": spans if body.get("return_weight_versions") else None,
            "token_ids": ids,
            "prompt_token_ids": prompt,
            "logprobs": {"token_logprobs": logprobs},
            "finish_reason": "length" if reason is None else "stop",
            "stop_reason": reason,
            "prompt_logprobs": [
                None,
                *({str(token): {"logprob": row[token].item()}} for token, row in given),
            ],
        }

    @contextmanager
    def _routing(self, model):
        """Collect the experts that each router chooses. With `rotates_experts` it takes their neighbours."""

        def hook(router, inputs, output):
            logits, weights, chosen = output
            if self.rotates_experts:
                chosen = (chosen + 1) % logits.shape[-1]
                weights = logits.gather(-1, chosen).softmax(-1)
            routes.append(chosen.numpy())
            return logits, weights, chosen

        routes = []
        with ExitStack() as hooks:
            for router in (each for name, each in model.named_modules() if name.endswith("mlp.gate")):
                hooks.enter_context(router.register_forward_hook(hook))
            yield routes

    def _processed(self, logits, body, banned):
        logits[banned] = -torch.inf
        if body["temperature"] == 0:
            return logits.log_softmax(-1)
        logits /= body["temperature"]
        logits[logits.softmax(-1) < body.get("min_p", 0) * logits.softmax(-1).max()] = -torch.inf
        if body.get("top_k"):
            logits[logits < logits.topk(body["top_k"]).values[-1]] = -torch.inf
        chances, order = logits.softmax(-1).sort()
        logits[order[:-1][chances.cumsum(0)[:-1] <= 1 - body.get("top_p", 1)]] = -torch.inf
        return logits.log_softmax(-1)


class _Patches:
    """The backend `sparse_disk`, which patches a copy of the files that the server has started from."""

    def __init__(self, engine, patch_dir, base_version):
        self._engine, self._folder, self._version = engine, Path(patch_dir), base_version
        _require(Path(engine.folder).is_dir(), "its checkpoint is gone")
        engine.reload(engine.folder)

    def receive(self, version):
        _require(version >= self._version, "versions only move forward")
        for number in range(self._version + 1, version + 1):
            with safe_open(self._folder / f"patch-{number:012d}.safetensors", "pt") as file:
                starts = {}
                for entry in json.loads(file.metadata()["patches"]):
                    start = starts.get(entry["group"], 0)
                    starts[entry["group"]] = end = start + entry["count"]
                    indices, values = (
                        file.get_tensor(f"{entry['group']}.{n}") for n in ("indices", "values")
                    )
                    self._engine.tensors[entry["name"]].view(-1)[indices[start:end]] = values[start:end]
        self._version = version


class _Broadcasts:
    """The backend `nccl`, as the one worker of a server, on tests/support/nccl_stand_in.py."""

    def __init__(self, engine, nccl_unique_id_b64, rank_offset, world_size, packed):
        connection = socket.socket(socket.AF_UNIX)
        connection.connect(base64.b64decode(nccl_unique_id_b64).rstrip(b"\0"))
        self._engine, self._file = engine, connection.makefile("rb")
        calls = [pickle.load(self._file), pickle.load(self._file)]
        is_joined = calls == [("join", world_size, 0), ("all_reduce", 1, _NCCL_TYPES["float32"], 0)]
        _require(is_joined and (rank_offset, world_size, packed) == (1, 2, False), "NCCL would hang")

    def receive(self, names, dtype_names, shapes):
        for name, kind, shape in zip(names, dtype_names, shapes, strict=True):
            *call, content = pickle.load(self._file)
            _require(call == ["broadcast", math.prod(shape), _NCCL_TYPES[kind], 0], "NCCL would hang")
            self._engine.tensors[name] = torch.frombuffer(
                bytearray(content), dtype=getattr(torch, kind)
            ).view(shape)


def _require(condition, failure):
    if not condition:
        raise RefusalError(500, failure)


def _option(arguments, name):
    return next((each.partition("=")[2] for each in arguments if each.startswith(f"--{name}=")), None)


class Keepers:
    """This stands in for rlk's keepers and their processes, with threads. `engines` are all that started.

    `fault` is called with the engine, the path and the body before each answer. A server starts only with
    a transfer backend that is among `backends`, and cannot join one that is `refused`.
    """

    def __init__(self):
        self.engines, self.backends, self.refused = [], ("nccl", "sparse_disk"), None
        self.fault = lambda engine, path, body: None

    @contextmanager
    def local_servers(self, servers, gpus):
        with tempfile.TemporaryDirectory() as folder, ExitStack() as running:
            sockets = [f"{folder}/{number}.sock" for number in range(servers.count)]
            for address in sockets:
                server = _server(socketserver.ThreadingUnixStreamServer, address, _Kept(self, address))
                threading.Thread(
                    target=running.enter_context(server).serve_forever, args=(0.01,), daemon=True
                ).start()
                running.callback(server.shutdown)
            yield {"RLK_VLLM_SOCKETS": ",".join(sockets), "RLK_VLLM_GPUS": str(servers.gpus_each)}


class _Kept:
    """The server at one socket, which becomes another when the command for it changes."""

    def __init__(self, keepers, address):
        self._keepers, self._file, self._of, self._engine = keepers, Path(f"{address}.json"), None, None
        self.lock, self.faults = threading.Lock(), lambda path, body, answer: answer

    def answer(self, path, body):
        wanted, keepers = json.loads(self._file.read_text()), self._keepers
        if wanted["of"] != self._of:
            engine = Engine(wanted["model"], None, wanted["arguments"])
            if engine.backend and engine.backend not in keepers.backends:
                error = f"ValueError: Invalid weight transfer backend: {engine.backend}"
                Path(wanted["log"]).parent.mkdir(exist_ok=True)
                Path(wanted["log"]).write_text(f"rlk: starting {wanted['model']}\n{error}\n")
                raise ConnectionError
            self._of, self._engine, engine.address = wanted["of"], engine, str(self._file.with_suffix(""))
            keepers.engines.append(engine)
        self._engine.folder = wanted["model"] if self._engine.label != "default" else self._engine.folder
        _require(
            (path, self._engine.backend) != ("/init_weight_transfer_engine", keepers.refused), "NCCL error"
        )
        keepers.fault(self._engine, path, body)
        return self._engine.answer(path, body)


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        engine, status = self.server.engine, 200
        body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "null")
        try:
            with engine.lock:
                answer = engine.answer(self.path, body)
            answer = engine.faults(self.path, body, answer)
        except RefusalError as error:
            status, answer = error.args[0], {"error": {"message": error.args[1]}}
        except ConnectionError:
            return
        content = (answer if isinstance(answer, str) else json.dumps(answer)).encode()
        with suppress(ConnectionError):  # the trainer has dropped its request
            self.send_response(status)
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            self.wfile.write(content)

    do_GET = do_POST  # noqa: N815

    def log_message(self, *_):
        pass


def _server(kind, address, engine):
    server = type("Server", (kind,), {"daemon_threads": True, "request_queue_size": 256})(address, _Handler)
    server.engine = engine
    return server


@contextmanager
def serving(folder, length=None):
    """Serve a model from a thread of this process, and yield the engine, which has its `url`."""
    engine = Engine(folder, length)
    with _server(socketserver.ThreadingTCPServer, ("127.0.0.1", 0), engine) as server:
        engine.url = f"http://127.0.0.1:{server.server_address[1]}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield engine
        finally:
            server.shutdown()


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    for name in ("command", "model", "--uds", "--max-model-len"):
        parser.add_argument(name)
    given, others = parser.parse_known_args()
    torch.set_num_threads(1)
    engine = Engine(given.model, int(given.max_model_len.replace("auto", "0")), others)
    print("the stand-in is ready", flush=True)
    _server(socketserver.ThreadingUnixStreamServer, given.uds, engine).serve_forever()
