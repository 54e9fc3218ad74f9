"""Replacing a file changes its contents and nothing else."""

import contextlib
import os
import struct
import sys
import tempfile
from pathlib import Path

import pytest

from softmaxx.files import written_whole

USER, OTHER = 54321, 54322
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's users and ACLs")


@pytest.fixture
def path():
    with tempfile.TemporaryDirectory() as folder:  # other users cannot reach tmp_path
        os.chmod(folder, 0o777)
        (path := Path(folder, "x")).write_bytes(b"old")
        yield path


def give(path, owner, group, mode):
    if os.geteuid():
        pytest.skip("only root can give files away")
    os.chown(path, owner, group)
    path.chmod(mode)


@contextlib.contextmanager
def unprivileged():
    os.seteuid(USER)
    try:
        yield
    finally:
        os.seteuid(0)


def replace(path):
    with written_whole(path) as file:
        file.write(b"new")


def access(path):
    status = path.stat()
    return status.st_uid, status.st_gid, status.st_mode, {name: os.getxattr(path, name) for name in os.listxattr(path)}


def test_the_owner_stays(path):
    give(path, USER, OTHER, 0o600)
    before = access(path)
    os.utime(path, (0, 0))
    replace(path)
    assert access(path) == before and path.read_bytes() == b"new" and path.stat().st_mtime > 0


@pytest.mark.parametrize(
    ("owner", "group", "mode", "message"),
    [(OTHER, 0, 0o666, "owner or group"), (USER, OTHER, 0o660, "owner or group"), (USER, 0, 0o444, "denied")],
)
def test_what_a_user_cannot_keep_is_refused(path, owner, group, mode, message):
    give(path, owner, group, mode)
    with unprivileged(), pytest.raises(PermissionError, match=message):
        replace(path)
    assert [*path.parent.iterdir()] == [path] and path.read_bytes() == b"old"


@pytest.mark.parametrize("is_of_the_folder", [False, True])
def test_acls_and_attributes_stay(path, is_of_the_folder):
    entries = (1, 6, -1), (2, 6, OTHER), (4, 0, -1), (16, 6, -1), (32, 0, -1)  # owner, a user, group, mask, the rest
    acl = struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry) for entry in entries)
    holder, kind = (path.parent, "default") if is_of_the_folder else (path, "access")
    try:
        os.setxattr(path, "user.origin", b"run 7")
        os.setxattr(holder, f"system.posix_acl_{kind}", acl)
    except OSError:
        pytest.skip("this file system has no ACLs")
    before = access(path)
    replace(path)
    assert access(path) == before and path.read_bytes() == b"new"


def test_links(path):
    (link := path.with_name("link")).symlink_to(path)
    replace(link)
    assert link.is_symlink() and path.read_bytes() == b"new"


def test_bad_paths(path):
    (loop := path.with_name("loop")).symlink_to("loop")
    for bad in loop, path.parent:
        with pytest.raises(ValueError, match="no ordinary file"):
            replace(bad)
    with pytest.raises(FileNotFoundError, match=r"absent'$"):
        replace(path.with_name("absent") / "x")
