"""Tells a sick replica from a bad batch, by what happens when other replicas repeat the batch."""

import contextlib
import logging
from typing import Any, NamedTuple, NoReturn

import torch
from torch.distributed import ReduceOp

from ftrt.ckpt import dtensor
from ftrt.errors import describe
from ftrt.train.core.interface import Attempt, Runtime, Tally, Totals
from ftrt.train.data.history import History
from ftrt.train.data.source import Assignment, Findings, Loaded, Step

logger = logging.getLogger("ftrt")

_NOT_FINITE, _UNLOADED = 1, 2
"""What is wrong with a batch. The step's diagnosis is added to the latter."""
_REPAIR_OR_SKIP = 'Repair the data or the model, or pass on_bad_batch="skip" to the loader'
_REPAIR = "A stream cannot go on after an error of its own, so the step cannot be skipped"


class _LoadError(NamedTuple):
    error: Exception
    code: int


class Trial:
    """Follows one share."""

    def __init__(
        self, runtime: Runtime, attempt: Attempt, step: Step, history: History, tally: Tally
    ) -> None:
        self._runtime, self._attempt, self._step = runtime, attempt, step
        self._history, self._tally = history, tally
        self.suspect = False
        """Whether the replica's ranks have found its gradients bad."""
        self._load_errors: dict[int, _LoadError] = {}
        self._first_bad: int | None = None
        """The place in the step of the repeated batch that spoiled the gradients."""
        self._verdict: str | None = None
        """Names the samples, if the script has been given gradients that are not finite."""

    @property
    def _is_retrial(self) -> bool:
        allotment = self._attempt.allotment
        return allotment is not None and allotment.retrial

    def after_load_error(self, assignment: Assignment, error: Exception) -> Loaded:
        """The same batch if a second try works, or else padding."""
        step = self._step
        with contextlib.suppress(Exception):
            loaded = step.fetch_again(assignment)
            cause = describe(error)
            logger.warning("%s: a batch loaded at the second try: %s", self._runtime.name, cause)
            return loaded
        if assignment.counts:
            code = _UNLOADED + step.diagnose(assignment.place, error)
            self._load_errors[assignment.place] = _LoadError(error, code)
            self._tally.unloaded = True
        with contextlib.suppress(Exception):  # the other ranks need this one in their collectives
            return Loaded(step.stand_in(assignment), 0)
        raise error

    def after_batch(self, assignment: Assignment, last: bool) -> None:
        if self._is_retrial and self._first_bad is None and assignment.counts:
            spoiled = self._is_bad() if last else not self._gradients_are_finite()
            self._first_bad = assignment.place if spoiled and not self.suspect else None

    def calls_for_repeat(self, totals: Totals | None) -> bool:
        alarming = totals is not None and totals.alarms > 0
        return alarming and self._attempt.contributors > 1 and not self._is_retrial

    def is_suspect(self) -> bool:
        tally = self._tally
        return not self._is_retrial and (tally.unloaded or (not tally.excused and self._is_bad()))

    def lost_its_judges(self, dealt: int) -> bool:
        """Only suspects are left of `dealt` replicas, so a verdict would rest on no repeat."""
        attempt = self._attempt
        return self.suspect and attempt.contributor is not None and attempt.contributors < dealt

    def judge(self, places: list[int], findings: Findings) -> None:
        """The reduction has worked in all ranks, and no repeat is left to try."""
        runtime, attempt, history = self._runtime, self._attempt, self._history
        conflict, history.conflict = history.conflict, None
        if conflict is not None:
            if attempt.contributor is None:  # the others have not seen its data
                runtime.give_up(conflict)
            runtime.halt(conflict)
        if (totals := self._tally.read()) is None:
            return
        overflows, history.lone_overflows = history.lone_overflows, 0
        if not totals.bad and self.suspect and attempt.contributor is None:
            self._convict()
        elif findings.empty:
            self._pass_over()
        elif not totals.bad:
            history.compare_norms(totals, lambda: float(self._tally.own()[0]))
        elif totals.alarms or self._is_retrial:
            self._blame_batches(places, findings.skippable)
        elif totals.bad <= runtime.settings.world_size and attempt.contributors > 1:
            history.lone_overflows = overflows + 1 if self._is_bad() else 0

    def before_update(self) -> None:
        """The script was free to repair the gradients, or to skip the step."""
        verdict, self._verdict = self._verdict, None
        if verdict is not None and not all(self._gather(self._gradients_are_finite(), "finite")):
            self._act_on(verdict, None, skippable=True)

    def _is_bad(self) -> bool:
        return bool(self._tally.own()[1])

    def _gradients_are_finite(self) -> bool:
        gradients = (p.grad for p in self._runtime.audited() if p.grad is not None)
        values = (g.coalesce().values() if g.is_sparse else dtensor.local(g) for g in gradients)
        return all(value.isfinite().all() for value in values)

    def _convict(self) -> None:
        runtime = self._runtime
        errors = self._gather([describe(e.error) for e in self._load_errors.values()], "sick")
        cause = next((text for texts in errors for text in texts), "gradients that are not finite")
        finding = f"it failed on batches that were sound elsewhere ({cause})"
        self._history.convictions += 1
        self._attempt.call_in_sick()
        if runtime.ranks.index == 0:
            runtime.remark("sick", f"at step {runtime.current_step()} {finding}, so it heals")

    def _blame_batches(self, places: list[int], skippable: bool) -> None:
        attempt, own = self._attempt, [0] * self._step.batches
        if self._is_bad() and not self._load_errors:
            for place in places if self._first_bad is None else [self._first_bad]:
                own[place] = _NOT_FINITE
        for place, unloaded in self._load_errors.items():
            own[place] = unloaded.code
        codes = torch.tensor(own, device=self._runtime.audited()[0].device)
        attempt.allreduce(codes, ReduceOp.MAX, False).wait()
        attempt.confirm()
        ranks = self._gather(None if attempt.failed else codes.tolist(), "codes")
        if None in ranks:  # the step is dropped, and will come to this again
            return
        worst = [max(codes) for codes in zip(*ranks, strict=True)]
        if max(worst) < _UNLOADED:
            self._verdict = f"gradients that are not finite, from {self._samples(worst)}"
            return
        worst = [code if code >= _UNLOADED else 0 for code in worst]
        error = next((e.error for place, e in self._load_errors.items() if worst[place]), None)
        self._act_on(f"an error on loading {self._samples(worst)}", error, skippable)

    def _samples(self, codes: list[int]) -> str:
        diagnoses = {place: max(code - _UNLOADED, 0) for place, code in enumerate(codes) if code}
        return self._step.name_samples(diagnoses)

    def _act_on(self, verdict: str, error: Exception | None, skippable: bool) -> None:
        runtime, skips = self._runtime, skippable and self._history.on_bad_batch == "skip"
        text = f"step {runtime.current_step()} has {verdict}"
        outcome = f"{text}{f' ({describe(error)})' if error else ''}"
        outcome += ": skipping it" if skips else ": stopping"
        if self._attempt.contributor == 0 and runtime.ranks.index == 0:
            runtime.remark("bad_batch", outcome)
        else:
            logger.warning("%s: %s", runtime.name, outcome)
        if not skips:
            self._halt(f"{text}. {_REPAIR_OR_SKIP if skippable else _REPAIR}", error)
        self._pass_over()

    def _pass_over(self) -> None:
        assert self._runtime.gradients is not None
        self._attempt.vetoed = True
        self._runtime.gradients.discard()

    def _halt(self, text: str, error: Exception | None) -> NoReturn:
        if error is not None:
            error.add_note(f"ftrt: {text}")
        self._runtime.halt(error or RuntimeError(text))

    def _gather(self, value: Any, what: str) -> list[Any]:
        runtime = self._runtime
        topic = f"{what}/{self._attempt.turn}"
        return runtime.ranks.gather(value, topic, runtime.settings.timeout_s)
