"""Pickles of plain values and NumPy arrays, read without running anything that they name.

NumPy's own constructors are not exposed either: given an object dtype and raw bytes, they take
the bytes for pointers. A pickle only fills in records, and `as_array` checks and converts them.
"""

import io
import pickle
import re
from collections.abc import Callable
from typing import Any

import numpy as np

from lrpilot.errors import UserError


class _Record:
    """Stands in for a dtype or an array, and keeps what the pickle says about it."""

    def __init__(self, *args: Any) -> None:
        self.args = args
        self.state: Any = None

    def __setstate__(self, state: Any) -> None:
        self.state = state


def _bytes(data: str | bytes, _encoding: str = "latin1") -> bytes:
    return data.encode("latin1") if isinstance(data, str) else data


def _plain_dtype(record: _Record) -> np.dtype:
    code, byte_order = record.args[0], record.state[1]
    if not re.fullmatch(r"[biufSU]\d+", code):
        raise ValueError(f"it holds values of type {code!r}")
    return np.dtype(code).newbyteorder(byte_order)


def _scalar(dtype: _Record, data: str | bytes) -> Any:
    return np.frombuffer(_bytes(data), _plain_dtype(dtype)).item()


def _from_buffer(data: bytes, dtype: _Record, shape: tuple[int, ...], order: str) -> _Record:
    record = _Record()
    record.state = (1, shape, dtype, order == "F", data)
    return record


_STAND_INS: dict[str, Callable[..., Any]] = {
    "numpy.dtype": _Record,
    "numpy.ndarray": _Record,
    "numpy.core.multiarray._reconstruct": _Record,
    "numpy.core.multiarray.scalar": _scalar,
    "numpy.core.numeric._frombuffer": _from_buffer,
    "_codecs.encode": _bytes,
}


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        stand_in = _STAND_INS.get(f"{module}.{name}".replace("numpy._core", "numpy.core"))
        if stand_in is None:
            raise pickle.UnpicklingError(f"it asks to run {module}.{name}")
        return lambda *args: stand_in(*args)  # a pickle can set attributes on what it is given


def load_plain(data: bytes, name: str) -> Any:
    """Unpickle `data`, from Python 2 or 3. Pass the arrays inside to `as_array`."""
    try:
        return _Unpickler(io.BytesIO(data), encoding="latin1").load()
    except Exception as error:  # a damaged pickle can raise anything
        raise _refusal(name, error) from None


def as_array(value: Any, name: str) -> np.ndarray:
    """A pickled array, or a list of plain values, as an array of numbers or text."""
    try:
        if not isinstance(value, _Record):
            return _from_list(value)
        _, shape, dtype, fortran, data = value.state
        if isinstance(data, list):  # an object array, such as pandas makes of a text column
            return _from_list(data).reshape(shape)
        array = np.frombuffer(_bytes(data), _plain_dtype(dtype))
        return array.reshape(shape, order="F" if fortran else "C")
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise _refusal(name, error) from None


def _from_list(values: list) -> np.ndarray:
    kinds = {type(value) for value in values}
    if not (kinds <= {bool, int, float} or kinds in ({str}, {bytes})):
        raise ValueError("its values are neither all numbers nor all text")
    return np.array(values)


def _refusal(name: str, error: Exception) -> UserError:
    return UserError(
        f"{name} is damaged or is not plain data ({error}). Fetch it again, or save it as "
        "regular arrays of numbers or text, with no missing values."
    )
