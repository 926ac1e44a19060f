"""The promises hold in every schedule tried, and the simulator notices when they are broken."""

import functools
import random
import re
from collections import Counter

import pytest
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    rule,
    run_state_machine_as_test,
)
from msgspec.structs import replace

from ftrt.coord.machines import dealing, recovery
from ftrt.coord.machines.draining import RankDrain
from ftrt.coord.machines.interludes import RankInterlude
from ftrt.coord.machines.job import Job
from ftrt.coord.machines.membership import Membership
from ftrt.coord.machines.rank import Rank
from ftrt.coord.machines.replica import Replica
from ftrt.coord.version import Version, digest
from ftrt.train.core import machine
from ftrt.train.core.machine import Effect
from tests.simulator.__main__ import main
from tests.simulator.faults import FAULTS, MOMENTS, inject
from tests.simulator.schedule import random_shape, run_schedule
from tests.simulator.truth import BrokenPromise
from tests.simulator.world import Shape, World

moves = st.integers(0, 120)


class FaultyJob(RuleBasedStateMachine):
    """The world checks the promises itself, after each of the many events within a rule."""

    world = None

    @initialize(seed=st.integers(0, 2**32), warm_up=moves)
    def start(self, seed, warm_up):
        self.world = World(random_shape(random.Random(seed)), seed)
        self.world.work(warm_up)

    @rule(fault=st.sampled_from(list(FAULTS)), pick=st.integers(0, 59), then=moves)
    def strike(self, fault, pick, then):
        inject(self.world, fault, pick)
        self.world.work(then)

    @rule(moment=st.sampled_from(MOMENTS), fault=st.sampled_from(list(FAULTS)))
    def ambush(self, moment, fault):
        self.world.work(100, until=moment)
        inject(self.world, fault, 1)

    @rule()
    def stop_the_faults(self):
        self.world.recover()


def explore(examples):
    quick = settings(max_examples=examples, stateful_step_count=20, phases=[Phase.generate])
    run_state_machine_as_test(FaultyJob, settings=settings(quick, report_multiple_bugs=False))


def test_schedules_from_hypothesis():
    run_state_machine_as_test(FaultyJob, settings=settings(max_examples=80, stateful_step_count=20))


def test_seeded_schedules_and_that_they_reach_everything():
    reached = Counter()
    for seed in range(800):
        reached += run_schedule(seed)
    wanted = {f"fault: {fault.__name__}" for fault in FAULTS} | {
        *("commits among faults", "dropped steps", "offline steps", "unchecked steps", "sat out"),
        *("heals in place", "staged heals", "broken heals", "lost histories", "steps backwards"),
        *("clean leaves", "told finished", "withdrawals", "quorum timeouts", "resumes"),
        *("collective timeouts", "ended replicas", "audit events", "late events"),
        *("drains", "checkpoints of drains", "told to resume"),
        *("steps with no update", "late beginnings", "abandoned attempts"),
        *("shared evaluations", "onces by another", "onces passed", "failed interludes"),
        *("mends", "mended steps", "new shares in a mend", "shares by quota", "quota events"),
        *("overlapped shares", "padding beside a heal", "sick replicas", "bad batches"),
        *("probes that found a cut", "partition events", "stall events", "step reports"),
    }
    assert not {name for name in wanted if reached[name] < 3}


def test_a_seed_replays_the_same_trace(capsys):
    traces = []
    for _ in range(2):
        main(["--replay", "7"])
        traces.append(capsys.readouterr().out)
    assert "FAULT" in traces[0]
    assert traces[0] == traces[1]


def hash_of_the_step_alone(monkeypatch):
    def committed(self, quorum_id, number, attempt, stepped):
        return Version(self.step + 1, self.step + 1, number)

    monkeypatch.setattr(Version, "committed", committed)


def state_moves_during_the_forward_pass(monkeypatch):
    ask = Rank.ask
    monkeypatch.setattr(Rank, "ask", lambda self, can_move, *rest: ask(self, True, *rest))


