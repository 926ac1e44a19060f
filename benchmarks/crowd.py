"""Many replicas in one thread, on the link and the messages that a `Manager` has."""

import time
from collections.abc import Callable

from ftrt.coord.machines.rank import Rank
from ftrt.coord.messages import Join, Profile, Train
from ftrt.coord.net.link import LeaderLink

HEARTBEAT_INTERVAL_S = 0.1
"""The `Manager`'s default."""
PATIENCE_S = 20.0


class _Replica(LeaderLink):
    def __init__(self, index: int, address: str) -> None:
        key = f"{index:024x}"
        profile = Profile(key, f"replica_{index}", "crowd", "", f"host-{index}.example:29500")
        rank = Rank(Join(0, 1, key, key), init_sync=False)
        super().__init__(rank, profile, address, HEARTBEAT_INTERVAL_S, PATIENCE_S)

    def tick(self) -> None:
        """What its own thread would do. A thousand of those would only fight over the GIL."""
        with self:
            self._poll(now := time.monotonic())
            self._tick(now)
            self._pump()


def _tick(replicas: list[_Replica]) -> None:
    until = time.monotonic() + HEARTBEAT_INTERVAL_S
    for replica in replicas:
        replica.tick()
    time.sleep(max(until - time.monotonic(), 0))


def _step(replicas: list[_Replica], not_before: float = 0.0) -> None:
    """It ends no earlier than that."""
    deadline = time.monotonic() + PATIENCE_S
    for replica in replicas:
        with replica as rank:
            rank.ask(can_move=True)
    while time.monotonic() < not_before or not all(r.rank.answer for r in replicas):
        assert time.monotonic() < deadline, "the round had no answer"
        _tick(replicas)
    for replica in replicas:
        with replica as rank:
            assert isinstance(rank.answer, Train), rank.answer
            assert len(rank.roster.keys) == len(replicas)
            rank.vote()
        assert rank.finish_step(stepped=True)


def cpu_a_second(address: str, count: int, steps: int, cpu_s: Callable[[], float]) -> float:
    """By how much `cpu_s` rises in each second, at a step a second."""
    replicas = [_Replica(index, address) for index in range(count)]
    for _ in range(2):
        _step(replicas)
    began, before = time.monotonic(), cpu_s()
    for step in range(1, steps + 1):
        _step(replicas, began + step)
    seconds = time.monotonic() - began
    assert seconds < steps + 0.5, f"one process took {seconds:.1f} s to play {steps} steps"
    return (cpu_s() - before) / seconds
