"""What the launchers of one replica's nodes say to each other."""

from ftrt._marks import Mark
from ftrt.coord.messages import Message
from ftrt.launch.supervisor import Attempt

OPTION = "--master-addr"
SILENCE_S = 20.0
"""A node that is silent for so long is lost. A launcher may itself block for half of that."""


class Arrive(Message, frozen=True):
    node: int
    shape: str
    """The flags that all nodes must share."""
    script: tuple[str, ...]
    """Its script and arguments, which may rightly differ."""


class Present(Message, frozen=True):
    """The answer to a `RollCall`, from a node that means to stay."""


class Ended(Message, frozen=True):
    attempt: Attempt
    code: int
    how: str
    marks: set[Mark]


class Depart(Message, frozen=True):
    """This node is stopping, and will start nothing more."""


class RollCall(Message, frozen=True):
    """Another launcher wants this node's place."""


class Start(Message, frozen=True):
    attempt: Attempt
    variables: dict[str, str]


class Abort(Message, frozen=True):
    attempt: Attempt


class Cancel(Message, frozen=True):
    attempt: Attempt


class Stop(Message, frozen=True):
    signal: int


class Close(Message, frozen=True):
    status: int
    last_line: str


ToHead = Arrive | Present | Ended | Depart
ToFollower = RollCall | Start | Abort | Cancel | Stop | Close
