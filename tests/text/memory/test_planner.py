"""What the planner chooses, refuses and advises before a job starts."""

import json
import re
from pathlib import Path

import pytest
from transformers import AutoConfig

from tests.cluster.planning import plan as plan_a_submit, render
from tests.cluster.test_preflight import claim, cluster_with, node
from tests.support.running import load, rlk_here
from tests.text.memory.large import LARGE, sizes, write_models
from trainer.cluster import preflight, storage
from trainer.errors import InputError
from trainer.text.memory.speed import too_small

GIB = 2**30
GRPO = [*LARGE, "algorithm={variant: grpo, k: 8}", "data.val=null", "train.eval_every=null"]

APART = "sampling={engine: vllm, vllm: {colocate: false"

pytestmark = pytest.mark.usefixtures("large")


@pytest.fixture
def large(project):
    write_models()


def check(*settings, flags=("--gpus=8",), code=0):
    return rlk_here(
        "check", "rloo.yaml", *flags, *(f"--set={each}" for each in (*GRPO, *settings)), code=code
    )


def planned(*settings, **machines):
    return sizes(*GRPO, *settings, **machines).stages[-1].plan


@pytest.mark.parametrize(
    ("model", "billions", "new_tokens", "recomputes"),
    [("4b", 4.02, 1024, False), ("8b", 8.19, 16384, True), ("14b", 14.77, 4096, True)],
)
def test_full_grpo_fits_one_node_and_its_claim_with_no_setting_about_memory(
    model, billions, new_tokens, recomputes
):
    settings = [f"model.name=./{model}", f"sampling.max_new_tokens={new_tokens}"]
    found = json.loads(check(*settings, flags=["--gpus=8", "--json"]).stdout)
    plan = found["plan"]
    assert found["memory"]["fits"] and found["memory"]["gib_per_gpu"] <= 76
    assert (plan["train.sharding"], plan["model.gradient_checkpointing"]) == ("fsdp", recomputes)
    assert plan.keys() == found["reasons"].keys() and plan["sampling.cuda_graphs"]
    rendered = render(*GRPO, *settings)
    size = rendered["PersistentVolumeClaim"]["spec"]["resources"]["requests"]["storage"]
    # Two checkpoints are kept while a third is written, and then comes the export in fp32.
    assert int(size.removesuffix("Gi")) * GIB > billions * 1e9 * (3 * 12 + 4)
    pod = rendered["PyTorchJob"]["spec"]["pytorchReplicaSpecs"]["Master"]["template"]["spec"]
    assert pod["terminationGracePeriodSeconds"] >= 30 + 3.2 * 12 * billions


def test_check_gives_each_choice_a_reason_and_calls_its_times_computed():
    said = check("model.name=./8b", "sampling.max_new_tokens=16384", "sampling.batch_size=32").stdout
    assert re.search(r"train.sharding +fsdp +unsharded the job would need 1\d\d\.\d GiB", said)
    assert re.search(r"sampling.batch_size +32 +set by the job", said)
    assert re.search(r"disk: about \d+\.\d GiB \(274.6 of checkpoints, 30.5 of the export", said)
    assert re.search(r"time, computed for H100s and not measured: .* a step, and .* GPU hours", said)


def test_the_simplest_plan_wins_where_it_is_about_as_fast():
    plan = planned("model.lora.r=8")
    assert (plan.sizing.is_sharded, plan.sizing.recomputes, plan.micro_batch) == (False, False, 8)


@pytest.mark.parametrize("gib", [24, 40, 60, 80, 141])
@pytest.mark.parametrize("setting", ["model.name=./4b", "model.lora.r=8", "sampling.max_new_tokens=8192"])
def test_a_plan_fits_if_any_candidate_does_and_none_that_fits_is_much_faster(gib, setting):
    plan = planned(setting, gib=gib, gpus=16)
    fitting = [each for each in plan.rivals if each.fits]
    assert len(plan.rivals) == 5 and (plan.fits or not fitting)
    assert all(plan.seconds <= 1.05 * each.seconds for each in fitting)
    assert not plan.fits or plan.need.peak <= 0.95 * gib * GIB


