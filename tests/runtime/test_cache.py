import os
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import python

from stratagemm.runtime import cache

JOB = """
    from stratagemm.codegen import machine
    from support import integers, product_graph
    compiled, original = [], machine.object_code
    machine.object_code = lambda *arguments: compiled.append(0) or original(*arguments)
    a = integers((3, 9, 9), "float32")
    assert np.array_equal(sg.compile(product_graph(a, a), *sys.argv[1:])(a, a), a @ a)
    print(len(compiled))
"""


def compiles(folder, *target, **environment):
    return int(python(JOB, *target, STRATAGEMM_CACHE_DIR=folder, **environment))


def test_a_second_process_compiles_nothing_whatever_its_threads(tmp_path):
    folder = tmp_path / "new" / "cache"
    assert [compiles(folder, STRATAGEMM_NUM_THREADS=threads) for threads in (1, 5)] == [2, 0]
    assert not any(path.stat().st_mode & 0o077 for path in (folder, *folder.iterdir()))
    assert compiles(folder, "llvm -mcpu=generic") == 1


def flip_a_bit(path, _):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 4
    path.write_bytes(data)


def make_a_pipe(path, _):
    path.unlink()
    os.mkfifo(path)


DAMAGE = {
    "truncated": lambda path, _: path.write_bytes(path.read_bytes()[:200]),
    "emptied": lambda path, _: path.write_bytes(b""),
    "bit flipped": flip_a_bit,
    "from another CPU": lambda path, foreign: path.write_bytes(foreign),
    "writable by others": lambda path, _: path.chmod(0o666),
    "a pipe": make_a_pipe,
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_entry_is_a_miss_and_is_mended(damage, tmp_path):
    compiles(tmp_path)
    entries = set(tmp_path.iterdir())
    compiles(tmp_path, "llvm -mcpu=generic")
    (foreign,) = set(tmp_path.iterdir()) - entries
    for path in entries:
        DAMAGE[damage](path, foreign.read_bytes())
    assert [compiles(tmp_path), compiles(tmp_path)] == [2, 0]


def test_six_writers_at_once(tmp_path):
    with ThreadPoolExecutor(6) as pool:
        assert max(pool.map(compiles, [tmp_path] * 6)) == 2
    assert len(list(tmp_path.iterdir())) == 2
    assert compiles(tmp_path) == 0


@pytest.mark.parametrize("folder", ["/proc/self", "/dev/null/cache"])  # not even root can write these
def test_a_folder_that_cannot_be_written(folder):
    assert compiles(folder) == 2


def test_the_size_limit_removes_the_stalest_entries_and_nothing_else(tmp_path, monkeypatch):
    monkeypatch.setenv("STRATAGEMM_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(cache, "MAX_BYTES", 3500)
    bystander = tmp_path / f"users{cache.SUFFIX}"
    bystander.write_bytes(bytes(9000))
    keys = [digit * 64 for digit in "543210"]
    for age, key in enumerate(keys):
        cache.write(key, bytes(1000))
        os.utime(tmp_path / (key + cache.SUFFIX), (age, age))
    assert [cache.read(key) is not None for key in keys] == [False] * 3 + [True] * 3
    assert bystander.exists()
