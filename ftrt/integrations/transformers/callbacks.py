"""Runs the callbacks in every replica, while only one of them reports."""

import copy
from typing import Any

from transformers import PrinterCallback, ProgressCallback
from transformers.integrations.integration_utils import INTEGRATION_TO_CALLBACK
from transformers.trainer_callback import CallbackHandler, ExportableState

_REPORTERS = (PrinterCallback, ProgressCallback, *INTEGRATION_TO_CALLBACK.values())


class Callbacks(CallbackHandler):
    """The progress bar and the `report_to` callbacks get events in the reporting replica only."""

    def __init__(self, trainer: Any) -> None:
        self.__dict__.update(vars(trainer.callback_handler))
        self._trainer = trainer
        self.reports = False
        self._reporters_began = False
        self._missed: list[tuple[int, dict[str, float]]] = []
        """The latest logs, with their step, which the replica that reports may have died with."""
        self._heard: dict[str, int] = {}
        self._begun: dict[str, int] = {}
        """The latest epoch and step that began: in this process, and in the job."""

    def call_event(self, event: str, args: Any, state: Any, control: Any, **kwargs: Any) -> Any:
        if self.reports:
            return super().call_event(event, args, state, control, **kwargs)
        if event == "on_log":
            step = state.global_step
            self._missed = [*(m for m in self._missed if m[0] == step), (step, {**kwargs["logs"]})]
        return self._call_some(False, event, args, state, control, **kwargs)

    def _call_some(self, reporters: bool, *event: Any, **kwargs: Any) -> Any:
        some = copy.copy(self)
        some.callbacks = [c for c in self.callbacks if isinstance(c, _REPORTERS) is reporters]
        return CallbackHandler.call_event(some, *event, **kwargs)

    def set_reporting(self, reports: bool) -> None:
        trainer, state = self._trainer, self._trainer.state
        self.reports = reports
        state.is_world_process_zero = reports and trainer.is_world_process_zero()
        state.is_local_process_zero = reports and trainer.is_local_process_zero()
        if not reports:
            return
        if not self._reporters_began:
            self._reporters_began = True
            self._call_some(True, "on_train_begin", trainer.args, state, trainer.control)
        missed, self._missed = self._missed, []
        for step, logs in missed:
            if step == state.global_step:
                self._call_some(True, "on_log", trainer.args, state, trainer.control, logs=logs)

    def begin(self, event: str, number: int) -> None:
        """Once for that epoch or step, however many attempts it takes."""
        if self._heard.get(event) == number:
            return
        # A joiner's callbacks need the event too, but the state that they got has its effect.
        healed = self.state_dict() if self._begun.get(event) == number else None
        self._heard[event] = self._begun[event] = number
        trainer = self._trainer
        trainer.control = getattr(self, event)(trainer.args, trainer.state, trainer.control)
        if healed is not None:
            self.load_state_dict(healed)

    def state_dict(self) -> dict[str, Any]:
        states = [(type(c).__name__, c.state().get("attributes", {})) for c in self._exportable()]
        return copy.deepcopy({"begun": self._begun, "attributes": states})

    def load_state_dict(self, state: dict[str, Any]) -> None:
        theirs = [name for name, _ in state["attributes"]]
        if theirs != (ours := [type(c).__name__ for c in self._exportable()]):
            raise ValueError(f"the job's callbacks with state are {theirs}, but these are {ours}")
        self._begun = dict(state["begun"])
        for callback, (_, attributes) in zip(self._exportable(), state["attributes"], strict=True):
            for name, value in attributes.items():
                setattr(callback, name, value)

    def _exportable(self) -> list[Any]:
        return [c for c in self.callbacks if isinstance(c, ExportableState)]
