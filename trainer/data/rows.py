"""Read users' data as rows, from files, folders, patterns, the hub or a generator. Each knows its origin."""

import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from trainer.data import hub, indexed, records, tables
from trainer.data.charsets import COMPRESSIONS, inner_name
from trainer.data.gym import source as gym
from trainer.data.notices import notify
from trainer.data.records import Placed, Store
from trainer.data.tables import plain
from trainer.errors import InputError, suggest
from trainer.spec import refs
from trainer.spec.fields import CodeRef
from trainer.spec.sources import GymData, HubData, Source
from trainer.usercode import loading

# The columns that some method reads. They mark a table's header, and are found in any case.
KNOWN_COLUMNS = {"prompt", "completion", "references", "messages", "text", "dialogue"}
KNOWN_COLUMNS |= {"chosen", "rejected", "reward", "observation"}
_SPLIT = re.compile(
    r"(?<![a-z])(train|val|dev|test|eval|h[eo]ld[-_]?out)(?:id|idation|uation|ing)?(?:set|data)?(?![a-z])"
)
_NOT_DATA = re.compile(
    r"(readme|licen[cs]e|~\$).*"
    r"|(.*[-_.])?(md5|sha\d+|checksum)(sum)?s?\.(txt|json)"
    r"|(changelog|changes|citation|copying|notice|authors|requirements|manifest)\.(txt|json)"
    r"|(dataset_infos?|dataset_dict|dataset-metadata|metadata|state|config|croissant)\.json"
)


class Row(dict[str, Any]):
    """A row's values by their columns' names, with `where`, its file and line for messages."""

    def __init__(self, columns: Mapping[str, Any], where: str) -> None:
        super().__init__(columns)
        self.where = where

    def error(self, cause: str) -> InputError:
        """Return an `InputError` that names the row's file and line before the cause."""
        return InputError(f"{self.where}: {cause}")

    def need(self, column: str) -> Any:
        """Return a column's value, or raise an `InputError` that says how to name the column."""
        if column not in self:
            raise self.error(
                f"no column '{column}' among {', '.join(self) or 'none'}; "
                f"name yours in the job, as `data.columns: {{{column}: NAME}}`"
            )
        return self[column]

    def spelling_of(self, column: str) -> str | None:
        """Return the row's own name for a column, whatever its case, or None if it has no such column."""
        return (
            column if column in self else next((name for name in self if plain(name) == plain(column)), None)
        )


def read_rows(
    source: Source | Path,
    columns: Mapping[str, str],
    text_column: str,
    loader: CodeRef | None = None,
    numeric: Collection[str] = (),
    encoding: str | None = None,
    split: str | None = None,
) -> Sequence[Row]:
    """Read a source's rows. `columns` maps our names to the file's.

    A bare line or string becomes the column `text_column`. What spells a number in one of the `numeric`
    columns becomes a float. Without an `encoding`, a line that is not UTF-8 is read as Windows-1252.
    A generator needs the `split`, such as `train` or `val.hard`, since each has other questions.
    """
    theirs = {plain(columns.get(name, name)) for name in numeric}
    if isinstance(source, GymData):
        if loader or encoding:
            notify(f"data.{'loader' if loader else 'encoding'} has no effect on {source}, which has no files")
    elif encoding and (loader or isinstance(source, HubData)):
        notify(
            f"data.encoding has no effect on {source}, which {'the loader' if loader else 'datasets'} reads"
        )
    if isinstance(source, HubData):
        found = _from_the_hub(source)
    elif isinstance(source, GymData):
        if split is None:
            raise InputError(f"{source}: only the language-model methods take a generator as their data")
        found = gym.records(source, split)
    else:
        paths = [Path(each) for each in (source if isinstance(source, list) else [source])]
        if loader:
            found = indexed.joined([_loaded(path, loader) for path in paths])
        else:
            found = _from_files(paths, columns, theirs, encoding)

    def as_row(placed: Placed) -> Row:
        where, record = placed
        if isinstance(record, str):
            record = {columns.get(text_column, text_column): record}
        if not isinstance(record, dict):
            raise InputError(f"{where}: a row is an object or a string, not {type(record).__name__}")
        return in_our_terms(record, where, columns, theirs)

    rows = indexed.mapped(found, as_row)
    if not rows:
        raise InputError(f"{source}: has no rows")
    return rows


def in_our_terms(record: dict[Any, Any], where: str, columns: Mapping[str, str], numeric: set[str]) -> Row:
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
    return row


