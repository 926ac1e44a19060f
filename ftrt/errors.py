"""The errors that more than one package raises."""

from ftrt import _marks


def describe(error: BaseException) -> str:
    """On one line."""
    return f"{type(error).__name__}: {' '.join(str(error).split())}".removesuffix(": ")


class ConfigError(ValueError):
    """A bad argument, flag, variable or address. Commands print it as one line."""


class StateMismatch(ConfigError):
    """This replica cannot hold the job's state, however often it tries."""


class RuntimeTimeoutError(TimeoutError, RuntimeError):
    """Every timeout of ours. Code that was written for PyTorch's groups catches `RuntimeError`."""


class Refused(ConnectionError):
    """A server turned us away, and asking again will not help."""


class JobFinished(SystemExit, Exception):
    """The job that this replica belongs to has already ended.

    Left uncaught it exits with status 0, so that no scheduler restarts the replica.
    """

    def __init__(self, message: str = "the job has finished") -> None:
        super().__init__(message)
        self.code = 0
        # Status 0 alone would tell our launchers that this replica finished the training.
        _marks.put("late")


RETIRED_STATUS = 86


class Retired(SystemExit, Exception):
    """This replica has twice computed bad gradients from batches that were sound elsewhere.

    Left uncaught it exits with `RETIRED_STATUS`, so that a scheduler can avoid its machine.
    """

    def __init__(self, message: str = "this replica is retired") -> None:
        super().__init__(message)
        self.code = RETIRED_STATUS
        _marks.put("retired")  # for a script that catches this and exits in its own way