def test_the_cache_takes_what_the_state_and_the_decoding_copy_leave():
    plan = planned("model.name=./8b", "sampling.max_new_tokens=16384")
    weights = 8.19e9
    free = (0.95 * 80 * GIB - GIB) / 1.1 - weights * 18 / 8 - weights * 2
    assert free - GIB < plan.need.kv_cache < free and plan.need.kv_cache > 80 * GIB / 4


@pytest.mark.parametrize(
    ("asked", "gpus", "gib", "expected"),
    [
        ("auto", 48, 80, 4),
        ("auto", 48, 47, 8),
        ("auto", 20, 47, 20),  # neither 8 nor 12 divides it
        ("auto", 48, 1, 48),
        ("auto", 4, 80, 4),
        ("all", 48, 80, 48),
        (2, 48, 1, 2),
    ],
)
def test_a_copy_is_sharded_over_whole_nodes_and_no_more_than_it_needs(asked, gpus, gib, expected):
    settings = ["train.sharding=fsdp", f"train.shard_size={asked}", "sampling.batch_size=4"]
    assert planned(*settings, gpus=gpus, gib=gib, per_node=4).sizing.shard_size == expected


def test_a_shard_size_must_divide_the_ranks_where_they_are_known():
    settings = ["train.sharding=fsdp", "train.shard_size=4"]
    errors = check(*settings, flags=["--gpus=6"], code=2).stderr
    assert re.search(r"4 does not divide the number of ranks, 6; .* all, 1, 2, 3, 6", errors)
    assert "on each of 4 GPUs" in check(*settings, flags=[]).stdout


@pytest.mark.parametrize("setting", ["model.lora.r=8", "seed=0", "model.name=./14b"])
def test_an_exact_runs_plan_is_the_same_on_any_number_of_gpus(setting):
    plans = [planned(setting, "train.exact=true", gpus=gpus) for gpus in (1, 2, 8, 24, 64)]
    chosen = [each.settings | {"train.shard_size": None, "size": each.micro_batch} for each in plans]
    assert all(each == chosen[0] for each in chosen) and plans[-1].fits


@pytest.mark.parametrize(
    ("settings", "gpus", "expected"),
    [
        (["train.sharding=none"], 8, ["--set train.sharding=fsdp", "--set model.lora.r=8"]),
        ([], 1, ["--gpus 4", "--set model.lora.r=8"]),
        (["model.name=./32b"], 8, ["--gpus 16", "--set model.lora.r=8"]),
        (["model.name=./32b", "train.exact=true"], 16, ["--set train.exact=false"]),
        (["model.name=./32b", "model.lora.r=8", "sampling.engine=paged"], "8 40", ["sampling.engine=vllm"]),
        (["model.name=./32b", "model.lora.r=8", f"{APART}, gpus: 1}}}}"], "8 40", ["sampling.vllm.gpus=4"]),
    ],
)
def test_a_job_that_cannot_fit_is_refused_with_changes_that_do(settings, gpus, expected):
    count, _, gib = str(gpus).partition(" ")
    flags = [f"--gpus={count}", f"--gpu-memory={gib or 80}"]
    errors = check(*settings, flags=flags, code=2).stderr
    remedies = re.findall(r"^  (--.*) \(", errors, re.MULTILINE)
    assert "the job cannot fit" in errors and all(any(each in one for one in remedies) for each in expected)
    for remedy in remedies:
        given = [*flags, *(f"--set={each}" for each in (*GRPO, *settings)), *remedy.split()]
        assert json.loads(rlk_here("check", "rloo.yaml", "--json", *given).stdout)["memory"]["fits"]


