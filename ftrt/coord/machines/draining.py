"""How the ranks of a replica agree where to leave. Pure, like the machines that hold these.

Ranks hear of a drain at different moments, and one that stopped alone would leave the others in a
collective. So each offers the first point at which it can leave, and does not pass it until the
manager server has named the furthest offer. A *point* counts the steps that a rank has begun.
"""

from collections.abc import Callable

from ftrt.coord.messages import CanLeave, Drain, DrainCause, FromRank, Leave, LeaveAt, ToRank


class RankDrain:
    def __init__(self, send: Callable[[FromRank], None]) -> None:
        self._send = send
        self.causes: list[DrainCause] = []
        self._offer_from = 0
        """A script's handler has set a flag, say. The script gets a whole step to act on it."""
        self._offer: int | None = None
        self._agreed: int | None = None
        self._withdrawn = 0
        self.leave: Leave | None = None
        self.saves: bool | None = None
        """Whether this replica must write a checkpoint. None until its leave is answered."""

    def begin(self, cause: DrainCause, point: int) -> None:
        if cause not in self.causes:
            self.causes.append(cause)
            self._offer_from = point + 1 if self.causes == ["handler"] else 0
            self._send(Drain(cause))

    def offer(self, point: int, held_up: bool) -> None:
        """`held_up`: no further step may begin for a long time."""
        if self.causes and self._offer is None and (held_up or point >= self._offer_from):
            self._offer = point
            self._send(CanLeave(point))

    def withdrew(self, turn: int) -> None:
        """The other ranks may have got that turn's answer and begun a step, so agree anew."""
        if self._offer is not None:
            self._agreed, self._withdrawn = None, turn
            self._send(CanLeave(self._offer, turn))

    def agree(self, order: LeaveAt) -> None:
        if order.withdrawn >= self._withdrawn:
            self._agreed = order.point

    def must_wait(self) -> bool:
        """Whether it has made an offer, and has yet to hear where the ranks leave."""
        return self._offer is not None and self._agreed is None

    def is_due(self, point: int) -> bool:
        return self._agreed is not None and point >= self._agreed

    def repeat(self) -> None:
        """On a new connection."""
        for cause in self.causes:
            self._send(Drain(cause))
        if self._offer is not None:
            self._send(CanLeave(self._offer, self._withdrawn))
        if self.leave is not None:
            self._send(self.leave)


class ReplicaDrain:
    def __init__(self, world_size: int, to_ranks: Callable[[ToRank], None]) -> None:
        self._world_size, self._to_ranks = world_size, to_ranks
        self.said: list[ToRank] = []
        """All that the ranks were told, for one that connects late or again."""
        self._offers: dict[int, int] = {}
        self._withdrawn = 0
        self.leaves: dict[int, Leave] = {}

    @property
    def is_agreed(self) -> bool:
        return len(self._offers) == self._world_size

    def say(self, message: ToRank) -> None:
        if message not in self.said:
            self.said.append(message)
            self._to_ranks(message)

    def offered(self, rank: int, offer: CanLeave, begun: int) -> None:
        """`begun`: a rank may have got its answer, and begun a step, since it made its offer."""
        if not self.is_agreed or offer.withdrawn > self._withdrawn:
            self._offers[rank] = max(offer.point, begun)
            self._withdrawn = max(self._withdrawn, offer.withdrawn)
        self.say(Drain("signal"))  # one rank waits now, so no other may put its offer off
        if self.is_agreed:
            self.say(LeaveAt(max(self._offers.values()), self._withdrawn))

    def merged(self) -> Leave | None:
        """One leave for all ranks, once all have left. If their versions differ it has none."""
        if len(self.leaves) < self._world_size:
            return None
        versions = [leave.version for leave in self.leaves.values()]
        agree = len({version and version.identity for version in versions}) == 1
        return Leave(clean=True, version=versions[0] if agree else None, drain=True)
