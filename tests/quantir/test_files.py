import errno
import os

import pytest

from quantir import InputError
from quantir.files import atomic_write


def write(path, error=None):
    with atomic_write(path) as file:
        file.write(b"new")
        if error:
            raise error


@pytest.fixture
def old(tmp_path):
    path = tmp_path / "résultat final.npz"
    path.write_bytes(b"old")
    return path


def test_a_finished_write_replaces_the_file_and_keeps_its_mode(old):
    old.chmod(0o640)
    write(old)
    assert (old.read_bytes(), old.stat().st_mode & 0o777) == (b"new", 0o640)
    assert list(old.parent.iterdir()) == [old]


@pytest.mark.parametrize(
    ("error", "raised"),
    [(KeyboardInterrupt(), KeyboardInterrupt), (OSError(errno.ENOSPC, "No space"), InputError)],
)
def test_a_failure_leaves_the_old_file_whole(old, error, raised):
    with pytest.raises(raised):
        write(old, error)
    assert old.read_bytes() == b"old"
    assert list(old.parent.iterdir()) == [old]


def test_a_link_is_written_through(old):
    link = old.with_name("link")
    link.symlink_to(old)
    write(link)
    assert link.is_symlink()
    assert old.read_bytes() == b"new"


@pytest.mark.parametrize("name", [".", "missing/file", "nul\0"])
def test_an_impossible_path_is_named(tmp_path, name):
    with pytest.raises(InputError, match="cannot write"):
        write(tmp_path / name)


def test_a_pipe_is_not_replaced(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(InputError, match="not a regular file"):
        write(tmp_path / "pipe")
    assert (tmp_path / "pipe").is_fifo()
