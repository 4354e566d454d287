"""A GRPO step whose tools take a random 0 to 200 ms: against its own lower bound, and against TRL.

The model is a random Llama whose head is set so that a turn has a random length, and then calls the tool
`wait` five times out of six. Each contender runs all its workloads in a process of its own.
"""

import argparse
import asyncio
import json
import random
import tempfile
import time
from importlib.util import find_spec
from pathlib import Path
from statistics import fmean

CALL = '<tool_call>\n{"name": "wait", "arguments": {}}\n</tool_call>'
GROUP, MAX_TURNS, NEW_TOKENS, WARM_UP = 8, 8, 384, 1
# The model's width and layers, the mean tokens of a turn, the prompts of a step, and the timed steps.
WORKLOADS = {
    "tools dominate": (32, 1, 4, 1, 12),
    "about equal": (128, 2, 16, 2, 5),
    "generation dominates": (256, 2, 16, 6, 2),
}
_CHANCE = random.SystemRandom()


class Instant:
    """An environment that notes how long its calls took. Its tool answers at once."""

    def reset(self, **row):
        self.waited = 0.0

    def wait(self) -> str:
        """Wait."""
        return "ok"

    def _delay(self):
        seconds = _CHANCE.uniform(0, 0.2)
        self.waited += seconds
        return seconds


class Sync(Instant):
    def wait(self) -> str:
        """Wait."""
        time.sleep(self._delay())
        return "ok"


class Async(Instant):
    async def wait(self) -> str:
        """Wait."""
        await asyncio.sleep(self._delay())
        return "ok"


def variety(completion_ids, environments, log_metric, **_):
    log_metric("chain", max(each.waited for each in environments))
    return [sum(ids) % 7 / 7 for ids in completion_ids]


