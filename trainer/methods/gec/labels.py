"""What each edit label does to a word, under GECToR's names."""

import functools
from collections.abc import Callable, Iterable, Sequence
from itertools import permutations
from pathlib import Path

from trainer.data.charsets import read_text
from trainer.errors import InputError

START, KEEP, DELETE, UNKNOWN = "$START", "$KEEP", "$DELETE", "$UNKNOWN"
APPEND, REPLACE = "$APPEND_", "$REPLACE_"
SPLIT = "$TRANSFORM_SPLIT_HYPHEN"
MERGES = {"$MERGE_SPACE": "", "$MERGE_HYPHEN": "-"}
SWAP = "$MERGE_SWAP"


@functools.lru_cache(maxsize=2**18)
def _verb_form(was: str, becomes: str, word: str) -> str:
    """Return a verb of the form `was` in the form `becomes`. Any other word comes back as it is."""
    import lemminflect

    for lemma in lemminflect.getAllLemmas(word, "VERB").get("VERB", ()):
        if word in lemminflect.getInflection(lemma, was, inflect_oov=False):
            return next(iter(lemminflect.getInflection(lemma, becomes, inflect_oov=False)), word)
    return word


# From one word to one word.
TRANSFORMS: dict[str, Callable[[str], str]] = {
    "$TRANSFORM_CASE_LOWER": str.lower,
    "$TRANSFORM_CASE_CAPITAL": str.capitalize,
    "$TRANSFORM_CASE_UPPER": str.upper,
    "$TRANSFORM_CASE_CAPITAL_1": lambda word: word[0] + word[1:].capitalize(),
    "$TRANSFORM_AGREEMENT_PLURAL": lambda word: f"{word}s",
    "$TRANSFORM_AGREEMENT_SINGULAR": lambda word: word.removesuffix("s") or word,
} | {
    f"$TRANSFORM_VERB_{was}_{becomes}": functools.partial(_verb_form, was, becomes)
    for was, becomes in permutations(("VB", "VBZ", "VBD", "VBN", "VBG"), 2)
}
WORDLESS = (KEEP, DELETE, UNKNOWN, *MERGES, SPLIT, *TRANSFORMS)


def apply_one(words: Sequence[str], place: int, label: str) -> list[str]:
    """Return the words after one label is applied at a place. A label that does not fit does nothing.

    The words begin with $START, which can only be appended to.
    """
    word, end = words[place], place + 1
    if label.startswith(APPEND):
        new = [word, label.removeprefix(APPEND)]
    elif place == 0:
        new = [word]
    elif label == DELETE:
        new = []
    elif label.startswith(REPLACE):
        new = [label.removeprefix(REPLACE)]
    elif label == SPLIT:
        new = [part for part in word.split("-") if part] or [word]
    elif label in MERGES and end < len(words):
        new, end = [word + MERGES[label] + words[end]], end + 1
    elif label == SWAP and end < len(words):
        new, end = [words[end], word], end + 1
    else:
        new = [TRANSFORMS.get(label, str)(word)]
    return [*words[:place], *new, *words[end:]]


def apply(words: Sequence[str], labels: Sequence[str]) -> list[str]:
    """Return the words after each one's label is applied, from right to left so that places stay valid."""
    result = list(words)
    for place in reversed(range(min(len(words), len(labels)))):
        if labels[place] != KEEP:
            result = apply_one(result, place, labels[place])
    return result


class Vocabulary:
    """The edit labels that a tagger can give, numbered from $KEEP as 0."""

    def __init__(self, labels: Iterable[str]) -> None:
        self.labels = list(dict.fromkeys([KEEP, *labels, UNKNOWN]))
        self.numbers = {label: number for number, label in enumerate(self.labels)}

    def __len__(self) -> int:
        return len(self.labels)

    def __contains__(self, label: str) -> bool:
        return label in self.numbers

    @classmethod
    def read(cls, file: Path) -> "Vocabulary":
        """Read a file with a label on each line, such as GECToR's labels.txt."""
        labels = []
        for number, line in enumerate(read_text(file).split("\n"), 1):
            label = line.strip()
            has_word = label.startswith((APPEND, REPLACE)) and len(label.partition("_")[2].split()) == 1
            if has_word or label in (*WORDLESS, SWAP):
                labels.append(label)
            elif label not in ("", "@@UNKNOWN@@", "@@PADDING@@"):
                raise InputError(f"{file}:{number}: {label!r:.60} is not an edit label, such as $APPEND_the")
        if not labels:
            raise InputError(f"{file}: has no labels")
        return cls(labels)
