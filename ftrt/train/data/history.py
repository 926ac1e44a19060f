"""What a loader's earlier shares have shown about this replica: its pace and its health."""

from collections import deque
from collections.abc import Callable
from typing import Literal, get_args

from ftrt.errors import ConfigError
from ftrt.train.core.interface import Participant, Runtime, Stage, Stopwatch, Totals

OnBadBatch = Literal["raise", "skip"]

CONVICTIONS = 2
"""So many retire a replica."""
LONE_OVERFLOWS = 3
"""Under a `GradScaler`, so many in a row make a suspect."""
FAR_ABOVE = 10
"""A gradient norm that many times the others' is a warning."""
_NORMS_KEPT, _NORMS_NEEDED = 20, 5
COLD_S = 1.0
"""A joiner's first batch that takes so much longer than its others is a warning."""


class History(Participant):
    stage = Stage.DATA

    def __init__(self, runtime: Runtime, mends: bool, on_bad_batch: OnBadBatch) -> None:
        if on_bad_batch not in get_args(OnBadBatch):
            raise ConfigError(f'on_bad_batch must be "raise" or "skip", not {on_bad_batch!r}')
        self._runtime, self.mends, self.on_bad_batch = runtime, mends, on_bad_batch
        self.could_mend = mends
        """Whether the script's latest share allowed it, as the next one then probably will."""
        self.stopwatch = Stopwatch()
        self.convictions = 0
        self.lone_overflows = 0
        self.conflict: Exception | None = None
        """That the replicas' data differs. It stands if the attempt that found it then fails."""
        self._squares: deque[float] = deque(maxlen=_NORMS_KEPT)
        self._joined_cold = False
        runtime.add(self)

    def excuses(self) -> bool:
        """Whether gradients that are not finite would be an ordinary overflow."""
        scaled = any(scaler.is_enabled() for scaler in self._runtime.registry.scalers.registered)
        return scaled and self.lone_overflows + 1 < LONE_OVERFLOWS

    def compare_norms(self, totals: Totals, own_squares: Callable[[], float]) -> None:
        """A batch can be hard, so the norm must also be far above those of earlier steps."""
        runtime, earlier = self._runtime, self._squares
        usual = max(earlier) if len(earlier) >= _NORMS_NEEDED else 0.0
        earlier.append(totals.squares)
        if not usual or totals.squares < FAR_ABOVE**2 * usual:
            return
        assert runtime.attempt is not None
        ranks = runtime.settings.world_size
        alone = own_squares() * ranks > totals.squares * (1 - FAR_ABOVE**-2)
        if alone and runtime.attempt.contributors > 1:
            runtime.remark(
                "outlier",
                f"at step {runtime.current_step()} its gradient norm is over {FAR_ABOVE} times "
                "the other replicas': suspect its device, or its batches",
            )

    def between_steps(self) -> None:
        runtime, stopwatch = self._runtime, self.stopwatch
        if sum(h.convictions for h in runtime.participants if type(h) is History) >= CONVICTIONS:
            reason = f"{CONVICTIONS} times it failed on batches that were sound elsewhere"
            if runtime.ranks.index == 0:
                runtime.remark("retired", f"retired: {reason}")
            runtime.retire(reason)
        if self._joined_cold and (usual_s := stopwatch.median_s()):
            self._joined_cold, first_s = False, stopwatch.first_s or 0.0
            if first_s > 2 * usual_s + COLD_S:
                runtime.remark(
                    "cold",
                    f"its first batch took {first_s:.1f} s and later ones {usual_s:.2f} s, which "
                    "held the other replicas up: run one forward and backward pass of the plain "
                    "module before the first step",
                )

    def after_load(self) -> None:
        self._joined_cold |= self._runtime.is_joining and self.stopwatch.first_s is None
