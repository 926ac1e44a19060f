"""Where a rank stands in its step, as one table. It is pure: `runtime.py` performs the effects.

The script's calls are the events. After a row's effects, the same event is fed again, so that
"begin an attempt, then run the collective in it" is two simple rows. A peer's fault is no event:
it marks the attempt as failed, and so all ranks of a replica take the same rows.
"""

import functools
from collections.abc import Callable
from enum import Enum, IntEnum, auto
from typing import NamedTuple


class Phase(IntEnum):
    IDLE = auto()
    """The last attempt is decided, or none has begun."""
    APPLYING = auto()
    """One optimizer has asked for the next step, while another has yet to apply this one."""
    REQUESTED = auto()
    """The script has asked for a step, which its wrapped model's forward pass will begin."""
    SPOILED = auto()
    """The same, and it has reported an error already."""
    BOUNDARY = auto()
    """Resuming, checkpointing, asking the lighthouse and healing: state may move."""
    COMPUTING = auto()
    EXCHANGED = auto()
    """The script has run an allreduce of its own, which may or may not have held gradients."""
    REDUCED = auto()
    """A wrapper has averaged the gradients."""
    AHEAD = auto()
    """Another forward pass has run since then, so state must not move before its backward pass."""
    MENDING = auto()
    """Asking the lighthouse who computes what a share's sum lacks. State does not move."""
    MENDED = auto()
    """That round is over, and the attempt goes on."""
    ABANDONED = auto()
    """The script has reported an error."""
    RESTARTING = auto()
    """It has asked again with no vote. What it does next shows whether it is starting over."""
    PAST_END = auto()
    """The attempt was begun only to learn that the data has ended. No vote is expected."""
    VOTING = auto()
    INTERLUDE = auto()
    """In `once` or `evaluate`. An attempt that is open stays so, and goes on afterwards."""
    DRAINED = auto()
    """The replica has left a job whose training is not over."""
    CLOSED = auto()


class Event(IntEnum):
    WRAP = auto()
    """A model was wrapped."""
    ZERO = auto()
    """An optimizer's `zero_grad()`. One of the three requests follows."""
    REQUEST = auto()
    """`start_quorum()` or `zero_grad()`."""
    REPEAT = auto()
    """A request from a caller that has already made one for this attempt."""
    EARLY_REQUEST = auto()
    """`zero_grad()` while another optimizer has yet to apply its gradients."""
    QUESTION = auto()
    """`wait_quorum()`, `num_participants()` and the like."""
    SHARE = auto()
    """The loader needs an attempt for its next share."""
    SYNC = auto()
    """LocalSGD or DiLoCo needs one for its next sync."""
    MOVE_ON = auto()
    """Either of those is done with its attempt, whether or not the script has voted."""
    DATA_ENDED = auto()
    FORWARD = auto()
    BACKWARD = auto()
    AVERAGED = auto()
    MEND = auto()
    """A share has ended with no sound reduction, and all ranks have kept their gradients."""
    ALLREDUCE = auto()
    COLLECTIVE = auto()
    """Any other of the script's own."""
    FUTURE = auto()
    REPORT = auto()
    UPDATE = auto()
    """An optimizer's `step()`. The vote follows."""
    SECOND_UPDATE = auto()
    """The same, by an optimizer that has already stepped on the latest attempt."""
    VOTE = auto()
    INTERLUDE = auto()
    INTERLUDE_OVER = auto()
    DRAIN = auto()
    """The ranks have agreed to leave before this step, or the script leaves for that reason."""
    SHUTDOWN = auto()
    # How an effect ended.
    BEGUN = auto()
    DECIDED = auto()
    RAISED = auto()


class Effect(Enum):
    BEGIN = auto()
    """Pass the boundary, and begin an attempt."""
    BEGIN_LATE = auto()
    """Begin one with no boundary, since something has been computed from the state already."""
    MEND = auto()
    """End the turn with nothing undone, and ask for another in the same attempt."""
    VOTE = auto()
    VOTE_WITHOUT_UPDATE = auto()
    LEAVE = auto()
    """Drop any open attempt, leave, and save the state if no other replica holds it."""


class Loop(IntEnum):
    """What has been learnt of the script. All replicas run the same one, and learn the same."""

    BARE = auto()
    """No wrapper sees its forward passes, so a request begins the attempt."""
    UNTRIED = auto()
    """A model is wrapped, but has not been called through its wrapper yet."""
    WRAPPED = auto()
    LED = auto()
    """Wrapped, and a collective began the first attempt, so one after a request begins each."""


class State(NamedTuple):
    phase: Phase = Phase.IDLE
    loop: Loop = Loop.BARE
    opener: Event | None = None
    """What began the latest attempt. A loop that starts over does the same again."""
    fresh: bool = True
    """No attempt has begun yet."""
    reported: bool = False
    """The script has reported an error in the latest attempt."""
    paused: Phase | None = None
    """Where an interlude goes back to."""


class IllegalEvent(RuntimeError):
    pass


def always(state: State, event: Event) -> bool:
    return True


