"""Many replicas in one process, on the link and the messages that a `Manager` has."""

import time
from collections.abc import Callable

from ftrt.coord.machines.rank import Rank
from ftrt.coord.messages import Join, Profile, Train
from ftrt.coord.net.link import LeaderLink

HEARTBEAT_INTERVAL_S = 0.1
"""The `Manager`'s default."""
PATIENCE_S = 120.0


def _replica(index: int, address: str) -> LeaderLink:
    key = f"{index:024x}"
    profile = Profile(key, f"replica_{index}", "crowd", "", f"host-{index}.example:29500")
    rank = Rank(Join(0, 1, key, key), init_sync=False)
    link = LeaderLink(rank, profile, address, HEARTBEAT_INTERVAL_S, PATIENCE_S)
    link.start(lambda: None)
    return link


def _step(links: list[LeaderLink]) -> None:
    for link in links:
        with link as rank:
            rank.ask(can_move=True)
    for link in links:
        link.wait(lambda link=link: link.rank.answer, PATIENCE_S)
        with link as rank:
            assert isinstance(rank.answer, Train), rank.answer
            assert len(rank.roster.keys) == len(links)
            rank.vote()
        with link as rank:
            assert rank.finish_step(stepped=True)


def cpu_a_second(address: str, replicas: int, steps: int, cpu_s: Callable[[], float]) -> float:
    """By how much `cpu_s` rises in each second, at a step a second."""
    links = [_replica(index, address) for index in range(replicas)]
    for _ in range(2):
        _step(links)
    began, before = time.monotonic(), cpu_s()
    for step in range(1, steps + 1):
        _step(links)
        time.sleep(max(began + step - time.monotonic(), 0))
    seconds = time.monotonic() - began
    assert seconds < 1.1 * steps, f"one process took {seconds:.1f} s to play {steps} steps"
    return (cpu_s() - before) / seconds
