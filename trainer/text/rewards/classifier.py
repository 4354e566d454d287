"""A sequence classifier as a reward: the probability of one label, or a one-label model's output."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForSequenceClassification

from trainer.data.rows import Row
from trainer.engine.method import Context
from trainer.errors import InputError
from trainer.pretrained import PretrainedSource, label_index
from trainer.text.config.prompts import Prompt, continued, is_chat, text_of, with_system, without_images
from trainer.text.config.scores import ClassifierSettings
from trainer.text.data.chat_template import ChatTemplate
from trainer.text.data.rendering import MARK, ids_to_score, with_one_bos
from trainer.text.models.cpu import prepack
from trainer.text.rewards.batch import RewardBatch


class Classifier:
    """This scores each completion with a sequence classifier, such as a reward model."""

    def __init__(self, settings: ClassifierSettings, context: Context) -> None:
        self._settings, self._say_once = settings, cache(context.say)
        source = PretrainedSource(settings.model, settings.revision, settings.trust_remote_code)
        config = source.config()
        self._label = None if settings.label_column else label_index(settings.model, settings.label, config)
        if config.num_labels == 1 and (settings.label_column or settings.score == "accuracy"):
            raise InputError(f"the reward model {settings.model} has one output, so it chooses no label")
        self._tokenizer = source.tokenizer()
        self._tokenizer.truncation_side = "left"  # the completion is what is being judged
        self._template = ChatTemplate(self._tokenizer, settings.model, say=context.say)
        self._limit = min(self._tokenizer.model_max_length, getattr(config, "max_position_embeddings", 2**20))
        self._model = source.model(AutoModelForSequenceClassification, context.device, context.dtype)
        _score_in_fp32(self._model)
        prepack(self._model)
        if self._model.config.pad_token_id is None:
            self._model.config.pad_token_id = self._tokenizer.pad_token_id or 0

    def __call__(self, batch: RewardBatch) -> list[float]:
        # The classifier reads text with its own tokenizer; the policy's ids mean nothing to it.
        encoded = []
        for row, text, scored in zip(batch.rows, batch.answers, batch.scored, strict=True):
            encoded.append(ids := self._encode(row, batch.separator, text, self._limit))
            if len(ids) == self._limit and ids != self._encode(row, batch.separator, text, self._limit + 2):
                scored.is_truncated = True
                self._say_once(
                    f"warning: {self._settings.model} reads only the last {self._limit} tokens of a longer "
                    "text; the metric reward_truncated has the share of those"
                )
        batches = _by_length(encoded, self._settings.batch_size)
        logits = torch.cat([self._logits([encoded[row] for row in rows]) for rows in batches])
        logits = logits[torch.tensor([row for rows in batches for row in rows]).argsort()]
        if logits.shape[1] == 1:
            return logits[:, 0].tolist()
        labels = torch.tensor(list(map(self._label_of, batch.rows)), device=logits.device)
        if self._settings.score == "accuracy":
            return (logits.argmax(-1) == labels).float().tolist()
        return logits.softmax(-1).gather(1, labels[:, None])[:, 0].tolist()

    def _label_of(self, row: Row) -> int:
        if self._label is not None:
            return self._label
        try:
            return label_index(
                self._settings.model, row[str(self._settings.label_column)], self._model.config
            )
        except InputError as error:
            raise row.error(str(error)) from None

    def _encode(self, row: Row, separator: str, completion: str, limit: int) -> list[int]:
        if column := self._settings.prompt_column:
            row = Row(row | {"prompt": row[column]}, row.where)
        if getattr(self._model.config, MARK, False):
            return self._encode_as_trained(row, separator, completion)[-limit:]
        text, templated = completion, False
        if self._settings.include_prompt and not is_chat(row):
            text = row["prompt"] + separator + completion
        elif self._settings.include_prompt:
            chat = continued(without_images(row["prompt"]), {"role": "assistant", "content": completion})
            if templated := bool(self._tokenizer.chat_template):
                text = self._template.render(row, chat)
            else:
                text = "\n".join(map(text_of, with_system(row, chat)))
        encoded = self._tokenizer(text, add_special_tokens=not templated, truncation=True, max_length=limit)
        return with_one_bos(self._tokenizer, encoded["input_ids"]) or [self._model.config.pad_token_id]

    def _encode_as_trained(self, row: Row, separator: str, completion: str) -> list[int]:
        text: Prompt = completion
        if self._settings.include_prompt and is_chat(row):
            text = continued(without_images(row["prompt"]), {"role": "assistant", "content": completion})
        elif self._settings.include_prompt:
            text = row["prompt"] + separator + completion
        return ids_to_score(self._tokenizer, self._template, row, text)

    @torch.no_grad()
    def _logits(self, encoded: Sequence[list[int]]) -> Tensor:
        model = self._model
        # Padding on the right leaves every real token at its own position.
        ids = pad_sequence([torch.tensor(row) for row in encoded], True, model.config.pad_token_id).to(
            model.device
        )
        lengths = torch.tensor([len(row) for row in encoded], device=model.device)
        mask = (torch.arange(ids.shape[1], device=model.device) < lengths[:, None]).long()
        if not hasattr(model, "score"):
            return model(input_ids=ids, attention_mask=mask).logits.float()
        # A decoder's own pooling looks for the last token that is not the pad id, and so misses a final
        # EOS whenever pad equals EOS.
        hidden = model.base_model(input_ids=ids, attention_mask=mask, use_cache=False).last_hidden_state
        return model.score(hidden[torch.arange(len(ids)), lengths - 1]).float()


def _score_in_fp32(model: Any) -> None:
    """Make the last layer compute in fp32. In bf16 a score near 20 would move in steps of 0.125."""
    *_, head = None, *(layer for layer in model.modules() if type(layer) is nn.Linear)
    if head and head.out_features == model.config.num_labels:  # a model's own code may end otherwise
        head.float().register_forward_pre_hook(lambda _, inputs: inputs[0].float())


def _by_length(encoded: Sequence[list[int]], size: int) -> list[list[int]]:
    """Return batches of row numbers in which one long text does not pad all the others."""
    batches: list[list[int]] = []
    for row in sorted(range(len(encoded)), key=lambda row: len(encoded[row])):
        if (
            not batches
            or len(batches[-1]) == size
            or len(encoded[row]) > 1.25 * len(encoded[batches[-1][0]]) + 4
        ):
            batches.append([])
        batches[-1].append(row)
    return batches
