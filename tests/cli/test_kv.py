"""`tensorlift kv`, on entries that are written here from the description in docs/stored-formats.md."""

import fcntl
import hashlib
import os
import struct
import subprocess
import time

import pytest
from support.command import noise

xxhash = pytest.importorskip("xxhash")

SUM_UNIT = 65536
LAYERS = [noise(50_000, seed=1).tobytes(), noise(4608, seed=2).tobytes()]
SIZE = 4096 + sum(map(len, LAYERS))


def name_of(namespace, key):
    space = hashlib.sha256(namespace).digest()
    return struct.unpack(">3Q", space[:8] + hashlib.sha256(space + hashlib.sha256(key).digest()).digest()[:16])


def layer_sum(name, index, layer):
    seed = xxhash.xxh3_64_intdigest(struct.pack("<4Q", *name, index))
    units = (layer[at : at + SUM_UNIT] for at in range(0, len(layer), SUM_UNIT))
    return sum(xxhash.xxh3_64_intdigest(unit, (seed + n) % 2**64) for n, unit in enumerate(units)) % 2**64


def write_entry(folder, key, *, namespace=b"model", parent=None, age=0, version=1):
    name = name_of(namespace, key)
    words = [4096, len(LAYERS), *name, *(name_of(namespace, parent)[1:] if parent else (0, 0))]
    for index, layer in enumerate(LAYERS):
        words += [len(layer), layer_sum(name, index, layer)]
    covered = struct.pack(f"<{len(words)}Q", *words).ljust(4096 - 24, b"\0")
    path = folder / f"{(name[1] >> 56) % 64:02x}" / "{:016x}-{:016x}{:016x}.kv".format(*name)
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(b"TLIFTKV\n" + struct.pack("<2Q", version, xxhash.xxh3_64_intdigest(covered)) + covered)
    with path.open("ab") as file:
        file.writelines(LAYERS)
    os.utime(path, (0, time.time() - age))
    return path


def write_temp_file(folder, number, size, age=0):
    path = folder / "00" / f"{1:016x}-{number:016x}.draft"
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(bytes(size))
    os.utime(path, (0, time.time() - age))
    return path


def counts(report):
    return {name: value for name, value in report.items() if value}


def test_usage_counts_every_namespace_and_changes_nothing(cli, tmp_path):
    for key, namespace in [(b"a", b"one"), (b"b", b"one"), (b"a", b"two")]:
        write_entry(tmp_path, key, namespace=namespace)
    write_temp_file(tmp_path, 1, 100)
    before = sorted(tmp_path.rglob("*"))
    wanted = {"entries": 3, "bytes": 3 * SIZE, "namespaces": 2, "unfinished_entries": 1, "unfinished_bytes": 100}
    assert counts(cli.json("kv", "usage", tmp_path)) == wanted
    assert "3 entries, 668 kB, in 2 namespaces\nUnfinished  1 entry" in cli("kv", "usage", tmp_path).stdout
    assert sorted(tmp_path.rglob("*")) == before


def test_usage_adds_up_several_folders(cli, tmp_path):
    folders = [tmp_path / "a", tmp_path / "b"]
    for folder in folders:
        folder.mkdir()
        write_entry(folder, folder.name.encode())
    assert counts(cli.json("kv", "usage", *folders)) == {"entries": 2, "bytes": 2 * SIZE, "namespaces": 1}


def test_verify_removes_only_proven_damage(cli, tmp_path):
    whole, flipped, short, moved, junk = (write_entry(tmp_path, bytes([key])) for key in range(5))
    newer = write_entry(tmp_path, b"newer", version=3)
    spoiled = bytearray(flipped.read_bytes())
    spoiled[-1] ^= 1
    flipped.write_bytes(spoiled)
    os.truncate(short, SIZE - 1)
    moved.write_bytes(whole.read_bytes())
    junk.write_text("something else")

    report = cli.json("kv", "verify", tmp_path)
    assert (report["entries"], report["damaged_entries"], report["foreign_entries"]) == (4, 2, 3)
    assert (report["removed_entries"], report["removed_bytes"]) == (2, 2 * SIZE - 1)
    assert set(tmp_path.glob("*/*")) == {whole, newer, moved, junk}
    assert "Damaged     0\nForeign     3" in cli("kv", "verify", tmp_path).stdout


def test_trim_evicts_the_least_recently_used(cli, tmp_path):
    paths = [write_entry(tmp_path, bytes([age]), age=age * 100) for age in range(6)]
    report = cli.json("kv", "trim", tmp_path, "--capacity", 2 * SIZE + 1)
    assert (report["entries"], report["removed_entries"], report["removed_bytes"]) == (2, 4, 4 * SIZE)
    assert set(tmp_path.glob("*/*")) == set(paths[:2])


def test_trim_drops_the_end_of_a_prefix_before_its_older_start(cli, tmp_path):
    keys = [b"0", b"1", b"2", b"3"]
    paths = [write_entry(tmp_path, key, parent=i and keys[i - 1], age=100 - i) for i, key in enumerate(keys)]
    cli("kv", "trim", tmp_path, "--capacity", 2 * SIZE)
    assert set(tmp_path.glob("*/*")) == set(paths[:2])


def test_trim_to_nothing_leaves_files_that_are_no_entries(cli, tmp_path):
    entry = write_entry(tmp_path, b"key", age=-(10**8))
    others = [entry.with_name("notes.kv"), entry.with_suffix(".bak"), tmp_path / entry.name]
    others.append(entry.with_stem("0" * 16 + entry.stem[16:]))
    for other in others:
        other.write_text("mine")
    assert "0 is no limit" in cli("kv", "trim", tmp_path, "--capacity", 0).stderr
    assert "Removed     1 entry" in cli("kv", "trim", tmp_path, "--capacity", "1B").stdout
    assert {path for path in tmp_path.rglob("*") if path.is_file()} == set(others)


def test_trim_removes_the_temp_files_of_dead_writers(cli, tmp_path):
    kept = {
        write_entry(tmp_path, b"key"),
        live := write_temp_file(tmp_path, 1, 100, age=9999),
        write_temp_file(tmp_path, 2, 0),
    }
    write_temp_file(tmp_path, 3, 50)
    write_temp_file(tmp_path, 4, 0, age=9999)
    with live.open("r+b") as file:
        fcntl.lockf(file, fcntl.LOCK_EX, 1, 1 << 62)
        report = cli.json("kv", "trim", tmp_path)
    assert (report["unfinished_entries"], report["removed_entries"], report["removed_bytes"]) == (2, 2, 50)
    assert set(tmp_path.glob("*/*")) == kept


def test_a_missing_folder_is_named_and_not_made(cli, tmp_path):
    assert f"{tmp_path}/absent: No such file" in cli.error("kv", "usage", tmp_path / "absent")
    assert not (tmp_path / "absent").exists()


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        (["clean", "."], "usage, trim and verify"),
        (["verify"], "takes the store's folders"),
        (["usage", ".", "--capacity", "1g"], "only `kv trim`"),
        (["trim", ".", "--capacity", "lots"], "lots"),
        (["trim", ".", "--capacity", "500"], "500 has no unit"),
    ],
)
def test_wrong_usage(cli, words, complaint):
    assert complaint in cli.error("kv", *words, status=2)


@pytest.mark.full
def test_a_thousand_kills_serve_no_wrong_block(build):
    program = build / "tests" / "kv_kills"
    if not program.exists():
        pytest.skip(f"{program} is not built: configure with -DTENSORLIFT_TESTS=ON")
    done = subprocess.run([program, "1000"], capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "1000 kills" in done.stdout