def _from_files(
    paths: list[Path], columns: Mapping[str, str], numeric: set[str], encoding: str | None
) -> Sequence[Placed]:
    """Read the records of all the files. They are held in memory only if together they are few and small."""
    store = Store()
    known = KNOWN_COLUMNS | numeric | set(map(plain, columns.values()))
    table: dict[str, Any] = {"known": known, "numeric": numeric, "columns": columns}
    of_text: dict[str, Callable[..., Sequence[Placed]]] = {
        ".jsonl": records.json_records,
        ".ndjson": records.json_records,
        ".json": records.json_records,
        ".csv": partial(tables.separated, usual=",", **table),
        ".tsv": partial(tables.separated, usual="\t", **table),
        ".txt": records.lines,
    }
    readers: dict[str, Callable[..., Sequence[Placed]]] = {
        **{name: partial(read, encoding=encoding) for name, read in of_text.items()},
        ".parquet": records.parquet,
        ".xlsx": partial(tables.workbook, **table),
    }
    files = [file for path in paths for file in data_files(path, readers)]
    if encoding and not any(ending(file) in of_text for file in files):
        notify(f"data.encoding has no effect on {files[0]}, which is not a text file")
    parts = [readers[ending(file)](file, store=store) for file in files]
    for file, part in zip(files, parts, strict=True):
        if not part and any(parts):
            notify(f"{file}: has no rows")
    found = parts[0] if len(parts) == 1 else indexed.joined(parts)
    is_large = store.size >= records.INDEXED_FROM_BYTES or len(found) >= records.INDEXED_FROM_ROWS
    return found if is_large else list(found)


def _from_the_hub(source: HubData) -> Sequence[Placed]:
    table = hub.load(source)
    if "Image(" in repr(table.features):  # `datasets` would decode each, and lose the bytes of its file
        rows = indexed.Indexed(len(table), lambda row: table.data.slice(row, 1).to_pylist()[0])
        found = indexed.Indexed(
            len(rows), lambda row: (f"{source}: row {row + 1}", records.unpadded(rows[row]))
        )
        return list(found) if table.data.nbytes < records.INDEXED_FROM_BYTES else found
    if table.data.nbytes < records.INDEXED_FROM_BYTES:
        return [(f"{source}: row {number}", records.unpadded(each)) for number, each in enumerate(table, 1)]
    return indexed.Indexed(len(table), lambda row: (f"{source}: row {row + 1}", records.unpadded(table[row])))


def _loaded(path: Path, loader: CodeRef) -> Sequence[Placed]:
    """Return the records that a user's loader makes of a file or folder of any kind."""
    function, name = loading.load(loader), loader.rpartition(":")[2]
    if not callable(function):
        raise InputError(f"data.loader: {loader} cannot be called")
    found = function(path)
    if isinstance(found, str | Mapping) or not isinstance(found, Iterable):
        raise InputError(f"{path}: the loader '{name}' returned {found!r:.60}; it must return or yield rows")
    return [(f"{path}: row {number} from '{name}'", record) for number, record in enumerate(found, 1)]


def ending(file: Path) -> str:
    """Return the ending that gives a file's format, whether or not it is compressed."""
    return inner_name(file).suffix.lower()


def data_files(path: Path, endings: Collection[str]) -> list[Path]:
    """Return a file itself, or in the order of their names the data files of a folder or a pattern."""
    every = refs.files_under(path)
    found = [file for file in every if ending(file) in endings]
    if not path.is_file():
        data = [file for file in found if not _NOT_DATA.fullmatch(inner_name(file).name.lower())]
        found = data if data or path.is_dir() else found  # a pattern may ask for just such files
    if not found:
        if not refs.exists(path):
            raise InputError(f"{path}: no such file")
        raise InputError(
            f"{path}: expected a file ending in {', '.join(endings)}, "
            f"or in one of those and {', '.join(COMPRESSIONS)}"
        )
    check_one_split(path, found, may_join_held_out=not path.is_dir())
    tell_left_out(path, set(every) - set(found))
    originals: dict[Path, Path] = {}
    if copies := [file for file in found if originals.setdefault(inner_name(file.resolve()), file) != file]:
        notify(f"{path}: read although they seem to repeat other files there: {_listed(path, copies)}")
    return found


def tell_left_out(path: Path, files: Collection[Path]) -> None:
    """Give a notice that names the files of a folder or a pattern that are not read, if there are any."""
    if files:
        notify(f"{path}: left out as not data, or of an unknown format: {_listed(path, sorted(files))}")


def check_one_split(path: Path, files: Sequence[Path], *, may_join_held_out: bool) -> None:
    """Refuse a folder or a pattern in which the names of some files mark them as another split.

    With `may_join_held_out`, files that are all held out, such as dev and test, only get a notice.
    """
    named = {file: set(_SPLIT.findall(_name(path, file).lower())) for file in files}
    common = set.intersection(*named.values()) if named else set()
    splits = set().union(*named.values()) - common
    if len(splits) > 1:
        cause = f"several splits ({', '.join(sorted(splits))})"
    elif splits - {"train"}:
        cause = "files that seem to be another split"
    else:
        return
    held_out = [file for file in files if named[file] - common - {"train"}]
    if may_join_held_out and len(held_out) == len(files):
        notify(f"{path}: holds {cause}, which are read as one")
        return
    raise InputError(
        f"{path}: holds {cause}: {_listed(path, held_out)}; "
        "name the files that you mean in a list, or by a pattern that fits only them"
    )


def _name(path: Path, file: Path) -> str:
    return file.relative_to(path if path.is_dir() else refs.holder(path)).as_posix()


def _listed(path: Path, files: Sequence[Path]) -> str:
    more = f" and {len(files) - 10:,} more" if len(files) > 10 else ""
    return ", ".join(_name(path, file) for file in files[:10]) + more