def test_completions_that_fill_the_context_are_refused_and_not_planned_as_shorter_ones():
    errors = check("sampling.max_new_tokens=32768", code=2).stderr
    assert "sampling.max_new_tokens is 32768, but" in errors and "has 32768 positions" in errors
    assert "x 32768 tokens" in check("sampling.max_new_tokens=32767").stdout


def test_a_job_that_is_only_close_or_has_no_gpus_named_gets_a_warning():
    said = check(
        "model.lora.r=8",
        "train={micro_batch_size: 64, context_parallel: 1}",
        "model.gradient_checkpointing=false",
    ).stdout
    assert "warning: at the longest lengths the job needs" in said
    assert re.search(r"--set train.micro_batch_size=\d+ \(", said)
    assert "warning: the weights and optimiser state" in check(flags=[]).stdout


def test_vllms_servers_are_estimated():
    said = check(f"{APART}}}}}", "sampling.vllm.args=[--gpu-memory-utilization=0.5]").stdout
    # Of 40 GiB, 2 go to activations and 14.2 to the weights.
    assert "on each node 4 x 1 GPUs; a server has 14.2 GiB of weights, and 23.8 GiB of KV cache" in said
    assert "on each of 4 GPUs" in said and "kv_cache_gib" not in said
    with pytest.raises(InputError, match="kv_cache_gib has no effect on vLLM"):
        load("rloo.yaml", "sampling={engine: vllm, kv_cache_gib: 1}")


@pytest.mark.parametrize(
    ("recipe", "model", "gpus", "experts"),
    [("gsm8k-grpo-32b", "32b", 32, 1), ("gsm8k-grpo-30b-a3b", "30b-a3b", 16, 8)],
)
def test_the_largest_recipes_fit_and_render_with_no_setting_about_memory(recipe, model, gpus, experts):
    settings = [
        f"model.name=./{model}",
        "data.train=prompts.txt",
        "data.val=null",
        "data.columns={prompt: prompt, references: prompt}",
    ]
    settings += ["rewards=[{type: regex, pattern: a}]", "train.eval_every=null"]
    found = json.loads(
        rlk_here("check", recipe, f"--gpus={gpus}", "--json", *(f"--set={s}" for s in settings)).stdout
    )
    plan = found["plan"]
    assert found["memory"]["fits"] and found["memory"]["host_gib"] < 300
    assert "weights on each GPU, with which the job would need" in found["reasons"]["sampling.engine"]
    assert [plan[f"sampling.vllm.{key}"] for key in ("colocate", "servers", "gpus", "weights")] == [
        True,
        2,
        4,
        "nccl",
    ]
    assert (plan["sampling.engine"], plan["train.expert_parallel"]) == ("vllm", experts)
    replicas = render(*settings, job=recipe, gpus=gpus)["PyTorchJob"]["spec"]["pytorchReplicaSpecs"]
    pod = replicas["Worker"]["template"]["spec"]
    assert replicas["Worker"]["replicas"] == gpus // 8 - 1 and "initContainers" not in pod
    assert pod["containers"][0]["resources"]["limits"]["nvidia.com/gpu"] == 8


@pytest.mark.parametrize(
    ("settings", "gpus", "engine"),
    [
        (["model.name=./14b"], 8, "auto"),
        (["model.name=./32b"], 32, "vllm"),
        (["model.name=./9b"], 8, "vllm"),
        (["model.name=./9b", "train.exact=true"], 8, "auto"),
        (["model.name=./9b", "sampling={min_p: 0.1, top_p: 0.9}"], 8, "auto"),
    ],
)
def test_vllm_is_taken_only_where_our_engine_cannot_serve_and_vllm_can(settings, gpus, engine):
    plan = planned(*settings, gpus=gpus)
    assert plan.sizing.job.sampling.engine == engine and plan.fits


