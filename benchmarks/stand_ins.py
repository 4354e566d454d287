"""Workloads that need no network: random models of the real ones' shapes, and rows of random words."""

import random
from dataclasses import replace

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers
from workloads import GPT2, LONG_TAILED

from trainer.gpu_test.workloads import bias_stop_token

_EOS = {"eos_token_id": 0, "bos_token_id": 0}
_SMOL = {
    "vocab_size": 49152,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "tie_word_embeddings": True,
}
_SMALL = _SMOL | {"vocab_size": 8192, "num_hidden_layers": 2}
_CHAT = (
    "{% for m in messages %}{{ 'w1' if m.role == 'user' else 'w2' }} {{ m.content }} w0 {% endfor %}"
    "{% if add_generation_prompt %}w2 {% endif %}"
)
_MEAN_COMPLETION = 250  # before the cut at the longest


def of(workload, folder):
    """The workload with its models in `folder`, and its rows."""
    torch.manual_seed(0)
    transformers.logging.disable_progress_bar()
    if workload.model == GPT2:
        model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=6, **_EOS))
    else:
        config = transformers.LlamaConfig(**_SMALL if workload.model == LONG_TAILED else _SMOL, **_EOS)
        model = bias_stop_token(
            transformers.LlamaForCausalLM(config), workload.mean_new_tokens or _MEAN_COMPLETION
        )
    workload = replace(workload, model=_saved(model, folder / "policy"))
    if workload.classifier:
        config = transformers.DistilBertConfig(id2label={0: "NEGATIVE", 1: "POSITIVE"})
        judge = transformers.DistilBertForSequenceClassification(config)
        workload = replace(workload, classifier=_saved(judge, folder / "classifier"))
    draw = random.Random(0)
    return workload, [_row(workload, draw) for _ in range(400)]


def _row(workload, draw):
    def words(least, most):
        return " ".join(f"w{draw.randrange(4, 8192)}" for _ in range(draw.randint(least, most)))

    if workload.gsm8k:
        row = {"question": words(50, 130), "answer": words(50, 200)}
        return workload.chat(row | ({"other": words(50, 200)} if workload.on_pairs else {}))
    return {"prompt": words(workload.prompt_tokens or 5, workload.prompt_tokens or 11)}


def _saved(model, folder):
    core = Tokenizer(models.WordLevel({f"w{n}": n for n in range(model.config.vocab_size)}, unk_token="w3"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    eos = transformers.AddedToken("w0", single_word=True, special=True)
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=core,
        eos_token=eos,
        pad_token=eos,
        chat_template=_CHAT,
        model_input_names=["input_ids", "attention_mask"],
    )
    tokenizer.save_pretrained(folder)
    model.save_pretrained(folder)
    return str(folder)
