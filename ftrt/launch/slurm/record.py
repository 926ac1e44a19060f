"""What `ftrt slurm` keeps in the workspace, so that it can be restarted."""

import contextlib
import fcntl
import re
from collections.abc import Iterator
from pathlib import Path

import msgspec

from ftrt.errors import ConfigError
from ftrt.launch import access
from ftrt.launch.supervisor import Ledger

FORMAT = 1
_ROOT = "ftrt-slurm"


def job_name(text: str) -> str:
    return re.sub(r"[^\w.-]", "_", text).lstrip(".-")[:64] or "job"


class _Header(msgspec.Struct):
    format: int


class Record(_Header):
    tag: str
    """Begins the name of each Slurm job, and names the folder with the logs."""
    request: list[str]
    """What was asked for. Only the same request takes the job up again."""
    ledger: Ledger
    lighthouse: str = ""
    cluster: str = ""
    excluded: list[str] = msgspec.field(default_factory=list)
    """The nodes of retired replicas."""


class RecordFile:
    def __init__(self, workspace: Path, name: str) -> None:
        self.root = workspace / _ROOT
        self._path = self.root / f"{name}.json"
        self._saved = b""

    @staticmethod
    def names(workspace: Path) -> list[str]:
        return sorted(path.stem for path in (workspace / _ROOT).glob("*.json"))

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        self.root.mkdir(parents=True, exist_ok=True)
        with self._path.with_suffix(".lock").open("w") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise ConfigError(
                    f"another `ftrt slurm` is watching {self._path.stem!r} in this workspace: "
                    "stop it first, or choose another --name"
                ) from None
            except OSError:
                pass  # some cluster file systems are mounted without locks
            yield

    def load(self) -> Record | None:
        try:
            content = self._path.read_bytes()
            if msgspec.json.decode(content, type=_Header).format > FORMAT:
                raise ConfigError(f"{self._path} was written by a newer ftrt")
            return msgspec.json.decode(content, type=Record)
        except FileNotFoundError:
            return None
        except msgspec.DecodeError as error:
            raise ConfigError(
                f"{self._path} is damaged ({error}): cancel its Slurm jobs and delete it"
            ) from None

    def save(self, record: Record) -> None:
        if (content := msgspec.json.encode(record)) != self._saved:
            access.write_private(self._path, content)
            self._saved = content

    def delete(self, record: Record) -> None:
        self._path.unlink(missing_ok=True)
        (self.root / record.tag / "secret").unlink(missing_ok=True)
