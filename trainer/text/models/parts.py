"""Find the parts of a model, whatever its family calls them: blocks, the text side, and the embeddings."""

from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

# Published tokenizers have some of these beyond the model's last row, and no text contains them.
_PLACEHOLDERS = ("pad_token", "image_token", "audio_token", "video_token")


def decoder_blocks(model: Any) -> nn.ModuleList:
    """Return the blocks of a causal model, or of an encoder-decoder's decoder."""
    if model.config.is_encoder_decoder:
        return _blocks(model.get_decoder())
    return _blocks(text_trunk(model) if is_multimodal(model.config) else model)


def all_blocks(model: Any) -> list[nn.Module]:
    """Return the encoder's blocks, if there is an encoder, and then the decoder's."""
    return [
        *(_blocks(model.get_encoder()) if model.config.is_encoder_decoder else ()),
        *decoder_blocks(model),
    ]


def recompute_blocks(model: Any) -> None:
    """Keep only each block's input for the backward pass. transformers' own switch needs dropout on."""

    def forward(usual: Any, *arguments: Any, **options: Any) -> Any:
        plain = partial(usual, **options)
        if torch.is_grad_enabled():
            return checkpoint(plain, *arguments, use_reentrant=False)
        return plain(*arguments)

    of_text, blocks = set(text_side(model).modules()), all_blocks(model)
    towers = [each for each in model.modules() if isinstance(each, nn.ModuleList) and each not in of_text]
    if trained := [each for each in towers if any(weight.requires_grad for weight in each.parameters())]:
        blocks += _blocks(nn.ModuleDict({str(n): each for n, each in enumerate(trained)}))
    for block in blocks:
        block.forward = partial(forward, block.forward)


def _blocks(stack: nn.Module) -> nn.ModuleList:
    # The list of blocks goes by many names, but is always the one that holds the most weights.
    lists = (module for module in stack.modules() if isinstance(module, nn.ModuleList))
    return max(lists, key=lambda blocks: sum(weight.numel() for weight in blocks.parameters()))


def is_multimodal(config: Any) -> bool:
    """Say whether a configuration has a causal language model as one of its parts."""
    return not config.is_encoder_decoder and config.get_text_config() is not config


def text_trunk(model: Any) -> nn.Module:
    """Return the language model without its head: the module that holds the token embeddings."""
    return model.get_submodule(_trunk_name(model))


def text_side(model: Any) -> nn.Module:
    """Return the parts of a model that text passes through."""
    if not is_multimodal(model.config):
        return model
    return nn.ModuleList([text_trunk(model), model.get_output_embeddings()])


def tower_weights(model: Any) -> dict[str, nn.Parameter]:
    """Return by name the weights that no text passes through: a multimodal model's towers and projections."""
    of_text = set(text_side(model).parameters())
    return {name: each for name, each in model.named_parameters() if each not in of_text}


def text_attention(config: Any, implementation: str) -> Any:
    """Return the setting that gives a model's text side an attention, and leaves any towers their own."""
    if not is_multimodal(config):
        return implementation
    text = (name for name in config.sub_configs if getattr(config, name, None) is config.get_text_config())
    return dict.fromkeys(["", *text], implementation)


def put_text_side(whole: Any, text_model: Any) -> None:
    """Replace a multimodal model's language model and head by those of a text model that came from it."""
    head = _name_of(whole, whole.get_output_embeddings())
    whole.set_submodule(_trunk_name(whole), text_trunk(text_model))
    whole.set_submodule(head, text_model.get_output_embeddings())
    whole.config.get_text_config().vocab_size = text_model.config.vocab_size
    whole.generation_config = text_model.generation_config


def _trunk_name(model: Any) -> str:
    return _name_of(model, model.get_input_embeddings()).rpartition(".")[0]


def _name_of(model: Any, part: nn.Module) -> str:
    return next(name for name, module in model.named_modules() if module is part)


def tokens_without_embeddings(model: Any, tokenizer: Any, *, placeholders: bool) -> list[str]:
    """Return the tokens whose ids lie beyond the model's embeddings, in the order of their ids."""
    rows, vocabulary = len(model.get_input_embeddings().weight), tokenizer.get_vocab()
    unused = set() if placeholders else {str(getattr(tokenizer, name, None)) for name in _PLACEHOLDERS}
    unused -= {tokenizer.eos_token, tokenizer.bos_token}
    beyond = (token for token, number in vocabulary.items() if number >= rows and token not in unused)
    return sorted(beyond, key=vocabulary.get)


@torch.no_grad()
def grow_embeddings(model: Any, tokenizer: Any) -> None:
    """Add rows up to the tokenizer's last id. Each is the mean row, so the old tokens keep their odds."""
    before = [len(weight) for weight in _token_weights(model)]
    model.resize_token_embeddings(max(tokenizer.get_vocab().values()) + 1, mean_resizing=False)
    for weight, rows in zip(_token_weights(model), before, strict=True):
        weight[rows:] = weight[:rows].mean(0)


def train_embeddings(model: Any) -> None:
    """Unfreeze the input embeddings and the head."""
    for weight in _token_weights(model):
        weight.requires_grad_(True)


def _token_weights(model: Any) -> list[torch.nn.Parameter]:
    layers = (model.get_input_embeddings(), model.get_output_embeddings())
    return [weight for layer in layers for weight in layer.parameters(recurse=False)]
