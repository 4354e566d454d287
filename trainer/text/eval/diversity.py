"""How varied a set of texts is, over lower-cased words."""

import math
import re
from collections import Counter
from collections.abc import Sequence

from trainer.usercode.rewards import mean

_SEGMENT = 100


def diversity(texts: Sequence[str]) -> dict[str, float | None]:
    """Return the distinct share, entropy and count of unique 1- and 2-grams, and the texts' MSTTR."""
    worded = [re.findall(r"\w+", text.lower()) for text in texts]
    figures: dict[str, float | None] = {}
    for n in (1, 2):
        counts = Counter(tuple(words[at : at + n]) for words in worded for at in range(len(words) - n + 1))
        total = counts.total()
        bits = sum(count * math.log2(total / count) for count in counts.values())
        figures[f"distinct_{n}"] = len(counts) / total if total else None
        figures[f"entropy_{n}"] = bits / total if total else None
        figures[f"unique_{n}"] = sum(count == 1 for count in counts.values())
    # The mean segmental type-token ratio: unlike distinct_1, it does not fall as the set grows.
    stream = [word for words in worded for word in words]
    starts = range(0, len(stream) - _SEGMENT + 1, _SEGMENT)
    return figures | {"msttr": mean(len(set(stream[at : at + _SEGMENT])) / _SEGMENT for at in starts)}
