"""How `ftrt status` and `ftrt chaos` find a job that this user launched, and its secret.

A launcher keeps the secret in a file that only its user can read, named after the lighthouse's
address. It holds a lock on the file, so one that was left behind shows as such.
"""

import contextlib
import fcntl
import os
import stat
import tempfile
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import quote, unquote

from ftrt import _env, _net
from ftrt.errors import ConfigError


def write_private(path: Path, content: bytes) -> None:
    """Replace `path`, whole or not at all, with a file that only its owner can read."""
    descriptor, draft = tempfile.mkstemp(dir=path.parent, prefix=".")
    try:
        with open(descriptor, "wb") as file:
            file.write(content)
            file.flush()
            os.fsync(descriptor)
        os.replace(draft, path)
    except OSError:
        Path(draft).unlink(missing_ok=True)
        raise


@contextlib.contextmanager
def publish(address: str, secret: str) -> Iterator[Path]:
    running_jobs()  # clears away what killed launchers left
    descriptor, draft = tempfile.mkstemp(dir=_folder(), prefix=".")
    path = Path(draft).with_name(quote(_canonical(address), safe=":") + ".secret")
    with open(descriptor, "wb", buffering=0) as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        file.write(os.fsencode(secret))
        os.replace(draft, path)
        try:
            yield path
        finally:
            path.unlink(missing_ok=True)


def running_jobs() -> dict[str, str]:
    """The secret of each running launcher, by its lighthouse's address."""
    jobs = {}
    with contextlib.suppress(OSError):
        for path in sorted(_folder().glob("*.secret")):
            with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
                try:
                    fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
                    path.unlink()
                except BlockingIOError:
                    jobs[unquote(path.stem)] = os.fsdecode(file.read())
    return jobs


def named_lighthouse(flag: str | None) -> str | None:
    """The address in `--lighthouse`, or else in the environment, checked."""
    address = flag or _env.text("FTRT_LIGHTHOUSE")
    if address is not None:
        _canonical(address, "--lighthouse" if flag else "FTRT_LIGHTHOUSE")
    return address


def find_lighthouse(flag: str | None, *, or_only_job: bool) -> str:
    """The lighthouse to ask. If it is a launcher's, that job's secret enters the environment."""
    jobs = running_jobs()
    address = named_lighthouse(flag)
    if address is None:
        if not or_only_job or len(jobs) != 1:
            running = f"your jobs on this machine are at {', '.join(jobs)}"
            running = running if jobs else "no job that you launched is running on this machine"
            raise ConfigError(
                f"name a lighthouse with --lighthouse HOST:PORT or FTRT_LIGHTHOUSE; {running}"
            )
        (address,) = jobs
    if not _env.text("FTRT_SECRET") and (secret := jobs.get(_canonical(address))):
        os.environ["FTRT_SECRET"] = secret
    return address


def _canonical(address: str, option: str = "--lighthouse") -> str:
    host, port = _net.split_address(address, option)
    return _net.join_address(_net.resolve(host, option), port)


def _folder() -> Path:
    base = _env.text("XDG_RUNTIME_DIR")
    if base is None or not os.access(base, os.W_OK):
        base = tempfile.gettempdir()
    folder = Path(base, f"ftrt-{os.getuid()}")
    folder.mkdir(mode=0o700, exist_ok=True)
    found = folder.lstat()
    if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.getuid() or found.st_mode & 0o077:
        raise PermissionError(f"{folder} is not a folder that only you can use")
    return folder
