"""A hash of samples that is the same in every process that has the same values."""

import array
import contextlib
import dataclasses
import hashlib
import numbers
import os
from collections.abc import Iterator, Mapping, Set
from typing import Any

import msgspec
import numpy as np
import torch

_DEEPEST = 8
"""Objects may refer to each other, so what is nested deeper is left out."""
_SCALARS = (numbers.Number, np.generic, type(None))

Chunk = bytes | bytearray | memoryview


def fingerprint(value: object) -> bytes:
    hashed = hashlib.sha256()
    for chunk in _chunks(value, _DEEPEST):
        hashed.update(len(chunk).to_bytes(8))
        hashed.update(chunk)
    return hashed.digest()[:8]


def _chunks(value: Any, depth: int) -> Iterator[Chunk]:
    if isinstance(value, str):
        yield value.encode(errors="surrogatepass")
    elif isinstance(value, bytes | bytearray):
        yield value
    elif isinstance(value, _SCALARS):
        yield str(value).encode()
    elif isinstance(value, torch.Tensor):
        dense = value.detach().to_dense().cpu().resolve_conj().resolve_neg()
        yield dense.contiguous().view(-1).view(torch.uint8).numpy().data
    elif isinstance(value, np.ndarray) and not value.dtype.hasobject:
        yield value.tobytes()
    elif isinstance(value, array.array):
        yield memoryview(value).cast("B")
    elif isinstance(value, os.PathLike):
        yield os.fsencode(value)
    elif packed := _packed_numbers(value):
        yield packed
    elif depth:
        parts = _parts(value)
        yield len(parts).to_bytes(8)
        for part in parts:
            yield from _chunks(part, depth - 1)


def _packed_numbers(value: object) -> bytes | None:
    """A list of tokens, at once."""
    if isinstance(value, list) and value and set(map(type, value)) <= {int, float}:
        with contextlib.suppress(OverflowError):
            return msgspec.msgpack.encode(value)
    return None


def _parts(value: Any) -> list[Any]:
    if isinstance(value, Mapping):
        return [part for key in sorted(value, key=str) for part in (key, value[key])]
    if isinstance(value, list | tuple | range | np.ndarray):
        return list(value)
    if isinstance(value, Set):
        return sorted(map(fingerprint, value))
    if dataclasses.is_dataclass(value):
        return [getattr(value, field.name, None) for field in dataclasses.fields(value)]
    if hasattr(value, "tobytes"):  # such as an image of Pillow's
        return [value.tobytes()]
    if hasattr(value, "to_pydict"):  # a table of Arrow's
        return [value.to_pydict()]
    # Private attributes may hold handles and caches, which differ between processes.
    names = [*getattr(value, "__dict__", ()), *getattr(type(value), "__slots__", ())]
    return [getattr(value, name, None) for name in sorted(names) if not name.startswith("_")]
