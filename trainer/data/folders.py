"""Choose the data files among those of a folder or a pattern."""

import re
from collections.abc import Collection, Sequence
from pathlib import Path

from trainer.data.compression import COMPRESSIONS, inner_name
from trainer.data.notices import notify
from trainer.errors import InputError
from trainer.spec import refs

_SPLIT = re.compile(
    r"(?<![a-z])(train|val|dev|test|eval|h[eo]ld[-_]?out)(?:id|idation|uation|ing)?(?:set|data)?(?![a-z])"
)
_NOT_DATA = re.compile(
    r"(readme|licen[cs]e|~\$).*"
    r"|(.*[-_.])?(md5|sha\d+|checksum)(sum)?s?\.(txt|json)"
    r"|(changelog|changes|citation|copying|notice|authors|requirements|manifest)\.(txt|json)"
    r"|(dataset_infos?|dataset_dict|dataset-metadata|metadata|state|config|croissant)\.json"
)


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
