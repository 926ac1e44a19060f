"""For blocks that run in every step, where `contextlib.contextmanager` costs too much."""

from collections.abc import Callable


class OnError:
    """Calls `react` with whatever the block raises, and lets that pass."""

    def __init__(self, react: Callable[[BaseException], None]) -> None:
        self._react = react

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is not None:
            self._react(error)
