"""What rlk sends, held to the request schemas and the receiving code of vLLM 0.36 in `make test-vllm`."""

import json
import os
import pickle
import subprocess
from pathlib import Path

import pytest
import torch

from tests.support import nccl_stand_in, pretend_cuda, tiny, vllm_stand_in
from tests.support.running import load, prepared
from tests.text.models.test_paths import FAMILIES
from trainer.launch.prepare import Launch
from trainer.testing import running
from trainer.text.generation.vllm import keepers, nccl, weights

pytestmark = pytest.mark.vllm


def recorded(attempts):
    """Train on the pretended GPUs. Return all that one server was sent, and the weights it should have."""
    library, found = nccl_stand_in.pretend(nccl), {"commands": [], "expected": {}}
    weights.BUCKET_BYTES, weights.WeightTransport.keep_only = 8192, lambda *_: None
    for name, attempt in attempts.items():
        kept, found[name], found["expected"][name] = vllm_stand_in.Keepers(), [], []

        def note(engine, path, body, name=name):
            if engine.address.endswith("/1.sock"):  # which rank 0 sends to
                found[name].append((path, body))
                found["base"] = found.get("base") or (engine.folder if name == "patches" else None)
                found["commands"] += [json.loads(Path(f"{engine.address}.json").read_text())] * (
                    len(found[name]) == 1
                )

        def listen(method, context, name=name):
            served, engine = weights.ServedWeights(method.policy, None, context.ranks), method.loader.engine
            sync = engine.sync_weights

            def expect():
                whole = {
                    n: each.cpu().flatten().view(torch.uint8).numpy().tobytes()
                    for n, each in served.tensors()
                }
                found["expected"][name].append(whole)

            expect()
            engine.sync_weights = lambda: (expect(), sync())

        keepers.local_servers, kept.fault = kept.local_servers, note
        running.run_attempt(attempt, None, listen)
    return found | {"broadcasts": library.broadcasts}


def test_its_own_receivers_end_with_the_trainers_bytes(project, monkeypatch):
    tiny.save(tiny.model("mixtral", **FAMILIES["mixtral"]), Path("model"))
    settings = ["model={name: ./model, kernels: torch}", "data.val=null", "sampling.max_new_tokens=2"]
    settings += ["train={steps: 3, eval_every: null, precision: auto, sharding: fsdp, expert_parallel: 2}"]
    settings += ["algorithm.k=4", "optimizer.lr=1e-4", "sampling.engine=vllm"]
    jobs = {
        name: load("rloo.yaml", *settings, f"sampling.vllm.weights={name}") for name in ("patches", "nccl")
    }
    attempts = {name: prepared(Launch(job), name) for name, job in jobs.items()}
    sent = pretend_cuda.call(recorded, attempts, ranks=2).result
    (file := Path("exchange")).write_bytes(pickle.dumps(sent))
    python = Path(os.environ["RLK_VLLM"]).with_name("python")
    source = os.environ.get("RLK_VLLM_SOURCE", python.parents[1] / "source")
    script = Path(__file__).with_name("receiving.py")
    subprocess.run([python, script, file], env=os.environ | {"PYTHONPATH": str(source)}, check=True)
    found = pickle.loads(file.read_bytes())
    assert found["version"] == "0.36.0"
    for name, expected in sent["expected"].items():
        assert found[name] == expected and expected[0] != expected[-1]
