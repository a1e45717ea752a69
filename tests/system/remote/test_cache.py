"""The local cache as users meet it: the command and Python, with servers on loopback and a FUSE volume."""

import contextlib
import hashlib
import json
import os
import random
import re
import shutil
import struct
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import safetensors.numpy
import xxhash
from support.command import wait_for
from system.remote import servers
from system.remote.models import MIB, digest, model
from system.remote.scripted import Response, etag_of
from system.remote.test_hub import FIRST, SECOND, Hub, put_in_hub_cache

BLOCK = 256 << 10
SAMPLES = 3 * (16 << 10)  # that each start compares with the copy
PICKLE = b"\x80\x02" + bytes(range(256)) * 5000


@pytest.fixture
def cache(user, tmp_path):
    user.variables["TENSORLIFT_CACHE"] = tmp_path / "cache"
    return tmp_path / "cache"


def cache_command(user, *words, status=0):
    environment = {name: str(value) for name, value in user.variables.items()}
    done = subprocess.run([user.command, "cache", *words], env=environment, capture_output=True, text=True, timeout=60)
    assert done.returncode == status, done.stderr
    return done.stderr if status else json.loads(done.stdout) if "--json" in words else done.stdout


def entries(user):
    return {entry["source"]: entry for entry in cache_command(user, "list", "--json")["entries"]}


def paths(report):
    return {path["io"] for path in report["paths"]}


def copy_of(cache, name="model.safetensors"):
    (path,) = cache.glob(f"v1/*/{name}")
    return path


def flip(path, offset):
    with path.open("r+b") as file:
        os.pwrite(file.fileno(), bytes([os.pread(file.fileno(), 1, offset)[0] ^ 1]), offset)


def bytes_asked(server):
    """Past the 256 KiB with which every process learns the file's version."""
    return sum(request.range[1] - request.first for request in server.requests if request.first)


def test_the_second_start_is_local_and_the_format_is_as_documented(user, cache, server, single):
    assert not user.loads(single.digests, server.model)["warnings"]
    server.requests.clear()
    assert paths(user.loads(single.digests, server.model)) == {"cache"}
    assert 0 < bytes_asked(server) <= SAMPLES

    copy = copy_of(cache)
    index = copy.with_name(".index").read_bytes()
    assert copy.read_bytes() == single.content
    magic, size, source, checksum = struct.unpack_from("<8sQ4072sQ", index)
    assert (magic, size, source.rstrip(b"\0").decode()) == (b"TLCACHE1", len(single.content), server.model)
    assert checksum == xxhash.xxh3_64_intdigest(index[:4088])
    version = hashlib.sha256(f"{server.url} /model.safetensors {etag_of(single.content)} ".encode()).hexdigest()
    assert copy.parent.name == xxhash.xxh3_128_hexdigest(f"{size}/{copy.name}/{server.model} {size} {version}".encode())
    high, low = divmod(int(copy.parent.name, 16), 1 << 64)
    blocks = [xxhash.xxh3_64_intdigest(single.content[at : at + BLOCK]) for at in range(0, size, BLOCK)]
    sums = [xxhash.xxh3_64_intdigest(struct.pack("<4Q", high, low, number, each)) for number, each in enumerate(blocks)]
    assert index[4096:] == struct.pack(f"<{len(sums)}Q", *sums)


def test_a_replaced_source_is_never_served_from_its_old_copy(user, cache, server, single):
    user.loads(single.digests, server.model)
    newer = model(seed=5)
    server.files = newer.under("")
    user.loads(newer.digests, server.model)


def test_a_file_overwritten_in_mid_load_and_then_restored_is_not_served_as_a_mixture(user, cache, server, single):
    newer = model(seed=5)

    def script(request):
        response = server.serve(request)
        if not request.first:
            return response
        server.files = newer.under("")
        return response.cut(10, lambda: newer.content[request.first + 10 : request.range[1]])

    server.script = script
    assert "changed on the server" in user.fails(server.model, "--requests", "1", "--chunk-size", "1MiB")
    server.script, server.files = server.serve, single.under("")
    user.loads(single.digests, server.model)


