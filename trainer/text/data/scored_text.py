"""A text as one of rlk's own reward models reads it, alike in its training and when it serves as a reward."""

from typing import Any

from more_itertools import rstrip

from trainer.data.rows import Row
from trainer.text.config.chat import as_a_users_turn
from trainer.text.config.prompts import Prompt, check_messages, check_prompt, continued
from trainer.text.data.chat_template import ChatTemplate
from trainer.text.data.rendering import with_one_bos

# The key by which an export's config.json says that it was trained on such texts.
MARK = "rlk_reward_model"


def padding_id(tokenizer: Any) -> int | None:
    """Return the token that a reward model's batches are padded with: the tokenizer's, or else its EOS."""
    return tokenizer.eos_token_id if tokenizer.pad_token_id is None else tokenizer.pad_token_id


def ids_to_score(tokenizer: Any, template: ChatTemplate, row: Row, text: Prompt) -> list[int]:
    """Return the ids of a whole chat, or of a plain text with EOS. The score is read after the last one.

    transformers reads it after the last token that is not padding, so no such token is left at the end.
    """
    is_chat = isinstance(text, list)
    written = template.render(row, text) if isinstance(text, list) else text
    ids = tokenizer(written, add_special_tokens=not is_chat, verbose=False)["input_ids"]
    ids = ids if is_chat else with_one_bos(tokenizer, ids)
    if not is_chat and tokenizer.eos_token_id not in (None, *ids[-1:]):
        ids.append(tokenizer.eos_token_id)
    padding = padding_id(tokenizer)
    return list(rstrip(ids, lambda token: token == padding)) or ids[:1]


def whole_text(row: Row, *, as_a_chat: bool) -> Prompt:
    """Return a row's `prompt` together with its `completion`, if it has one."""
    check_prompt(row)
    answer = row.get("completion") or ""
    prompt = (as_a_users_turn(row) if as_a_chat or not isinstance(answer, str) else row)["prompt"]
    if not isinstance(answer, str):
        check_messages(row, answer, "'completion'")
    elif isinstance(prompt, list):
        return continued(prompt, {"role": "assistant", "content": answer}) if answer else prompt
    return prompt + answer
