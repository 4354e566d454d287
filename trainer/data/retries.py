"""Try an operation on a file again when a network volume fails for a moment."""

import errno
from collections.abc import Callable
from typing import TypeVar

import tenacity

T = TypeVar("T")

# NFS gives ESTALE for a file that another machine has replaced, and the others while its server is away.
_TRANSIENT = (errno.ESTALE, errno.EIO, errno.ETIMEDOUT, errno.ENOTCONN, errno.EHOSTDOWN)
PAUSES_SECONDS = (0.0, 0.1, 0.4, 1.5, 4.0, 8.0, 16.0)


def is_transient(error: BaseException) -> bool:
    """Return whether an error is one that a network volume may give now, and not a moment later."""
    return isinstance(error, OSError) and error.errno in _TRANSIENT


def retried(operation: Callable[[], T]) -> T:
    """Return an operation's result, trying for half a minute while its errors are transient.

    The operation must open its file by name, since a stale handle stays stale.
    """
    return tenacity.Retrying(
        retry=tenacity.retry_if_exception(is_transient),
        wait=tenacity.wait_chain(*map(tenacity.wait_fixed, PAUSES_SECONDS)),
        stop=tenacity.stop_after_attempt(len(PAUSES_SECONDS) + 1),
        reraise=True,
    )(operation)
