"""Seeds that follow from a batch's place in the data, whichever replica has it.

They are part of what a checkpoint means, so they must never change.
"""

import contextlib
import hashlib
import random
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch


def hash_of(size: int, *parts: object) -> int:
    text = " ".join(map(str, parts))
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=size).digest())


class Seeds(NamedTuple):
    seed: int
    enabled: bool = True

    def always(self, purpose: str, *place: int) -> int:
        """32 bits, which is all that the generators on the CPU use."""
        return hash_of(4, purpose, self.seed, *place)

    def __call__(self, purpose: str, *place: int) -> int | None:
        """None if the generators are to be left alone."""
        return self.always(purpose, *place) if self.enabled else None


def seed_generators(seed: int | None) -> None:
    if seed is None:
        return
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)
    # torch.manual_seed would queue a call, with its traceback, for each device that is not in use.
    for device in (torch.cuda, torch.xpu):
        if device.is_initialized():
            device.manual_seed_all(seed)


@contextlib.contextmanager
def generators_kept() -> Iterator[None]:
    """Puts back what `seed_generators` changes."""
    python, numpy, cpu = random.getstate(), np.random.get_state(), torch.get_rng_state()
    devices = [(d, d.get_rng_state()) for d in (torch.cuda, torch.xpu) if d.is_initialized()]
    try:
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
        torch.set_rng_state(cpu)
        for device, state in devices:
            device.set_rng_state(state)