def test_a_server_that_ignores_ranges_is_cached_with_no_further_request(user, cache, server, single):
    server.script = lambda request: server.serve(request, ranges=False)
    user.loads(single.digests, server.model, TENSORLIFT_CACHE="")
    without = len(server.requests)
    user.loads(single.digests, server.model)
    assert len(server.requests) == 2 * without
    assert paths(user.loads(single.digests, server.model)) == {"cache"}


def test_a_server_that_names_no_version_is_not_cached(user, cache, server, single):
    server.script = lambda request: server.serve(request).with_headers(ETag=None)
    assert "not cached" in user.loads(single.digests, server.model)["warnings"][0]
    assert "not cached" in cache_command(user, "add", server.model, status=1)


def test_a_signed_url_hits_under_a_new_signature_and_leaves_no_secret(user, cache, server, single):
    user.loads(single.digests, server.model + "?X-Amz-Signature=first-secret")
    assert paths(user.loads(single.digests, server.model + "?X-Amz-Signature=second-secret")) == {"cache"}
    assert not [file for file in cache.rglob("*") if file.is_file() and b"-secret" in file.read_bytes()]


def test_a_volume_is_cached_until_its_file_changes(user, cache, volume, export, sharded):
    folder, point = export, volume(0.2)
    sharded.write(folder)
    user.loads(sharded.digests, point)
    for mode in ("auto", "buffered", "direct"):
        assert paths(user.loads(sharded.digests, point, "--io", mode)) == {"cache"}

    newer = model(seed=6, names=tuple(sharded.files)[:2])
    times = {file: file.stat() for file in folder.iterdir()}
    newer.write(folder)
    for file, old in times.items():  # as `cp -p` or rsync would
        os.utime(file, ns=(old.st_atime_ns, old.st_mtime_ns))
    time.sleep(1.1)  # the kernel keeps a FUSE file's attributes for a second
    user.loads(newer.digests, point)
    assert len(cache_command(user, "remove", point, "--json")["removed"]) == 6


def test_processes_that_start_together_fetch_it_once(user, cache, start, tmp_path):
    large = model(tensors=24)
    large.write(tmp_path / "root")
    nginx = start(servers.nginx(tmp_path / "root", tmp_path, "limit_rate 30m;"))
    for process in [user.start(f"{nginx.url}/model.safetensors") for _ in range(5)]:
        output, errors = process.communicate(timeout=120)
        assert process.returncode == 0, errors
        assert {tensor["name"]: tensor["xxh3"] for tensor in json.loads(output)["tensors"]} == large.digests
    sent = sum(int(line.split()[2]) for line in nginx.log.read_text().splitlines())
    assert sent < 1.1 * len(large.content)


def test_a_killed_load_is_resumed(user, cache, server):
    large = model(tensors=16)
    server.files = large.under("")

    def first_half_only(request):
        response = server.serve(request)
        return response.cut(max(0, 8 * MIB - request.first), "stall") if request.range[1] > 8 * MIB else response

    server.script = first_half_only
    with user.start(server.model, "--chunk-size", "1MiB") as process:
        wait_for(lambda: sum(entry["bytes"] for entry in entries(user).values()) >= 4 * MIB)
        assert "has open" in cache_command(user, "remove", "--all", status=1)
        process.kill()
    kept = entries(user)[server.model]["bytes"]
    server.script, server.requests = server.serve, []
    added = cache_command(user, "add", server.model, "--json")
    assert added["bytes"] == entries(user)[server.model]["bytes"] == len(large.content)
    assert 0 <= bytes_asked(server) - (len(large.content) - kept) <= SAMPLES
    assert paths(user.loads(large.digests, server.model)) == {"cache"}


def test_damage_is_refetched_with_a_warning(user, cache, server, single):
    cache_command(user, "add", server.model)
    flip(copy_of(cache), 20)
    flip(copy_of(cache), 5 * MIB)
    server.requests.clear()
    assert "damaged" in user.loads(single.digests, server.model)["warnings"][0]
    assert bytes_asked(server) <= 2 * BLOCK
    assert copy_of(cache).read_bytes() == single.content


