"""What the parts of the trainer share: the job, and work that one replica does for all."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import transformers

import ftrt


@contextlib.contextmanager
def replaced(owner: object, **attributes: object) -> Iterator[None]:
    own = {name: vars(owner)[name] for name in attributes if name in vars(owner)}
    vars(owner).update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            del vars(owner)[name]
        vars(owner).update(own)


class InJob(transformers.Trainer):
    manager: "ftrt.Manager | None" = None
    """From `train()` until the process ends, since scripts save and evaluate after training."""
    control: Any
    _works_for_all = False

    @property
    def _job(self) -> "ftrt.Manager | None":
        """The manager, if the other replicas are running the same code as this one."""
        return None if self._works_for_all else self.manager

    def _once(self, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Gives the method's result in the replica that ran it, and None in the others."""
        if (manager := self._job) is None:
            return method(*args, **kwargs)
        results: list[Any] = []

        @functools.wraps(method)  # the manager tells calls apart by the function's name
        def call() -> None:
            results.append(None)
            with replaced(self, _works_for_all=True):
                results[-1] = method(*args, **kwargs)

        try:
            manager.once(call)
        except RuntimeError as error:
            if self.args.world_size > 1 and not results:  # the ranks never met
                error.add_note(f"ftrt: call {call.__name__}() in every rank, not in the first only")
            raise
        return results[-1] if results else None

    def _batch_alone(self) -> contextlib.AbstractContextManager[None]:
        """In here a loss is the mean over its own batch, whatever the other ranks hold."""
        return replaced(self.args, average_tokens_across_devices=False)
