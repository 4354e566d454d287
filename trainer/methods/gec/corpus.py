"""Read tokenised sentences with their corrections: M2, records, and line-aligned files."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from trainer.data.charsets import read_text
from trainer.data.rows import check_one_split, ending, read_rows, tell_left_out
from trainer.errors import InputError
from trainer.spec import refs

Words = tuple[str, ...]


class GoldEdit(NamedTuple):
    """An annotator's edit in an M2 file: the words [start, end) may become any of the `corrections`."""

    start: int
    end: int
    corrections: tuple[Words, ...]


@dataclass(frozen=True)
class Sentence:
    source: Words
    references: tuple[Words, ...]
    # Each annotator's edits, if the sentence is from an M2 file.
    gold: tuple[tuple[GoldEdit, ...], ...] = field(default=(), compare=False)

    @classmethod
    def of(cls, text: str, references: Sequence[str]) -> "Sentence":
        return cls(tuple(text.split()), tuple(tuple(reference.split()) for reference in references))

    def record(self) -> dict[str, Any]:
        return {"text": " ".join(self.source), "references": [" ".join(each) for each in self.references]}


@dataclass
class Corpus:
    sentences: list[Sentence] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)  # where, and why
    # The skipped sentences, with no references. The M2 score counts them, as the public scorer does.
    unaligned: list[Sentence] = field(default_factory=list)

    def add(self, path: Path, columns: Mapping[str, str], encoding: str | None = None) -> None:
        files, before = refs.files_under(path), len(self.sentences)
        if path.is_dir():
            # One that borrows another's references, such as dev.spellchecked.src, would count them twice.
            sources = [
                file for file in files if file.suffix == ".src" and _references_of(file.with_suffix(""))
            ]
            every, others = files, (".m2", ".json", ".jsonl")
            files = sorted([*sources, *(file for file in every if ending(file) in others)])
            check_one_split(path, files, may_join_held_out=True)
            tell_left_out(path, set(every).difference(files, *map(references_beside, sources)))
        for file in files:
            if ending(file) == ".m2":
                self._add_m2(file, encoding)
            elif file.suffix == ".src":
                self.sentences += aligned(file, references_beside(file), encoding)
            else:
                self.sentences += _records(file, columns, encoding)
        if len(self.sentences) == before:
            raise InputError(
                f"{path}: has no sentences in .m2, .json, .jsonl, or NAME.src with NAME.ref0 files"
            )

    def _add_m2(self, file: Path, encoding: str | None) -> None:
        for where, text, by_annotator in _m2_blocks(file, encoding):
            words, marked = tuple(text.split()), list(by_annotator.values()) or [[]]
            gold = tuple(
                tuple(
                    edit for kind, edit in own if kind != "noop" and 0 <= edit.start <= edit.end <= len(words)
                )
                for own in marked
            )
            # The last two kinds mark an error without correcting it.
            edits = [[edit for kind, edit in own if kind not in ("noop", "UNK", "Um")] for own in marked]
            references, fault = [_applied(words, each) for each in edits], None
            if any(edits) and " ".join(words) != text.rstrip():
                fault = "its offsets may count extra whitespace as a word"
            elif None in references:
                fault = "its edits overlap, or lie outside the sentence"
            if fault:
                self.skipped.append(f"{where}: {fault}")
                self.unaligned += [Sentence(words, (), gold)] if words else []
            elif words:
                self.sentences.append(Sentence(words, tuple(each or () for each in references), gold))


_Edit = tuple[str, GoldEdit]  # with its kind


def _m2_blocks(file: Path, encoding: str | None) -> Iterator[tuple[str, str, dict[str, list[_Edit]]]]:
    block: tuple[str, str, dict[str, list[_Edit]]] | None = None
    for number, line in enumerate(read_text(file, encoding).split("\n"), 1):
        if line == "S" or line.startswith("S "):
            if block:
                yield block
            block = (f"{file}:{number}", line[2:], {})
        elif line.strip():
            match = re.fullmatch(
                r"A (-?\d{1,9}) (-?\d{1,9})\|\|\|(.*?)\|\|\|(.*)\|\|\|[^|]*\|\|\|[^|]*\|\|\|([^|]*)", line
            )
            if not (match and block):
                raise InputError(
                    f"{file}:{number}: expected `S words`, and after it "
                    "`A start end|||type|||correction|||flag|||comment|||annotator`"
                )
            start, end, kind, correction, annotator = match.groups()
            corrections = tuple(
                () if each == "-NONE-" else tuple(each.split()) for each in correction.split("||")
            )
            block[2].setdefault(annotator.strip(), []).append(
                (kind, GoldEdit(int(start), int(end), corrections))
            )
    if block:
        yield block


def _applied(words: Words, edits: list[GoldEdit]) -> Words | None:
    result, done = list[str](), 0
    for start, end, corrections in sorted(edits, key=lambda edit: edit[:2]):
        if not done <= start <= end <= len(words):
            return None
        result += words[done:start] + corrections[0]
        done = end
    return (*result, *words[done:])


def references_beside(source: Path) -> list[Path]:
    """dev.ref0, dev.ref1 and so on, for dev.src and for dev.spellchecked.src."""
    return _references_of(source.with_suffix("")) or _references_of(source.with_suffix("").with_suffix(""))


def _references_of(stem: Path) -> list[Path]:
    pattern = re.compile(rf"{re.escape(stem.name)}\.(ref\d*|tgt|trg)")
    return sorted(file for file in stem.parent.iterdir() if pattern.fullmatch(file.name))


def aligned(source: Path, references: Sequence[Path], encoding: str | None = None) -> list[Sentence]:
    if not references:
        raise InputError(
            f"{source}: no {source.stem}.ref0 lies beside it; name its files as {{source, references}}"
        )
    texts, *corrections = (read_text(file, encoding).rstrip().split("\n") for file in (source, *references))
    for file, lines in zip(references, corrections, strict=True):
        if len(lines) != len(texts):
            raise InputError(f"{file}: has {len(lines)} lines, but {source} has {len(texts)}")
    found = [Sentence.of(text, own) for text, *own in zip(texts, *corrections, strict=True) if text.strip()]
    if not found:
        raise InputError(f"{source}: has no sentences")
    return found


def _records(file: Path, columns: Mapping[str, str], encoding: str | None) -> Iterator[Sentence]:
    for row in read_rows(file, columns, "text", encoding=encoding):
        text, references = row.need("text"), row.need("references")
        references = [references] if isinstance(references, str) else references
        if not isinstance(text, str) or not text.strip():
            raise row.error(f"the text is {text!r:.40}; it must be a sentence")
        if not (
            isinstance(references, list) and references and all(isinstance(each, str) for each in references)
        ):
            raise row.error(f"the references are {references!r:.40}; they must be one or more sentences")
        yield Sentence.of(text, references)
