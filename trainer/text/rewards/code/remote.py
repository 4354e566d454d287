"""The pipe between a program and its tests, over which each calls the other's objects.

Plain data is copied. Any other object stays where it is, and the other side gets a `Remote` for it. This runs
in the sandbox, where it can import nothing of rlk but `values`.
"""

import builtins
import json
import operator
import os
import sys
from collections.abc import Callable

from trainer.text.rewards.code.values import Encoded, decode, encode

Operation = Callable[..., object]

# A `Remote` forwards the first kind always, and the second only if both operands are the other side's.
_FORWARDED: dict[str, Operation] = {
    each.__name__: each for each in (bool, float, hash, int, iter, len, next, repr, str)
} | {name: getattr(operator, name) for name in ("getitem", "setitem", "delitem")}
_BINARY: dict[str, Operation] = {
    name: getattr(operator, name)
    for name in ("eq", "ne", "lt", "le", "gt", "ge", "add", "sub", "mul", "truediv")
}


class GoneError(BaseException):
    """The other side has ended, or has sent nonsense. A test's `except Exception` lets this through."""


def _call(function: Operation, arguments: list[object], keywords: dict[str, object]) -> object:
    """Call a function, and return its result with its arguments, which it may have changed in place."""
    result = function(*arguments, **keywords)
    return result, [*arguments, *keywords.values()] if result is None else []


OPERATIONS: dict[str, Operation] = {
    **_FORWARDED,
    **_BINARY,
    "call": _call,
    "getattr": getattr,
    "setattr": setattr,
    "isinstance": isinstance,
}


class Link:
    """One end of the pipe. While it waits for an answer, it carries out the other end's requests."""

    def __init__(self, operations: dict[str, Operation]) -> None:
        """Open the descriptors that the sandbox has given this process as its arguments."""
        self._reader, self._writer = os.fdopen(int(sys.argv[1]), "rb"), os.fdopen(int(sys.argv[2]), "wb")
        del sys.argv[1:]
        self._operations, self._own, self._theirs = operations, list[object](), dict[int, Remote]()
        self._numbers: dict[int, int] = {}  # of the objects in `_own`, by their ids
        self.is_used = self.is_broken = False

    def ask(self, operation: str, *arguments: object) -> object:
        """Have the other side carry out an operation, and return its result or raise its error."""
        self.is_used = True
        self._send(self._message(operation, arguments))
        kind, parts = self.serve()
        if kind == "result":
            return parts[0]
        raise _error(str(parts[0]), str(parts[-1]), ends_iteration=operation == "next")

    def serve(self) -> tuple[str, list[object]]:
        """Carry out the other side's requests until it sends an answer, and return that."""
        while True:
            kind, parts = self._receive()
            if kind in ("result", "error"):
                return kind, parts
            try:
                reply = self._message("result", [self._operations[kind](*parts)])
            except Exception as error:
                name = next(each.__name__ for each in type(error).__mro__ if each.__module__ == "builtins")
                reply = self._message("error", [name, str(error)])
            self._send(reply)

    def _message(self, kind: str, parts: tuple[object, ...] | list[object]) -> bytes:
        return json.dumps([kind, *(encode(each, self._refer) for each in parts)]).encode() + b"\n"

    def _send(self, message: bytes) -> None:
        try:
            self._writer.write(message)
            self._writer.flush()
        except OSError:
            self.is_broken = True
        if self.is_broken:
            raise GoneError

    def _receive(self) -> tuple[str, list[object]]:
        try:
            kind, first, *rest = json.loads(self._reader.readline())
            return str(kind), [decode(each, self._resolve) for each in (first, *rest)]
        except Exception:
            self.is_broken = True
            raise GoneError from None

    def _refer(self, value: object) -> Encoded:
        if isinstance(value, Remote):
            return ["yours", value._number]
        if id(value) not in self._numbers:
            self._numbers[id(value)] = len(self._own)
            self._own.append(value)
        return ["mine", self._numbers[id(value)]]

    def _resolve(self, owner: str, number: int) -> object:
        return (
            self._own[number] if owner == "yours" else self._theirs.setdefault(number, Remote(self, number))
        )


def _error(name: str, message: str, ends_iteration: bool) -> Exception:
    """Return the built-in exception of that name, unless raising it could cut a test short."""
    kind = getattr(builtins, name, None)
    is_plain = isinstance(kind, type) and issubclass(kind, Exception)
    # A StopIteration from a call would quietly end `all(map(...))`.
    if kind is None or not is_plain or (issubclass(kind, StopIteration) and not ends_iteration):
        return RuntimeError(message)
    error: Exception = kind.__new__(kind)  # some constructors take more than a message
    error.args = (message,)
    return error


class Remote:
    """An object of the other side. It never equals plain data, and never sees what it is compared with."""

    _link: Link
    _number: int

    def __init__(self, link: Link, number: int) -> None:
        vars(self).update(_link=link, _number=number)

    def __call__(self, *arguments: object, **keywords: object) -> object:
        match self._link.ask("call", self, list(arguments), keywords):
            case (None, list(changed)):
                # Only a function that returns None may change its arguments. Otherwise one could empty `x`
                # to pass `assert f(x) == sorted(x)`.
                for argument, new in zip((*arguments, *keywords.values()), changed, strict=True):
                    _update(argument, new)
                return None
            case (result, _):
                return result
        raise RuntimeError("not the result of a call")

    def __getattr__(self, name: str) -> object:
        if name.startswith("__"):  # libraries look for such hooks, and would hand them the expected value
            raise AttributeError(name)
        return self._link.ask("getattr", self, name)

    def __setattr__(self, name: str, value: object) -> None:
        self._link.ask("setattr", self, name, value)

    def __instancecheck__(self, instance: object) -> bool:
        return isinstance(instance, Remote) and bool(self._link.ask("isinstance", instance, self))


def _update(argument: object, new: object) -> None:
    if isinstance(argument, list | bytearray) and isinstance(new, type(argument)):
        argument[:] = new
    elif isinstance(argument, dict | set) and isinstance(new, type(argument)):
        argument.clear()
        argument.update(new)


def _forwarding(name: str) -> Operation:
    def method(self: Remote, *arguments: object) -> object:
        if name in _BINARY and not isinstance(arguments[0], Remote):
            return NotImplemented
        return self._link.ask(name, self, *arguments)

    return method


for _name in (*_FORWARDED, *_BINARY):
    setattr(Remote, f"__{_name}__", _forwarding(_name))
