"""States to send, and a comparison that knows nothing of the codec."""

import struct
from collections import deque
from datetime import timedelta

import numpy as np
import torch

LONG = timedelta(seconds=60)
SHORT = timedelta(seconds=0.2)
MIB = 1 << 20


class Custom:
    def __init__(self, value):
        self.value = value


def bits(tensor):
    tensor = tensor.detach().resolve_conj().resolve_neg()
    if tensor.is_sparse:
        tensor = tensor.to_dense()
    if tensor.element_size() == 1:
        tensor = tensor.view(torch.uint8)
    return tensor.clone(memory_format=torch.contiguous_format).view(-1).view(torch.uint8)


def assert_same(got, expected, path="state"):
    """Equal in type, order and every bit."""
    assert type(got) is type(expected), path
    if isinstance(expected, torch.Tensor):
        for name in ("dtype", "shape", "requires_grad", "layout"):
            assert getattr(got, name) == getattr(expected, name), (path, name)
        if hasattr(expected, "to_local"):
            assert got.placements == expected.placements, path
            assert got.device_mesh == expected.device_mesh, path
            got, expected = got.to_local(), expected.to_local()
        assert torch.equal(bits(got), bits(expected)), path
    elif isinstance(expected, np.ndarray | np.generic):
        assert (got.dtype, got.shape) == (expected.dtype, expected.shape), path
        assert got.tobytes() == expected.tobytes(), path
    elif isinstance(expected, dict):
        assert_same(list(got), list(expected), path)
        for name in ("_metadata", "default_factory"):
            assert getattr(got, name, None) == getattr(expected, name, None), (path, name)
        for key, a, b in zip(expected, got.values(), expected.values(), strict=True):
            assert_same(a, b, f"{path}[{key!r}]")
    elif isinstance(expected, list | tuple | deque):
        assert len(got) == len(expected), path
        assert getattr(got, "maxlen", None) == getattr(expected, "maxlen", None), path
        for index, (a, b) in enumerate(zip(got, expected, strict=True)):
            assert_same(a, b, f"{path}[{index}]")
    elif isinstance(expected, float):
        assert struct.pack("d", got) == struct.pack("d", expected), path
    else:
        assert got == expected, path


def every_dtype():
    generator = torch.Generator().manual_seed(0)
    state = {"bool": torch.rand(6, 5, generator=generator).t() > 0.5}
    for dtype in {d for d in vars(torch).values() if isinstance(d, torch.dtype)}:
        if dtype != torch.bool and not str(dtype).startswith(("torch.qint", "torch.quint")):
            raw = torch.randint(256, (6, 32), dtype=torch.uint8, generator=generator)
            state[str(dtype)] = [raw.view(dtype), raw.clone().view(dtype).t()]
    return state


def awkward_tensors(seed):
    torch.manual_seed(seed)
    tied = torch.randn(40, 40)
    return {
        "large": torch.randn(17 * MIB // 4 + 3),
        "transposed": torch.randn(7, 411, 503).permute(2, 0, 1),
        "sliced": torch.randn(30, 30)[3::2, 1::3],
        "channels_last": torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last),
        "expanded": torch.randn(1, 5).expand(4, 5),
        "conjugate": torch.randn(3, dtype=torch.complex64).conj(),
        "empty": torch.empty(0, 3),
        "scalar": torch.randn(()),
        "bf16": torch.randn(33).bfloat16(),
        "parameter": torch.nn.Parameter(torch.randn(5)),
        "leaf": torch.randn(5, requires_grad=True),
        "sparse": torch.randn(4, 4).relu().to_sparse(),
        "tied": [tied, tied.detach()],
    }


def large(value, mib=160):
    """More than socket buffers and the frames in flight hold."""
    return {"w": torch.full((mib * MIB // 4,), float(value))}
