"""Two small agents: one whose turns are scripted, and a random one that often calls its tools."""

import shutil
from collections import deque
from importlib.util import find_spec
from pathlib import Path

from tests.support import tiny
from tests.support.running import build
from trainer.launch.hub import snapshot
from trainer.text.generation.generator import LocalGenerator
from trainer.text.types import Completion

TEMPLATES = Path(find_spec("trl").origin).parent / "chat_templates"
FILES = Path(__file__).with_name("agent_files")
CALLS = ['call add {"k": 1}', 'call add {"k": -1}', 'call roll {"sides": 9}', "call nope {}"]


def write_models(folder):
    """Write `gpt2` and `scripted`, which have Qwen2.5's template, and `random` and `mixture`.

    `gpt2` has GPT-2's tokenizer, and `scripted` a far smaller and quicker one.
    """
    from tokenizers import ByteLevelBPETokenizer
    from transformers import AutoTokenizer, PreTrainedTokenizerFast

    template, small = (TEMPLATES / "qwen2_5.jinja").read_text(), ByteLevelBPETokenizer()
    texts = [template.replace("\\n", "\n"), (FILES / "counter.py").read_text(), "Done. word word error"]
    small.train_from_iterator(texts, min_frequency=1, show_progress=False)
    files = snapshot("distilbert/distilgpt2", ["config.json", "tokenizer*.json"])
    tokenizers = {
        "gpt2": AutoTokenizer.from_pretrained(files, model_max_length=2**20),
        "scripted": PreTrainedTokenizerFast(tokenizer_object=small._tokenizer),
    }
    for name, tokenizer in tokenizers.items():
        special = {"additional_special_tokens": ["<|im_start|>"], "eos_token": "<|im_end|>"}
        tokenizer.add_special_tokens(special | {"pad_token": "<|endoftext|>"})
        tokenizer.chat_template = template
        tokenizer.save_pretrained(folder / name)
        sizes = {"hidden_size": 8, "head_dim": 4, "num_hidden_layers": 1, "max_position_embeddings": 2048}
        ids = {"vocab_size": len(tokenizer), "eos_token_id": tokenizer.eos_token_id, "bos_token_id": None}
        tiny.model("llama", attention_dropout=0.0, **sizes, **ids).save_pretrained(folder / name)
    write_random_model(folder / "random")
    write_random_model(folder / "mixture", "mixtral", num_local_experts=4)
    return folder


def write_random_model(folder, kind="llama", **changes):
    """Write a model that has a token for each of `CALLS`, so that it calls tools by chance."""
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens([*CALLS, *"0123456789"])
    model = tiny.model(kind, vocab_size=len(tokenizer), max_position_embeddings=128, **changes)
    model.lm_head.weight.data *= 0.3
    model.generation_config.eos_token_id = [tiny.EOS, tiny.BOS, tiny.END_OF_TURN, 3, 4, tiny.UNKNOWN]
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def make_an_agent():
    """Put the random agent into the current folder, and return the settings that give a job its tools."""
    write_random_model(Path("models/random"))
    for name in ("dice.py", "chat.jinja"):
        shutil.copy(FILES / name, name)
    tools = {"tools": ["dice.py:roll"], "environment": "dice.py:Dice", "data.chat.template": "chat.jinja"}
    return tools | {"model.name": "models/random", "sampling.max_new_tokens": 24}


def write_project(folder, models):
    shutil.copytree(FILES, folder, ignore=shutil.ignore_patterns("__pycache__"))
    (folder / "models").symlink_to(models)
    return folder


def call(name, arguments="{}"):
    """A call as Qwen writes it."""
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


def add(k):
    return call("add", f'{{"k": {k}}}')


class Scripted(LocalGenerator):
    """An engine that answers its requests with given turns, in order, and with `Done.` after those."""

    rounds_because = "a script"

    def __init__(self, tokenizer, turns):
        super().__init__()
        self._tokenizer, self._turns, self._waiting = tokenizer, deque(turns), []
        self.contexts = []

    def add_request(self, request):
        self._waiting.append(request)

    def step(self):
        requests, self._waiting = self._waiting, []
        self.contexts += [list(each.prompt.ids) for each in requests]
        return [(each, self._next(each.params.max_new_tokens)) for each in requests]

    def sync_weights(self):
        pass

    def _next(self, most):
        turn = self._turns.popleft() if self._turns else "Done."
        ids = [
            *(self._tokenizer.encode(turn) if isinstance(turn, str) else turn),
            self._tokenizer.eos_token_id,
        ]
        return Completion(ids[:most], [-1.0] * len(ids[:most]), len(ids) <= most)


def scripted(turns, *overrides, job="scripted.yaml"):
    """Return a job's method, whose rollouts take `turns`: first each one's first, then the second ones."""
    method = build(job, *overrides)
    method.script = Scripted(method.dataset.renderer.tokenizer, turns)
    method.loader.generator = lambda *_: method.script
    return method


def play(turns, *overrides):
    """Return the one scored trajectory of some turns."""
    (trajectory,) = scripted(turns, *overrides).sample(1, 1)
    return trajectory


def results(trajectory):
    return [message["content"] for message in trajectory.messages if message["role"] == "tool"]
