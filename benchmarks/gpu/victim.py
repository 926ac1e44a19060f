"""Inside a script: ends one replica in mid-step, and makes the job outlast its return."""

import os
import signal
import time
from collections.abc import Callable
from pathlib import Path

import torch
from torch import nn

import ftrt
from benchmarks.gpu.reference import flat

_ENDED_AT = 3
_PAUSE_S = 0.25
"""For each batch while the replica is on its way back."""
_ENDED, _BACK, REJOINED, OUTPUT = map(Path, ("ended", "back", "rejoined", "output.log"))


class Victim:
    """It talks to the other processes through files in the current folder."""

    def __init__(self, how: str = "", cue: str = "") -> None:
        """`how` is a signal's name, if any. It is sent once the launcher has printed `cue`."""
        self._cue = cue
        self._signal = signal.Signals[how] if how else None
        self._replica = os.environ.get("REPLICA_GROUP_ID", "0")
        self._is_first_rank = os.environ.get("RANK", "0") == "0"
        self._is_restarted = self._replica == "0" and _ENDED.exists()

    def watch(self, net: nn.Module) -> nn.Module:
        self._initial = flat(net)
        net.register_forward_pre_hook(self._before_batch)
        return net

    def follow(self, manager: Callable[[], ftrt.Manager]) -> None:
        self._manager = manager
        if self._is_restarted:
            _BACK.touch()

    def save(self, net: nn.Module) -> None:
        result = {"initial": self._initial, "final": flat(net), "device": self._device}
        if self._is_first_rank:
            torch.save(result, f"{self._replica}.pt")

    def _before_batch(self, net: nn.Module, _: object) -> None:
        self._device = next(net.parameters()).device.type
        if self._signal is None or not net.training:
            return
        step = self._manager().current_step()
        if self._is_restarted:
            REJOINED.touch()
        elif self._replica == "0":
            if step >= _ENDED_AT and self._is_first_rank and not _ENDED.exists():
                while self._cue not in OUTPUT.read_text(errors="replace"):
                    time.sleep(0.01)
                _ENDED.touch()
                os.kill(os.getpid(), self._signal)
        elif step > _ENDED_AT + 2 and self._manager().num_participants() == 1:
            while not _BACK.exists():
                time.sleep(0.01)
            time.sleep(_PAUSE_S)
