"""Writes files so that an interruption or a full disk loses nothing."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO


@contextlib.contextmanager
def written_whole(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """A new file, which takes the place of `path` once the block has ended well and the disk has it all."""
    target = Path(path).resolve()
    if target.exists() and not target.is_file():
        raise ValueError(f"{os.fspath(path)} is no ordinary file; pass another path")
    with tempfile.TemporaryDirectory(prefix=".softmaxx-", dir=target.parent.resolve(strict=True)) as folder:
        draft = Path(folder, target.name)
        with draft.open("w+b") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, draft)
        draft.replace(target)