def write_model(folder, width, layers, turn):
    import torch
    import transformers
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

    template = (Path(find_spec("trl").origin).parent / "chat_templates" / "qwen2_5.jinja").read_text()
    core = Tokenizer(models.BPE())
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    learner = trainers.BpeTrainer(initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), show_progress=False)
    core.train_from_iterator([template.replace("\\n", "\n"), CALL], learner)
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token="<|im_end|>", pad_token="<|im_start|>", chat_template=template
    )
    tokenizer.add_tokens([CALL])
    tokenizer.save_pretrained(folder)
    call, end = tokenizer.convert_tokens_to_ids([CALL, "<|im_end|>"])
    words = [number for word, number in tokenizer.get_vocab().items() if word.isascii() and word.isalpha()]
    sizes = {"hidden_size": width, "intermediate_size": 4 * width, "num_hidden_layers": layers}
    sizes |= {"num_attention_heads": max(1, width // 64), "num_key_value_heads": 1}
    torch.manual_seed(0)
    config = transformers.LlamaConfig(vocab_size=len(tokenizer), bos_token_id=None, eos_token_id=end, **sizes)
    model = transformers.LlamaForCausalLM(config)
    with torch.no_grad():
        # Two large features of the embeddings pass through all layers: "a call", and "any other token".
        embedding, head = model.model.embed_tokens.weight, model.lm_head.weight.zero_()
        embedding[:, 0], embedding[call, 0], embedding[call, 1] = 1000, 0, 1000
        chances = torch.full((len(tokenizer), 2), 1e-12)
        chances[words, 0], chances[call, 0] = (1 - 1 / turn) / len(words), 5 / 6 / turn
        chances[end, 0], chances[end, 1] = 1 / 6 / turn, 1
        head[:, :2] = chances.log() / width**0.5
    model.save_pretrained(folder)


def time_rlk(folder, prompts, environment, steps, threads):
    from trainer.testing import train

    job = {
        "method": "grpo",
        "model": {"name": "model"},
        "environment": f"{Path(__file__).resolve()}:{environment}",
        "rewards": [{"type": "python", "function": f"{Path(__file__).resolve()}:variety"}],
        "sampling": {"max_new_tokens": NEW_TOKENS, "max_turns": MAX_TURNS},
        "tool_use": {"threads": True},
        "algorithm": {"k": GROUP, "kl_coef": 0},
        "optimizer": {"lr": 0.0},
        "train": {"steps": WARM_UP + steps, "batch_size": prompts, "precision": "fp32", "threads": threads},
    }
    (folder / "job.yaml").write_text(json.dumps(job))
    run = train(folder / "job.yaml", folder / environment)
    names = ("step_seconds", "sample_seconds", "custom/chain", "tools/call_frequency", "completion_length")
    return {name: fmean(each[name] for each in list(run.metrics)[WARM_UP:]) for name in names}


def time_trl(folder, prompts, environment, steps, threads):
    import torch
    from trl import GRPOConfig, GRPOTrainer
    from trl_peer import Stopwatch, fastest_settings

    torch.set_num_threads(threads)
    settings = fastest_settings(folder, WARM_UP + steps, prompts * GROUP, prompts, torch.float32)
    config = GRPOConfig(
        **settings | {"learning_rate": 0.0, "bf16": False, "logging_steps": 1},
        loss_type="grpo",
        num_generations=GROUP,
        max_completion_length=NEW_TOKENS,
        max_tool_calling_iterations=MAX_TURNS - 1,
    )
    stopwatch, factory = Stopwatch(), globals()[environment]
    trainer = GRPOTrainer(
        str(folder / "model"), variety, config, environment_factory=factory, callbacks=[stopwatch]
    )
    trainer.train()
    logged = trainer.state.log_history[WARM_UP:-1]
    return {
        "step_seconds": fmean(each["step_seconds"] for each in stopwatch.steps[WARM_UP:]),
        "tools/call_frequency": fmean(each["tools/call_frequency"] for each in logged),
        "completion_length": fmean(each["completions/mean_length"] for each in logged),
    }


def measure(contender, folder, threads):
    found = {}
    for number, (name, (*shape, prompts, steps)) in enumerate(WORKLOADS.items()):
        own = folder / str(number)
        if contender == "rlk":
            write_model(own / "model", *shape)
        # TRL calls sync tools one after another, which for many rollouts would take minutes.
        kinds = ("Instant", "Async", "Sync") if contender == "rlk" else ("Async", "Sync")[: 2 - bool(number)]
        timer = {"rlk": time_rlk, "trl": time_trl}[contender]
        found[name] = {kind: timer(own, prompts, kind, steps, threads) for kind in kinds}
    (folder / f"{contender}.json").write_text(json.dumps(found))


def report(ours, theirs):
    print("| workload | tools | generation, s | slowest chain, s | rollout, s | over the larger ", end="")
    print(
        "| step, s | with instant tools, s | TRL's step, s | calls a rollout: rlk, TRL |\n"
        + "|---" * 10
        + "|"
    )
    for name, runs in ours.items():
        for kind in ("Async", "Sync"):
            instant, own, peer = runs["Instant"], runs[kind], theirs[name].get(kind)
            seconds = instant["sample_seconds"], own["custom/chain"], own["sample_seconds"]
            figures = [*seconds, seconds[2] / max(seconds[:2]), own["step_seconds"], instant["step_seconds"]]
            calls = ", ".join(f"{each['tools/call_frequency']:.1f}" for each in (own, peer) if each)
            cells = [name, kind.lower(), *(f"{each:.2f}" for each in figures)]
            print(f"| {' | '.join([*cells, format(peer['step_seconds'], '.2f') if peer else '', calls])} |")


def main():
    import contenders

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--inner", nargs=2, help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.inner:
        return measure(given.inner[0], Path(given.inner[1]), given.threads)
    with tempfile.TemporaryDirectory() as folder:
        for contender in ("rlk", "trl"):
            contenders.python(__file__, "--threads", given.threads, "--inner", contender, folder)
        report(*(json.loads(Path(folder, f"{each}.json").read_text()) for each in ("rlk", "trl")))


if __name__ == "__main__":
    main()
