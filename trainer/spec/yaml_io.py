"""YAML that keeps users' values as they typed them, and remembers where each one stood.

PyYAML follows YAML 1.1, where `1e-5` is text, `on` is true and `010` is 8. Plain scalars are typed
here by the rules of YAML 1.2 instead.
"""

import codecs
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from trainer.errors import InputError

Key = tuple[str | int, ...]

MAX_VALUES = 100_000  # after aliases are expanded
MAX_BYTES = 2**22  # of a file, and of its text after aliases are expanded
MAX_DEPTH = 50

_INTEGER = re.compile(r"[-+]?(0|[1-9](_?[0-9]){0,999})\Z")
_FLOAT = re.compile(r"[-+]?((0|[1-9][0-9]*)(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]+)?\Z")
_WORDS = {
    spelling: value
    for word, value in {"": None, "~": None, "null": None, "true": True, "false": False}.items()
    for spelling in (word, word.title(), word.upper())
}


@dataclass(frozen=True)
class Place:
    """Where a value was given, and the folder that its paths are relative to."""

    label: str
    folder: Path

    def __str__(self) -> str:
        return self.label


@dataclass
class Document:
    """Parsed settings, with the place at which each key was given."""

    value: Any = None
    places: dict[Key, Place] = field(default_factory=dict)

    def place_of(self, key: Key) -> Place:
        """Return the place of `key`, or else of the nearest section around it that was given."""
        while key not in self.places:
            key = key[:-1]
        return self.places[key]

    def section(self, name: str | int) -> "Document":
        """Return the document of one entry of this mapping or list."""
        places = {key[1:]: place for key, place in self.places.items() if key[:1] == (name,)}
        return Document(self.value[name], {(): self.place_of((name,))} | places)


def dotted(key: Key) -> str:
    return ".".join(map(str, key))


def read(path: Path) -> Document:
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_BYTES + 1)
        if len(raw) > MAX_BYTES:
            raise InputError(f"{path}: holds over {MAX_BYTES >> 20} MiB, so it is no file of settings")
        is_utf16 = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        text = raw.decode("utf-16" if is_utf16 else "utf-8-sig")
    except OSError as error:
        raise InputError(f"{path}: cannot be read: {error.strerror}") from None
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}:{line}: not UTF-8 text; save the file as UTF-8") from None
    return parse(text, str(path), path.absolute().parent)


def parse(text: str, name: str, folder: Path, *, numbered: bool = True) -> Document:
    document, count, characters = Document(), 0, 0

    def place(line: int) -> Place:
        return Place(f"{name}:{line + 1}" if numbered else name, folder)

    def check_size(depth: int, line: int) -> None:
        if count > MAX_VALUES or depth > MAX_DEPTH:
            raise InputError(
                f"{place(line)}: more than {MAX_VALUES:,} values or {MAX_DEPTH} levels of nesting"
            )

    def build(node: yaml.Node, key: Key, line: int) -> Any:
        nonlocal count, characters
        count += 1
        check_size(len(key), line)
        characters += sum(len(each) for each in (*key[-1:], node.value) if isinstance(each, str))
        if characters > MAX_BYTES:
            raise InputError(f"{place(line)}: more than {MAX_BYTES >> 20} MiB of text")
        document.places[key] = place(line)
        if isinstance(node, yaml.SequenceNode):
            return [build(item, (*key, i), item.start_mark.line) for i, item in enumerate(node.value)]
        if isinstance(node, yaml.MappingNode):
            return build_mapping(node, key)
        return _typed(node.value) if node.tag == _PLAIN else node.value

    def entries(node: yaml.MappingNode, depth: int) -> list[tuple[yaml.Node, yaml.Node]]:
        """Return a mapping's own entries, after those that `<<` merges in and it does not replace."""
        nonlocal count
        own = [entry for entry in node.value if (entry[0].tag, entry[0].value) != (_PLAIN, "<<")]
        merged, names = [], {_name(name) for name, _ in own}
        for name, value in node.value:
            if (name.tag, name.value) != (_PLAIN, "<<"):
                continue
            for other in value.value if isinstance(value, yaml.SequenceNode) else [value]:
                if not isinstance(other, yaml.MappingNode):
                    raise InputError(f"{place(name.start_mark.line)}: << takes a mapping, or a list of them")
                count += 1 + len(other.value)
                check_size(depth, name.start_mark.line)
                new = [entry for entry in entries(other, depth + 1) if _name(entry[0]) not in names]
                names.update(_name(entry[0]) for entry in new)
                merged += new
        return merged + own

    def build_mapping(node: yaml.MappingNode, key: Key) -> dict[str, Any]:
        mapping: dict[str, Any] = {}
        for name_node, value_node in entries(node, 0):
            name, line = name_node.value, name_node.start_mark.line
            if not isinstance(name, str):
                raise InputError(f"{place(line)}: a key must be text; quote values that contain {{ }}")
            if name in mapping:
                earlier = document.places[(*key, name)]
                raise InputError(f"{place(line)}: '{name}' is given twice, first at {earlier}")
            mapping[name] = build(value_node, (*key, name), line)
        return mapping

    document.places[()] = place(0)
    try:
        root = yaml.compose(text, Loader=_Loader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line if error.problem_mark else 0
        cause = "a tab; indent with spaces" if "'\\t'" in str(error.problem) else error.problem
        raise InputError(f"{place(line)}: not valid YAML: {cause}") from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position)
        raise InputError(f"{place(line)}: not valid YAML: {error.reason}") from None
    except RecursionError:
        raise InputError(f"{name}: more than {MAX_DEPTH} levels of nesting") from None
    if root is not None:
        document.value = build(root, (), root.start_mark.line)
    return document


def dump(value: Any) -> str:
    """Return YAML text that reads back as `value` under YAML 1.1 and 1.2 alike."""
    return yaml.dump(value, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=1000)


def _name(key: yaml.Node) -> str | None:
    return key.value if isinstance(key, yaml.ScalarNode) else None


def _typed(plain: str) -> Any:
    if plain in _WORDS:
        return _WORDS[plain]
    if _INTEGER.match(plain):
        return int(plain)
    return float(plain) if _FLOAT.match(plain) else plain


_PLAIN = "!plain"


class _Loader(yaml.SafeLoader):
    """A loader that only tags unquoted scalars, and leaves their types to `_typed`."""

    def resolve(self, kind: Any, value: Any, implicit: Any) -> Any:
        if kind is yaml.ScalarNode and implicit[0]:
            return _PLAIN
        return super().resolve(kind, value, implicit)


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_text(self, text: str) -> yaml.ScalarNode:
        # YAML 1.1 readers other than PyYAML also take y and n for booleans.
        ambiguous = _typed(text) is not text or text in ("y", "Y", "n", "N") or not text.isprintable()
        return self.represent_scalar("tag:yaml.org,2002:str", str(text), style='"' if ambiguous else None)


_Dumper.add_representer(str, _Dumper.represent_text)
