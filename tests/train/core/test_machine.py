"""The step machine under any order of calls, against a plain account of attempts and votes."""

import pytest
from hypothesis import Phase as Stage
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule, run_state_machine_as_test

from ftrt.train.core import machine
from ftrt.train.core.machine import Effect, Event, IllegalEvent, Phase, State

OUTCOMES = {
    Effect.BEGIN: Event.BEGUN,
    Effect.BEGIN_LATE: Event.BEGUN,
    Effect.MEND: Event.BEGUN,
    Effect.VOTE: Event.DECIDED,
    Effect.VOTE_WITHOUT_UPDATE: Event.DECIDED,
}
ENDINGS = {Event.DRAIN, Event.SHUTDOWN}
CALLS = sorted(set(Event) - machine.OUTCOMES - ENDINGS - {Event.INTERLUDE, Event.INTERLUDE_OVER})
NEED_AN_ATTEMPT = {Event.FORWARD, Event.BACKWARD, Event.SHARE, Event.SYNC}
KEEP_A_FORWARD_PASS = {Event.ZERO, Event.REQUEST, Event.QUESTION, Event.COLLECTIVE, Event.BACKWARD}


class AnyScript(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.state = State()
        self.attempt_is_open = self.graph_is_pending = False

    def feed(self, event, fails):
        """As the runtime does. Returns the effects that were performed."""
        performed = []
        while True:
            self.state, effects = machine.advance(self.state, event)
            if not effects:
                return performed
            for effect in effects:
                begins = OUTCOMES[effect] is Event.BEGUN
                opens = begins and effect is not Effect.MEND
                assert opens != self.attempt_is_open, "each attempt gets one vote"
                performed.append(effect)
                assert len(performed) <= 3, "a call comes to an end"
                self.attempt_is_open = begins and not fails
                outcome = Event.RAISED if fails else OUTCOMES[effect]
                self.state, _ = machine.advance(self.state, outcome)
                if fails:
                    return performed

    @rule(event=st.sampled_from(CALLS), luck=st.integers(0, 19))
    def call(self, event, luck):
        before, fails = self.state, luck == 19
        try:
            effects = self.feed(event, fails)
        except IllegalEvent as error:
            assert f"{event.name.lower()} while {before.phase.name.lower()}" in str(error)
            assert self.state == before
            return
        assert Effect.VOTE not in effects or event is Event.VOTE, "only a vote leads to an update"
        if event in NEED_AN_ATTEMPT and not fails:
            assert self.attempt_is_open
        if event in (Event.BACKWARD, Event.MEND) or (
            self.graph_is_pending and event in KEEP_A_FORWARD_PASS
        ):
            assert Effect.BEGIN not in effects, "state moves under a forward pass"
        if event is Event.FORWARD or event is Event.BACKWARD or event not in KEEP_A_FORWARD_PASS:
            self.graph_is_pending = event is Event.FORWARD
        self.graph_is_pending &= not fails

    @rule(inside=st.lists(st.sampled_from(CALLS), max_size=4))
    def work_between_steps(self, inside):
        before = self.state
        assert not self.feed(Event.INTERLUDE, fails=False)
        for event in inside:
            if event in (Event.FORWARD, Event.QUESTION):
                assert not self.feed(event, fails=False)
            else:
                with pytest.raises(IllegalEvent, match="runs in one replica only"):
                    self.feed(event, fails=False)
        assert not self.feed(Event.INTERLUDE_OVER, fails=False)
        assert self.state == before

    @invariant()
    def the_phase_says_whether_an_attempt_is_open(self):
        assert (self.state.phase in machine.OPEN) == self.attempt_is_open

    @invariant()
    def nothing_trains_after_a_drain_or_a_shutdown(self):
        for ending in ENDINGS:
            ended, effects = machine.advance(self.state, ending)
            if (ending, self.state.phase) != (Event.DRAIN, Phase.PAST_END):
                assert (Effect.LEAVE in effects) == (ending is Event.DRAIN)
                with pytest.raises(IllegalEvent):
                    machine.advance(ended, Event.BACKWARD)


def explore(**options):
    run_state_machine_as_test(AnyScript, settings=settings(stateful_step_count=40, **options))


def test_any_order_of_calls():
    explore(max_examples=150)


def test_a_boundary_in_the_backward_pass_is_found(monkeypatch):
    early = {(Effect.BEGIN_LATE,): (Effect.BEGIN,)}
    rows = [row._replace(effects=early.get(row.effects, row.effects)) for row in machine.TABLE]
    monkeypatch.setattr(machine, "TABLE", rows)
    monkeypatch.setattr(machine, "advance", machine.advance.__wrapped__)
    with pytest.raises(AssertionError, match="state moves"):
        explore(max_examples=150, report_multiple_bugs=False, phases=[Stage.generate])


def test_every_row_can_be_reached():
    def fits(row, state, event):
        return state.phase in row.phases and event in row.events and row.when(state, event)

    seen, waiting, unused = {State()}, [State()], set(range(len(machine.TABLE)))
    while waiting:
        state = waiting.pop()
        for event in Event:
            rows = [i for i, row in enumerate(machine.TABLE) if fits(row, state, event)]
            if rows:
                unused.discard(rows[0])
                if (after := machine.advance(state, event)[0]) not in seen:
                    seen.add(after)
                    waiting.append(after)
    assert [machine.TABLE[index] for index in unused] == []
    assert {state.phase for state in seen} == set(Phase)
