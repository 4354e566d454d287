"""Turn rows into token ids, and ids into text. Chat formatting and stop tokens are decided here alone."""

import datetime
from collections.abc import Callable, Mapping, Sequence
from itertools import groupby, pairwise
from pathlib import Path
from typing import Any

from more_itertools import rstrip
from transformers import GenerationConfig
from transformers.utils.chat_template_utils import encode_marked_chat

from trainer.data.images import images_in
from trainer.data.rows import Row
from trainer.pretrained import PretrainedSource
from trainer.text.config.data import ChatSettings, DataSettings, as_a_users_turn, read_template
from trainer.text.config.prompts import (
    ImageToken,
    Message,
    Prompt,
    TokenSequence,
    answers_to_learn,
    check_messages,
    check_prompt,
    continued,
    image_places,
    is_chat,
    is_prefill,
    text_of,
)
from trainer.text.config.sampling import SamplingSettings
from trainer.text.data.chat_template import ChatTemplate

_CHARACTERS_AT_ONCE = 2**16
_SHORTEN = "shorten the prompt or lower sampling.max_new_tokens, or cut it with data.max_prompt_tokens"
# The key by which an export's config.json says that it is a reward model that reads `ids_to_score`.
MARK = "rlk_reward_model"


def with_one_bos(tokenizer: Any, ids: list[int]) -> list[int]:
    """Drop the BOS that a tokenizer has put before a text that begins with one, as a rendered chat does."""
    return ids[1:] if ids[:2] == [tokenizer.bos_token_id] * 2 and len(tokenizer("")["input_ids"]) else ids