def test_add_keeps_more_than_any_queue_holds_and_other_kinds_of_file(user, cache, server):
    large = model(tensors=5, size=16 * MIB)
    server.files = large.under("") | {"/old.ckpt": PICKLE, "/cut.safetensors": large.content[:MIB]}
    assert "fetched" in cache_command(user, "add", server.model, f"{server.url}/old.ckpt")
    assert copy_of(cache).read_bytes() == large.content
    assert copy_of(cache, "old.ckpt").read_bytes() == PICKLE
    assert cache_command(user, "add", server.model, "--json")["fetched"] == 0
    assert "cut short" in cache_command(user, "add", f"{server.url}/cut.safetensors", status=1)
    assert "no room" in cache_command(user, "add", server.model + "?v=2", "--cache-size", "20MB", status=1)


def test_list_and_remove_spare_other_versions_of_the_format(user, cache, server, single, tmp_path):
    assert cache_command(user, "list") == "0 files, 0 B\n"
    assert not cache.exists()
    foreign = cache / "v2" / ("0" * 32) / ".index"
    foreign.parent.mkdir(parents=True)
    foreign.write_bytes(bytes(8 * MIB))
    server.files |= single.under("/other")
    for source in (server.model, f"{server.url}/other/model.safetensors"):
        cache_command(user, "add", source, "--cache-size", "8MB")
    assert re.search(r"6.29 MB +100% .*/other/model.safetensors\n1 file", cache_command(user, "list"))
    assert "nothing of that source" in cache_command(user, "remove", server.model, status=1)
    assert cache_command(user, "remove", "--all") == "Removed 1 file, 6.29 MB\n"
    assert foreign.stat().st_size == 8 * MIB

    single.write(tmp_path)
    assert "local storage" in cache_command(user, "add", tmp_path / "model.safetensors")
    assert not entries(user)


@pytest.mark.parametrize("words", [["add"], ["list", "x"], ["remove"], ["remove", "x", "--all"], ["purge"]])
def test_wrong_usage_has_its_own_status(user, cache, words):
    assert "cache" in cache_command(user, *words, status=2)


def test_without_a_folder_the_command_says_how_to_name_one(user):
    assert "--cache DIR" in cache_command(user, "list", status=2)


@pytest.fixture
def hub(user, server, other, single, sharded):
    user.variables["HF_ENDPOINT"] = server.url
    return Hub(server, other, {FIRST: single.files | sharded.under("parts"), SECOND: sharded.files})


@pytest.mark.parametrize("rest", ["", "/model.safetensors", "/parts"])
def test_a_pinned_commit_loads_with_no_network(user, cache, hub, server, other, single, sharded, rest):
    digests = (sharded if rest == "/parts" else single).digests
    cache_command(user, "add", f"hf://org/repo@main{rest}")
    server.requests.clear()
    other.requests.clear()
    assert paths(user.loads(digests, f"hf://org/repo@{FIRST}{rest}")) == {"cache"}
    user.loads(digests, f"hf://org/repo@{FIRST}{rest}", HF_HUB_OFFLINE=1)
    assert not server.requests + other.requests


def test_a_commit_may_be_a_sha_256(user, cache, hub, single):
    hub.branches["main"] = commit = "a" * 64
    hub.commits[commit] = single.files
    user.loads(single.digests, "hf://org/repo")
    assert paths(user.loads(single.digests, f"hf://org/repo@{commit}", HF_HUB_OFFLINE=1)) == {"cache"}
    cache_command(user, "remove", "hf://org/repo/model.safetensors")
    assert not list((cache / "v1/notes").iterdir())


@pytest.mark.parametrize("redirected", [False, True])
def test_a_firewalls_page_is_not_kept_as_a_commits_file(user, cache, hub, server, other, single, redirected):
    blocked = other if redirected else server
    honest, page = blocked.script, Response(200, b"Blocked", {"Content-Type": None if redirected else "text/html"})
    blocked.script = lambda request: honest(request) if "/api/" in request.path else page
    assert "in place of the file" in user.fails("hf://org/repo")
    blocked.script = honest
    user.loads(single.digests, "hf://org/repo")


def test_a_branch_is_asked_about_each_time(user, cache, hub, single, sharded):
    user.loads(single.digests, "hf://org/repo")
    hub.branches["main"] = SECOND
    user.loads(sharded.digests, "hf://org/repo")
    cache_command(user, "remove", f"hf://org/repo@{FIRST}")
    assert {note.name[:40] for note in (cache / "v1/notes").iterdir()} == {SECOND, "0" * 40}  # the branch's