def test_a_hybrids_server_decodes_no_more_sequences_than_it_has_states_for():
    sizing = planned("model.name=./9b", "model.lora.r=8", gpus=1, gib=48).sizing
    (most,) = re.findall(r"--max-num-seqs=(\d+)", " ".join(sizing.job.sampling.vllm.args))
    assert 16 < int(most) < sizing.server_cache / sizing.model.recurrent_state(2) < 512


def test_a_pass_is_split_only_where_it_would_not_fit_on_one_rank():
    long = ["model.name=./32b", "sampling.max_new_tokens=16384"]
    whole, split = (planned(*long, gpus=gpus) for gpus in (32, 16))
    assert (whole.sizing.context, split.sizing.context, split.fits) == (1, 2, True)
    assert not planned(*long, "train.context_parallel=1", gpus=16).fits


def test_servers_with_gpus_of_their_own_are_as_large_as_the_model_needs():
    lag = "sampling={engine: vllm, lag: 1, max_new_tokens: 16384}"
    small, large = (planned(lag, f"model.name=./{name}", gpus=32) for name in ("4b", "32b"))
    assert [(each.sizing.servers.count, each.sizing.servers.gpus_each) for each in (small, large)] == [
        (4, 1),
        (1, 4),
    ]
    assert large.fits and large.sizing.ranks == 16


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        (["model={name: ./30b-a3b, lora: {r: 8}}", "train.expert_parallel=8"], "LoRA cannot adapt experts"),
        (["train.expert_parallel=2"], "no mixture of experts"),
        (["train.context_parallel=8"], "8 does not divide the number of attention heads, 28"),
        (["model.name=./9b", "train.context_parallel=2"], "recurrent layers"),
        (["model.name=./30b-a3b", "train={exact: true, expert_parallel: 2}"], "train.exact rules out"),
        (["sampling={engine: vllm, vllm: {gpus: 8}}"], "cannot split the model's 28 heads"),
        (["sampling={engine: vllm, vllm: {colocate: true, servers: 3}}"], "must cover the 8 ranks"),
        (["sampling={engine: vllm, lag: 1, vllm: {colocate: true}}"], "a lag needs round_tokens"),
        (
            ["model.name=./8b", "sampling={engine: vllm, vllm: {gpus: 8, weights: nccl}}"],
            "a rank on another GPU",
        ),
    ],
)
def test_a_combination_that_cannot_work_is_refused(settings, cause):
    assert cause in check(*settings, code=2).stderr


def test_settings_for_vllm_are_called_unused_where_the_plan_does_without_it():
    warning, args = "sampling.vllm.args has no effect", "sampling.vllm.args=[--enforce-eager]"
    assert warning in check(args).stdout and warning not in check(args, "model.name=./9b").stdout


def test_each_stage_has_its_own_plan():
    first = "first={extends: sft.yaml, model: {name: ./7b, lora: null}, train: {precision: auto}}"
    plan = json.loads(check("model.lora.r=8", first, flags=["--gpus=8", "--json"]).stdout)["plan"]
    assert (plan["first.train.sharding"], plan["train.sharding"]) == ("fsdp", "none")


@pytest.mark.parametrize(("kind", "reason"), [("jamba", "recurrent layers"), ("bloom", "cannot be replaced")])
def test_check_says_when_a_model_will_not_get_the_fast_path(kind, reason):
    AutoConfig.for_model(kind).save_pretrained(kind)
    said = check(f"model.name=./{kind}", "model.lora.r=8", flags=[]).stdout
    assert re.search(f"warning: the model takes the slower plain path.*{reason}", said)
    assert "plain path" not in check(flags=[]).stdout


def gpu_node(gib):
    return node(f"with-{gib}", labels={"nvidia.com/gpu.memory": str(gib * 1024)})