def fresh(state: State, event: Event) -> bool:
    return state.fresh


def reported(state: State, event: Event) -> bool:
    return state.reported


def bare(state: State, event: Event) -> bool:
    return state.loop is Loop.BARE


def wrapped(state: State, event: Event) -> bool:
    return state.loop is not Loop.BARE


def collective_leads(state: State, event: Event) -> bool:
    return state.fresh or state.loop is Loop.LED


def owned(state: State, event: Event) -> bool:
    """The loader, LocalSGD or DiLoCo began the attempt, and says when it is over."""
    return state.opener in (Event.SHARE, Event.SYNC)


def requests_begin(state: State, event: Event) -> bool:
    return state.loop is Loop.BARE or state.opener in REQUESTS


def forward_began(state: State, event: Event) -> bool:
    return state.opener is Event.FORWARD


def starts_over(state: State, event: Event) -> bool:
    return event is state.opener


class Row(NamedTuple):
    phases: set[Phase]
    events: set[Event]
    when: Callable[[State, Event], bool]
    then: Phase | None
    """None stays, or at the end of an interlude goes back."""
    effects: tuple[Effect, ...] = ()


P, E = Phase, Event
WAITING = {P.REQUESTED, P.SPOILED}
BETWEEN = {P.IDLE, P.APPLYING} | WAITING
AVERAGED = {P.REDUCED, P.AHEAD}
UNAVERAGED = {P.COMPUTING, P.EXCHANGED, P.ABANDONED, P.RESTARTING, P.PAST_END}
OPEN = UNAVERAGED | AVERAGED
BUSY = {P.BOUNDARY, P.MENDING, P.VOTING}
REQUESTS = {E.REQUEST, E.REPEAT}
WORK = {E.ALLREDUCE, E.COLLECTIVE, E.FUTURE}
OUTCOMES = {E.BEGUN, E.DECIDED, E.RAISED}
HARMLESS = {E.ZERO, E.EARLY_REQUEST, E.QUESTION, E.MOVE_ON, E.REPORT} | WORK

_BEGIN = P.BOUNDARY, (Effect.BEGIN,)
_BEGIN_LATE = P.BOUNDARY, (Effect.BEGIN_LATE,)
_END = P.VOTING, (Effect.VOTE_WITHOUT_UPDATE,)
_START_OVER = P.VOTING, (Effect.VOTE_WITHOUT_UPDATE, Effect.BEGIN)
_LEAVE = (Effect.LEAVE,)

