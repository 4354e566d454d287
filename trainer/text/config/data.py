"""The `data` section of a language-model job: where its rows come from, and how they become chats."""

import datetime
import math
import os
import random
import re
from collections.abc import Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Annotated, Literal, Self

import jinja2
from pydantic import AfterValidator, JsonValue, PrivateAttr, field_validator, model_validator

from trainer import assets
from trainer.data.indexed import mapped, picked
from trainer.data.notices import notify
from trainer.data.rows import Row, in_our_terms, read_rows
from trainer.errors import InputError, suggest
from trainer.spec import refs
from trainer.spec.fields import CodeRef, Count, FileRef, Section, setting
from trainer.spec.sources import (
    Encoding,
    GymData,
    HubData,
    OneSource,
    Source,
    ValSources,
    encoding_setting,
    val_source,
)
from trainer.text.config.images import within
from trainer.text.config.layouts import in_our_layout
from trainer.text.config.mix import SourceSettings
from trainer.text.config.prompts import template_variables
from trainer.usercode.settings import file_of

# transformers reads these itself, so they would never reach a template as variables.
_TAKEN = {"messages", "conversation", "tools", "chat_template", "tokenize", "add_generation_prompt"}
_TAKEN |= {"continue_final_message"}


class ChatSettings(Section):
    """How rows become chats. If a job has this section, a prompt of plain text is a user's turn."""

    system: str = setting("", "The system prompt of every chat that has none of its own.")
    template: FileRef | None = setting(
        None, "A Jinja file to use, and to export, in place of the model's own chat template."
    )
    template_kwargs: dict[str, JsonValue] = setting(
        {}, "Variables for the chat template. A row's column `chat_template_kwargs` overrides them."
    )

    @field_validator("template_kwargs")
    @classmethod
    def _are_variables(cls, given: dict[str, JsonValue]) -> dict[str, JsonValue]:
        if taken := sorted(_TAKEN & given.keys()):
            raise ValueError(f"'{taken[0]}' is set by rlk, and cannot be given here")
        return given

    def filled(self, row: Row) -> Row:
        """Return a row with this section's system prompt and variables wherever it has none of its own."""
        own = {name: value for name, value in template_variables(row).items() if name != "tools"}
        system = row.get("system") if isinstance(row.get("system"), str) else ""
        columns = {"system": system or self.system, "chat_template_kwargs": self.template_kwargs | own}
        return Row(row | columns, row.where)


