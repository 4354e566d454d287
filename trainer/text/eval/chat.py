"""A conversation with a trained model, which keeps the history that fits into the model's context."""

from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from more_itertools import all_equal, flatten

from trainer.data.images import Image
from trainer.data.rows import Row
from trainer.engine.method import Exported
from trainer.errors import InputError
from trainer.text.config.images import as_parts, part_of
from trainer.text.config.job import TextJob
from trainer.text.config.prompts import Message, text_of
from trainer.text.eval.sample import HasDataset


class Chat:
    """This gives a user's messages to a model one by one, and says in `notes` how it does that.

    Only a model that was trained on chats, and whose rollouts rlk itself plays, gets the earlier messages.
    """

    def __init__(
        self,
        job: TextJob,
        model: Exported,
        system: str,
        columns: Mapping[str, Any],
        say: Callable[[str], None],
    ) -> None:
        """`job` may be one source of a mixture. Each message becomes a row, which has the `columns` too."""
        if not isinstance(model, HasDataset):
            raise InputError(f"the method {job.method} does not offer a chat; use `rlk predict`")
        source = model.dataset.sources[job.source_name]
        self._job, self._model, self._renderer = job, model, source.renderer
        self._columns = {**columns, "source": job.source_name} if job.source_name else columns
        self._say, self._count = say, 0
        self._system: list[Message] = [{"role": "system", "content": system}] if system else []
        self._exchanges: list[list[Message]] = []  # each has a user's message and all that followed it
        self._attached: list[Image] = []
        self._is_chat = not job.has_agent and source.is_trained_on_chats()
        self.notes = list(self._notes())

    def attach(self, file: str) -> None:
        """Show an image with the next message."""
        if not self._renderer.images:
            raise InputError(
                "the model is given only text; for a vision-language model, --set model.images=true"
            )
        (image := Image.of(Path(file).expanduser())).open()
        self._attached.append(image)

    def reply(self, text: str) -> list[Message]:
        """Return what follows a user's message: the model's messages, and the results of its tools."""
        self._count += 1
        try:
            text.encode()
        except UnicodeEncodeError:
            raise self._row(text).error("has bytes that are not valid text; send it as UTF-8") from None
        images, self._attached = list(map(part_of, self._attached)), []
        question: Message = {"role": "user", "content": images + as_parts(text) if images else text}
        row = self._fitting(question) if self._is_chat else self._row([question] if images else text)
        if not (self._is_chat or self._job.has_agent):
            self._renderer.refuse_if_far_too_long(row)
            self._check_fits(row)
        (record,) = self._model.predict([row])
        if record.get("error"):
            self._say(f"warning: the agent has ended with an error: {record['error']}")
        added = self._added(record)
        if self._is_chat and not self._job.has_environment:
            # A template may refuse a call that has no result.
            last = {key: value for key, value in added[-1].items() if key != "tool_calls"}
            self._exchanges.append([question, *added[:-1], last])
        if added[-1].get("tool_calls"):
            self._say("the last call got no result, for lack of turns or tokens; see sampling.max_turns")
        return added

    def clear(self) -> None:
        """Forget the conversation so far, but not the system prompt."""
        self._exchanges.clear()
        self._attached.clear()

    def _notes(self) -> Iterable[str]:
        job = self._job
        if job.has_agent:
            yield "the run has an agent, which starts anew for each message, with that as its row's prompt"
        elif job.has_environment:
            yield "the run has an environment, so each message starts a new episode, without the earlier ones"
        elif not self._is_chat and self._renderer.tokenizer.chat_template:
            yield (
                "the model was trained on plain text, so it completes each line alone; "
                "--set 'data.chat={}' uses its chat template"
            )
        elif not self._is_chat:
            yield "the model has no chat template, so it completes each line alone"
        if self._system and not self._is_chat:
            raise InputError("--system is for a model that is given a chat, which this one is not")
        if self._renderer.images:
            yield "`/image FILE` shows an image with your next message"
        most = job.new_tokens("val")
        yield f"a reply ends after {most} tokens; --set evaluation.max_new_tokens=N changes that"

    def _row(self, prompt: str | list[Message]) -> Row:
        return Row({**self._columns, "prompt": prompt}, f"message {self._count}")

    def _fitting(self, question: Message) -> Row:
        """Return the chat so far as a row, and forget its oldest exchanges if a reply would not fit."""
        self._renderer.refuse_if_far_too_long(self._row([question]))
        for dropped in range(len(self._exchanges) + 1):
            row = self._row([*self._system, *flatten(self._exchanges[dropped:]), question])
            try:
                self._check_fits(row)
            except InputError:
                if dropped < len(self._exchanges):
                    continue
                raise
            if dropped:
                self._say(f"the context is full, so the model forgets the oldest {dropped} of your messages")
            del self._exchanges[:dropped]
            break
        return row

    def _check_fits(self, row: Row) -> None:
        (ids,) = self._renderer.tokenize_prompts([row])
        remedy = "shorten it, or lower evaluation.max_new_tokens"
        self._renderer.check_fits(row, len(ids), self._job.new_tokens("val"), remedy)

    def _added(self, record: Mapping[str, Any]) -> list[Message]:
        """Return the messages of a prediction that its prompt did not have."""
        answer: Message = {"role": "assistant", "content": record["completion"]}
        if not (messages := record.get("messages")):
            return [answer]
        if self._job.has_agent:  # it writes its own prompt, and may return another answer than its last reply
            first = next(n for n, each in enumerate(messages) if each["role"] == "assistant")
            return [*messages[first:], *[answer] * (text_of(messages[-1]) != record["completion"])]
        # An environment's `reset` may have added its task to the user's message.
        return list(messages[len(record["prompt"]) - self._job.has_environment :])


def shared_system_prompt(rows: Iterable[Row]) -> str | None:
    """Return the system prompt that all of some rows have, "" if they have none, or None if they differ."""

    def system_of(row: Row) -> str:
        chat = row.get("prompt") or row.get("messages")
        if isinstance(chat, list) and chat[0].get("role") == "system":
            return text_of(chat[0])
        return row["system"] if isinstance(row.get("system"), str) else ""

    found = list(map(system_of, rows))
    return next(iter(found), "") if all_equal(found) else None