def test_damaged_metadata_and_blocks_of_a_commit_are_fetched_again(user, cache, hub, single):
    pinned = f"hf://org/repo@{FIRST}"
    cache_command(user, "add", pinned)
    flip(copy_of(cache), MIB)
    user.loads(single.digests, pinned)
    for note in (cache / "v1/notes").iterdir():
        flip(note, note.stat().st_size - 2)
    user.loads(single.digests, pinned)
    user.loads(single.digests, pinned, HF_HUB_OFFLINE=1)


def test_a_listing_from_a_partial_hub_cache_is_not_taken_for_the_commits(user, cache, hub, single):
    put_in_hub_cache(user.home / ".cache/huggingface/hub", {"README.md": b""})
    user.fails(f"hf://org/repo@{FIRST}", HF_HUB_OFFLINE=1)
    user.loads(single.digests, f"hf://org/repo@{FIRST}")


@pytest.mark.hub
def test_a_commit_of_the_real_hub_loads_offline(user, cache, tmp_path):
    import huggingface_hub
    import safetensors.numpy

    repository = "sentence-transformers/all-MiniLM-L6-v2"
    path = Path(huggingface_hub.hf_hub_download(repository, "model.safetensors", cache_dir=tmp_path / "theirs"))
    expected = {name: xxhash.xxh3_64_hexdigest(a.tobytes()) for name, a in safetensors.numpy.load_file(path).items()}
    user.variables = os.environ | {"TENSORLIFT_CACHE": cache, "HF_HUB_CACHE": user.home}
    cache_command(user, "add", f"hf://{repository}")
    assert paths(user.loads(expected, f"hf://{repository}@{path.parent.name}", HF_HUB_OFFLINE=1)) == {"cache"}


@pytest.mark.parametrize("size", ["4k", "3m"])
def test_a_full_disk_costs_a_warning(user, cache, server, single, size):
    cache.mkdir()
    user.in_private_mounts(f"mount -t tmpfs -o size={size} none {cache}", user.command)
    assert "no room" in user.loads(single.digests, server.model)["warnings"][0]
    assert "no room" in cache_command(user, "add", server.model, status=1)


def test_an_unusable_folder_costs_a_warning(user, cache, server, single):
    cache.touch()
    assert "cannot use the cache folder" in user.loads(single.digests, server.model)["warnings"][0]


def test_entries_are_private_unless_the_folder_is_its_groups(user, cache, server):
    def add_with(umask):
        subprocess.run([user.command, "cache", "add", server.model], env=user.variables, umask=umask, check=True)
        return {path.stat().st_mode & 0o777 for path in (cache, *cache.rglob("*"))}

    assert add_with(0) == {0o700, 0o600}
    shutil.rmtree(cache / "v1")
    cache.chmod(0o2770)
    assert add_with(0o077) == {0o770, 0o660}


@pytest.fixture
def pod(user, cache, tmp_path):
    """Makes `user` a container: a user with no name, a read-only root, and the node's cache at /mnt/cache."""
    if os.geteuid() or not shutil.which("setpriv"):
        pytest.skip("changing users needs root and setpriv")
    command = user.command
    (tmp_path / "image").mkdir()
    for file in (command, *command.parent.glob("libtensorlift.so*")):
        shutil.copy(file, tmp_path / "image")
    cache.mkdir()
    os.chown(cache, 0, 4000)
    user.variables["TENSORLIFT_CACHE"] = "/mnt/cache"

    def run_as(number, access="rw"):
        setup = "mount -t tmpfs -o mode=755 none /mnt; mkdir /mnt/cache /mnt/image; "
        setup += f"mount --bind {tmp_path}/image /mnt/image; mount -o bind,{access} {cache} /mnt/cache; "
        setup += "mount -o remount,bind,ro /; cd /"
        switch = f"setpriv --reuid {number} --regid {number} --groups 4000"
        user.in_private_mounts(setup, switch, "/mnt/image/tensorlift")

    return run_as


