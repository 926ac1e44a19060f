"""A rank's work in one attempt. When a reduction fails, it grows by the missing batches."""

from collections.abc import Callable, Sequence

from ftrt.train.core.interface import MAX_BATCHES, Attempt, Batch, Claim, Runtime, Tally
from ftrt.train.data.blame import Trial
from ftrt.train.data.history import History
from ftrt.train.data.peers import Peers
from ftrt.train.data.source import Assignment, Findings, Seat, Step

MAX_MENDS = 5

ClaimFor = Callable[[tuple[int, ...], bool], Claim]
"""From the places that the replica holds, and whether it is a suspect."""


class Workload:
    def __init__(
        self, runtime: Runtime, attempt: Attempt, step: Step, history: History, claim: ClaimFor
    ) -> None:
        assert runtime.gradients is not None
        self._runtime, self._history, self._claim = runtime, history, claim
        self.gradients, self.attempt, self.step = runtime.gradients, attempt, step
        self.tally = Tally(step.samples, history.excuses(), history.stopwatch)
        self.trial = Trial(runtime, attempt, step, history, self.tally)
        self.batches: list[Assignment] = []
        """This rank's."""
        self._held: list[int] = []
        """The places of all the replica's batches."""
        self._first_seat = seat = self._seat()
        """As the share was dealt. Its weights stay true to that through a mend."""
        self._deal(attempt.allotment.batches if attempt.allotment else seat.part(step.batches))
        self._mends_left = MAX_MENDS * history.mends
        self._keeps = False
        """Whether the gradients are kept for a mend. It is known from the first batch on."""
        self.last_is_known = False
        """The script has asked for the length, so it may do something after the last batch."""
        self._findings = Findings()

    def begin(self) -> None:
        self.attempt.sharing = True
        # A mend can neither repeat the script's collectives, nor tell older gradients from ours.
        self._keeps = self._mends_left > 0 and not self.attempt.exchanged
        self._keeps = self._keeps and not self.gradients.has_gradients()
        self._history.could_mend = self._keeps

    def load(self, turn: int) -> tuple[object, int]:
        """That one of `batches`, and the samples that it counts for. It enters the tally."""
        assignment, tally = self.batches[turn], self.tally
        try:
            batch, samples = self.step.fetch(self._seat(), self.batches[turn:])
        except Exception as error:
            batch, samples = self.trial.after_load_error(assignment, error)
        tally.counts.append(samples := samples * assignment.counts)
        tally.records.append({})
        if assignment.counts:
            tally.batches += 1
            tally.coverage += _coverage(self.step.position, [assignment.place])[1]
        self.announce()
        return batch, samples

    def announce(self) -> None:
        """Tell the wrapped models the latest batch's weight."""
        tally, dealt = self.tally, self._first_seat.contributors
        per_item = dealt * self._first_seat.ranks / tally.samples
        weight, usual = tally.counts[-1] * per_item, self.step.batch_size * per_item
        rescale, last = self.attempt.contributors / dealt, len(tally.counts) == len(self.batches)
        self.gradients.weigh(Batch(weight, usual, rescale, self._keeps, last, tally))

    def forgo_mends(self) -> None:
        self._mends_left = 0

    def reduce(self) -> str:
        """Mend until a reduction has worked. What it needs then: "nothing", a "drop", or "more"
        batches, which it has added."""
        attempt, gradients = self.attempt, self.gradients
        while (need := self._review()) == "mend":
            # Whatever else the others do in their last batch, this replica must do too.
            pads = gradients.reductions > 1 or self.last_is_known
            gradients.restore()
            self.tally.total, self._mends_left = None, self._mends_left - 1
            self._runtime.mend(self._claim(tuple(self._held), self.trial.suspect))
            dealt = self._first_seat.contributors
            if attempt.allotment is None or self.trial.lost_its_judges(dealt):
                need = "drop"
                break
            if attempt.allotment.batches or pads:
                self._deal(attempt.allotment.batches)
                return "more"
            self.announce()
        if need == "drop":
            if not attempt.failed:
                attempt.drop("the step could not be mended")
            gradients.abandon()
        return need

    def conclude(self) -> None:
        """`reduce` needed nothing, and the models know that the share has ended."""
        self.trial.judge(self._places(), self._findings)

    def _review(self) -> str:
        """Reduce, and agree with the replica's other ranks on what to do next."""
        attempt, gradients, trial, step = self.attempt, self.gradients, self.trial, self.step
        if self._keeps and self.last_is_known and gradients.were_changed():
            self._keeps = self._history.mends = self._history.could_mend = False
            self._runtime.warn_once(
                "the gradients were changed inside `for batch in share`, after what seemed its "
                "last batch, so a death or a join will cost a step: clip after that loop"
            )
        gradients.finish()
        if attempt.grouped:
            self._findings = step.compare(Peers(attempt, gradients), self._places())
            self._history.conflict = self._history.conflict or self._findings.conflict
        attempt.confirm()
        kept = self._keeps and gradients.restorable and not attempt.reports
        torn = attempt.failed or not attempt.grouped
        totals = None if torn or self._history.conflict else self.tally.read()
        if totals is not None and totals[1:3] != _coverage(step.position, range(step.batches)):
            attempt.drop("the replicas did not compute each of the step's batches once")
            torn, kept = True, False
        mends = torn or (kept and trial.calls_for_repeat(totals))
        kept = kept and self._mends_left > 0
        review = attempt.review("mend" if mends else "nothing", kept, mends and trial.is_suspect())
        trial.suspect = trial.suspect or review.suspect
        return review.need

    def _deal(self, part: Sequence[int]) -> None:
        self._held += part
        self.batches += self._first_seat.share(part)

    def _places(self) -> list[int]:
        return [assignment.place for assignment in self.batches if assignment.counts]

    def _seat(self) -> Seat:
        attempt = self.attempt
        quotas = attempt.roster.quotas if attempt.roster and attempt.grouped else ()
        quotas = quotas if len(quotas) == attempt.contributors else ()
        return Seat(attempt.contributor, attempt.contributors, *self.gradients.place, quotas)


def _coverage(position: int, places: Sequence[int]) -> tuple[int, int]:
    """How many batches, and a checksum that is small enough to be exact in float32."""
    modulus = 2**24 // MAX_BATCHES - 3
    return len(places), sum((place + position) ** 3 % modulus for place in places)
