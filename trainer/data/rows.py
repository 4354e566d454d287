"""Read users' data as rows, whatever its format. Every row knows where it came from."""

import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from trainer.data import indexed, records, tables
from trainer.data.records import Placed
from trainer.data.tables import plain
from trainer.errors import InputError, suggest
from trainer.spec import refs, user_code
from trainer.spec.fields import CodeRef
from trainer.spec.sources import HubData, Source

# The columns that some method reads. They mark a table's header, and are found in any case.
KNOWN_COLUMNS = {"prompt", "completion", "references", "messages", "text", "dialogue"}
KNOWN_COLUMNS |= {"chosen", "rejected", "reward", "observation"}
_SPEAKERS = {"human": "user", "gpt": "assistant"}


class Row(dict[str, Any]):
    def __init__(self, columns: Mapping[str, Any], where: str) -> None:
        super().__init__(columns)
        self.where = where

    def error(self, cause: str) -> InputError:
        return InputError(f"{self.where}: {cause}")

    def need(self, column: str) -> Any:
        if column not in self:
            raise self.error(
                f"no column '{column}' among {', '.join(self) or 'none'}; "
                f"name yours in the job, as `data.columns: {{{column}: NAME}}`"
            )
        return self[column]

    def spelling_of(self, column: str) -> str | None:
        """The name that the row has for a column, whatever its case."""
        return (
            column if column in self else next((name for name in self if plain(name) == plain(column)), None)
        )


def read_rows(
    source: Source | Path,
    columns: Mapping[str, str],
    text_column: str,
    loader: CodeRef | None = None,
    numeric: Collection[str] = (),
) -> Sequence[Row]:
    """`columns` maps our names to the file's. A bare line or string becomes the column `text_column`.

    What spells a number in one of the `numeric` columns becomes a float, and all else stays as it is.
    """
    theirs = {plain(columns.get(name, name)) for name in numeric}
    readers = _readers(KNOWN_COLUMNS | theirs | set(map(plain, columns.values())), theirs)
    if isinstance(source, HubData):
        parts = [_from_the_hub(source)]
    else:
        paths = [Path(each) for each in (source if isinstance(source, list) else [source])]
        if loader:
            parts = [_loaded(path, loader) for path in paths]
        else:
            parts = [readers[_ending(file)](file) for path in paths for file in _files(path, readers)]

    def as_row(placed: Placed) -> Row:
        where, record = placed
        if isinstance(record, str):
            record = {columns.get(text_column, text_column): record}
        if not isinstance(record, dict):
            raise InputError(f"{where}: a row is an object or a string, not {type(record).__name__}")
        return _in_our_terms(record, where, columns, theirs)

    rows = indexed.mapped(parts[0] if len(parts) == 1 else indexed.joined(parts), as_row)
    if not rows:
        raise InputError(f"{source}: has no rows")
    return rows


def _in_our_terms(record: dict[Any, Any], where: str, columns: Mapping[str, str], numeric: set[str]) -> Row:
    row = Row({}, where)
    for name, value in record.items():
        usual = plain(str(name))
        if usual in numeric and isinstance(value, str | int):
            with suppress(ValueError, OverflowError):
                value = float({"true": 1, "false": 0}.get(plain(str(value)), value))
        row[usual if usual in KNOWN_COLUMNS and usual not in record else str(name)] = value
    spellings = {ours: row.spelling_of(theirs) for ours, theirs in columns.items()}
    for ours, found in spellings.items():
        if found is None:
            raise row.error(
                f"no column '{columns[ours]}' (data.columns.{ours}); {suggest(columns[ours], row)}"
            )
    # The file's own names stay, since reward functions receive every column.
    row.update({ours: row[found] for ours, found in spellings.items() if found is not None})
    if "messages" not in row and isinstance(row.get("conversations"), list):  # ShareGPT's form
        with suppress(KeyError, TypeError):
            turns = ((turn["from"], turn["value"]) for turn in row["conversations"])
            row["messages"] = [{"role": _SPEAKERS.get(who, who), "content": text} for who, text in turns]
    return row


def _readers(known: set[str], numeric: set[str]) -> dict[str, Callable[[Path], Sequence[Placed]]]:
    return {
        ".jsonl": records.json_records,
        ".ndjson": records.json_records,
        ".json": records.json_records,
        ".csv": partial(tables.separated, usual=",", known=known, numeric=numeric),
        ".tsv": partial(tables.separated, usual="\t", known=known, numeric=numeric),
        ".txt": records.lines,
        ".parquet": records.parquet,
        ".xlsx": partial(tables.workbook, known=known, numeric=numeric),
    }


def _ending(file: Path) -> str:
    return Path(file.name.lower().removesuffix(".gz")).suffix


def _files(path: Path, endings: Collection[str]) -> list[Path]:
    """A file, or in the order of their names those of a folder or a pattern."""
    found = [file for file in refs.files_under(path) if _ending(file) in endings]
    if path.is_dir():
        found = [file for file in found if not file.name.lower().startswith(("readme", "license", "~$"))]
        names = (file.relative_to(path).as_posix().lower() for file in found)
        splits = {
            match[1]
            for name in names
            if (match := re.search(r"(?<![a-z])(train|val|dev|test)(id|idation)?(?![a-z])", name))
        }
        if len(splits) > 1:
            raise InputError(
                f"{path}: holds several splits ({', '.join(sorted(splits))}); name one, or use a pattern"
            )
    if not found:
        if not refs.exists(path):
            raise InputError(f"{path}: no such file")
        raise InputError(
            f"{path}: expected a file ending in {', '.join(endings)}, or in one of those and .gz"
        )
    return found


def _from_the_hub(source: HubData) -> Sequence[Placed]:
    import datasets  # it takes seconds to import

    datasets.disable_progress_bars()
    try:
        table = datasets.load_dataset(
            source.dataset, source.config, split=source.split, revision=source.revision
        )
    except Exception as error:  # its own, the hub's, or its HTTP client's
        raise InputError(f"cannot load the data set {source}: {' '.join(str(error).split()):.400}") from None
    if table.data.nbytes < records.INDEXED_FROM_BYTES:
        return [(f"{source}: row {number}", record) for number, record in enumerate(table, 1)]
    return indexed.Indexed(len(table), lambda row: (f"{source}: row {row + 1}", table[row]))


def _loaded(path: Path, loader: CodeRef) -> Sequence[Placed]:
    """What a user's function makes of a file or folder of any kind."""
    function, name = user_code.load(loader), loader.rpartition(":")[2]
    if not callable(function):
        raise InputError(f"data.loader: {loader} cannot be called")
    found = function(path)
    if isinstance(found, str | Mapping) or not isinstance(found, Iterable):
        raise InputError(f"{path}: the loader '{name}' returned {found!r:.60}; it must return or yield rows")
    return [(f"{path}: row {number} from '{name}'", record) for number, record in enumerate(found, 1)]
