"""Who computes which batches: the rules, and the lighthouse's races around them."""

import itertools

from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from ftrt.coord import messages as m
from ftrt.coord.machines import dealing
from tests.coord.machines.test_machines import Scene, at

CLAIM = m.Claim(12, 12, batch_s=0.1, overlaps=True)
paces = st.lists(
    st.tuples(st.sampled_from([0.1, 0.11, 0.2, 1.0]), st.integers(1, 2)), min_size=2, max_size=4
)


def duration(claims, counts):
    return max(-(-n // c.ranks) * c.batch_s for c, n in zip(claims, counts, strict=True))


@given(paces)
def test_quotas_are_the_best_division_and_are_given_only_if_they_pay(paces):
    claims = [replace(CLAIM, batch_s=seconds, ranks=ranks) for seconds, ranks in paces]
    divisions = itertools.product(*(range(claim.ranks, 13) for claim in claims))
    best_s = min(duration(claims, counts) for counts in divisions if sum(counts) == 12)
    even_s = duration(claims, [12 // len(claims)] * len(claims))
    if quotas := dealing.quotas(claims, ()):
        assert sum(quotas) == 12 and duration(claims, quotas) == best_s <= 0.9 * even_s
        assert dealing.quotas(claims, quotas) == quotas
    else:
        assert best_s > 0.899 * even_s


def test_quotas_end_when_the_slow_replica_recovers():
    assert dealing.quotas([CLAIM] * 3, (5, 5, 2)) == ()


def trained(names):
    scene = Scene(names)
    scene.ask(" ".join(names), at(3), claim=CLAIM)
    return scene


def holding(*held, **more):
    return {"can_move": False, "claim": replace(CLAIM, held=held, **more)}


def test_one_slow_step_changes_no_quota():
    scene = trained("ab")
    for step, batch_s in enumerate([0.5, 0.5, 0.1, 0.5, 0.5, 0.5], 4):
        assert not scene.events("quota")
        scene.ask("a", at(step), intact=True, claim=CLAIM)
        scene.ask("b", at(step), intact=True, claim=replace(CLAIM, batch_s=batch_s))
    assert scene.last("a").roster.quotas == (10, 2)


def test_the_claim_of_one_that_missed_a_quorum_is_void():
    scene = trained("abc")
    scene.close("a")
    scene.ask("b", at(3), **holding(1, 4, 7, 10))
    scene.ask("c", at(3), **holding(2, 5, 8, 11))
    assert [scene.last(name).allotment.batches for name in "bc"] == [(0, 3), (6, 9)]
    scene.hello("a")
    scene.ask("a", at(3), **holding(0, 3, 6, 9))
    scene.close("c")
    scene.ask("b", at(3), **holding(1, 4, 7, 10, 0, 3))
    assert isinstance(scene.last("a"), m.SitOut)
    scene.ask("a", at(3), claim=CLAIM)
    assert [scene.last(name).allotment.batches for name in "ab"] == [(2, 5, 6), (8, 9, 11)]


def test_one_that_resigns_does_not_abort_the_others_votes():
    scene = trained("ab")
    scene.ask("a", at(3), resigned=True, claim=CLAIM)
    assert not scene.all("b", m.Abort)


def join(scene, name, step, transfer_s):
    """Returns what the donor is told while the joiner loads."""
    scene.hello(name)
    scene.ask(name, at(0), claim=CLAIM)
    scene.ask("a", at(step), intact=True, claim=CLAIM)
    for _ in range(2):
        scene.ask("a", at(step), intact=True, exported=True, metadata=("",), claim=CLAIM)
    told = scene.last("a")
    scene.wait(transfer_s)
    scene.ask(name, at(step), heals=1, healed_step=step, claim=CLAIM)
    scene.close(name)
    scene.ask("a", at(step), claim=CLAIM)
    return type(told)


def test_a_join_overlaps_unless_the_last_transfer_was_shorter_than_a_joiners_help():
    scene = trained("a")
    transfers = zip("bcde", itertools.count(4), [1.0, 0.5, 1.0, 1.0])
    told = [join(scene, *transfer) for transfer in transfers]
    assert told == [m.Compute, m.Compute, m.Send, m.Compute]
