"""Narrow a split to a random sample of its rows, so that a large one can be scored quickly."""

import random
from typing import Protocol, runtime_checkable

from trainer.text.data.dataset import PromptDataset


@runtime_checkable
class HasDataset(Protocol):
    """A loaded language model that shows its tokenizer and its rows."""

    dataset: PromptDataset


def keep_a_sample(dataset: PromptDataset, split: str, rows: int) -> None:
    """Drop all but so many rows of a split. The same ones stay for any seed, and they keep their order."""
    examples, references = dataset.examples[split], dataset.references[split]
    # Files are often sorted by topic or difficulty, so their first rows would be a biased sample.
    numbers = sorted(random.Random("sample").sample(range(len(examples)), min(rows, len(examples))))
    dataset.examples[split] = [examples[n] for n in numbers]
    dataset.references[split] = [references[n] for n in numbers] if references else []
