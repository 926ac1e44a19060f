"""A private link between two network namespaces, optionally shaped to a rate.

with links.link(gbit_per_s=1) as (left, right):
    subprocess.Popen([*left.prefix, "server", "--bind", left.address])
    subprocess.run([*right.prefix, "client", left.address])
    print(left.bytes_sent())
"""

import contextlib
import json
import os
import secrets
import shutil
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass

INTERFACE = "wire"


class Unavailable(RuntimeError):
    """This machine cannot make the link; the message says why."""


@dataclass(frozen=True)
class Side:
    namespace: str
    address: str

    @property
    def prefix(self) -> list[str]:
        """Runs the command that follows it on this side, under the same process id."""
        return ["ip", "netns", "exec", self.namespace, "env", f"GLOO_SOCKET_IFNAME={INTERFACE}"]

    def bytes_sent(self) -> int:
        """What this side has put on the link so far, headers included."""
        shown = _run(f"ip -n {self.namespace} -json -statistics link show {INTERFACE}")
        return json.loads(shown)[0]["stats64"]["tx"]["bytes"]


def _run(command: str) -> str:
    done = subprocess.run(command.split(), capture_output=True, text=True)
    if done.returncode:
        raise Unavailable(f"`{command}` failed: {done.stderr.strip()}")
    return done.stdout


@contextlib.contextmanager
def link(gbit_per_s: float | None = None, burst_kib: int = 128) -> Iterator[tuple[Side, Side]]:
    """Two sides that reach only each other and their own loopback, at this rate each way.

    After a pause, a burst passes at any rate. That rides out timer jitter in a long transfer, but
    a short one needs a smaller burst, or it would beat the link.
    """
    if os.geteuid() != 0:
        raise Unavailable("network namespaces need root")
    if not (shutil.which("ip") and shutil.which("tc")):
        raise Unavailable("`ip` and `tc` are missing: install iproute2")
    name = f"ftrt-{secrets.token_hex(4)}"
    left, right = Side(f"{name}-left", "10.77.0.1"), Side(f"{name}-right", "10.77.0.2")
    with contextlib.ExitStack() as cleanup:
        for side in (left, right):
            _run(f"ip netns add {side.namespace}")
            cleanup.callback(_run, f"ip netns delete {side.namespace}")
        _run(
            f"ip link add {INTERFACE} netns {left.namespace} type veth"
            f" peer name {INTERFACE} netns {right.namespace}"
        )
        for side in (left, right):
            _run(f"ip -n {side.namespace} address add {side.address}/24 dev {INTERFACE}")
            _run(f"ip -n {side.namespace} link set {INTERFACE} up")
            _run(f"ip -n {side.namespace} link set lo up")
            if gbit_per_s is not None:
                _run(
                    f"tc -n {side.namespace} qdisc add dev {INTERFACE} root"
                    f" tbf rate {int(gbit_per_s * 1e9)}bit burst {burst_kib}kb latency 1s"
                )
        yield left, right
