"""Drafts of files: a private folder that Ctrl-C cannot leave behind, and their permissions."""

from __future__ import annotations

import contextlib
import os
import signal
import stat
import tempfile
import threading
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

PARTIAL = ".partial", ".fastbatch-"  # the suffix and the prefix of a folder that a kill may leave
_ACL = "system.posix_acl_access"


@contextlib.contextmanager
def staged(home: Path) -> Iterator[tuple[Path, Callable[[], None]]]:
    """Yield a new folder in `home` that only we can enter, and what lets Ctrl-C through.

    It is otherwise held back until the folder is gone.
    """
    with _uninterrupted() as interrupt, tempfile.TemporaryDirectory(*PARTIAL, home) as stage:
        yield home / Path(stage).name, interrupt


@contextlib.contextmanager
def _uninterrupted() -> Iterator[Callable[[], None]]:
    usual, caught = signal.getsignal(signal.SIGINT), list[Any]()
    if threading.current_thread() is not threading.main_thread() or not callable(usual):
        yield lambda: None
        return

    def interrupt() -> None:
        if caught:
            arguments, caught[:] = caught[0], []
            usual(*arguments)

    signal.signal(signal.SIGINT, lambda *arguments: caught.append(arguments))
    try:
        yield interrupt
    finally:
        signal.signal(signal.SIGINT, usual)
        interrupt()


def inherit(drafts: Sequence[Path], old: Sequence[Path]) -> None:
    """Give the drafts the owner and the group of `old`, and only the rights that all those give."""
    found = [(path.stat(), _acl_of(path)) for path in old]
    (first, acl), mode = found[0], 0o7777
    for status, own in found:
        mode &= stat.S_IMODE(status.st_mode)
        if (status.st_gid, own) != (first.st_gid, acl):
            mode &= ~0o077
    for draft in drafts:
        for owner in (-1, first.st_gid), (first.st_uid, -1):
            with contextlib.suppress(OSError, AttributeError):  # it takes a privilege, and Unix
                os.chown(draft, *owner)
        if acl is not None:
            os.setxattr(draft, _ACL, acl)
        elif _acl_of(draft) is not None:  # the folder's default
            os.removexattr(draft, _ACL)
        # Another group gets no more than anybody does.
        same = draft.stat().st_gid == first.st_gid
        draft.chmod(mode if same else mode & (~0o070 | mode << 3))


def _acl_of(path: Path) -> bytes | None:
    try:
        return os.getxattr(path, _ACL)
    except (OSError, AttributeError):
        return None
