"""A stand-in for `vllm serve`, on transformers. tests/text/vllm/test_protocol.py holds it to a real server.

As a program it takes the same command line. It imports nothing of the tests, so that a pod can run it.
"""

import argparse
import copy
import json
import socketserver
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler
from pathlib import Path

import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer


class RefusalError(Exception):
    pass


class Engine:
    """`faults` is called with each request's path, body and answer, and returns the answer to send."""

    def __init__(self, folder, length=None):
        self.models, self.tokenizer = {}, AutoTokenizer.from_pretrained(folder)
        self.in_place, self.adapters_read = {}, 0
        self.reload(folder)
        self.length = length or self.models["policy"].config.max_position_embeddings
        self.faults, self.lock, self.is_processed = lambda path, body, answer: answer, threading.Lock(), True

    def reload(self, folder):
        self.models["policy"] = AutoModelForCausalLM.from_pretrained(folder).eval()

    def answer(self, path, body):
        match path:
            case "/health":
                return ""
            case "/version":
                return {"version": "0.0.0"}
            case "/v1/models":
                return {"data": [{"id": name} for name in self.models]}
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
        raise RefusalError(404, "does not exist")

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
        return {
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
    given, _ = parser.parse_known_args()
    torch.set_num_threads(1)
    engine = Engine(given.model, int(given.max_model_len.replace("auto", "0")))
    print("the stand-in is ready", flush=True)
    _server(socketserver.ThreadingUnixStreamServer, given.uds, engine).serve_forever()
