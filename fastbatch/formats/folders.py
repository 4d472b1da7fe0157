"""A folder's set of shards: their names, whether all are there, and replacing them safely.

A set is replaced in three rounds: the new shards come in under *pending* names, the old ones go,
and the new ones take their final names. So one set is whole at every moment, and `whole_set` tells
which by the names alone. Where Linux can swap two folders in one step, a copy that has the new set
stands in meanwhile, and nothing else is ever seen.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import re
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ..base.arguments import warn
from .staging import PARTIAL, inherit

_NAME = re.compile(r"shard-(\d+)-of-(\d+)(\.pending)?\.safetensors")
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


class Shard(NamedTuple):
    number: int
    total: int
    pending: bool = False

    @classmethod
    def of(cls, name: str) -> Shard | None:
        found = _NAME.fullmatch(name)
        return cls(int(found[1]), int(found[2]), bool(found[3])) if found else None

    @property
    def name(self) -> str:
        digits, pending = max(5, len(str(self.total))), ".pending" * self.pending
        return f"shard-{self.number:0{digits}}-of-{self.total:0{digits}}{pending}.safetensors"


def shards_in(folder: Path) -> dict[Shard, Path]:
    names = sorted(os.listdir(folder)) if folder.is_dir() else []
    return {shard: folder / name for name in names if (shard := Shard.of(name))}


def whole_set(shards: Iterable[Shard]) -> list[Shard]:
    """The set that is whole among a folder's shards, or none."""
    shards = list(shards)
    final, pending = ([s for s in shards if s.pending == kind] for kind in (False, True))
    for some in (final, pending, shards):
        if some and sorted(s[:2] for s in some) == [(i, len(some)) for i in range(len(some))]:
            return some
    return []


def checked(keys: list[object], partial: bool, local: bool) -> list[object]:
    """Return a `ShardLoader`'s keys, less what a kill has left over. Object to a part of a set.

    `local` says that they are files on this machine.
    """
    folders: dict[Path, dict[Shard, Path]] = {}
    for path in (Path(key) for key in keys if isinstance(key, str | os.PathLike)):
        if shard := Shard.of(path.name):
            folders.setdefault(path.parent, {})[shard] = path
    left_over: set[Path] = set()
    for folder, given in folders.items():
        present = shards_in(resolved(folder))
        if any(shard.pending for shard in present) and (whole := set(whole_set(present))):
            if len(whole) < len(present):
                warn(
                    f"A save_shards in {folder} was cut short, and has left "
                    f"{len(present) - len(whole)} files that only take up space. Save the shards "
                    "again to remove them."
                )
            left_over |= {path for shard, path in given.items() if shard not in whole}
            given = {shard: path for shard, path in given.items() if shard in whole}
            if not given:
                raise ValueError(
                    f"A save_shards in {folder} was cut short, and none of these shards is of the "
                    'set that is whole. Pass sorted(Path(folder).glob("*.safetensors")).'
                )
        for total in () if partial else {shard.total for shard in given}:
            count, there = (
                len({s.number for s in c if s.total == total}) for c in (given, present)
            )
            if count < total:
                raise ValueError(
                    f"Expected {total} shards in {folder}, but got {count}"
                    f"{f', and only {there} are there' if local and there < total else ''}. If you "
                    "mean to use a part of the set, pass partial=True."
                )
    return [k for k in keys if not isinstance(k, str | os.PathLike) or Path(k) not in left_over]


def unchanged(keys: Sequence[object]) -> Callable[[int, Callable[[], Any]], Any]:
    """Return what does some work on one of these shards, and raises if it is no longer today's.

    A set that is saved anew in the middle of a pass may have its samples in other shards.
    """
    stamps = list(map(_stamp, keys))

    def guarded(shard: int, work: Callable[[], Any]) -> Any:
        result = work()
        if stamps[shard] is not None and _stamp(keys[shard]) not in (None, stamps[shard]):
            raise RuntimeError(
                f"The shard {keys[shard]} has changed since this epoch began, which would so mix "
                "old and new samples. Begin the epoch again, or save new shards in another folder."
            )
        return result

    return guarded


