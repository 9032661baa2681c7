"""The disk cache, and all that can go wrong with a disk."""

import errno
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from jax_fp4_kernels.core import cache
from jax_fp4_kernels.core.plan import Binary

IMAGE = np.random.default_rng(0).bytes(10_000)
MADE = Binary(IMAGE, "line\nline", "compiler 1.0", {"symbol": "k", "shared": 4})
CHILD = """
import os, resource, signal
from jax_fp4_kernels.core import cache
from jax_fp4_kernels.core.plan import Binary
made = Binary(b"".join(cache._checksum("", b"%d" % i) for i in range(5000)), "text", "child")
{}
assert cache.cached_binary(("key",), lambda: made) == made
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("JAX_FP4_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(cache, "_memory", {})
    return tmp_path / "cache" / "v1"


def builds(key="key"):
    """Whether a new process would have to build it. The result must be right either way."""
    cache._memory.clear()
    built = []
    found = cache.cached_binary((key,), lambda: built.append(True) or MADE)
    assert found == MADE and found.metadata == MADE.metadata
    return bool(built)


def child(setup=""):
    return subprocess.Popen([sys.executable, "-c", CHILD.format(setup)], stderr=subprocess.DEVNULL)


def test_an_entry_needs_no_compiler_and_moves_with_its_folder(folder, tmp_path, monkeypatch):
    assert builds() and not builds() and builds("other")
    folder.parent.rename(tmp_path / "moved")
    monkeypatch.setenv("JAX_FP4_CACHE_DIR", str(tmp_path / "moved"))
    assert not builds()


def test_the_default_folder(monkeypatch, tmp_path):
    monkeypatch.delenv("JAX_FP4_CACHE_DIR")
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    monkeypatch.setenv("HOME", str(tmp_path))
    assert cache.cache_dir() == tmp_path / ".cache" / "jax_fp4"
    monkeypatch.setenv("XDG_CACHE_HOME", "/elsewhere")
    assert str(cache.cache_dir()) == "/elsewhere/jax_fp4"


def test_threads_wait_for_one_build():
    built = []

    def build():
        built.append(True)
        time.sleep(0.05)
        return MADE

    with ThreadPoolExecutor(8) as pool:
        found = list(pool.map(lambda _: cache.cached_binary(("key",), build), range(8)))
    assert found == [MADE] * 8 and len(built) == 1


def test_a_failed_build_is_not_kept():
    with pytest.raises(ZeroDivisionError):
        cache.cached_binary(("key",), lambda: 1 / 0)
    assert builds()


def test_processes_building_at_once_leave_one_sound_entry(folder):
    assert [process.wait() for process in [child() for _ in range(4)]] == [0] * 4
    assert len(list(folder.iterdir())) == 1
    assert cache.cached_binary(("key",), lambda: MADE).compiler == "child"


def test_a_process_killed_while_writing_leaves_no_entry_and_is_cleaned_up(folder):
    limit = "resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))"
    no_core = "resource.setrlimit(resource.RLIMIT_CORE, (0, 0))"
    die = f"{no_core}; signal.signal(signal.SIGXFSZ, signal.SIG_DFL)"
    assert child(f"{die}; {limit}").wait() == -signal.SIGXFSZ
    (partial,) = folder.iterdir()
    assert partial.stat().st_size == 4096 and builds() and partial.exists()
    os.utime(partial, (0, 0))
    assert builds("other") and not partial.exists()


def test_a_full_disk_leaves_nothing_behind(folder):
    assert child("resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))").wait() == 0
    assert list(folder.iterdir()) == []


@pytest.mark.parametrize(
    "damage",
    [lambda b: b"", lambda b: b[:-1], lambda b: b[:5000] + bytes([b[5000] ^ 1]) + b[5001:]],
    ids=["empty", "short", "flipped"],
)
def test_a_damaged_entry_is_rebuilt(folder, damage):
    builds()
    (entry,) = folder.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert builds() and not builds()


def test_an_entry_under_another_keys_name_is_rebuilt(folder):
    cache.cached_binary(("other",), lambda: Binary(b"other", "", ""))
    (other,) = folder.iterdir()
    builds()
    (entry,) = set(folder.iterdir()) - {other}
    other.replace(entry)
    assert builds()


def test_a_read_only_disk_still_serves_and_is_reported_once(monkeypatch, caplog):
    builds()

    def refuse(*args, **kwargs):  # Permissions would not stop root.
        raise OSError(errno.EROFS, "Read-only file system")

    for name in ("open", "utime"):
        monkeypatch.setattr(os, name, refuse)
    assert not builds() and builds("other") and builds("other")
    assert not cache.write_record("tuning", ("key",), 1)
    assert len(caplog.records) == 1 and "Read-only" in caplog.text
    assert "Set JAX_FP4_CACHE_DIR" in caplog.text


def test_a_folder_that_cannot_be_made(folder):
    folder.parent.write_text("in the way")
    assert builds() and builds() and folder.parent.read_text() == "in the way"


def test_the_cache_is_private_and_one_that_others_can_write_is_not_used(folder, caplog):
    builds()
    assert all(path.stat().st_mode & 0o77 == 0 for path in (folder, *folder.iterdir()))
    next(folder.iterdir()).chmod(0o666)
    assert builds() and not builds()
    folder.chmod(0o777)
    assert builds() and "can be written by another user" in caplog.text


def test_the_least_recently_used_binaries_go_first(folder, monkeypatch):
    cache.write_record("tuning", ("key",), [1])
    monkeypatch.setattr(cache, "MAX_BYTES", int(2.5 * len(IMAGE)))
    builds("a"), builds("b")
    for path in folder.iterdir():
        os.utime(path, (0, 0))
    assert not builds("a") and builds("c")
    assert sum(path.stat().st_size for path in folder.iterdir()) <= cache.MAX_BYTES
    assert not builds("a") and not builds("c") and builds("b")
    assert cache.read_record("tuning", ("key",)) == [1]


def test_records_are_replaced_whole_and_checked(folder):
    assert cache.read_record("tuning", ("key",)) is None
    for value in ({"tile": 1}, {"tile": 2}):
        assert cache.write_record("tuning", ("key",), value)
        assert cache.read_record("tuning", ("key",)) == value
    assert cache.read_record("verdict", ("key",)) is None
    (entry,) = folder.iterdir()
    entry.write_bytes(entry.read_bytes()[:-1])
    assert cache.read_record("tuning", ("key",)) is None
