"""A crowd sends fewer heartbeats, but stays audible and says at once what is news."""

import itertools

import pytest

from ftrt.coord.messages import Heartbeat
from ftrt.coord.net.pulse import Pulse

TICKS = [tick / 10 for tick in range(100)]


def sent(replicas, timeout_s=5.0, blocked_s=lambda now: 0.0):
    pulse = Pulse()
    beats = ((Heartbeat(blocked_s=blocked_s(now)), now) for now in TICKS)
    return [now for beat, now in beats if pulse.is_due(beat, replicas, timeout_s, now)]


def test_a_small_job_sends_every_heartbeat():
    assert sent(20) == TICKS


@pytest.mark.parametrize(("replicas", "timeout_s"), [(300, 5), (1000, 5), (4096, 5), (1000, 1)])
def test_a_crowd_sends_fewer_but_is_never_silent_for_half_the_timeout(replicas, timeout_s):
    gaps = [b - a for a, b in itertools.pairwise(sent(replicas, timeout_s))]
    assert 0.25 < min(gaps) <= max(gaps) < timeout_s / 2


def test_requests_stand_in_for_a_crowds_heartbeats_until_they_stop():
    pulse, beats = Pulse(), []
    for now in TICKS:
        if now in range(6):
            pulse.spoke(now)
        beats += [now] * pulse.is_due(Heartbeat(), 1000, 5.0, now)
    assert beats == [0.0, 4.0, 6.3, 7.6, 8.9]


def test_a_long_wait_and_its_end_are_told_at_once():
    assert sent(4096, 60, lambda now: now - 1 if 1 < now < 3 else 0.0) == [0.0, 1.6, 3.0]