def read_template(file: Path) -> str:
    """Return the text of a chat template, or raise with the line at which it is not valid Jinja."""
    try:
        text = file.read_text("utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise InputError(f"{file}: data.chat.template cannot be read as a UTF-8 file: {error}") from None
    if "messages" not in text:
        raise InputError(f"{file}: is not a chat template, since it never reads `messages`")
    # `generation` is a tag of transformers' own, and has the syntax of an empty `with`.
    plain = re.sub(r"(\{%[-+]?\s*(?:end)?)generation\b", r"\1with", text)
    try:
        jinja2.Environment(extensions=["jinja2.ext.loopcontrols"]).parse(plain)
    except jinja2.TemplateSyntaxError as error:
        raise InputError(f"{file}:{error.lineno}: not a valid Jinja template: {error.message}") from None
    return text


def as_a_users_turn(row: Row) -> Row:
    """Return a row whose prompt, if that is plain text, has become a chat of one message."""
    prompt = row.get("prompt")
    if not (prompt and isinstance(prompt, str)):
        return row
    return Row(row | {"prompt": [{"role": "user", "content": prompt}]}, row.where)


def _check_date(text: str) -> str:
    try:
        return text if text == "auto" else datetime.date.fromisoformat(text).isoformat()
    except ValueError:
        raise ValueError("should be `auto`, or a day such as 2026-01-31") from None


class DataSettings(Section):
    """Where a job's rows come from, and how they become prompts."""

    train: OneSource | None = setting(
        ...,
        "The training rows: files, a folder, a pattern, a hub data set or a generator of reasoning-gym. "
        "With an `environment` that makes its own tasks, or with `mix`, leave it out.",
    )
    mix: dict[str, SourceSettings] = setting(
        {}, "In place of `train`, several sources by name, each with its own rows, share and rewards."
    )
    val: ValSources | None = setting(
        None, "The validation rows: a source, a share of the training rows, or several sources by name."
    )
    test: OneSource | None = setting(None, "The test rows, which are scored only before and after training.")
    columns: dict[str, str] = setting(
        {}, "For each column that rlk reads, the name that it has in your files."
    )
    encoding: Encoding | None = encoding_setting()
    image_folder: FileRef | None = setting(
        None, "The folder of the image files that rows name. It is locked, and goes to the cluster."
    )
    chat: ChatSettings | None = setting(
        None, "If given, even as `{}`, a prompt of plain text is a user's turn in a chat."
    )
    date: Annotated[str, AfterValidator(_check_date)] = setting(
        "auto",
        "The day that a chat template writes as today's, such as 2026-01-31. `auto` is the day of the run's "
        "first start.",
    )
    loader: CodeRef | None = setting(None, "Your own function that reads the files, as `file.py:name`.")
    weighted_by: str | None = setting(
        None, "The column that says how likely each training row is to be drawn; null takes shuffled epochs."
    )
    curriculum: Literal["pass_rate"] | None = setting(
        None, "With `pass_rate`, rows whose groups had unequal rewards are drawn more often than the others."
    )
    shuffle: bool = setting(True, "Whether each epoch has an order of its own, and not that of the files.")
    max_prompt_tokens: Count | None = setting(
        None,
        "Longer prompts are cut to this many tokens. An agent's are refused, if they start a branch.",
    )
    truncation_side: Literal["left", "right"] = setting(
        "left", "The side from which text that is too long is cut."
    )

    # In a source of a mixture: the files that any source names as held out, by split.
    _held_out: dict[str, Source] = PrivateAttr({})

    @field_validator("mix")
    @classmethod
    def _in_order_of_name(cls, mix: dict[str, SourceSettings]) -> dict[str, SourceSettings]:
        return dict(sorted(mix.items()))  # since the order of a file's keys is no part of a job

    @field_validator("val", "mix")
    @classmethod
    def _names_fit_in_file_names(cls, val: object) -> object:
        for name in val if isinstance(val, dict) else ():
            if not name.isidentifier():
                raise ValueError(f"'{name}' cannot name a set; use letters, digits and _, a letter first")
        return val

    @model_validator(mode="after")
    def _has_one_order_and_one_kind_of_source(self) -> Self:
        orders = {"weighted_by": self.weighted_by, "curriculum": self.curriculum, "shuffle": not self.shuffle}
        if len(given := [name for name, value in orders.items() if value]) > 1:
            raise ValueError(f"{given[0]} and {given[1]} each decide which rows a step takes; give one")
        for name in ("train", "val", "test") if self.mix else ():
            if getattr(self, name) is not None:
                raise ValueError(f"with `mix`, each source has its own `{name}`; set data.{name} to null")
        return self

    def of_source(self, name: str) -> Self:
        """Return the settings by which one source of the mixture is read."""
        own = self.mix[name]
        changes = {
            key: getattr(own, key) for key in ("train", "val", "test", "columns", "encoding", "loader")
        }
        if own.system is not None:
            changes["chat"] = (self.chat or ChatSettings()).model_copy(update={"system": own.system})
        found = self.model_copy(
            update={key: each for key, each in changes.items() if each is not None} | {"mix": {}}
        )
        named = (
            (f"mix.{other}.{key}", getattr(each, key))
            for other, each in self.mix.items()
            for key in ("val", "test")
            if other != name
        )
        found._held_out = {key: each for key, each in named if each and not isinstance(each, float | dict)}
        return found

    @model_validator(mode="after")
    def _has_a_limit_to_truncate_to(self) -> Self:
        if self.truncation_side != "left" and self.max_prompt_tokens is None:
            raise ValueError("truncation_side has no effect without max_prompt_tokens")
        return self

    @model_validator(mode="after")
    def _the_loader_has_files(self) -> Self:
        if (
            self.loader
            and not self.mix
            and any(isinstance(source, HubData) for source in self.splits().values())
        ):
            raise ValueError("a loader reads files, and not a hub data set")
        return self

    def splits(self) -> dict[str, Source]:
        """Return the source of each split that the job has, by the split's name."""
        if self.mix:
            own = ((name, *each) for name in self.mix for each in self.of_source(name).splits().items())
            return {f"{split}.{name}": source for name, split, source in own if split != "train"}
        val = val_source(self.train, self.val) if isinstance(self.val, float) else self.val
        vals = {f"val.{name}": file for name, file in val.items()} if isinstance(val, dict) else {"val": val}
        named = {"train": self.train, **vals, "test": self.test}
        return {split: file for split, file in named.items() if file is not None}

    def read(
        self,
        split: str,
        text_column: str,
        *,
        has_environment: bool = False,
        has_agent: bool = False,
        numeric: Sequence[str] = (),
    ) -> Sequence[Row]:
        """Read a split's rows, with the `numeric` columns as numbers. Held-out rows are not in `train`."""
        numeric = ["reward", *numeric, *filter(None, [self.weighted_by])]
        rows = read_rows(
            self.splits()[split], self.columns, text_column, self.loader, numeric, self.encoding, split
        )
        locate = within(self.image_folder)
        rows = mapped(
            rows, partial(in_our_layout, locate=locate, has_environment=has_environment or has_agent)
        )
        are_chats = self.chat or isinstance(self.splits()[split], GymData)  # its questions are a user's
        rows = mapped(rows, as_a_users_turn) if are_chats and not has_agent else rows
        if split == "train" or (split == "val" and isinstance(self.val, float)):
            rows = self._without_held_out_files(rows)
        elif _is_shipped(self.splits()[split]) and self.train and not _is_shipped(self.train):
            notify(f"data.{split} is still the template's own; name your rows for it, or set it to null")
        if isinstance(self.val, float) and split != "test" and not isinstance(self.train, GymData):
            if len(rows) < 2:
                raise InputError(f"{self.train}: has one row, so none can be held out for data.val")
            # The same rows for every seed, so that runs can be compared.
            count = min(max(1, round(self.val * len(rows))), len(rows) - 1)
            held_out = set(random.Random(0).sample(range(len(rows)), count))
            rows = picked(rows, [n for n in range(len(rows)) if (n in held_out) == (split == "val")])
        return rows if split == "train" else list(rows)

    def inputs(self, file: Path, *, has_environment: bool = False) -> list[Row]:
        """Read a file to predict from. It may have the job's names for its columns, or rlk's own."""

        def locate(given: str) -> Path:
            is_beside = os.path.isfile(beside := file.parent / given)  # noqa: PTH113
            return beside if is_beside or not self.image_folder else within(self.image_folder)(given)

        found = []
        for given in read_rows(file, {}, "prompt", encoding=self.encoding):
            columns = {ours: theirs for ours, theirs in self.columns.items() if given.spelling_of(theirs)}
            row = in_our_terms(given, given.where, columns, set())
            found.append(row := in_our_layout(row, locate, has_environment=has_environment))
            if row.get("prompt") is None and isinstance(row.get("messages"), list):
                row["prompt"] = row["messages"][:-1]  # the last is the answer
        return found

    def _without_held_out_files(self, rows: Sequence[Row]) -> Sequence[Row]:
        """Leave out the rows of another split's files, if a folder or a pattern of `train` takes them in."""
        named, held_out = _paths(self.train), set[str]()
        gathered = {file for path in named if not path.is_file() for file in refs.files_under(path)}
        for split, source in (self.splits() | self._held_out).items():
            for path in _paths(source):
                if path not in named and (shared := gathered.intersection(refs.files_under(path))):
                    notify(f"{path}: data.{split} is also part of data.train, and is left out of training")
                    held_out.update(map(str, shared))
        if not held_out:
            return rows
        if not (kept := [n for n, row in enumerate(rows) if file_of(row) not in held_out]):
            raise InputError(f"{self.train}: all of its files are held out, so no training row is left")
        return picked(rows, kept)

    def weights(self, rows: Iterable[Row]) -> list[float] | None:
        """Return how likely each training row is to be drawn, or None for shuffled epochs."""
        if self.weighted_by is None:
            return None
        weights = [_weight(row, self.weighted_by) for row in rows]
        if not any(weights):
            raise InputError(f"{self.train}: every row has the weight 0")
        return weights


def _paths(source: Source | None) -> list[Path]:
    if source is None or isinstance(source, HubData | GymData):
        return []
    return [Path(each) for each in (source if isinstance(source, list) else [source])]


def _is_shipped(source: Source) -> bool:
    return any(path.is_relative_to(assets.JOBS) for path in _paths(source))


def _weight(row: Row, column: str) -> float:
    if (spelt := row.spelling_of(column)) is None:
        raise row.error(f"no column '{column}' (data.weighted_by); {suggest(column, row)}")
    try:
        weight = float(row[spelt])
    except (TypeError, ValueError, OverflowError):
        weight = math.nan
    if not 0 <= weight < math.inf:
        raise row.error(f"the weight is {row[spelt]!r:.40}; it must be a number, 0 or more")
    return weight
