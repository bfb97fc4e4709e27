import errno
import os
import shutil
import subprocess

import pytest

from moeconf.fixes.saving import NotSaved, save, unified_diff

OLD, NEW = "# größe\r\na: 1\r\nb: 3", "# größe\r\na: 1\r\nb: 2"


@pytest.fixture
def path(tmp_path):
    path = tmp_path / "job.yaml"
    path.write_bytes(OLD.encode())
    return path


def is_whole(path):
    return path.read_bytes() == OLD.encode() and os.listdir(path.parent) == [path.name]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
def test_encoding_line_ends_and_mode_stay(path, encoding):
    path.write_bytes(OLD.encode(encoding))
    path.chmod(0o751)
    os.utime(path, (0, 0))
    save(str(path), OLD, NEW)
    assert path.read_bytes() == NEW.encode(encoding)
    assert path.stat().st_mode & 0o7777 == 0o751
    assert path.stat().st_mtime > 0
    assert os.listdir(path.parent) == [path.name]


def test_a_link_stays_a_link(path):
    link = path.with_name("link.yaml")
    link.symlink_to(path.name)
    save(str(link), OLD, NEW)
    assert link.is_symlink()
    assert path.read_bytes() == NEW.encode()


def test_a_read_only_file_stays_even_for_root(path):
    path.chmod(0o444)
    with pytest.raises(NotSaved, match="was left as it is: it is read-only"):
        save(str(path), OLD, NEW)
    assert is_whole(path)


def test_a_file_that_changed_since_it_was_read_stays(path):
    with pytest.raises(NotSaved, match="has changed since it was read"):
        save(str(path), OLD.replace("1", "7"), NEW)
    assert is_whole(path)


def test_a_file_that_changes_during_the_write_stays(path, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda descriptor: path.write_text("theirs"))
    with pytest.raises(NotSaved, match="has changed since it was read"):
        save(str(path), OLD, NEW)
    assert path.read_text() == "theirs"


@pytest.mark.parametrize("step", ["fsync", "replace"])
@pytest.mark.parametrize(
    ("failure", "raised"),
    [(OSError(errno.ENOSPC, "No space left"), NotSaved), (KeyboardInterrupt(), KeyboardInterrupt)],
)
def test_a_full_disk_or_an_interrupt_leaves_the_old_file(path, monkeypatch, step, failure, raised):
    def fail(*arguments):
        raise failure

    monkeypatch.setattr(os, step, fail)
    with pytest.raises(raised):
        save(str(path), OLD, NEW)
    assert is_whole(path)


@pytest.mark.skipif(not shutil.which("patch"), reason="needs patch")
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_patch_takes_the_diff(path, monkeypatch, encoding):
    monkeypatch.chdir(path.parent)
    path.write_bytes(OLD.encode(encoding))
    diff = unified_diff(path.name, OLD, NEW).encode()
    subprocess.run(["patch", "-p0", "--binary", "--fuzz=0"], input=diff, check=True)
    assert path.read_bytes() == NEW.encode(encoding)