TABLE = (
    # Between attempts.
    Row({P.IDLE, P.APPLYING}, REQUESTS, bare, *_BEGIN),
    Row({P.IDLE, P.APPLYING}, REQUESTS, always, P.REQUESTED),
    Row({P.IDLE}, {E.EARLY_REQUEST}, always, P.APPLYING),
    Row({P.REQUESTED}, {E.REPORT}, always, P.SPOILED),
    Row({P.SPOILED}, {E.REPEAT}, always, *_BEGIN),  # only to drop it, as the other replicas will
    Row(BETWEEN, {E.FORWARD, E.SHARE, E.SYNC}, always, *_BEGIN),
    Row(WAITING, {E.QUESTION}, always, *_BEGIN),
    Row(WAITING, WORK, collective_leads, *_BEGIN),
    Row(BETWEEN, {E.BACKWARD}, always, *_BEGIN_LATE),
    Row(WAITING, {E.VOTE}, always, *_BEGIN_LATE),
    Row({P.IDLE}, WORK | {E.VOTE}, fresh, *_BEGIN_LATE),
    Row({P.APPLYING}, WORK, bare, *_BEGIN_LATE),
    Row({P.APPLYING}, {E.SECOND_UPDATE}, always, *_BEGIN_LATE),
    # In an attempt.
    Row({P.PAST_END}, {E.FORWARD, E.BACKWARD, E.SHARE, E.SYNC}, always, P.COMPUTING),
    Row({P.COMPUTING}, {E.ALLREDUCE}, always, P.EXCHANGED),
    Row(OPEN, {E.AVERAGED}, always, P.REDUCED),
    Row({P.REDUCED}, {E.FORWARD}, always, P.AHEAD),
    Row({P.AHEAD}, {E.BACKWARD}, always, P.REDUCED),
    Row({P.AHEAD}, WORK, reported, P.ABANDONED),  # an attempt begun after it would lack this call
    Row(UNAVERAGED - {P.PAST_END}, {E.REPORT}, always, P.ABANDONED),
    Row(UNAVERAGED, {E.DATA_ENDED}, always, P.PAST_END),
    Row(OPEN, {E.VOTE}, always, P.VOTING, (Effect.VOTE,)),
    Row(OPEN, {E.MEND}, always, P.MENDING, (Effect.MEND,)),
    Row({P.MENDED}, {E.MEND}, always, P.COMPUTING),
    # Leaving an attempt with no vote, as after an overflow, an agreed skip or an error.
    Row(OPEN, {E.MOVE_ON}, always, *_END),
    Row(AVERAGED, {E.SHARE, E.SYNC}, always, *_END),
    Row({P.REDUCED}, REQUESTS, always, *_END),
    Row({P.AHEAD}, REQUESTS, always, P.VOTING, (Effect.VOTE_WITHOUT_UPDATE, Effect.BEGIN_LATE)),
    Row(UNAVERAGED, REQUESTS, owned, None),
    Row({P.EXCHANGED, P.ABANDONED}, {E.REPEAT}, requests_begin, *_END),
    Row({P.EXCHANGED, P.ABANDONED}, {E.REPEAT}, always, P.RESTARTING),
    Row({P.ABANDONED}, {E.REQUEST}, forward_began, P.RESTARTING),
    Row({P.RESTARTING}, {E.FORWARD, E.QUESTION} | WORK, starts_over, *_START_OVER),
    Row({P.RESTARTING}, {E.FORWARD, E.BACKWARD, E.SHARE, E.SYNC}, always, P.EXCHANGED),
    # Work between steps. Other replicas do not run it, so it must not reach them.
    Row(BETWEEN | OPEN, {E.INTERLUDE}, always, P.INTERLUDE),
    Row({P.INTERLUDE}, {E.INTERLUDE_OVER, E.FORWARD, E.QUESTION}, always, None),
    # Leaving is not finishing, unless the data has ended.
    Row(BETWEEN | {P.BOUNDARY} | OPEN - {P.PAST_END}, {E.DRAIN}, always, P.DRAINED, _LEAVE),
    # How effects end.
    Row({P.BOUNDARY, P.IDLE}, {E.BEGUN}, always, P.COMPUTING),
    Row({P.MENDING}, {E.BEGUN}, always, P.MENDED),
    Row({P.VOTING}, {E.DECIDED}, always, P.IDLE),
    Row(BUSY | OPEN | {P.IDLE}, {E.RAISED}, always, P.IDLE),
    Row(set(P), {E.SHUTDOWN}, always, P.CLOSED),
    # What changes nothing. A collective between attempts uses the last quorum.
    Row(OPEN, set(E) - OUTCOMES - {E.DATA_ENDED, E.INTERLUDE_OVER}, always, None),
    Row(BETWEEN, HARMLESS | REQUESTS | {E.WRAP, E.UPDATE, E.VOTE}, always, None),
    Row(WAITING, {E.SECOND_UPDATE}, always, None),
    Row(BUSY, HARMLESS | REQUESTS | {E.FORWARD}, always, None),  # from hooks and other threads
    Row({P.DRAINED, P.CLOSED}, HARMLESS | OUTCOMES | {E.INTERLUDE_OVER, E.DRAIN}, always, None),
    Row({P.DRAINED, P.CLOSED}, REQUESTS, wrapped, None),
)
"""The first row that fits applies."""

_ADVICE = {
    P.IDLE: "step() was called twice in one step: call zero_grad() or manager.start_quorum() to "
    "begin the next",
    P.BOUNDARY: "functions that save or load state must not train",
    P.INTERLUDE: "the function given to once() or evaluate() runs in one replica only, so it must "
    "not train, run the manager's collectives, or call either of those",
    P.DRAINED: "this replica has drained: let its SystemExit end the script",
    P.CLOSED: "the Manager has shut down",
}


@functools.cache
def advance(state: State, event: Event) -> tuple[State, tuple[Effect, ...]]:
    for row in TABLE:
        if state.phase in row.phases and event in row.events and row.when(state, event):
            phase = row.then or state.phase
            if Phase.INTERLUDE in (phase, state.phase):
                return _around_interlude(state, event, phase), ()
            begins = Effect.BEGIN in row.effects or Effect.BEGIN_LATE in row.effects
            takes_over = phase in OPEN and (event in (E.SHARE, E.SYNC) or state.phase is P.PAST_END)
            opener = event if begins or takes_over else state.opener
            loop = _learn(state, event, begins)
            if event is E.BEGUN:
                return State(phase, loop, opener, fresh=False), row.effects
            spoiled = state.reported or event is E.REPORT
            return State(phase, loop, opener, state.fresh, spoiled), row.effects
    advice = _ADVICE.get(state.phase, "this order of calls is not supported")
    raise IllegalEvent(f"{advice} ({event.name.lower()} while {state.phase.name.lower()})")


def _around_interlude(state: State, event: Event, phase: Phase) -> State:
    """Nothing is learnt in one, or the replicas that ran the function would differ."""
    if event is E.INTERLUDE_OVER and state.paused is not None:
        return state._replace(phase=state.paused, paused=None)
    return state._replace(phase=phase, paused=state.paused or state.phase)


def _learn(state: State, event: Event, begins: bool) -> Loop:
    if state.loop is Loop.BARE:
        return Loop.UNTRIED if event is E.WRAP else Loop.BARE
    if begins and event in WORK and state.phase in WAITING:
        return Loop.LED
    if state.loop is Loop.UNTRIED and event is E.FORWARD:
        return Loop.WRAPPED
    if state.loop is Loop.UNTRIED and event is E.BACKWARD and begins:
        return Loop.BARE  # the script goes round the wrapper
    return state.loop
