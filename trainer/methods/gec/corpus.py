"""Sentences with their corrections, from M2 files, records, line-aligned files, or made-up errors.

`Text` cuts ordinary text into words as the corpora do, and writes corrected words back with its spacing.
"""

import itertools
import random
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from trainer.data.charsets import read_text
from trainer.data.rows import check_one_split, ending, read_rows, tell_left_out
from trainer.errors import InputError
from trainer.methods.gec.labels import TRANSFORMS
from trainer.spec import refs

Words = tuple[str, ...]
_CLITIC = r"(?:n't|'(?:s|re|ve|ll|d|m))\b"
_WORD = re.compile(
    rf"""(?:https?://|www\.)\S*[\w/]
    | \b[\w.+-]{{1,64}}@\w[\w.-]*\w
    | (?:Mr|Mrs|Ms|Dr|Prof|St|etc|vs)\. | (?:[a-z]\.){{2,}}
    | \d+(?:[.,:/]\d+)+
    | (?<=\w){_CLITIC}
    | \w+?(?={_CLITIC})
    | \w+(?:(?!{_CLITIC})[-']\w+)*
    | \.{{2,}} | -{{2,}} | \S""",
    re.VERBOSE | re.IGNORECASE,
)
_ATTACHES_LEFT = re.compile(rf"[.,;:!?%)\]}}]+|{_CLITIC}", re.IGNORECASE)
_STRAIGHT = str.maketrans("\u2018\u2019\u201c\u201d", "''\"\"")
_CLEAN_SHARE = 0.15
_PREPOSITIONS = ("in", "on", "at", "of", "for", "to", "with", "from")
_CONFUSED = [
    ("a", "an"), ("is", "are"), ("was", "were"), ("has", "have"), ("does", "do"), ("this", "these"),
    ("their", "there"), ("than", "then"), ("much", "many"), ("who", "which"),
]  # fmt: skip
_FOR = {word: other for pair in _CONFUSED for word, other in (pair, pair[::-1])}
_BEFORE_A_BARE_VERB = {"to", "can", "will", "should", "must", "could", "would", "may", "not", "n't"}
_NOT_PLURAL = {"always", "sometimes", "perhaps", "news", "does", "nowadays", "towards", "besides"}

_Error = tuple[str, int, list[str]]  # its kind, and what the word at a place becomes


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
    """Return a source file's references: dev.ref0 and so on, for dev.src or dev.spellchecked.src."""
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


@dataclass(frozen=True)
class Text:
    """Ordinary text cut into words as the corpora do, with what is needed to write it back as it was."""

    words: list[str]  # with straight quotes, as the model knows them
    written: list[str]
    gaps: list[str]  # before each word, and after the last

    @classmethod
    def of(cls, text: str) -> "Text":
        found = list(_WORD.finditer(text.translate(_STRAIGHT)))
        ends, starts = [0, *(word.end() for word in found)], [*(word.start() for word in found), len(text)]
        gaps = [text[end:start] for end, start in zip(ends, starts, strict=True)]
        return cls([word[0] for word in found], [text[word.start() : word.end()] for word in found], gaps)

    def sentences(self) -> list[list[str]]:
        """Return the words by sentence. A sentence ends at `.`, `?` or `!` if a space follows."""
        found: list[list[str]] = [[]]
        for word, gap_after in zip(self.words, self.gaps[1:], strict=True):
            found[-1].append(word)
            if word in (".", "?", "!") and gap_after:
                found.append([])
        return [sentence for sentence in found if sentence]

    def rewritten(self, edits: Sequence[tuple[int, int, Sequence[str]]]) -> str:
        """Return the text in its own spacing, after edits that turn words [start, end) into others."""
        pieces: list[tuple[int | None, str]] = []  # the place of the word that each stands for
        done = 0
        for start, end, words in [*edits, (len(self.words), len(self.words), ())]:
            pieces += [(place, self.written[place]) for place in range(done, start)]
            pieces += [(start if n == 0 and end > start else None, word) for n, word in enumerate(words)]
            done = end
        if not pieces:
            return self.gaps[0]
        spaced = (
            self._gap(before, place, word) + word for (before, _), (place, word) in itertools.pairwise(pieces)
        )
        return self.gaps[0] + pieces[0][1] + "".join(spaced) + self.gaps[-1]

    def _gap(self, before: int | None, place: int | None, word: str) -> str:
        """Return the space before a word of the result.

        `place` and `before` are the places in the original of this word and of the last, or None for a new
        one.
        """
        if place is not None and word == self.written[place]:
            is_mark = not word[0].isalnum() or _ATTACHES_LEFT.fullmatch(self.words[place])
            if before == place - 1 or (is_mark and place > 0):
                return self.gaps[place]
        if _ATTACHES_LEFT.fullmatch(word):
            return ""
        if (
            before is not None
            and self.words[before] in '"([{$'
            and (before == 0 or self.gaps[before])
            and not self.gaps[before + 1]
        ):
            return ""
        return (self.gaps[place] if place else "") or " "