class Renderer:
    """A model's tokenizer and chat template, which turn rows into token ids and completions into text."""

    def __init__(
        self,
        source: PretrainedSource,
        *,
        empty_prompts: bool = False,
        say: Callable[[str], None] = print,
        chat: ChatSettings | None = None,
        tools: Callable[[Row], Sequence[Mapping[str, Any]]] | None = None,
        processor: Mapping[str, Any] | None = None,
    ) -> None:
        """`say` is told of what the chat template leaves out of a row. `tools` gives a row's tool schemas.

        With the settings of a `processor`, even empty ones, chats may hold images.
        """
        self.source, self._empty_prompts, self.name = source, empty_prompts, source.name
        self.tokenizer = tokenizer = source.tokenizer()
        self.config = source.config()
        self.images = None
        if processor is not None:
            from trainer.text.data.image_processor import ImageProcessor  # it imports Pillow

            self.images = ImageProcessor(source, tokenizer, processor)
            if "image" not in str(tokenizer.chat_template):
                tokenizer.chat_template = self.images.chat_template or tokenizer.chat_template
        if file := Path(chat.template) if chat and chat.template else None:
            tokenizer.chat_template = read_template(file)

        def fill(row: Row) -> Row:
            row = Row(row | {"tools": tools(row)}, row.where) if tools else row
            return chat.filled(row) if chat else row

        stop_ids = self._declared_stop_ids()
        stops = tokenizer.convert_ids_to_tokens(stop_ids)
        self.template = ChatTemplate(
            tokenizer,
            source.name,
            stops,
            say,
            fill=fill,
            file=file.name if file else None,
            images=self.images,
        )
        if end_of_turn := self.template.end_of_turn:
            stop_ids.append(tokenizer.convert_tokens_to_ids(end_of_turn))
        self.stop_ids = sorted(set(stop_ids))
        framing = (getattr(tokenizer, f"{name}_token_id") for name in ("bos", "pad", "cls", "sep"))
        special = {number for number, token in tokenizer.added_tokens_decoder.items() if token.special}
        self._unwritten_ids = {*self.stop_ids, *framing} & special
        self._anchor = self._bare("a")

    @property
    def positions(self) -> int | None:
        """The most tokens that the model can read, if it has a limit."""
        return getattr(self.config.get_text_config(), "max_position_embeddings", None)

    def fix_date(self, asked: str, choose: Callable[[str], str] = str) -> None:
        """Fix the day that the template takes for today. For `auto`, `choose` is offered the real one."""
        if "strftime_now" in str(self.tokenizer.chat_template):
            day = choose(datetime.date.today().isoformat()) if asked == "auto" else asked
            self.template.date = datetime.date.fromisoformat(day)

    def encode_prompts(self, rows: Sequence[Row], new_tokens: int, data: DataSettings) -> list[TokenSequence]:
        """Tokenise prompts that must leave room for `new_tokens`, cut only to `data.max_prompt_tokens`."""
        for row in () if data.max_prompt_tokens else rows:
            self.refuse_if_far_too_long(row)
        prompts = []
        for row, ids in zip(rows, self.tokenize_prompts(rows), strict=True):
            kept = self.truncated(row, ids, data.max_prompt_tokens, data.truncation_side)
            self.check_fits(row, len(kept), new_tokens)
            prompts.append(TokenSequence(kept, [], [], len(kept) < len(ids)))
        return prompts

    def tokenize_prompts(self, rows: Sequence[Row]) -> list[list[int]]:
        """Return each prompt's ids, with the chat template applied to chats. Lengths are not checked."""
        encoded: list[list[int]] = []
        for chat, run in groupby(rows, is_chat):
            texts = [self.template.prompt(row, row["prompt"]) if chat else row["prompt"] for row in run]
            if chat and self.images:
                encoded += map(self.images.encode, texts)
                continue
            # The template writes its own special tokens; plain text gets the tokenizer's.
            found = self.tokenizer(texts, add_special_tokens=not chat, verbose=False)["input_ids"]
            encoded += found if chat else (with_one_bos(self.tokenizer, each) for each in found)
        for row, ids in zip(rows, encoded, strict=True):
            if not ids and self._empty_prompts and row["prompt"] == "":
                bos = self.tokenizer.bos_token_id
                ids += self.stopped(row, []) if bos is None else [bos]
            if not ids:
                raise row.error("the prompt has no tokens")
        return encoded

    def refuse_if_far_too_long(self, row: Row) -> None:
        """Raise if the start of a prompt fills the context, before the rest costs memory to tokenise."""
        limit = self.positions or 2**20
        text = "".join(map(text_of, row["prompt"])) if is_chat(row) else row["prompt"]
        size = max(_CHARACTERS_AT_ONCE, 8 * limit)
        while size < len(text) and len(self._bare(text[:size])) <= 2 * limit:
            size *= 2
        if size < len(text):
            raise row.error(
                f"a prompt of {len(text):,} characters exceeds the {limit} positions of {self.source.name}; "
                f"{_SHORTEN}"
            )

    def check_fits(self, row: Row, prompt_tokens: int, new_tokens: int, remedy: str = _SHORTEN) -> None:
        """Raise, suggesting `remedy`, if a prompt and its new tokens exceed the model's positions."""
        limit = self.positions
        needed = (
            max(prompt_tokens, new_tokens) if self.config.is_encoder_decoder else prompt_tokens + new_tokens
        )
        if limit and needed > limit:
            if self.images and any(images_in(row)):
                remedy += ". model.processor can give an image fewer tokens"
            raise row.error(
                f"{prompt_tokens} prompt tokens and {new_tokens} new ones exceed the {limit} positions of "
                f"{self.source.name}; {remedy}"
            )

    def truncated(self, row: Row, ids: list[int], limit: int | None, side: str) -> list[int]:
        """Cut a prompt to `limit` tokens on one side, and keep the special tokens around its text."""
        if not limit or len(ids) <= limit:
            return ids
        if not is_chat(row):
            added = self.tokenizer("a", return_special_tokens_mask=True)["special_tokens_mask"]
            before, after = added.index(0), added[::-1].index(0)
        elif side == "left":
            before, after = int(ids[0] == self.tokenizer.bos_token_id), 0
        else:
            raise row.error("a chat cut on the right would lose the cue to answer; cut it on the left")
        room, end = limit - before - after, len(ids) - after
        if room < 1:
            raise row.error(f"data.max_prompt_tokens ({limit}) leaves no room beside the special tokens")
        text = ids[end - room : end] if side == "left" else ids[before : before + room]
        if sum(len(places) for _, places in image_places(ids)) > sum(
            type(each) is ImageToken for each in text
        ):
            raise row.error(
                f"data.max_prompt_tokens ({limit}) would cut an image out of these {len(ids)} tokens; raise "
                "it, or give images fewer tokens with model.processor"
            )
        return ids[:before] + text + ids[end:]

    def encode_dialogue(self, row: Row, messages: Sequence[Message], first: int = 1) -> list[list[int]]:
        """Return a chat's ids as prompt, answer, prompt, answer and so on, as its template writes them.

        The answers are the assistant's messages from number `first` (from 0) on, and end with a stop token.
        """
        texts = self.template.dialogue(row, messages, first)
        if texts is None:
            raise row.error(
                f"{self.template.title} rewrites earlier turns, so that no one sequence "
                "holds all of this chat's answers; give each a row, with the chat before it as `prompt`"
            )
        return self._encode_turns(row, texts)

    def encode_answers(self, row: Row, messages: Sequence[Message], first: int = 1) -> list[list[list[int]]]:
        """Return the sequences that hold a chat's answers, each in the form of `encode_dialogue`.

        There is one, unless the template drops a part of an earlier answer, such as its reasoning.
        An answer of weight 0 is part of the prompt of those after it.
        """
        if not (numbers := answers_to_learn(messages, first)):
            return []
        if (texts := self.template.dialogue(row, messages, first)) is not None:
            return [self._encode_turns(row, texts)]
        return [self.encode_dialogue(row, messages[: n + 1], n) for n in numbers]

    def encode_answer(self, row: Row, text: str) -> list[int]:
        """Return the ids that the model should generate after the row's prompt to say `text` and stop."""
        if is_chat(row):
            chat = [*row["prompt"], {"role": "assistant", "content": text}]
            return self.encode_dialogue(row, chat, first=len(chat) - 1)[1]
        if self.config.is_encoder_decoder:
            return self.stopped(row, self.tokenizer(text_target=text)["input_ids"])
        return self.stopped(row, self.encode_after(row["prompt"], text))

    def encode_after(self, before: str, text: str) -> list[int]:
        """Return the ids of a text in its place after another, as some tokenizers begin any with a space."""
        start, joined = self._bare(before), self._bare(before + text)
        return joined[len(start) :] if joined[: len(start)] == start else self._bare(text)

    def encode_marked(self, text: str) -> list[int]:
        """Return the ids of a chat's text in which some control tokens are marked as mere text."""
        return self.images.encode(text) if self.images else encode_marked_chat(self.tokenizer, text)

    def encode_for_scoring(self, row: Row, text: Prompt) -> list[int]:
        """Return the ids of a whole chat or text, as a reward model reads it."""
        return ids_to_score(self.tokenizer, self.template, row, text)

    def decode(self, completion: Sequence[int], *, continues: bool = False) -> str:
        """Return what the model wrote, without its stop token and the tokens that only frame a sequence.

        A completion that `continues` a text keeps its first space, which a text's first token would lose.
        """
        ids = [token for token in completion if token not in self._unwritten_ids]
        anchor = self._anchor if continues and not self.config.is_encoder_decoder else []
        before, text = (
            self.tokenizer.decode(each, clean_up_tokenization_spaces=False) for each in (anchor, anchor + ids)
        )
        return text.removeprefix(before)

    def is_continued(self, row: Row) -> bool:
        """Say whether a completion goes on with the text of the row's prompt, and does not begin its own."""
        prompt = row["prompt"]
        is_open = is_prefill(prompt) and text_of(prompt[-1]) if is_chat(row) else prompt
        return bool(is_open) and not self.config.is_encoder_decoder

    def generation_config(self, sampling: SamplingSettings) -> GenerationConfig:
        """Return the defaults for an export, under which transformers' `generate` draws as training did."""
        return GenerationConfig(
            bos_token_id=self.tokenizer.bos_token_id,
            decoder_start_token_id=self._decoder_start_id(),
            eos_token_id=self.stop_ids or None,
            pad_token_id=self.tokenizer.pad_token_id,
            do_sample=True,
            top_k=sampling.top_k or 0,
            top_p=sampling.top_p if sampling.top_p < 1 else None,
            min_p=sampling.min_p,
            temperature=sampling.temperature,
            max_new_tokens=sampling.max_new_tokens,
        )

    def _bare(self, text: str) -> list[int]:
        if self.images:
            return self.images.encode(text)
        return self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]

    def _encode_turns(self, row: Row, texts: Sequence[str]) -> list[list[int]]:
        parts = [self.encode_after(*pair) for pair in pairwise(["", *texts])]
        for number in range(1, len(parts), 2):
            if number == len(parts) - 1 or not texts[number].endswith(self.template.endings):
                parts[number] = self.stopped(row, parts[number])
        return parts

    def stopped(self, row: Row, ids: list[int]) -> list[int]:
        """Return an answer's ids with a stop token at their end, unless they have one."""
        if ids and ids[-1] in self.stop_ids:
            return ids
        if not self.stop_ids:
            raise row.error(f"{self.source.name} has no end-of-sequence token to end this answer with")
        eos = self.tokenizer.eos_token_id
        return [*ids, self.stop_ids[0] if eos is None else eos]

    def _decoder_start_id(self) -> int | None:
        configured = getattr(self.config, "decoder_start_token_id", None)
        return self.source.generation_config().decoder_start_token_id if configured is None else configured

    def _declared_stop_ids(self) -> list[int]:
        """Return the stop tokens. The model's other generation defaults would make samples off-policy."""
        found = [
            self.tokenizer.eos_token_id,
            getattr(self.config, "eos_token_id", None),
            self.source.generation_config().eos_token_id,
        ]
        ids = [i for entry in found for i in (entry if isinstance(entry, list) else [entry])]
        return sorted({i for i in ids if i is not None})


def padding_id(tokenizer: Any) -> int | None:
    """Return the token that a reward model's batches are padded with: the tokenizer's, or else its EOS."""
    return tokenizer.eos_token_id if tokenizer.pad_token_id is None else tokenizer.pad_token_id


def ids_to_score(tokenizer: Any, template: ChatTemplate, row: Row, text: Prompt) -> list[int]:
    """Return the ids of a whole chat, or of a plain text with EOS. The score is read after the last one.

    transformers reads it after the last token that is not padding, so no such token is left at the end.
    """
    is_chat = isinstance(text, list)
    written = template.render(row, text) if isinstance(text, list) else text
    if is_chat and template.images:
        ids = template.images.encode(written)
    else:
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
