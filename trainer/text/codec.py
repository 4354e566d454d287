"""Between text and token ids. Chat formatting and stop tokens are decided here and nowhere else."""

from collections.abc import Sequence

from jinja2 import TemplateError
from transformers import GenerationConfig

from trainer.data.rows import Row
from trainer.text.pretrained import Source
from trainer.text.prompts import is_chat
from trainer.text.settings import SamplingSettings


class Codec:
    def __init__(self, source: Source) -> None:
        self._source = source
        self.tokenizer = source.tokenizer()
        self.config = source.config()
        self.stop_ids = self._find_stop_ids()

    def encode_prompts(self, rows: Sequence[Row], new_tokens: int) -> list[list[int]]:
        """A prompt that leaves no room for `new_tokens` is an error: it is never cut."""
        if rows and is_chat(rows[0]):
            # The template writes its own special tokens; plain text gets the tokenizer's.
            encoded = self.tokenizer([self._templated(row) for row in rows], add_special_tokens=False)
        else:
            encoded = self.tokenizer([row["prompt"] for row in rows])
        limit = getattr(self.config.get_text_config(), "max_position_embeddings", None)
        for row, ids in zip(rows, encoded["input_ids"], strict=True):
            if not ids:
                raise row.error("the prompt has no tokens")
            if limit and len(ids) + new_tokens > limit:
                raise row.error(
                    f"{len(ids)} prompt tokens and {new_tokens} new ones exceed the {limit} positions of "
                    f"{self._source.name}; shorten the prompt or lower sampling.max_new_tokens"
                )
        return encoded["input_ids"]

    def decode(self, completion: Sequence[int]) -> str:
        return self.tokenizer.decode(completion, skip_special_tokens=True)

    def generation_config(self, sampling: SamplingSettings) -> GenerationConfig:
        """Defaults for an export, under which `generate` draws as training did."""
        return GenerationConfig(
            bos_token_id=self.tokenizer.bos_token_id,
            eos_token_id=self.stop_ids or None,
            pad_token_id=self.tokenizer.pad_token_id,
            do_sample=True,
            top_k=0,
            temperature=sampling.temperature,
            max_new_tokens=sampling.max_new_tokens,
        )

    def _templated(self, row: Row) -> str:
        if not self.tokenizer.chat_template:
            raise row.error(f"the prompt is a chat, but {self._source.name} has no chat template")
        try:
            return self.tokenizer.apply_chat_template(
                row["prompt"], add_generation_prompt=True, tokenize=False
            )
        except TemplateError as error:
            raise row.error(f"the model's chat template refuses this prompt: {error}") from None

    def _find_stop_ids(self) -> list[int]:
        """Of the model's generation defaults only these are taken: the rest would make samples off-policy."""
        found = [
            self.tokenizer.eos_token_id,
            getattr(self.config, "eos_token_id", None),
            self._source.generation_config().eos_token_id,
            self._end_of_turn(),
        ]
        ids = [i for entry in found for i in (entry if isinstance(entry, list) else [entry])]
        return sorted({i for i in ids if i is not None})

    def _end_of_turn(self) -> int | None:
        """The special token that the chat template puts after an answer."""
        if not self.tokenizer.chat_template:
            return None
        chat = [{"role": "user", "content": "?"}, {"role": "assistant", "content": "ANSWER"}]
        try:
            after = self.tokenizer.apply_chat_template(chat, tokenize=False).partition("ANSWER")[2]
        except TemplateError:
            return None
        ids = self.tokenizer(after.strip(), add_special_tokens=False)["input_ids"]
        return ids[0] if ids and ids[0] in self.tokenizer.added_tokens_decoder else None
