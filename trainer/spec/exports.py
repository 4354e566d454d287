"""What a job says of its export, so that the commands that use one need to know no method."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ExportTraits:
    """What `rlk eval` and `rlk predict` must know of an export before they load it."""

    # Whether the model that training started from must be at hand: to load the export, and to score it.
    loading_needs_base: bool = False
    scoring_needs_base: bool = False
    # Whether the input is a document with one prediction for each line, blank lines included.
    line_for_line: bool = False
    # The keys of a prediction that can be printed.
    views: tuple[str, ...] = ("text",)