def _stamp(key: object) -> object:
    with contextlib.suppress(OSError):
        if isinstance(key, str | os.PathLike) and Shard.of(Path(key).name):
            status = resolved(key).stat()
            return status.st_ino, status.st_size, status.st_mtime_ns
    return None


def resolved(path: str | os.PathLike[str]) -> Path:
    """`~` is the home folder, unless a folder here has that very name."""
    path = Path(path)
    literal = not path.parts or os.path.lexists(path.parts[0])
    return path if literal else Path(os.path.expanduser(path))


def sync(folder: str | os.PathLike[str]) -> None:
    """Put a folder's renames on the disk. Windows, and some network file systems, cannot."""
    with contextlib.suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def replace_set(home: Path, drafts: Sequence[Path]) -> list[Path]:
    """Make the drafts, which are `staged` inside `home`, its only shards."""
    new = [Shard(i, len(drafts)) for i in range(len(drafts))]
    real = Path(os.path.realpath(home))
    drafts = [draft.relative_to(home) for draft in drafts]
    with _stood_in_for(real, dict(zip(new, drafts, strict=True))) as folder:
        _settle(folder, whole_set(shards_in(folder)))  # what an earlier kill has left
        pending = [shard._replace(pending=True) for shard in new]
        for shard, draft in zip(pending, drafts, strict=True):
            os.replace(folder / draft, folder / shard.name)
        sync(folder)
        _settle(folder, pending)
    return [home / shard.name for shard in new]


def _settle(folder: Path, kept: Sequence[Shard]) -> None:
    """Remove all shards but these, and then give them their final names."""
    found = shards_in(folder)
    for shard in found.keys() - set(kept):
        found[shard].unlink()
    sync(folder)
    for shard in kept:
        if shard.pending:
            os.replace(found[shard], folder / shard._replace(pending=False).name)
    sync(folder)


@contextlib.contextmanager
def _stood_in_for(home: Path, drafts: dict[Shard, Path]) -> Iterator[Path]:
    """Yield where `home` is for now. If it can, a folder of links takes its place meanwhile."""
    with contextlib.ExitStack() as stack:
        links: dict[str, int] = {}  # each one's inode
        try:
            other = Path(tempfile.mkdtemp(*PARTIAL, home.parent))
            stack.callback(_dissolve, other, other.stat(), links, home)
            # A folder cannot be linked, and must not be hidden.
            own = (n for n in os.listdir(home) if not Shard.of(n) and not n.startswith(PARTIAL[1]))
            sources = {n: Path(n) for n in own} | {s.name: draft for s, draft in drafts.items()}
            for name, source in sources.items():
                os.link(home / source, other / name, follow_symlinks=False)
                links[name] = (other / name).lstat().st_ino
            inherit([other], [home])
            sync(other)
            _swap(home, other)
        except (OSError, AttributeError, TypeError):  # not on this system, or not for this folder
            other = home
        else:
            stack.callback(_swap, home, other)  # for whoever has the folder open or mounted
        yield other


def _dissolve(folder: Path, made: os.stat_result, links: dict[str, int], home: Path) -> None:
    """Remove the links. What others have written among them moves `home`, or else stays."""
    if not os.path.samestat(folder.stat(), made):  # the user's own, since a swap has failed
        return
    for _ in range(3):  # a file may be created as we look
        for name in os.listdir(folder):
            with contextlib.suppress(OSError):
                if (folder / name).lstat().st_ino == links.get(name):
                    (folder / name).unlink()
                elif not os.path.lexists(home / name) or (home / name).lstat().st_ino == links.get(
                    name
                ):
                    os.replace(folder / name, home / name)
        with contextlib.suppress(OSError):
            return folder.rmdir()


def _swap(first: Path, second: Path) -> None:
    rename = ctypes.CDLL(None, use_errno=True).renameat2
    if rename(_AT_FDCWD, os.fsencode(first), _AT_FDCWD, os.fsencode(second), _RENAME_EXCHANGE):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), os.fspath(first))
    sync(first.parent)
