"""Put the calls that score a batch through the journal, with what they draw from the global generators."""

import base64
from collections.abc import Callable
from typing import Any

from trainer.engine import randomness
from trainer.engine.journal import Journal, hash_request

# The types of reward and metric that are not rlk's own pure computations.
RECORDED_TYPES = ("python", "judge", "code")


def recorded(
    journal: Journal, place: int, request: Any, where: str, name: str, call: Callable[[], Any]
) -> Any:
    """Return the answer of a batch's only call. The arguments are those of `RecordedCalls`."""
    if not journal.is_kept:
        return call()
    calls = RecordedCalls(journal, place, request, where)
    if (answer := calls.find(name)) is None:
        record = calls.recorder(name)
        record(answer := call())
    calls.close()
    return answer


class RecordedCalls:
    """The calls that score one batch. Each is answered from the journal, or else made and recorded.

    Whatever draws next from the global generators depends on a call that has drawn from them. So the answers
    of such calls share one entry with the generators' last state, and are reused together or not at all.
    """

    def __init__(
        self, journal: Journal, place: int, request: Any, where: str, *, is_whole: bool = True
    ) -> None:
        """`request` is what the calls are given, and `where` names that in a message.

        Without `is_whole`, one of the calls is made in any case, and may draw from the generators.
        """
        self._journal, self._place, self._where = journal, place, where
        self._request, self._at_first = hash_request(place, request), randomness.global_states()
        self._found = journal.find(place, self._request, f"the scoring of {where}") if is_whole else None
        self._drawn: dict[str, Any] = {}

    def find(self, name: str) -> Any:
        """Return what the source `name` answered, or None if it must be called."""
        if self._found and name in self._found["answers"]:
            return self._found["answers"][name]
        return self._journal.find(self._place, [self._request, name], f"'{name}' on {self._where}")

    def recorder(self, name: str) -> Callable[[Any], None]:
        """Return a function that records the answer of a call that is about to be made."""
        before = randomness.global_states()

        def record(answer: Any) -> None:
            if randomness.global_states() != before:
                self._drawn[name] = answer
            else:
                self._journal.record(self._place, [self._request, name], answer)

        return record

    def close(self, *, keeps_generators: bool = True) -> None:
        """Leave the global generators as the calls did, unless they are about to be seeded again."""
        if self._found:
            states = self._found["generators"]
            randomness.set_global_states({name: base64.b64decode(text) for name, text in states.items()})
            return
        states = randomness.global_states() if self._drawn and keeps_generators else {}
        moved = {name: state for name, state in states.items() if state != self._at_first[name]}
        generators = {name: base64.b64encode(state).decode() for name, state in moved.items()}
        self._journal.record(self._place, self._request, {"answers": self._drawn, "generators": generators})
