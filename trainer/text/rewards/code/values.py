"""Write values as JSON for the pipe between a program and its tests, and read them again.

What is read has one of the standard types, whatever the other side has sent, so none of a program's code
takes part in a comparison. This runs in the sandbox, where it can import nothing else of rlk.
"""

import collections
import importlib
import numbers
import sys
from collections.abc import Callable, ItemsView, KeysView, ValuesView

Encoded = object  # what `json` can write

# A subclass comes before its base. Each is written as its items, and made again by calling it with them.
_MAPPINGS = (collections.Counter, collections.OrderedDict, dict)
_COLLECTIONS = (list, tuple, set, frozenset, collections.deque, bytes, bytearray)
_BY_NAME = {kind.__name__: kind for kind in (*_MAPPINGS, *_COLLECTIONS)}
# These are written as text, and their modules are imported only if such a value turns up.
_AS_TEXT = {
    "Decimal": "decimal",
    "Fraction": "fractions",
    "datetime": "datetime",
    "date": "datetime",
    "time": "datetime",
}
# A test may pass one of these types itself, for the program to use with `isinstance`.
_TYPES = {kind.__name__: kind for kind in (bool, complex, float, int, str)} | _BY_NAME
_LARGE = 2**64  # Python limits the decimal digits of a number, and not the hexadecimal ones


def encode(value: object, refer: Callable[[object], Encoded]) -> Encoded:
    """Return a value as JSON's types. `refer` encodes whatever is not plain data."""
    if value is None or isinstance(value, str | float | bool):
        return value
    if isinstance(value, int):
        return value if -_LARGE < value < _LARGE else ["int", hex(value)]
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return ["namedtuple", list(value._fields), [encode(each, refer) for each in value]]
    for name, kind in _BY_NAME.items():
        if isinstance(value, kind):
            items = value.items() if isinstance(value, dict) else value
            return [name, [encode(each, refer) for each in items]]
    return _encode_rarer(value, refer)


def _encode_rarer(value: object, refer: Callable[[object], Encoded]) -> Encoded:
    if isinstance(value, type) and value in _TYPES.values():
        return ["type", value.__name__]
    for name, module in _AS_TEXT.items():
        if isinstance(value, getattr(sys.modules.get(module), name, ())):
            return [name, str(value)]
    if isinstance(value, getattr(sys.modules.get("datetime"), "timedelta", ())):
        return ["timedelta", [getattr(value, part) for part in ("days", "seconds", "microseconds")]]
    if (numpy := sys.modules.get("numpy")) and isinstance(value, numpy.ndarray | numpy.generic):
        plain = encode(value.tolist(), refer)
        return ["ndarray", plain, value.dtype.str] if isinstance(value, numpy.ndarray) else plain
    if isinstance(value, numbers.Integral):  # sympy's, for one
        return encode(int(value), refer)
    if isinstance(value, complex):
        return ["complex", value.real, value.imag]
    if isinstance(value, range):
        return ["range", value.start, value.stop, value.step]
    if isinstance(value, KeysView | ItemsView | ValuesView):
        view = (
            "keys" if isinstance(value, KeysView) else "items" if isinstance(value, ItemsView) else "values"
        )
        return [view, [encode(each, refer) for each in value]]
    if isinstance(value, getattr(sys.modules.get("array"), "array", ())):
        return ["array", value.typecode, value.tolist()]  # type: ignore[attr-defined]
    return refer(value)


def decode(encoded: Encoded, resolve: Callable[[str, int], object]) -> object:
    """Return the value that `encode` has written. `resolve` is given what `refer` returned."""
    if encoded is None or isinstance(encoded, str | int | float):
        return encoded

    def each_of(items: list[Encoded]) -> list:  # type: ignore[type-arg]
        return [decode(each, resolve) for each in items]

    match encoded:
        case [str(name), list(items)] if name in _BY_NAME:
            kind = _BY_NAME[name]
            return kind(dict(each_of(items)) if kind in _MAPPINGS else each_of(items))
        case ["type", str(name)]:
            return _TYPES[name]
        case ["int", str(digits)]:
            return int(digits, 16)
        case ["namedtuple", list(fields), list(items)]:
            return collections.namedtuple("Result", fields, rename=True)(*each_of(items))
        case [str(name), str(text)] if name in _AS_TEXT:
            made = getattr(importlib.import_module(_AS_TEXT[name]), name)
            return getattr(made, "fromisoformat", made)(text)
        case ["timedelta", list(parts)]:
            return importlib.import_module("datetime").timedelta(*parts)
        case ["ndarray", items, str(dtype)]:
            return importlib.import_module("numpy").array(decode(items, resolve), dtype)
        case ["array", str(typecode), list(items)]:
            return importlib.import_module("array").array(typecode, items)
        case ["complex", float(real), float(imaginary)]:
            return complex(real, imaginary)
        case ["range", int(start), int(stop), int(step)]:
            return range(start, stop, step)
        case ["keys", list(items)]:
            return dict.fromkeys(each_of(items)).keys()
        case ["items", list(items)]:
            return dict(each_of(items)).items()
        case ["values", list(items)]:
            return dict(enumerate(each_of(items))).values()
        case [str(owner), int(number)]:
            return resolve(owner, number)
    raise ValueError("not a value")
