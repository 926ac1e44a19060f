"""Real hosts, as network namespaces on one bridge, and silent cuts between them."""

import contextlib
import ctypes
import os
import secrets
import shutil
import subprocess

CLONE_NEWNET = 0x40000000


class Unavailable(RuntimeError):
    """This machine cannot make namespaces; the message says why."""


def ip(namespace, *commands):
    options = ["-n", namespace] if namespace else []
    script = "\n".join(commands).encode()
    subprocess.run(["ip", *options, "-batch", "-"], input=script, check=True, capture_output=True)


def enter(namespace):
    """Move the calling thread, and all that it starts from now on."""
    with open(f"/run/netns/{namespace}") as handle:
        assert ctypes.CDLL(None).setns(handle.fileno(), CLONE_NEWNET) == 0


def on_host(namespace, function, *args, **options):
    enter(namespace)
    return function(*args, **options)


class Network(contextlib.ExitStack):
    def __init__(self, count):
        super().__init__()
        if os.geteuid() != 0 or not shutil.which("ip"):
            raise Unavailable("network namespaces need root and iproute2")
        name = f"ftrt-{secrets.token_hex(4)}"
        self.hosts = [f"{name}-{index}" for index in range(count)]
        try:
            self._build(f"{name}-hub")
        except subprocess.CalledProcessError as error:
            self.close()
            problem = error.stderr.decode().strip()
            raise Unavailable(f"cannot make network namespaces: {problem}") from None

    def _build(self, hub):
        for namespace in (hub, *self.hosts):
            ip(None, f"netns add {namespace}")
            self.callback(ip, None, f"netns delete {namespace}")
        ip(hub, "link add switch up type bridge")
        for index, host in enumerate(self.hosts):
            peer = f"peer name wire netns {host} address {self._mac(index)}"
            ip(hub, f"link add port{index} up master switch type veth {peer}")
            address = f"address add {self.address(index)}/24 dev wire"
            ip(host, address, "link set wire up", "link set lo up")

    @staticmethod
    def address(index):
        return f"10.78.0.{index + 1}"

    @staticmethod
    def _mac(index):
        return f"02:00:00:00:00:{index:02x}"

    def set_links(self, some, others, up):
        """A cut sends frames to an address that nobody has, so neither side sees an error."""
        for source, targets in [(s, others) for s in some] + [(o, some) for o in others]:
            entries = (f"{self.address(t)} lladdr {self._mac(t if up else 99)}" for t in targets)
            ip(self.hosts[source], *(f"neigh replace {e} dev wire nud permanent" for e in entries))
