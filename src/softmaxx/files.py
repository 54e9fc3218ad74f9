"""Writes files so that an interruption or a full disk loses nothing."""

import contextlib
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO


def _check_replaceable(path: Path) -> None:
    if not path.is_file():
        raise ValueError(f"{path} is no ordinary file; pass another path")
    os.close(os.open(path, os.O_WRONLY))  # a rename would replace even a read-only file


def _copy_access(path: Path, draft: Path) -> None:
    """The owner, group, mode and extended attributes, which on Linux include the ACL."""
    old, new = path.stat(), draft.stat()
    if (old.st_uid, old.st_gid) != (new.st_uid, new.st_gid):
        try:
            os.chown(draft, old.st_uid, old.st_gid)
        except OSError:
            raise PermissionError(f"replacing {path} would change its owner or group; pass another path") from None
    if sys.platform == "linux":
        with contextlib.suppress(OSError):  # the draft has an ACL only if its folder hands one down
            os.removexattr(draft, "system.posix_acl_access")
    shutil.copystat(path, draft)


@contextlib.contextmanager
def written_whole(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """A new file, which takes the place of `path` once the block has ended well and the disk has it all.

    Only the contents change. Where more would, this raises before the block runs.
    """
    path, target = Path(path), Path(os.path.realpath(path))
    if exists := os.path.lexists(target) or path.exists():  # a pipe has no real path, and a loop of links no file
        _check_replaceable(path)
    try:
        scratch = tempfile.TemporaryDirectory(prefix=".softmaxx-", dir=target.parent)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(target.parent)) from None
    with scratch as folder:
        draft = Path(folder, target.name)
        with draft.open("w+b") as file:
            if exists:
                _copy_access(path, draft)
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
