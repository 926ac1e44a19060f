"""How the ranks of one replica find each other in their launcher's store.

The store may outlive them, as torchrun's does, and nothing that a launcher sets tells one life of
the replica from the next: torchrun's agents can disagree on their restart count. So rank 0 numbers
its Managers, and says which was the first of its process. The other ranks follow that.
"""

import json
import os
import secrets
import time
from contextlib import ExitStack
from datetime import timedelta

from torch.distributed import DistError

from ftrt import _net
from ftrt._torch import c10d
from ftrt.comm.store import connect_store
from ftrt.errors import ConfigError, RuntimeTimeoutError
from ftrt.train.core.settings import Settings

STORE_OPTION = "store_addr and store_port, or MASTER_ADDR and MASTER_PORT"

_LONGEST_PAUSE_S = 0.1
_IMPORTED = secrets.token_hex(8)
"""With the pid, it names this process. A container's pids repeat, and a fork inherits this."""


class ReplicaStore:
    def __init__(self, settings: Settings, resources: ExitStack) -> None:
        host, port = settings.store_host, settings.store_port
        if host is None or port is None:
            raise ConfigError(f"a replica of {settings.world_size} ranks needs {STORE_OPTION}")
        if settings.rank == 0 and not _net.is_listening(host, port, STORE_OPTION):
            everywhere = settings.spans_machines and _net.is_own_name(host, STORE_OPTION)
            listener = _net.listen("0.0.0.0" if everywhere else host, port, STORE_OPTION)
            hosted = [
                c10d.TCPStore(
                    _net.resolve(host, STORE_OPTION),
                    port,
                    is_master=True,
                    wait_for_workers=False,
                    multi_tenant=True,  # the script may yet call init_process_group
                    master_listen_fd=listener.detach(),
                )
            ]
            resources.callback(hosted.clear)
        self._settings = settings
        self._store = connect_store(
            _net.join_address(host, port), timedelta(seconds=settings.connect_timeout_s)
        )
        self._prefix = f"ftrt/{settings.store_prefix}"

    def lead(self) -> c10d.Store:
        """In rank 0, before it listens: a part of the store that no Manager has used."""
        number = self._store.add(f"{self._prefix}/managers", 1)
        if self._store.add(f"{self._prefix}/process/{_IMPORTED}.{os.getpid()}", 1) == 1:
            self._store.set(f"{self._prefix}/first", str(number))
        return self._part(number)

    def follow(self) -> tuple[c10d.Store, list[str]]:
        """In another rank: that part, and what a living rank 0 has put there under "manager"."""
        began, limit_s = time.monotonic(), self._settings.connect_timeout_s
        while True:
            obstacle = "made no Manager"
            try:
                number = self._next_number()
                if (part := self._part(number)).check(["manager"]):
                    said = json.loads(part.get("manager"))
                    obstacle = f"was not reachable at {said[0]}"
                    # Look again, since a new rank 0 may be listening on the old one's port.
                    if _is_up(said[0]) and number == self._next_number():
                        self._store.set(self._last_followed, str(number))
                        return part, said
            except DistError:  # rank 0 hosted the store, and has ended
                limit_s = time.monotonic() - began
            if (waited_s := time.monotonic() - began) >= limit_s:
                raise RuntimeTimeoutError(f"rank 0 of this replica {obstacle} in {limit_s:.3g} s")
            time.sleep(min(waited_s / 10, _LONGEST_PAUSE_S))

    @property
    def _last_followed(self) -> str:
        return f"{self._prefix}/followed_by_{self._settings.rank}"

    def _next_number(self) -> int:
        first = self._store.add(f"{self._prefix}/first", 0)
        return int(max(first, self._store.add(self._last_followed, 0) + 1))

    def _part(self, number: int) -> c10d.Store:
        return c10d.PrefixStore(f"{self._prefix}/{number}", self._store)


def _is_up(address: str) -> bool:
    option = "rank 0's address"
    return _net.is_listening(*_net.split_address(address, option), option)
