"""How weights reach the servers that rlk starts: as patches, over NCCL, and while they share its devices."""

import json
import os
from pathlib import Path
from unittest import mock

import pytest
import torch
from safetensors import safe_open

from tests.support import nccl_stand_in, pretend_cuda, tiny, vllm_stand_in
from tests.support.running import build, curve, load, prepared, said, train
from tests.text.models.test_checkpoints import multimodal
from tests.text.models.test_paths import FAMILIES
from trainer.engine.distributed.ranks import is_peer_lost
from trainer.engine.method import ServerError
from trainer.launch.prepare import Launch
from trainer.runs.directory import RunDirectory
from trainer.runs.lock import Lock
from trainer.spec.cluster import Servers
from trainer.testing import assert_same_bits, running
from trainer.text.generation.vllm import keepers, nccl, server as client, weights
from trainer.text.generation.vllm.patches import change_of

SHORT = ["model.name=models/llama", "train={steps: 4, eval_every: null}", "data.val=null"]
APART, COLOCATED = "sampling.engine=vllm", "sampling={engine: vllm, vllm: {colocate: true}}"


@pytest.fixture
def kept(project, monkeypatch):
    """Stand-ins in this process for the keepers of rlk's servers. One that is not colocated is running."""
    Path("logs").mkdir()
    monkeypatch.setattr(client, "POLL_SECONDS", 0.01)
    monkeypatch.setattr(keepers, "local_servers", (found := vllm_stand_in.Keepers()).local_servers)
    with found.local_servers(Servers(1), []) as variables, mock.patch.dict(os.environ, variables):
        yield found


def bits(tensors):
    return {name: (each.dtype, each.flatten().view(torch.uint8).tolist()) for name, each in tensors}


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("llama", []),
        ("gpt2", ["model.lora.r=2"]),  # merged, with a head that is tied and centred
        ("mixtral", []),
        ("qwen3_5_text", []),
    ],
)
def test_patched_weights_equal_whole_ones_byte_for_byte(kept, monkeypatch, kind, settings):
    monkeypatch.setattr(weights, "BUCKET_BYTES", 4096)
    tiny.save(tiny.model(kind, **FAMILIES[kind]), Path("model"))
    method = build("rloo.yaml", "model.name=./model", APART, "optimizer.lr=2e-4", *settings, dtype="bf16")
    served = weights.ServedWeights(method.policy, None, method.context.ranks)
    first, bases = bits(served.tensors()), set()
    for step in range(1, 6):
        assert method.step(step).metrics["sampler_gap"] < 0.1
        method.loader.engine.sync_weights()
        assert bits(kept.engines[-1].tensors.items()) == bits(served.tensors()) != first
        bases |= {each.name for each in Path("control/vllm").glob("*/base-*")}
    assert len(kept.engines) == 1 and "/collective_rpc" not in kept.engines[0].asked
    # Newer bases have taken the place of the first and of its patches.
    assert len(bases) > 1 and len(list(Path("control/vllm").glob("*/base-*"))) == 1
    assert not list(Path("control/vllm").glob("*/patch-000000000001.*"))
    method.close()


@pytest.mark.parametrize("kind", ["qwen3_5", "gemma3"])
def test_a_multimodal_checkpoint_is_served_in_its_own_class_with_its_adapter_merged(kept, kind):
    tiny.save(multimodal(kind), Path("model"))
    method = build("rloo.yaml", "model={name: ./model, lora: {r: 2}}", APART, "optimizer.lr=0.01")
    assert all(method.step(step).metrics["sampler_gap"] < 1e-4 for step in (1, 2))
    (engine,) = kept.engines
    assert engine.config.architectures[0].endswith("ForConditionalGeneration")
    assert "--language-model-only" in engine.arguments and engine.backend == "sparse_disk"
    method.close()


def test_a_patch_has_the_values_whose_bits_have_changed_and_no_others(kept):
    old = torch.tensor([[0.0, float("nan"), 1], [2, 3, 4]], dtype=torch.bfloat16)
    new = torch.tensor([[-0.0, float("nan"), 1.001], [2, 3, 5]], dtype=torch.bfloat16)
    assert change_of("w", old, new).indices.tolist() == [0, 5]
    method = build("rloo.yaml", "model.name=models/llama", APART)
    method.policy.state_dict()["model.norm.weight"][3] = 1.5
    method.policy.refresh()
    method.loader.engine.sync_weights()
    (file,) = Path("control/vllm").glob("*/patch-*")
    with safe_open(file, "pt") as patch:
        assert [each["name"] for each in json.loads(patch.metadata()["patches"])] == ["model.norm.weight"]
        assert (patch.get_tensor("0.indices").tolist(), patch.get_tensor("0.values").tolist()) == ([3], [1.5])
    method.close()


def after_update(number, act):
    """Return a fault that acts on the first draw after so many updates."""
    seen = []

    def fault(engine, path, body):
        seen.extend([path] * (path == "/finish_weight_update"))
        if len(seen) == number and path == "/v1/completions" and "prompt_logprobs" not in body:
            seen.append(path)
            act(engine)

    return fault


@pytest.mark.whole_runs
def test_a_server_that_starts_again_unnoticed_is_never_sampled_before_it_has_its_patches(kept):
    """In bf16 at this rate, the weights that it starts from would pass the proof."""
    settings = [*SHORT, APART, "train.precision=bf16", "optimizer.lr=1e-5"]
    calm = train("rloo.yaml", "calm", *settings)
    kept.fault = after_update(3, lambda engine: engine.start_again())
    stormy = train("rloo.yaml", "stormy", *settings)
    assert "it has answered from other weights" in said(stormy)
    assert_same_bits(stormy, calm)


