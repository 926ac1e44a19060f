"""The quorum and recovery rules against naive second versions, on random cases."""

from dataclasses import dataclass

from hypothesis import given, settings
from hypothesis import strategies as st

from ftrt.coord.machines import recovery
from ftrt.coord.machines.job import LighthouseSettings
from ftrt.coord.machines.lighthouse import Lighthouse
from ftrt.coord.machines.members import Member
from ftrt.coord.machines.turns import merge
from ftrt.coord.messages import Ask, Export, Hello, Profile, Receive, Send, SitOut, Train
from ftrt.coord.version import Version, origin_of

HERE, ELSEWHERE = origin_of("L"), origin_of("K")
small = st.integers(0, 2)


@st.composite
def versions(draw):
    history = draw(small)  # it fixes the origin, as a real one does
    return Version(draw(st.integers(0, 3)), history, draw(small), (0, HERE, ELSEWHERE)[history])


def member(number, ask):
    return Member(Profile(f"key{number}", f"replica_{number}"), b"", 0.0, ask=ask)


def by_number(values):
    """Numbers of one and two digits, in any order of arrival."""
    return st.dictionaries(st.sampled_from([0, 1, 2, 9, 10, 11]), values, min_size=1)


def naive_winners(held):
    """The numbers of the replicas whose version wins, by striking out the losers rule by rule."""
    left = [number for number, version in held.items() if version is not None]

    def alike(number):
        same = held[number].step, held[number].history
        return [n for n, v in held.items() if v is not None and (v.step, v.history) == same]

    if any(held[n].origin == ELSEWHERE and held[n].step > 1 for n in left):
        left = [n for n in left if held[n].origin != HERE]
    for score in (
        lambda n: held[n].step,
        lambda n: len(alike(n)),
        lambda n: held[n].quorum_number,
        lambda n: -n,
    ):
        left = [n for n in left if all(score(n) >= score(other) for other in left)]
    return set(alike(left[0])) if left else set()


@settings(max_examples=400)
@given(by_number(st.none() | versions()))
def test_the_winning_version(held):
    members = {member(n, Ask(1, version, True)): n for n, version in held.items()}
    winners = recovery.best_holders(list(members), HERE, {})
    assert {members[winner] for winner in winners} == naive_winners(held)


@dataclass
class Replica:
    version: Version | None
    can_move: bool
    exported: bool


replicas = st.builds(Replica, st.none() | versions(), st.booleans(), st.booleans())


@settings(max_examples=400)
@given(by_number(replicas), st.integers(1, 4))
def test_the_answers_of_a_round(present, min_replicas):
    lighthouse = Lighthouse(LighthouseSettings(min_replicas, reconnect_s=0.0), "L", 0.0)
    for n in present:
        lighthouse.receive(b"%d" % n, Hello(Profile(str(n), f"replica_{n}")), 0.0)
    for n, replica in present.items():
        assert not lighthouse.job.quorum, "a first round waits for all who are connected"
        ask = Ask(1, replica.version, replica.can_move, exported=replica.exported, metadata=("m",))
        replies = lighthouse.receive(b"%d" % n, ask, 0.0)
    answers = {int(peer): answer for peer, answer in replies}

    def told(kind):
        return {n for n, answer in answers.items() if isinstance(answer, kind)}

    winners = naive_winners({n: replica.version for n, replica in present.items()})
    behind = present.keys() - winners
    movable = {n for n, replica in present.items() if replica.can_move}
    joiners, donors = behind & movable, winners & movable
    if len(present) < min_replicas or not winners:
        assert not answers
    elif joiners and donors:
        assert told(Train) == set()
        assert told(SitOut) == behind - movable
        assert told(Export) | told(Send) <= donors
        needed = min(len(joiners), len(donors))
        unexported = needed - sum(present[n].exported for n in donors)
        assert len(told(Export)) == max(0, unexported)
        assert told(Receive) == (set() if told(Export) else joiners)
        assert len(told(Send)) == (0 if told(Export) else needed)
        for n in told(Receive):
            donor, own = int(answers[n].roster.keys[0]), present[n].version
            assert answers[donor].roster == answers[n].roster
            assert answers[n].version.identity == present[donor].version.identity
            assert answers[n].in_place == (own is None or own.step == 0 or winners != {donor})
    elif len(winners) >= min_replicas:
        assert (told(Train), told(SitOut)) == (winners, behind - movable)
        for n in winners:
            assert answers[n].roster.keys == tuple(map(str, sorted(winners)))
            assert answers[n].heal_next == bool(behind)
    else:
        assert told(SitOut) == answers.keys() == present.keys() - movable


@given(st.integers(1, 12), st.lists(small, min_size=1, max_size=6))
def test_joiners_are_spread_evenly_over_the_donors_that_failed_least(count, failures):
    joiners = [member(100 + n, Ask(1, None, True)) for n in range(count)]
    able = [member(n, Ask(1, Version(1, 1), True)) for n in range(len(failures))]
    for donor, failed in zip(able, failures, strict=True):
        donor.donor_failures = failed
    plan = recovery.spread(joiners, able)
    assert sorted(j.key for served in plan.values() for j in served) == [j.key for j in joiners]
    assert {donor.donor_failures for donor in plan} == {min(failures)}
    assert len(plan) == min(count, failures.count(min(failures)))
    assert max(map(len, plan.values())) - min(map(len, plan.values())) <= 1


@settings(max_examples=300)
@given(by_number(st.tuples(small, st.sampled_from([0, 5, 10, 15]))), st.sampled_from([0, 10]))
def test_who_loses_an_audit(found, clean_step):
    members = {
        member(n, Ask(1, Version(20, 1), True, fingerprint=mark, healed_step=healed)): n
        for n, (mark, healed) in found.items()
    }

    def camp(n):
        return [other for other in found if found[other][0] == found[n][0]]

    left = list(found)
    for score in (
        lambda n: sum(found[o][1] < clean_step or not found[o][1] for o in camp(n)),
        lambda n: max(-found[o][1] for o in camp(n)),
        lambda n: len(camp(n)),
        lambda n: -n,
    ):
        left = [n for n in left if all(score(n) >= score(other) for other in left)]
    odd = recovery.odd_ones(list(members), clean_step)
    assert {members[one] for one in odd} == found.keys() - set(camp(left[0]))


@given(st.lists(st.tuples(st.none() | versions(), st.booleans()), min_size=2, max_size=3))
def test_a_replica_is_valid_and_can_move_only_if_all_its_ranks_agree(ranks):
    merged = merge([Ask(1, version, can_move, intact=True) for version, can_move in ranks])
    states = {version and (version.step, version.history) for version, _ in ranks}
    valid = len(states) == 1 and None not in states
    assert (merged.version is not None, merged.intact) == (valid, valid)
    assert merged.can_move == all(can_move for _, can_move in ranks)


commits = st.lists(st.tuples(st.sampled_from(["L-1", "L-2"]), small, st.booleans()), max_size=3)


@settings(max_examples=200)
@given(commits, commits)
def test_versions_are_equal_only_after_the_same_commits(one, other):
    def after(history):
        version = Version.start(0, None)
        for quorum_id, attempt, stepped in history:
            version = version.committed(quorum_id, 1, attempt, stepped)
        return version.identity

    assert (after(one) == after(other)) == (one == other)