@pytest.mark.parametrize(
    ("sabotage", "promise"),
    [(hash_of_the_step_alone, "^1: "), (state_moves_during_the_forward_pass, "^2: ")],
)
def test_hypothesis_finds(monkeypatch, sabotage, promise):
    sabotage(monkeypatch)
    with pytest.raises(BrokenPromise, match=promise):
        explore(2000)


def hash_without_the_optimizer_step(monkeypatch):
    committed = Version.committed
    monkeypatch.setattr(Version, "committed", lambda self, *a: committed(self, *a[:3], True))


def never_blocks(monkeypatch):
    monkeypatch.setattr(Rank, "must_block", False)


def always_blocks(monkeypatch):
    monkeypatch.setattr(Rank, "must_block", True)


def always_heals_in_place(monkeypatch):
    monkeypatch.setattr(recovery, "may_heal_in_place", lambda joiner, holders: True)


def newcomers_count_like_anyone(monkeypatch):
    monkeypatch.setattr(recovery, "overrules", lambda real, other, here: False)


def audits_find_nothing(monkeypatch):
    monkeypatch.setattr(recovery, "odd_ones", lambda holders, clean_step: [])


def steps_back_in_silence(monkeypatch):
    monkeypatch.setattr(Job, "begin_attempt", Job.trained)


def each_rank_drains_by_itself(monkeypatch):
    monkeypatch.setattr(RankDrain, "is_due", lambda self, point: bool(self.causes))
    monkeypatch.setattr(RankDrain, "must_wait", lambda self: False)


def any_job_may_join(monkeypatch):
    hello = Membership.hello

    def nameless(self, peer, message):
        hello(self, peer, replace(message, profile=replace(message.profile, job="")))

    monkeypatch.setattr(Membership, "hello", nameless)


def any_weights_may_evaluate(monkeypatch):
    monkeypatch.setattr(RankInterlude, "next_topic", lambda self, *facts: digest(*facts[:2]))


def no_claim_is_void(monkeypatch):
    monkeypatch.setattr(dealing, "void", lambda claims: [])


def one_vote_commits(monkeypatch):
    monkeypatch.setattr(Replica, "_vote", lambda self, rank, vote: self._decide(vote.fault))


LIKELIEST = {each_rank_drains_by_itself: Shape(2, ranks=3), no_claim_is_void: Shape(loop="shares")}


@pytest.mark.parametrize(
    ("sabotage", "promise"),
    [
        (hash_of_the_step_alone, "^1: "),
        (hash_without_the_optimizer_step, "^1: "),
        (state_moves_during_the_forward_pass, "^2: "),
        (never_blocks, "^training resumes"),
        (always_blocks, "^training resumes"),
        (one_vote_commits, "^4: "),
        (always_heals_in_place, "^7: a heal in place"),
        (steps_back_in_silence, "^7: a step backwards"),
        (newcomers_count_like_anyone, "^8: "),
        (no_claim_is_void, "^13: "),
        (audits_find_nothing, "^the audit"),
        (each_rank_drains_by_itself, "^ranks drain"),
        (any_job_may_join, "^two jobs"),
        (any_weights_may_evaluate, "^an evaluation"),
    ],
)
def test_seeded_schedules_find(monkeypatch, sabotage, promise):
    sabotage(monkeypatch)
    shape = LIKELIEST.get(sabotage)
    assert any(re.match(promise, broken_promise(seed, shape)) for seed in range(3000))


def test_a_step_machine_that_heals_after_the_forward_pass_is_found(monkeypatch):
    early = (Effect.VOTE_WITHOUT_UPDATE, Effect.BEGIN)
    rows = [row._replace(effects=early) if len(row.effects) == 2 else row for row in machine.TABLE]
    monkeypatch.setattr(machine, "TABLE", rows)
    monkeypatch.setattr(machine, "advance", functools.cache(machine.advance.__wrapped__))
    shape = Shape(loop="zero between", odd_steps=True)
    assert any(broken_promise(seed, shape).startswith("2: ") for seed in range(3000))


def broken_promise(seed, shape=None):
    try:
        run_schedule(seed, shape=shape)
    except BrokenPromise as error:
        return str(error)
    return ""