def test_pods_of_different_users_share_what_an_init_container_added(user, cache, pod, hub, single, sharded):
    cache.chmod(0o2770)
    pod(1001)
    cache_command(user, "add", f"hf://org/repo@{FIRST}")
    pod(1002, "ro")
    report = user.loads(single.digests, f"hf://org/repo@{FIRST}", HF_HUB_OFFLINE=1)
    assert (paths(report), report["warnings"]) == ({"cache"}, [])
    assert "Read-only" in user.loads(sharded.digests, f"hf://org/repo@{SECOND}")["warnings"][0]
    flip(copy_of(cache), MIB)
    assert user.loads(single.digests, f"hf://org/repo@{FIRST}")["warnings"]
    pod(1002)
    cache_command(user, "add", f"hf://org/repo@{SECOND}", "--cache-size", "8MB")
    assert not [source for source in entries(user) if FIRST in source]


def test_another_users_private_cache_is_neither_read_nor_trusted(user, cache, pod, server, single):
    cache.chmod(0o1777)
    pod(1001)
    cache_command(user, "add", server.model)
    pod(1002)
    report = user.loads(single.digests, server.model)
    assert paths(report) == {"http"}
    assert "another user" in report["warnings"][0]


@pytest.fixture
def tensorlift():
    return pytest.importorskip("tensorlift", exc_type=ImportError)


def test_python_leaves_a_whole_entry_when_it_exits_at_once(user, cache, server, single, python, tensorlift):
    script = "import sys, tensorlift; tensorlift.load(sys.argv[1], framework='np', cache=sys.argv[2])"
    python(script, server.model, cache)
    assert copy_of(cache).read_bytes() == single.content


def test_cached_path_gives_a_whole_copy_and_mends_it_each_time(cache, server, tensorlift):
    server.files = {"/my model.ckpt": PICKLE, "/empty.pth": b""}
    path = Path(tensorlift.cached_path(f"{server.url}/my%20model.ckpt", cache))
    assert (path.name, path.read_bytes()) == ("my model.ckpt", PICKLE)
    flip(path, MIB)
    with path.open("ab") as file:
        file.write(b"more")
    assert Path(tensorlift.cached_path(f"{server.url}/my%20model.ckpt", cache)).read_bytes() == PICKLE
    assert Path(tensorlift.cached_path(f"{server.url}/empty.pth", cache)).read_bytes() == b""
    with pytest.raises(ValueError, match="TENSORLIFT_CACHE"):
        tensorlift.cached_path(f"{server.url}/empty.pth")
    with pytest.raises(FileNotFoundError):
        tensorlift.cached_path(f"{server.url}/missing.pth", cache)


def test_cached_path_never_leads_to_a_later_copy_with_holes(user, cache, server, tensorlift):
    environment = {name: str(value) for name, value in user.variables.items()}
    script = "import sys, tensorlift; print(tensorlift.cached_path(sys.argv[1]), end='')"
    path = Path(subprocess.check_output([sys.executable, "-c", script, server.model], env=environment, text=True))
    cache_command(user, "remove", server.model)
    assert not any(cache.glob("v1/*/*"))
    tensorlift.metadata(server.model, cache=cache)
    assert copy_of(cache).exists()
    assert not path.exists()


def test_cached_path_falls_back_on_the_volume_and_leaves_local_files_alone(cache, volume, export, tensorlift):
    folder, point = export, volume(0.2)
    (folder / "a.pth").write_bytes(PICKLE)
    copy = tensorlift.cached_path(point / "a.pth", cache)
    assert Path(copy).is_relative_to(cache)
    assert Path(copy).read_bytes() == PICKLE
    assert tensorlift.cached_path(folder / "a.pth", cache) == str(folder / "a.pth")
    assert tensorlift.cached_path(point / "a.pth") == str(point / "a.pth")
    with pytest.warns(UserWarning, match="cannot cache"):
        assert tensorlift.cached_path(point / "a.pth", folder / "a.pth") == str(point / "a.pth")
    with pytest.raises(ValueError, match="folder"):
        tensorlift.cached_path(point, cache)


