"""One job's part of a lighthouse's status."""

from ftrt import _env
from ftrt.coord.net.admin import fetch_status
from ftrt.coord.status import ReplicaStatus, Status
from ftrt.launch.supervisor import Sighting

_FIRST_TIMEOUT_S = 5.0


def first_status(address: str, curves: bool = False) -> Status:
    """For a command that is starting: a wrong address or secret soon shows as an error."""
    timeout_s = _env.seconds("FTRT_CONNECT_TIMEOUT_SEC") or _FIRST_TIMEOUT_S
    return fetch_status(address, timeout_s, curves)


def alive(status: Status) -> list[ReplicaStatus]:
    return [r for r in status.replicas if r.state != "absent"]


def of_job(status: Status, job: str) -> Sighting:
    living = [replica for replica in alive(status) if replica.job == job]
    return Sighting(
        step=max((r.step for r in (*living, *status.gone) if r.job == job), default=0),
        alive=len(living),
        up_to_date=sum(replica.up_to_date for replica in living),
        finished=job in status.finished_jobs,
    )