def test_a_submit_plans_for_the_gpus_that_the_nodes_have():
    def said(found, *settings):
        lines = []
        preflight.check_nodes(cluster_with(Node=found), plan_a_submit(*GRPO, *settings), lines.append)
        return "\n".join(lines)

    assert "warning" not in said([gpu_node(80)])
    assert "does not fit the nodes with GPUs of 24 GiB" in said([gpu_node(80), gpu_node(24)])
    with pytest.raises(InputError, match=r"the job cannot fit: .* a GPU has 24 GiB"):
        said([gpu_node(24)])
    with pytest.raises(InputError, match=r"set cluster.gpu_memory_gib"):
        said(None, "train.sharding=none")
    assert "warning" not in said(None, "train.sharding=none", "cluster.gpu_memory_gib=268")


def test_a_submit_still_plans_where_the_rows_cannot_be_read():
    plan, said = plan_a_submit(*GRPO), []
    Path("prompts.txt").unlink()
    preflight.check_nodes(cluster_with(), plan, said.append)
    assert said[0] == "plan:"


@pytest.mark.parametrize(
    ("volume", "capacity", "driver", "outcome"),
    [
        ("{claim: runs}", "100Gi", "pd.csi.storage.gke.io", "refused"),
        ("{claim: runs}", "1Ti", "pd.csi.storage.gke.io", "silent"),
        ("{claim: runs}", "5Gi", "efs.csi.aws.com", "warned"),
        ("{claim: runs, size: 1Ti}", "5Gi", "", "silent"),
        ("{size: 100Gi}", None, "", "refused"),
        ("{size: auto}", None, "", "silent"),
        ("{size: auto}", "100Gi", "", "warned"),  # a run's own claim, from an earlier submit
    ],
)
def test_a_claim_that_is_too_small(volume, capacity, driver, outcome):
    plan, said, found = plan_a_submit(*GRPO, f"cluster.volume={volume}"), [], None
    if capacity:
        found = claim(
            "runs", "ReadWriteMany", annotations={"volume.kubernetes.io/storage-provisioner": driver}
        )
        found["status"]["capacity"] = {"storage": capacity}
    if outcome == "refused":
        with pytest.raises(InputError, match=r"has 100 GiB, and the run writes about 28\d\.\d GiB"):
            storage.check_room(plan, found, sizes(*GRPO), said.append)
    else:
        storage.check_room(plan, found, sizes(*GRPO), said.append)
    assert len(said) == (outcome == "warned")


def test_a_claim_that_is_not_yet_bound_has_what_it_requests_unless_it_names_its_volume():
    plan, found = plan_a_submit(*GRPO, "cluster.volume.claim=runs"), claim("runs", "ReadWriteMany", "Pending")
    found["spec"]["resources"] = {"requests": {"storage": "1Gi"}}
    with pytest.raises(InputError, match="has 1 GiB"):
        storage.check_room(plan, found, sizes(*GRPO), pytest.fail)
    found["spec"]["volumeName"] = "large"
    storage.check_room(plan, found, sizes(*GRPO), pytest.fail)


@pytest.mark.parametrize(
    ("job", "rows", "gpus", "expected"),
    [
        ("rloo.yaml", 6, 8, "6 rows for 8 GPUs, so 2 will be idle"),
        ("rloo.yaml", 16, 8, "each GPU decodes at most 6 of a step's completions"),
        ("rloo.yaml", 48, 8, None),
        ("rloo.yaml", 1, 1, None),
        ("sft.yaml", 16, 8, "each GPU trains on at most 200 tokens"),
        ("sft.yaml", 48, 8, None),
    ],
)
def test_a_job_too_small_for_its_gpus(job, rows, gpus, expected):
    warning = too_small(load(job, f"train.batch_size={rows}"), gpus, 100)
    assert expected in warning if expected else warning is None


@pytest.mark.parametrize("job", ["rloo.yaml", "trajectory.yaml"])
def test_check_warns_of_idle_gpus_once_with_or_without_a_plan(job):
    assert rlk_here("check", job, "--set=train.batch_size=2", "--gpus=8").stdout.count("6 will be idle") == 1
