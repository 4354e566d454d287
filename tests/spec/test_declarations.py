"""What a setting declares of itself: its meaning, and whether a resume may change it."""

import pytest

from tests.support.running import load
from trainer import methods
from trainer.errors import InputError
from trainer.runs.changes import Change
from trainer.spec.fields import Section, changeable, setting
from trainer.spec.schema import json_schema
from trainer.text.config.job import TextJob


def test_every_key_has_a_sentence():
    sections = json_schema(methods.SCHEMAS, {})["$defs"]
    lacking = [
        f"{title}.{name}"
        for title, section in sections.items()
        for name, key in section.get("properties", {}).items()
        if not key.get("description", "").endswith(".")
    ]
    assert lacking == []


@pytest.mark.parametrize(
    ("effect", "names"),
    [
        (
            "harmless",
            "share_tokens agent.timeout_seconds "
            "notes report_to wandb model.gradient_checkpointing train.profile train.until train.save_every "
            "train.save_every_minutes train.keep_last train.eval_every train.hang_timeout_minutes "
            "train.max_restarts train.node_wait_minutes tool_use.timeout_seconds tool_use.max_concurrent "
            "tool_use.threads train.best.keep sampling.url "
            "sampling.vllm.start_minutes sampling.vllm.request_minutes",
        ),
        (
            "rounding",
            "train.deterministic train.micro_batch_tokens sampling.vllm.batch_invariant "
            "sampling.share_prefix sampling.vllm.servers sampling.vllm.gpus sampling.vllm.args "
            "sampling.vllm.weights sampling.vllm.colocate agent.max_concurrent sampling.draft_tokens",
        ),
        (
            "settled",
            "train.micro_batch_size train.threads train.device model.kernels sampling.engine "
            "sampling.cuda_graphs train.shard_size train.halve_micro_batch_at train.sharding "
            "sampling.batch_size sampling.kv_cache_gib train.context_parallel train.expert_parallel",
        ),
        ("length", "train.steps train.epochs"),
    ],
)
def test_what_a_resume_of_a_language_model_may_change(effect, names):
    assert {name for name, its in changeable(TextJob).items() if its == effect} == set(names.split())


def test_a_new_default_keeps_the_declaration_and_leaves_the_base_alone():
    class Base(Section):
        every: int = setting(1, "How often to log.", on_resume="harmless")

    class Rarely(Base):
        every: int = 10

    class Outer(Section):
        log: Rarely | None = None

    assert (Base().every, Rarely().every) == (1, 10)
    assert Rarely.model_fields["every"].description == "How often to log."
    assert changeable(Outer) == {"log.every": "harmless"}


def test_each_stage_has_its_own_declarations():
    declared = load("diffusion").changeable()
    effects = {"first.notes": "harmless", "wandb.tags.0": "harmless", "train.until": "harmless"}
    effects |= {"first.train.until": None, "notes_too": None, "sampling.batch_size": None}
    assert {name: Change(name, 1, 2).effect(declared) for name in effects} == effects


def test_a_stored_job_may_hold_a_retired_key_as_null_only():
    assert "lora" not in load("flow", "model.lora=null").to_dict()["model"]
    with pytest.raises(InputError, match=r"model\.lora: unknown key"):
        load("flow", "model.lora.r=2")
