"""What TRL 1.20's GRPOTrainer does with scripted turns, rlk does too."""

import importlib.util
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from tests.support.agents import TEMPLATES, add, call, play, results, scripted
from tests.support.running import build, load
from tests.support.trl_peer import move_away_from_the_reference
from trainer.errors import InputError
from trainer.text.rollout.metrics import rollout_metrics

pytestmark = pytest.mark.usefixtures("project")

GPT2 = "model.name=models/gpt2"  # for the checks that count or name its tokens


def gradient(method):
    kept = {}
    master, update = method.policy.master, method.optimizer.step

    def keep(step):
        kept.update({name: weight.grad.clone() for name, weight in master.named_parameters()})
        return update(step)

    method.optimizer.step = keep
    return kept, method.step(1)


def test_a_rollout_has_resets_text_the_public_methods_and_a_mask_over_the_result():
    method = scripted([add(3), "Done."], GPT2)
    (found,), tokenizer = method.sample(1, 1), method.dataset.renderer.tokenizer
    assert found.scored.extra["seen"]["prompt"] == [{"role": "user", "content": "Count.Go."}]
    assert [each["function"]["name"] for each in method.dataset.toolbox.schemas(found.row)] == ["add", "zero"]

    assert found.action_mask == [True] * 28 + [False] * 23 + [True] * 3
    assert tokenizer.decode(found.completion_ids[28:51]) == (
        "\n<|im_start|>user\n<tool_response>\n3\n</tool_response><|im_end|>\n<|im_start|>assistant\n"
    )
    assert found.sampler_logprobs[27:52] == [-1.0, *[0.0] * 23, -1.0]
    assert method.script.contexts[1] == [*found.prompt_ids, *found.completion_ids[:51]]
    asked = {"type": "function", "function": {"name": "add", "arguments": {"k": 3}}}
    assert found.scored.extra["seen"]["completion"] == [
        {"role": "assistant", "content": "", "tool_calls": [asked]},
        {"role": "tool", "name": "add", "content": "3"},
        {"role": "assistant", "content": "Done."},
    ]
    assert (found.text, found.scored.parts, found.reward) == ("Done.", {"look": 0.4, "Counter": 3.0}, 3.4)
    record = found.record()
    assert len(record["action_mask"]) == len(record["completion_ids"]) == 54
    assert [each["role"] for each in record["messages"]] == ["user", "assistant", "tool", "assistant"]


def test_errors_are_results_and_broken_json_is_text():
    broken = '<tool_call>\n{"name": "add", "arguments": {"k": }}\n</tool_call>'
    found = play([add(-1), call("nope"), broken])
    assert results(found) == ["{'error': 'negative'}", "{'error': 'Tool nope not found.'}"]
    assert found.messages[-1] == {"role": "assistant", "content": broken}
    metrics = rollout_metrics([found])
    assert (metrics["tools/call_frequency"], metrics["tools/failure_frequency"]) == (2, 1)
    assert (metrics["rollout/turns_mean"], metrics["completion_length"]) == (3, sum(found.action_mask))


def test_calls_in_the_last_turn_are_kept_and_not_run():
    found = play([add(3), add(4)], "sampling.max_turns=2")
    assert found.scored.extra["total"] == 3
    assert found.messages[-1]["tool_calls"][0]["function"]["arguments"] == {"k": 4}
    assert rollout_metrics([found])["tools/loop_exhausted_frac"] == 1


def test_a_result_without_room_is_dropped_though_its_tool_has_run():
    found = play([add(3), "Done."], GPT2, "sampling.max_new_tokens=40")
    assert (len(found.completion_ids), len(found.messages), found.scored.extra["total"]) == (28, 1, 3)
    assert (found.tool_calls[-1].shown, found.finish_reason) == ("none", "stop")


def test_the_length_limit_covers_all_turns():
    found = play([add(3), "Done, and then some more."], GPT2, "sampling.max_new_tokens=53")
    assert (len(found.completion_ids), found.text, found.finish_reason) == (53, "Done,", "length")


@pytest.mark.parametrize(("name", "preserves"), [("qwen2_5", True), ("qwen3", False)])
def test_a_template_that_rewrites_history_is_found_and_its_tokens_are_kept(name, preserves, capsys):
    thought = f"<think>\nI could call {call('zero')}\n</think>\n\n{add(3)}"
    method = scripted([thought, add(4)], f"data.chat.template={TEMPLATES / name}.jinja")
    assert method.dataset.tool_template.preserves_prefixes == preserves
    assert (f"{name}.jinja rewrites earlier turns" in capsys.readouterr().out) != preserves
    (found,), result = (
        method.sample(1, 1),
        "<|im_end|>\n<|im_start|>user\n<tool_response>\n{}\n</tool_response>",
    )
    cue = "<|im_end|>\n<|im_start|>assistant\n"
    assert method.dataset.renderer.tokenizer.decode(found.completion_ids) == (
        f"{thought}{result.format(3)}{cue}{add(4)}{result.format(7)}{cue}Done.<|im_end|>"
    )
    assert found.messages[0]["reasoning_content"] == f"I could call {call('zero')}"


def test_prompts_are_repeated_in_groups_and_rollout_func_is_refused_with_the_way_on():
    Path("two.txt").write_text("a\nb\n")
    method = scripted([], "data.train=two.txt", "train.batch_size=2")
    method.dataset.batch = lambda *_: method.dataset.examples["train"]
    found = [each.scored.extra for each in method.sample(1, 2)]
    assert [each["row"]["prompt"][0]["content"] for each in found] == ["a", "a", "b", "b"]
    assert [each["seen"]["prompt"][0]["content"] for each in found] == ["aGo.", "aGo.", "bGo.", "bGo."]
    with pytest.raises(InputError, match=r"rollout_func: .* write an `environment`"):
        load("scripted.yaml", "rollout_func=x.py:f")


