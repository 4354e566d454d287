"""Read users' data as rows, whatever its format. Every row knows where it came from."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from trainer.data import hub, indexed, records, tables
from trainer.data.folders import data_files, ending
from trainer.data.notices import notify
from trainer.data.store import Placed, Store
from trainer.data.tables import plain
from trainer.errors import InputError, suggest
from trainer.spec.fields import CodeRef
from trainer.spec.sources import HubData, Source
from trainer.usercode import loading

# The columns that some method reads. They mark a table's header, and are found in any case.
KNOWN_COLUMNS = {"prompt", "completion", "references", "messages", "text", "dialogue"}
KNOWN_COLUMNS |= {"chosen", "rejected", "reward", "observation"}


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
    encoding: str | None = None,
) -> Sequence[Row]:
    """Read a source's rows. `columns` maps our names to the file's.

    A bare line or string becomes the column `text_column`. What spells a number in one of the `numeric`
    columns becomes a float. Without an `encoding`, a line that is not UTF-8 is read as Windows-1252.
    """
    theirs = {plain(columns.get(name, name)) for name in numeric}
    if encoding and (loader or isinstance(source, HubData)):
        notify(
            f"data.encoding has no effect on {source}, which {'the loader' if loader else 'datasets'} reads"
        )
    if isinstance(source, HubData):
        found = _from_the_hub(source)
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
    if table.data.nbytes < records.INDEXED_FROM_BYTES:
        return [(f"{source}: row {number}", records.unpadded(each)) for number, each in enumerate(table, 1)]
    return indexed.Indexed(len(table), lambda row: (f"{source}: row {row + 1}", records.unpadded(table[row])))


def _loaded(path: Path, loader: CodeRef) -> Sequence[Placed]:
    """What a user's function makes of a file or folder of any kind."""
    function, name = loading.load(loader), loader.rpartition(":")[2]
    if not callable(function):
        raise InputError(f"data.loader: {loader} cannot be called")
    found = function(path)
    if isinstance(found, str | Mapping) or not isinstance(found, Iterable):
        raise InputError(f"{path}: the loader '{name}' returned {found!r:.60}; it must return or yield rows")
    return [(f"{path}: row {number} from '{name}'", record) for number, record in enumerate(found, 1)]
