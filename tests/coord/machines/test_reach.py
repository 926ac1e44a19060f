"""Who stays when some hosts cannot reach others, in shapes that the simulator does not make."""

import itertools

import pytest

from ftrt.coord import messages as m
from tests.coord.machines.test_machines import Scene, at


def members_after_a_timeout(hosts, cuts):
    """`hosts` has each replica's host, and `cuts` the pairs whose first cannot reach the second."""
    scene, names = Scene(), [f"r{index}" for index in range(len(hosts))]
    for name, host in zip(names, hosts, strict=True):
        scene.say(name, m.Hello(m.Profile(name, name, store_address=f"{host}:1")))
    scene.ask(" ".join(names), at(7))
    timeout = m.Fault("timeout", "allreduce")
    scene.say("r0", m.Fail("L-1", timeout))
    scene.ask(" ".join(names), at(7), fault=timeout, waited_s=60.0)
    for name, host in zip(names, hosts, strict=True):
        for probe in scene.all(name, m.Probe):
            assert len(probe.addresses) <= m.MAX_PROBED
            targets = [int(address[:-2]) for address in probe.addresses]
            cut = [place for place, target in enumerate(targets) if (host, target) in cuts]
            scene.say(name, m.Probed(probe.serial, tuple(cut)))
    (roster,) = {train.roster for train in scene.trained.values() if train.quorum_id == "L-2"}
    return [names.index(name) for name in roster.names]


def between(some, others):
    return {*itertools.product(some, others), *itertools.product(others, some)}


@pytest.mark.parametrize(
    ("hosts", "cuts", "staying"),
    [
        (range(3), set(), [0, 1, 2]),
        (range(3), {(1, 0), (2, 0)}, [1, 2]),
        (range(4), between([1], [2]), [0, 1, 3]),
        (range(4), between([0, 3], [1, 2]), [0, 3]),
        (range(5), between([0, 1], [2, 3, 4]), [2, 3, 4]),
        ([0, 1, 2, 2, 2], between([0, 1], [2]), [2, 3, 4]),
        (range(200), between(range(16), range(16, 200)), list(range(16, 200))),
    ],
    ids=["no cut", "one way", "one link", "a tie", "two of five", "a shared host", "a rack"],
)
def test_the_most_replicas_that_reach_each_other_stay(hosts, cuts, staying):
    assert members_after_a_timeout(hosts, cuts) == staying
