"""Workloads that need no network: random models of the real ones' shapes, and rows of random words."""

import random
from dataclasses import replace

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers
from workloads import GPT2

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
        model = _stopping_now_and_then(
            transformers.LlamaForCausalLM(transformers.LlamaConfig(**_SMOL, **_EOS))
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
        return " ".join(f"w{draw.randrange(4, 30000)}" for _ in range(draw.randint(least, most)))

    if workload.gsm8k:
        return workload.chat({"question": words(50, 130), "answer": words(50, 200)})
    return {"prompt": words(workload.prompt_tokens or 5, workload.prompt_tokens or 11)}


@torch.no_grad()
def _stopping_now_and_then(model):
    """One feature is made large in every embedding, and so steady. It then biases the stop token."""
    embeddings = model.get_input_embeddings().weight
    embeddings[:, 0] = 1
    output = model(torch.randint(4, 30000, (1, 64)), output_hidden_states=True)
    log_odds = output.logits[0, :, 0] - output.logits[0].logsumexp(-1)
    wanted = -torch.tensor(_MEAN_COMPLETION).log()
    embeddings[0, 0] += (wanted - log_odds.mean()) / output.hidden_states[-1][0, :, 0].mean()
    return model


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
