"""A directory of checkpoints, each of which is complete or absent.

ftrt.json                 the format's version
step-00000500/rank-0/     a rank's part (see `shard`)
.ftrt-*                   being written or removed

Ranks and replicas coordinate through atomic renames alone.
"""

import contextlib
import json
import logging
import os
import re
import secrets
import shutil
from pathlib import Path

from ftrt.ckpt import shard
from ftrt.ckpt.codec import Encoded
from ftrt.errors import ConfigError

logger = logging.getLogger("ftrt.ckpt")

FORMAT = 1
_MARKER = "ftrt.json"
_CHECKPOINT = re.compile(r"step-([0-9]+)(\.replaced)?")


class CheckpointDirectory:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        if not isinstance(path, str | os.PathLike) or not str(path).strip() or "://" in str(path):
            raise ConfigError(f"directory must be a path on a mounted file system, not {path!r}")
        self.path = Path(path).expanduser().absolute()
        self._drafts: list[Path] = []
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            self._check_format()
        except OSError as error:
            reason = "it is a file" if self.path.is_file() else error.strerror
            raise ConfigError(f"cannot keep checkpoints in {self.path}: {reason}") from None

    def _check_format(self) -> None:
        marker = self.path / _MARKER
        if not marker.exists():
            draft = self.path / f".{_MARKER}-{secrets.token_hex(8)}"
            shard.write_durably(draft, b'{"format": %d}\n' % FORMAT)
            draft.replace(marker)
        try:
            found = float(json.loads(marker.read_bytes())["format"])
        except (ValueError, LookupError, TypeError, OverflowError, RecursionError):
            found = 0
        if found > FORMAT:
            raise ConfigError(
                f"{self.path} has checkpoint format {found:g}, and this ftrt reads up to "
                f"{FORMAT}: upgrade ftrt, or choose another directory"
            )
        if found != FORMAT:
            raise ConfigError(f'{marker} is damaged: it must hold {{"format": {FORMAT}}}')

    def checkpoints(self) -> list[tuple[int, str]]:
        """The step and name of each, newest first."""
        matches = (_CHECKPOINT.fullmatch(name) for name in os.listdir(self.path))
        return sorted(((int(m[1]), m[0]) for m in matches if m), key=lambda c: (-c[0], c[1]))

    def open(self, step: int, name: str, rank: int, world_size: int) -> shard.Shard:
        """Raises `shard.Damaged`, or a `ConfigError` if it is sound but not for this replica."""
        folder = self.path / name
        try:
            written_by = shard.read_index(folder / "rank-0").world_size
            if written_by != len(_ranks_in(folder)):
                raise shard.Damaged(f"it does not hold the parts of {written_by} ranks")
            if written_by != world_size:
                raise ConfigError(
                    f"{folder} was written by a replica of {written_by} ranks, and this one has "
                    f"{world_size}: keep the replicas' shape, or choose another directory"
                )
            return shard.Shard(folder / f"rank-{rank}", step, rank)
        except PermissionError as error:
            raise ConfigError(f"cannot read {error.filename}: {error.strerror}") from None

    def write(self, state: Encoded, step: int, attempt: str, rank: int, world_size: int) -> bool:
        """Write a rank's part, and return whether that completed the checkpoint.

        `attempt` is the same on all ranks and is never used again.
        """
        draft = self.path / f".ftrt-{step}-{attempt}"
        part = draft / f"writing-{rank}"
        if rank == 0:
            self._remove_leftovers(draft)
        try:
            part.mkdir(parents=True)
            shard.write(part, state, step, rank, world_size)
            _sync(part)
            part.rename(draft / f"rank-{rank}")
        except BaseException:
            shutil.rmtree(part, ignore_errors=True)
            raise
        return len(_ranks_in(draft)) == world_size and self._publish(draft, step)

    def _remove_leftovers(self, draft: Path) -> None:
        """Before writing, since they may be what fills the disk."""
        # Slower ranks may still be writing the previous draft, but not the one before it.
        self._drafts.append(draft)
        if len(self._drafts) > 2 and (stale := self._drafts.pop(0)).joinpath("rank-0").exists():
            logger.error(
                "%s never became a checkpoint: another rank failed to write its part, or the "
                "ranks do not share this directory",
                stale,
            )
        in_use = tuple(kept.name for kept in self._drafts)
        for leftover in list(self.path.glob(".ftrt-*")):
            if not leftover.name.startswith(in_use):
                self._remove(leftover)

    def _publish(self, draft: Path, step: int) -> bool:
        claimed = draft.with_name(f"{draft.name}-complete")
        try:
            draft.rename(claimed)
        except FileNotFoundError:  # another rank finished at the same moment
            return False
        _sync(claimed)
        final = self.path / f"step-{step:08d}"
        replaced = final.with_suffix(".replaced")
        if final.exists():  # a damaged one, or one of a history that was given up
            self._remove(replaced)
            final.rename(replaced)
        claimed.rename(final)
        _sync(self.path)
        self._remove(replaced)
        return True

    def prune(self, step: int, keep: int) -> None:
        """Later steps are damaged or another history's: they must not push `step` out."""
        for _, name in [found for found in self.checkpoints() if found[0] <= step][keep:]:
            self._remove(self.path / name)

    def _remove(self, folder: Path) -> None:
        """Renamed first, so that it is never seen in part."""
        doomed = self.path / f".ftrt-removing-{secrets.token_hex(8)}"
        with contextlib.suppress(FileNotFoundError):
            folder.rename(doomed)
            if doomed.is_symlink():
                doomed.unlink()
            shutil.rmtree(doomed, ignore_errors=True)


def _ranks_in(folder: Path) -> list[str]:
    try:
        return [name for name in os.listdir(folder) if re.fullmatch("rank-[0-9]+", name)]
    except FileNotFoundError:
        return []


def _sync(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        with contextlib.suppress(OSError):  # some network file systems cannot sync a folder
            os.fsync(descriptor)
    finally:
        os.close(descriptor)