@pytest.mark.whole_runs
@pytest.mark.parametrize(("more", "level"), [([], 2), (["model.lora.r=4"], 1)])
def test_a_colocated_server_sleeps_while_the_ranks_train_and_changes_no_bit(kept, more, level):
    apart, asleep = train("rloo.yaml", "apart", *SHORT, APART, *more), []

    def listen(method, context):
        context.on_gradient = lambda _: asleep.append(kept.engines[-1].sleeping)

    attempt = prepared(Launch(load("rloo.yaml", *SHORT, COLOCATED, *more)), "run")
    running.run_attempt(attempt, None, listen)
    assert asleep == [{"weights", "kv_cache"}] * 4 and f"/sleep?level={level}" in kept.engines[-1].asked
    assert attempt.run.result()["weights_sha256"] == apart.result()["weights_sha256"]


@pytest.mark.whole_runs
def test_the_loss_of_a_colocated_server_saves_the_last_step_and_starts_the_ranks_again(kept):
    calm = train("rloo.yaml", "calm", *SHORT, COLOCATED)
    kept.fault = after_update(4, lambda engine: engine.start_again())
    with pytest.raises(ServerError, match="has lost its weights") as raised:
        train("rloo.yaml", "run", *SHORT, COLOCATED)
    assert is_peer_lost(raised.value) and RunDirectory(Path("run")).result()["checkpoint"] == 2
    assert_same_bits(train("rloo.yaml", "run", *SHORT, COLOCATED), calm)


@pytest.mark.whole_runs
def test_a_release_without_patches_gets_whole_weights_unless_the_job_names_patches(kept):
    kept.backends = ("nccl",)
    run = train("rloo.yaml", "run", *SHORT, APART)
    assert (
        "falling back to sampling.vllm.weights=whole: the vLLM server 0 lacks" in run.result()["fallbacks"][0]
    )
    with pytest.raises(ServerError, match=r"came with vLLM 0\.36"):
        train("rloo.yaml", "named", *SHORT, APART, "sampling.vllm.weights=patches")


def test_a_mixture_trains_on_the_experts_that_the_server_chose(kept):
    tiny.save(tiny.model("mixtral", **FAMILIES["mixtral"]), Path("model"))
    method = build("rloo.yaml", "model.name=./model", APART)
    kept.engines[0].rotates_experts = True  # so that no choice of the trainer's own is the server's
    method.loader.engine.synced_version = method.policy.version
    drawn = method.roll_out(1)[1]
    assert all(each.routes.shape == (each.length - 1, 2, 2) for each in drawn)
    assert method.step(1).metrics["sampler_gap"] < 1e-4
    kept.engines[0].returns_routes = False
    method.loader.engine.synced_version = method.policy.version
    with pytest.raises(ServerError, match="start it with --enable-return-routed-experts"):
        method.step(2)
    method.close()


def on_pretended_gpus(attempts):
    """Train each attempt with stand-ins for NCCL and the keepers. Return what the servers were asked."""
    nccl_stand_in.pretend(nccl)
    weights.BUCKET_BYTES, client.POLL_SECONDS, found = 8192, 0.01, []
    for attempt, refuses_nccl in attempts:
        kept = vllm_stand_in.Keepers()
        keepers.local_servers, kept.refused = kept.local_servers, "nccl" * refuses_nccl
        running.run_attempt(attempt)
        found.append([(each.backend, each.arguments, set(each.asked)) for each in kept.engines])
    return found


@pytest.mark.pretend_gpu
def test_on_gpus_a_hybrid_takes_colocated_servers_over_nccl_or_else_patches(project, monkeypatch):
    monkeypatch.setenv("RLK_VLLM", "true")
    tiny.save(tiny.model("qwen3_5_text", **FAMILIES["qwen3_5_text"]), Path("model"))
    settings = ["model={name: ./model, kernels: torch}", "data.val=null", "sampling.max_new_tokens=2"]
    settings += ["train={steps: 2, eval_every: null, precision: auto, sharding: fsdp}", "algorithm.k=2"]
    attempts = [
        (prepared(Launch(load("rloo.yaml", *settings)), out), out == "patched") for out in ("run", "patched")
    ]
    over_nccl, patched = pretend_cuda.call(on_pretended_gpus, attempts, ranks=2).result
    run, other = (attempt.run for attempt, _ in attempts)
    assert [backend for backend, *_ in over_nccl] == ["nccl"] * 2 and patched[-1][0] == "sparse_disk"
    for _, arguments, asked in over_nccl:
        assert {"--enable-sleep-mode", "--load-format=dummy"} < set(arguments) and "/sleep?level=2" in asked
        assert any(each.startswith("--gpu-memory-utilization=0.") for each in arguments)
    assert "paged engine cannot serve recurrent layers" in said(run)
    assert "falling back to sampling.vllm.weights=patches" in said(other)
    sampling = Lock.read(run.lock).job["sampling"]
    assert (sampling["engine"], sampling["vllm"]["colocate"], sampling["vllm"]["gpus"]) == ("vllm", True, 1)
    assert curve(run) == curve(other) and run.result()["weights_sha256"] == other.result()["weights_sha256"]
