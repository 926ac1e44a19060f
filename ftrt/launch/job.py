"""What every launcher does: provide a lighthouse, and carry out the supervisor's decisions."""

import contextlib
import math
import os
import secrets
import signal
import time
from collections.abc import Callable, Iterator

from ftrt import _env, _grace, _limits
from ftrt.coord import LighthouseServer
from ftrt.coord.messages import MAX_NAME_LENGTH
from ftrt.coord.monitor.dashboard import Dashboard
from ftrt.coord.net.admin import fetch_status, report_failure
from ftrt.coord.status import Status, launch_of
from ftrt.errors import ConfigError
from ftrt.launch import access, console, sightings
from ftrt.launch.signals import Signals
from ftrt.launch.stragglers import Stragglers
from ftrt.launch.supervisor import Attempt, Exit, Replicas, Supervisor

_LOOK_TIMEOUT_S = 2.0
_REMINDER_S = 10.0
ATTEMPT_VARIABLES = (
    "FTRT_LIGHTHOUSE",
    "TORCHFT_LIGHTHOUSE",
    "FTRT_JOB",
    "FTRT_REPLICAS",
    "REPLICA_GROUP_ID",
    "NUM_REPLICA_GROUPS",
    "TORCHELASTIC_RESTART_COUNT",
    "TORCHELASTIC_RUN_ID",
)
"""Those that `variables` gives."""


def check_variables() -> None:
    """Refuse at once what every replica would refuse after importing torch."""
    _env.check_all()
    _grace.read()
    _env.checked("FTRT_JOB", _limits.text(MAX_NAME_LENGTH))


def new_name() -> str:
    return f"job-{secrets.token_hex(4)}"


def new_secret() -> str:
    return secrets.token_urlsafe(32)


@contextlib.contextmanager
def lighthouse(
    outside: str | None,
    bind: str,
    dashboard: str | None,
    min_replicas: int | None = None,
    join_timeout_ms: float | None = None,
    heartbeat_timeout_ms: float | None = None,
) -> Iterator[str]:
    """The address of the `outside` lighthouse, or of an embedded one with a secret."""
    with contextlib.ExitStack() as stack:
        if outside:
            if min_replicas or join_timeout_ms is not None or heartbeat_timeout_ms:
                raise ConfigError(
                    f"the lighthouse at {outside} has its own --min-replicas, --join-timeout-ms "
                    "and --heartbeat-timeout-ms: set them there"
                )
            address = outside
            sightings.first_status(address)
        else:
            secret = os.environ["FTRT_SECRET"] = _env.text("FTRT_SECRET") or new_secret()
            server = LighthouseServer(
                bind,
                min_replicas or 1,
                join_timeout_ms=join_timeout_ms,
                heartbeat_timeout_ms=heartbeat_timeout_ms,
            )
            stack.callback(server.shutdown)
            address = server.address()
        board = None
        if dashboard or not outside:  # an outside lighthouse serves its own
            board = Dashboard(address, dashboard)
            stack.callback(board.shutdown)
        console.say(f"lighthouse at {address}" + (f", dashboard at {board.url}" if board else ""))
        if not outside:
            try:
                path = stack.enter_context(access.publish(address, secret))
            except OSError as error:
                console.say(f"warning: cannot keep the job's secret for `ftrt status`: {error}")
            else:
                console.say(
                    "`ftrt status` and `ftrt chaos` read, and the dashboard's buttons need, "
                    f"the job's secret in {path}"
                )
        yield address


def variables(supervisor: Supervisor, attempt: Attempt, address: str, total: int) -> dict[str, str]:
    return {
        "FTRT_LIGHTHOUSE": address,
        "TORCHFT_LIGHTHOUSE": address,  # scripts that were written for torchft read it themselves
        "FTRT_JOB": supervisor.ledger.job,
        "FTRT_REPLICAS": str(supervisor.expected()),
        "REPLICA_GROUP_ID": str(attempt.replica),
        "NUM_REPLICA_GROUPS": str(total),
        "TORCHELASTIC_RESTART_COUNT": str(attempt.number),
        "TORCHELASTIC_RUN_ID": supervisor.ledger.name,
    }


def announce_stop(number: int, grace_s: float) -> None:
    console.say(
        f"{signal.Signals(number).name}: the replicas have {grace_s:g} s to leave; "
        "a second signal stops them at once"
    )


def stopped(supervisor: Supervisor, exits: list[Exit], address: str) -> tuple[int, str] | None:
    """After the launcher's signal. There is a verdict if it came too late to cut anything short."""
    if all_done := bool(exits) and all(exit.is_done for exit in exits):
        _look(supervisor, address)
    for exit in exits:
        supervisor.stopped(exit)
    with contextlib.suppress(OSError):
        if saved := fetch_status(address, _LOOK_TIMEOUT_S).checkpoint:
            console.say(f"the last checkpoint is of step {saved.step}")
    return supervisor.verdict() if all_done and supervisor.is_over() else None


def tell_of_failure(supervisor: Supervisor, address: str, total: int) -> None:
    """After the verdict, unless the lighthouse has replicas that go on without this launcher."""
    if (failure := supervisor.failure()) is None:
        return
    ledger = supervisor.ledger
    with contextlib.suppress(OSError):
        jobs = {row.job for row in sightings.alive(fetch_status(address, _LOOK_TIMEOUT_S))}
        own = {launch_of(ledger.job)} if total == len(ledger.slots) else set()
        if set(map(launch_of, jobs)) <= own:
            report_failure(address, console.printable(failure), _LOOK_TIMEOUT_S)


def _look(supervisor: Supervisor, address: str) -> Status | None:
    try:
        status = fetch_status(address, _LOOK_TIMEOUT_S)
    except OSError:  # an outage does not stop the job
        return None
    supervisor.observe(sightings.of_job(status, supervisor.ledger.job))
    return status


def supervise(
    supervisor: Supervisor,
    replicas: Replicas,
    address: str,
    total: int,
    signals: Signals,
    save: Callable[[], None] = lambda: None,
) -> tuple[int, str] | None:
    """Run the job to its verdict, or to None if a signal comes first."""
    remind_at = None
    stragglers = Stragglers(supervisor, replicas)
    saving = console.Trouble("the job goes on, but its record is out of date")
    while not signals.received:
        exits = replicas.poll(supervisor.running())
        # Look after polling, so that an exit is judged by what the lighthouse knew by then.
        status = _look(supervisor, address)
        for exit in sorted(exits, key=lambda exit: exit.code != 0):
            supervisor.exited(exit, time.time())
        for exit in stragglers.end(status):
            supervisor.exited(exit, time.time())
        supervisor.expect_manager(time.time(), replicas.is_idle)
        if supervisor.is_over():
            for attempt in filter(replicas.is_idle, supervisor.running()):
                replicas.cancel(attempt)
                supervisor.cancelled(attempt)
        if verdict := supervisor.verdict():
            return verdict
        if supervisor.is_over():
            remind_at = remind_at or time.monotonic() + _REMINDER_S
            if time.monotonic() >= remind_at:
                remind_at = math.inf
                names = ", ".join(f"replica {a.replica}" for a in supervisor.running())
                console.say(f"training has ended; waiting for {names} to exit")
        due = [] if signals.received else supervisor.due(time.time())
        with saving.survived():
            save()  # first, so that the record knows of every replica that runs
        for attempt in due:
            place = replicas.start(attempt, variables(supervisor, attempt, address, total))
            verb = "restarted" if attempt.number else "started"
            console.say(f"{verb} replica {attempt.replica} ({place})")
        signals.sleep(replicas.poll_interval_s)
    return None