def corrupted(file: Path, copies: int, encoding: str | None = None) -> list[Sentence]:
    """Return copies of a file's correct sentences, with the errors that learners make most.

    The errors depend on the sentence alone, so that every seed is validated on the same ones.
    """
    sentences = []
    for line in read_text(file, encoding).split("\n"):
        words = Text.of(line).words
        for copy in range(copies) if words else ():
            generator = random.Random(f"{copy} {words}")
            source = words if generator.random() < _CLEAN_SHARE else _with_errors(words, generator)
            sentences.append(Sentence(tuple(source or words), (tuple(words),)))
    if not sentences:
        raise InputError(f"{file}: has no sentences")
    return sentences


def _with_errors(words: list[str], generator: random.Random) -> list[str]:
    """Return the words with one to three errors, each of another kind, so that no kind dominates."""
    by_kind: dict[str, list[tuple[int, list[str]]]] = {}
    for kind, place, new in _possible(words, generator):
        if new != [words[place]]:
            by_kind.setdefault(kind, []).append((place, new))
    kinds = generator.sample(list(by_kind), min(len(by_kind), generator.randint(1, 3)))
    chosen = dict(generator.choice(by_kind[kind]) for kind in kinds)
    return [new for place, word in enumerate(words) for new in chosen.get(place, [word])]


def _possible(words: list[str], generator: random.Random) -> Iterator[_Error]:
    for place, word in enumerate(words):
        before = words[place - 1].lower() if place else ""
        if word[0].isupper():
            yield "case", place, [word.lower()]
        if word in ("a", "an", "the"):
            yield "article", place, []
        if word in _FOR:
            yield "confusion", place, [_FOR[word]]
        if word in _PREPOSITIONS:
            yield "preposition", place, generator.choice([[], [generator.choice(_PREPOSITIONS)]])
        if word == ",":
            yield "comma", place, []
        if place == len(words) - 1 and word in ".?!" and generator.random() < 0.5:
            yield "stop", place, []
        if word.isalpha() and word.islower() and generator.random() < 0.04:
            yield "extra", place, generator.choice([[word, word], [word, ","], ["the", word]])
        if len(word) > 3 and word.islower() and word not in _NOT_PLURAL:
            if word.endswith("s") and not word.endswith(("ss", "us", "is", "ies", "hes", "ses", "xes")):
                yield "number", place, [word[:-1]]
            elif word.endswith(("ed", "ing")):
                yield (
                    "verb",
                    place,
                    [TRANSFORMS[f"$TRANSFORM_VERB_{'VBN' if word.endswith('ed') else 'VBG'}_VB"](word)],
                )
        if before in _BEFORE_A_BARE_VERB:
            yield (
                "verb",
                place,
                [TRANSFORMS[f"$TRANSFORM_VERB_VB_{generator.choice(['VBZ', 'VBD', 'VBG'])}"](word)],
            )
