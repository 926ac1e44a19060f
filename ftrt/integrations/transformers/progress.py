"""How far a trainer has got: all that a joiner needs besides the weights and the optimizer."""

import copy
import dataclasses
from typing import Any

from ftrt.integrations.transformers import counts

_OF_STATE = (
    "epoch",
    "global_step",
    "num_input_tokens_seen",
    "total_flos",
    "log_history",
    "best_metric",
    "best_global_step",
    "best_model_checkpoint",
)
"""The rest of `TrainerState` follows from the arguments, or describes one process."""
_OF_TRAINER = (
    "_globalstep_last_logged",
    "_total_loss_scalar",
    "_initial_global_step",
    "_initial_num_input_tokens_seen",
)


@dataclasses.dataclass
class Progress:
    trainer: Any
    start_time: float
    evaluated_at_start: bool = False

    def state_dict(self) -> dict[str, Any]:
        trainer, state = self.trainer, self.trainer.state
        return {
            "state": {name: copy.copy(getattr(state, name)) for name in _OF_STATE},
            "trainer": {name: getattr(trainer, name) for name in _OF_TRAINER},
            "unlogged_loss": trainer._tr_loss.item(),
            "stopped_early": (
                trainer.control.should_training_stop and state.global_step < state.max_steps
            ),
            "callbacks": trainer.callback_handler.state_dict(),
            "metrics": counts.save_metrics(trainer),
            "start_time": self.start_time,
            "evaluated_at_start": self.evaluated_at_start,
        }

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        trainer = self.trainer
        vars(trainer.state).update(saved["state"])
        vars(trainer).update(saved["trainer"])
        trainer._tr_loss.fill_(saved["unlogged_loss"])
        trainer.control.should_training_stop = saved["stopped_early"]
        trainer.callback_handler.load_state_dict(saved["callbacks"])
        trainer.callback_handler.set_reporting(False)  # another may have taken that over
        counts.load_metrics(trainer, saved["metrics"])
        self.start_time, self.evaluated_at_start = saved["start_time"], saved["evaluated_at_start"]