def test_sampled_ids_are_trained_as_they_are_and_never_encoded_again():
    method = scripted([], GPT2)
    tokenizer, trained, loss = method.dataset.renderer.tokenizer, [], method.loss
    assert tokenizer.encode("hello") == [31373]
    method.script._turns += [[2978, 5439, *tokenizer.encode("\n" + add(3))], "No."]
    method.loss = lambda batch: trained.extend(batch.tokens.ids.tolist()) or loss(batch)
    sample = method.step(1).samples[0]
    assert sample["messages"][1]["content"] == "hello"
    assert trained[:2] == [2978, 5439] == method.script.contexts[2][len(method.script.contexts[0]) :][:2]
    assert 31373 not in trained


@pytest.mark.parametrize("engine", ["paged", "simple"])
def test_without_a_call_the_gradient_is_that_of_a_single_turn(engine, monkeypatch):
    """The letters model cannot write a call, and the template is made to ignore the tools."""
    from tests.support import tiny
    from trainer.text.rollout.player import Player

    def turn_seed(request):
        return request.for_turn(request.prompt, request.params).seed

    # A turn's noise is keyed by its prompt, so the single turn is given that key too.
    complete = Player._complete
    monkeypatch.setattr(
        Player,
        "_complete",
        lambda self, generator, start: complete(
            self, generator, replace(start, request=replace(start.request, seed=turn_seed(start.request)))
        ),
    )
    tiny.save(tiny.model("llama"), Path("plain"))
    Path("same.jinja").write_text(Path("chat.jinja").read_text().replace(" j ", ""))
    common = ["model.name=plain", "data.chat.template=same.jinja", "environment=null"]
    common += [f"sampling={{engine: {engine}, max_turns: 8}}"]
    (ours, with_tools), (theirs, without) = (
        gradient(build("random.yaml", *common, *more)) for more in ([], ["tools=[]"])
    )
    assert with_tools.metrics["tools/call_frequency"] == 0 < with_tools.metrics["grad_norm"]
    assert [each["completion_ids"] for each in with_tools.samples] == [
        each["completion_ids"] for each in without.samples
    ]
    torch.testing.assert_close(ours, theirs, atol=0, rtol=0)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("variant", ["grpo", pytest.param("dapo", marks=pytest.mark.long)])
def test_the_gradient_equals_trls_for_fixed_rollouts_with_tool_calls(variant):
    """TRL runs its own tool loop on the same environment, with the same turns in the place of its sampler."""
    from datasets import Dataset
    from transformers import AutoTokenizer, TrainerCallback
    from trl import GRPOConfig, GRPOTrainer

    turns = [add(3), "No call.", f"Two.\n{add(1)}\n{add(-1)}", call("nope"), add(2), "So.", "Hm.", "It is 5."]
    ours = scripted(turns, f"method={variant}", "algorithm={k: 4, kl_coef: 0.1, refills: 0}")
    move_away_from_the_reference(ours.policy.master)
    found, output = gradient(ours)
    assert [len(each["messages"]) for each in output.samples] == [6, 2, 5, 4]

    spec = importlib.util.spec_from_file_location("counter", "counter.py")
    spec.loader.exec_module(counter := importlib.util.module_from_spec(spec))
    tokenizer, left, theirs, contexts = AutoTokenizer.from_pretrained("models/scripted"), iter(turns), {}, []

    class FixedSamples(GRPOTrainer):
        def _generate_single_turn(self, prompt_ids, *_, **__):
            contexts.extend(prompt_ids)
            return [[*tokenizer.encode(next(left)), tokenizer.eos_token_id] for _ in prompt_ids], None, None

    class KeepGradient(TrainerCallback):
        def on_pre_optimizer_step(self, *_, model, **__):
            theirs.update({name: weight.grad.clone() for name, weight in model.named_parameters()})

    config = GRPOConfig(
        output_dir="trl",
        max_steps=1,
        loss_type=variant,
        per_device_train_batch_size=4,
        num_generations=4,
        max_completion_length=400,
        beta=0.1,
        max_grad_norm=0,
        logging_steps=1,
        gradient_checkpointing=False,
        bf16=False,
        use_cpu=True,
        save_strategy="no",
        report_to=[],
    )
    trainer = FixedSamples(
        model="models/scripted",
        reward_funcs=lambda completion_ids, **_: [len(ids) % 5 / 10 for ids in completion_ids],
        args=config,
        train_dataset=Dataset.from_dict({"prompt": [[{"role": "user", "content": "Count."}]]}),
        processing_class=tokenizer,
        environment_factory=counter.Counter,
        callbacks=[KeepGradient()],
    )
    move_away_from_the_reference(trainer.model)
    trainer.train()

    assert contexts == ours.script.contexts
    logged = trainer.state.log_history[0]
    for name in ("tools/call_frequency", "tools/failure_frequency", "reward"):
        assert output.metrics[name] == pytest.approx(logged[name])
    assert output.metrics["completion_length"] == logged["completions/mean_length"]
    assert theirs["lm_head.weight"].norm() > 0.01
    torch.testing.assert_close(found, theirs, atol=1e-6, rtol=1e-4)
