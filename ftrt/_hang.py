"""How long a replica may be stuck while its job goes on. Ranks and launchers both enforce it."""

from ftrt import _env

VARIABLE = "FTRT_HANG_AFTER_SEC"
DEFAULT_S = 600.0
SIGNAL = 62
"""A real-time signal, since trainers use SIGUSR1 and 2. A rank dumps its stacks, and dies of it."""


def read() -> float | None:
    return _env.seconds(VARIABLE)
