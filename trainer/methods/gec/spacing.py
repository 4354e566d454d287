"""Cut ordinary text into words as the corpora do, and write corrected words back with the text's spacing."""

import itertools
import re
from collections.abc import Sequence
from dataclasses import dataclass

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


@dataclass(frozen=True)
class Text:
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
        """One ends at a full stop, a question mark or an exclamation mark that a space follows."""
        found: list[list[str]] = [[]]
        for word, gap_after in zip(self.words, self.gaps[1:], strict=True):
            found[-1].append(word)
            if word in (".", "?", "!") and gap_after:
                found.append([])
        return [sentence for sentence in found if sentence]

    def rewritten(self, edits: Sequence[tuple[int, int, Sequence[str]]]) -> str:
        """Each edit turns the words [start, end) into others."""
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
        """Between two pieces of the result."""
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
