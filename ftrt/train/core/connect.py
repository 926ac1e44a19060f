"""Bringing a rank on line: rank 0 finds the lighthouse, and the other ranks find rank 0."""

import json
import logging
import secrets
import time
from contextlib import ExitStack

from ftrt import _env, _limits, _net
from ftrt._torch import c10d
from ftrt.comm.store import serve_store
from ftrt.coord.machines.rank import Rank
from ftrt.coord.messages import MAX_NAME_LENGTH, MAX_REPLICAS, Join, Profile
from ftrt.coord.net.link import LIGHTHOUSE_OPTION, FollowerLink, LeaderLink, Link
from ftrt.errors import ConfigError, RuntimeTimeoutError
from ftrt.train.core.replica_store import STORE_OPTION, ReplicaStore
from ftrt.train.core.settings import Settings

logger = logging.getLogger("ftrt")

_HOST_OPTION = "hostname or FTRT_HOST"


def connect(settings: Settings, resources: ExitStack) -> tuple[Link, str, str, c10d.Store | None]:
    """The link, the replica's name, where other replicas reach this rank, and the ranks' store."""
    if settings.rank == 0:
        store = ReplicaStore(settings, resources).lead() if settings.world_size > 1 else None
        return *_lead(settings, store, resources), store
    store, (address, key, name, destination, leader) = ReplicaStore(settings, resources).follow()
    link = FollowerLink(
        _rank(settings, key), address, settings.heartbeat_interval_s, settings.connect_timeout_s
    )
    resources.callback(link.close)
    if _net.is_loopback(_net.resolve(destination, LIGHTHOUSE_OPTION)):
        destination = leader  # rank 0 has worked out whether other machines take part
    return link, name, _own_host(settings, _net.route_to(destination, LIGHTHOUSE_OPTION)), store


def _lead(
    settings: Settings, store: c10d.Store | None, resources: ExitStack
) -> tuple[Link, str, str]:
    lighthouse = settings.lighthouse_address or _embed_lighthouse(settings, resources)
    lighthouse_host, _ = _net.split_address(lighthouse, LIGHTHOUSE_OPTION)
    host = _own_host(settings, _route_to_lighthouse(settings, lighthouse))
    # Any replica may come first in a quorum, and then the others meet at its store.
    rendezvous = list(serve_store(host, option=_HOST_OPTION))
    resources.callback(rendezvous.clear)
    profile = Profile(
        key=secrets.token_hex(12),
        name=settings.name,
        job=job_name(),
        layout=settings.layout,
        store_address=str(rendezvous[1]),
        expected_replicas=_env.integer("FTRT_REPLICAS", 0, MAX_REPLICAS) or 0,
        patience_s=max(settings.timeout_s, settings.quorum_timeout_s),
    )
    link = LeaderLink(
        _rank(settings, profile.key),
        profile,
        lighthouse,
        settings.heartbeat_interval_s,
        settings.connect_timeout_s,
    )
    resources.callback(link.close)
    if store is not None:
        address = link.serve_ranks(host_for_ranks(settings), settings.port or 0)
        said = [address, profile.key, settings.name, lighthouse_host, host]
        store.set("manager", json.dumps(said))
    elif settings.port:
        link.serve_ranks(host, settings.port)
    return link, settings.name, host


def host_for_ranks(settings: Settings) -> str:
    """Where rank 0 listens for the other ranks of its replica."""
    assert settings.store_host is not None
    route = _net.route_to(settings.store_host, STORE_OPTION)
    if settings.spans_machines and _net.is_own_name(settings.store_host, STORE_OPTION):
        route = _outward(settings, settings.store_host) or route
    return _own_host(settings, route)


def job_name() -> str:
    return _env.checked("FTRT_JOB", _limits.text(MAX_NAME_LENGTH)) or ""


def _rank(settings: Settings, replica_key: str) -> Rank:
    join = Join(settings.rank, settings.world_size, replica_key, secrets.token_hex(12))
    return Rank(join, settings.init_sync, settings.max_retries)


def _own_host(settings: Settings, route: str) -> str:
    if settings.hostname is None:
        return route
    if _net.is_own_name(settings.hostname, _HOST_OPTION) and not _net.is_loopback(route):
        return route  # under that name this rank would listen where no other machine can reach it
    _net.resolve(settings.hostname, _HOST_OPTION)
    return settings.hostname.strip("[]")


def _route_to_lighthouse(settings: Settings, lighthouse: str) -> str:
    """On the lighthouse's machine: loopback, unless the lighthouse listens for other machines."""
    host, port = _net.split_address(lighthouse, LIGHTHOUSE_OPTION)
    if _net.is_own_name(host, LIGHTHOUSE_OPTION) and (outward := _outward(settings, host)):
        deadline = time.monotonic() + settings.connect_timeout_s
        while not _net.is_listening(host, port, LIGHTHOUSE_OPTION):
            if time.monotonic() >= deadline:
                raise RuntimeTimeoutError(
                    f"no answer from the lighthouse at {lighthouse} in "
                    f"{settings.connect_timeout_s:g} s; start it, or check {LIGHTHOUSE_OPTION}"
                )
            time.sleep(0.05)
        if _net.is_listening(outward, port, LIGHTHOUSE_OPTION):
            return outward
    return _net.route_to(host, LIGHTHOUSE_OPTION)


def _outward(settings: Settings, own_name: str) -> str | None:
    if settings.hostname and not _net.is_own_name(settings.hostname, _HOST_OPTION):
        return None  # the user has chosen
    if (outward := _net.outward_host()) is None:
        logger.warning("%s; set FTRT_HOST to an address that they can", _net.shut_in(own_name))
    return outward


def _embed_lighthouse(settings: Settings, resources: ExitStack) -> str:
    from ftrt.coord.server import LighthouseServer

    launched = _env.text("REPLICA_GROUP_ID") or (_env.integer("NUM_REPLICA_GROUPS") or 1) > 1
    if launched or settings.world_size > 1:
        raise ConfigError(
            f"this process was started by a launcher, but no lighthouse is named: set "
            f"{LIGHTHOUSE_OPTION}, or start it with `ftrt run`"
        )
    server = LighthouseServer(f"{_net.LOOPBACK}:0", min_replicas=1)
    resources.callback(server.shutdown)
    logger.warning(
        "no lighthouse is named, so this process embeds one at %s and trains as the only "
        "replica; `ftrt run --replicas N` starts several",
        server.address(),
    )
    return server.address()
