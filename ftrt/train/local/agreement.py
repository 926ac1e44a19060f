"""Whether a new quorum begins by repeating a dropped sync.

Its members may not all know of that sync: one that restarts with the right state is not healed.
"""

import torch
from torch.distributed import AllreduceOptions, ReduceOp

from ftrt.errors import RuntimeTimeoutError
from ftrt.train.core.interface import Attempt, Runtime


class RepeatAgreement:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._roster_id: str | None = None

    def reach(self, attempt: Attempt, would_repeat: bool, device: torch.device) -> bool:
        """True if any member would. A failure dooms the step, and each keeps its own answer."""
        roster = attempt.roster
        if roster is None or roster.id == self._roster_id or len(roster.keys) == 1:
            return would_repeat
        self._roster_id = roster.id
        anyone = torch.tensor([would_repeat], dtype=torch.int32, device=device)
        options = AllreduceOptions()
        options.reduceOp = ReduceOp.MAX  # type: ignore[assignment]
        # Not `allreduce`, which ignores spares.
        attempt.collective(lambda g: g.allreduce([anyone], options), None, standalone=True).wait()
        failed = attempt.failed
        if would_repeat or not (failed or anyone.item()):
            return would_repeat
        return self._heard_by_every_rank(not failed)

    def _heard_by_every_rank(self, heard: bool) -> bool:
        """The collective can fail in one rank only, and a replica's ranks must not part ways."""
        runtime, topic = self._runtime, f"repeat/{self._roster_id}"
        if not heard:
            runtime.ranks.post(False, topic)
            return False
        try:
            # The others' waits, to meet the quorum and for the collective, each end by the timeout.
            return all(runtime.ranks.gather(True, topic, 3 * runtime.settings.timeout_s))
        except TimeoutError:
            runtime.give_up(RuntimeTimeoutError("a rank of this replica missed a repeated sync"))