@pytest.mark.full
def test_loads_stay_right_among_kills_evictions_removals_and_damage(user, cache, server):
    models = {f"/{seed}": model(seed=seed, tensors=3) for seed in range(4)}
    server.files = {name: content for folder, each in models.items() for name, content in each.under(folder).items()}

    def disturb(seed):
        chance = random.Random(seed)
        for _ in range(40):
            folder = chance.choice(list(models))
            arguments = (f"{server.url}{folder}/model.safetensors", "--cache-size", "8MB")
            with user.start(*arguments) as doomed:
                time.sleep(chance.uniform(0, 0.05))
                doomed.kill()
            with contextlib.suppress(OSError, IndexError):  # it has just been evicted
                flip(chance.choice(list(cache.glob("v1/*/*"))), chance.choice([9, 4100, MIB]))
            if chance.random() < 0.1:
                subprocess.run([user.command, "cache", "remove", "--all", "--cache", cache], capture_output=True)
            report = user.loads(models[folder].digests, *arguments)
            assert all("damaged" in warning or "no room" in warning for warning in report["warnings"])

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(disturb, range(4)))
    assert cache_command(user, "list", "--json")["bytes"] <= 8e6 + 4 * 8192  # a header is written before room is made


@pytest.mark.parametrize("changed_from", [0, 5 * MIB])
def test_weights_replaced_under_the_same_date_and_size_are_fetched_again(user, server, cache, single, changed_from):
    server.script = lambda request: server.serve(request, conditions=False).with_headers(ETag='"1-600"')
    cache_command(user, "add", server.model)
    content = single.content[:changed_from] + model(seed=9).content[changed_from:]
    server.files["/model.safetensors"] = content
    expected = {name: digest(array) for name, array in safetensors.numpy.load(content).items()}
    assert "out of date" in user.loads(expected, server.model)["warnings"][0]
    assert paths(user.loads(expected, server.model)) == {"cache"}


@pytest.mark.parametrize("how", ["remove", "evict"])
def test_files_that_the_cache_did_not_write_stay(user, server, cache, single, how):
    cache_command(user, "add", server.model)
    copy, elsewhere = copy_of(cache), user.write("elsewhere/.index", "mine").parent
    foreign = [f"{'a' * 32}/model.ckpt", f"{'b' * 32}/.index", f"{'b' * 32}/one", f"{'b' * 32}/two", "notes/todo.txt"]
    foreign += [f"{copy.parent.name}/model.sha256", f"{copy.parent.name}/.whole/model.json"]
    kept = [user.write(cache / "v1" / name, "mine") for name in foreign]
    (cache / "v1" / ("c" * 32)).symlink_to(elsewhere)
    if how == "remove":
        cache_command(user, "remove", "--all")
    else:
        server.files["/other.safetensors"] = single.content
        cache_command(user, "add", f"{server.url}/other.safetensors", "--cache-size", "8MiB")
    assert not copy.exists()
    assert all(path.read_text() == "mine" for path in [*kept, cache / "v1" / ("c" * 32) / ".index"])


def test_adding_a_branch_during_an_outage_names_the_commit_that_stands_in(user, cache, server, single):
    put_in_hub_cache(user.home / ".cache/huggingface/hub", single.files | {"old.ckpt": PICKLE})
    server.script = lambda _: Response(503, headers={"Retry-After": 600})
    user.variables["HF_ENDPOINT"] = server.url
    for source in ("hf://org/repo", "hf://org/repo/old.ckpt"):
        assert FIRST in cache_command(user, "add", source, "--json")["warnings"][0]


def test_hashing_weights_for_a_kv_namespace_reads_the_copy_that_their_load_made(volume, export, python, tmp_path):
    model(tensors=2, size=4 * MIB).write(export)
    script = """
        import os, sys
        os.environ["TENSORLIFT_CACHE"] = sys.argv[2]
        import tensorlift
        from tensorlift._kv.fingerprints import fingerprint_files

        def from_cache():
            return sum(path["bytes"] for path in tensorlift.stats()["paths"] if path["io"] == "cache")

        tensorlift.cached_path(sys.argv[1])
        before = from_cache()
        expected = fingerprint_files(sys.argv[1])
        assert from_cache() == before
        assert fingerprint_files(sys.argv[1], local_copies=True) == expected
        assert from_cache() - before == os.path.getsize(sys.argv[1])
    """
    python(script, volume(0) / "model.safetensors", tmp_path / "cache")
