"""What the soak's Python threads do at random. Each checks every byte that it is given."""

import contextlib
import errno
import os
import random
import signal
import traceback
import uuid
from pathlib import Path

import numpy as np
import safetensors.numpy

import tensorlift


class Cancel(Exception):
    pass


def cancel(done, total):
    raise Cancel


def assert_same(found, expected):
    assert found.keys() == expected.keys()
    for name, values in found.items():
        assert np.asarray(values).tobytes() == expected[name].tobytes(), name


def fail():
    """Ends the process from any thread."""
    traceback.print_exc()
    os._exit(1)


class WithNumPy:
    def __init__(self, folder, address):
        self.folder, self.address = Path(folder), address
        self.path = self.folder / "model.safetensors"
        self.truth = safetensors.numpy.load_file(self.path)
        self.store = self.open_store()
        self.all = [self.load, self.save, self.convert, self.copy, self.put, self.get, self.reopen]

    def open_store(self):
        return tensorlift.KVStore(self.folder / "kv", namespace="python", capacity="16MiB", min_free=0, ram="2MiB")

    def remote(self):
        return f"{self.address}/{random.randrange(8)}.safetensors"

    def source(self):
        """In any format; a file, or an address with or without the cache."""
        name = random.choice(["model.safetensors", "model.tlpack", "model.pt"])
        path, address = self.folder / name, self.remote() if name == self.path.name else f"{self.address}/{name}"
        return random.choice([(path, None), (path, None), (address, None), (address, "")])

    def load(self):
        (source, cache), columns = self.source(), np.s_[:, random.randrange(401) :: random.randint(1, 3)]
        options = {"slices": {"3.weight": columns}, "progress": random.choice([False, False, cancel])}
        with contextlib.suppress(Cancel):
            found = tensorlift.load(source, framework="np", cache=cache, **options)
            assert_same(found, self.truth | {"3.weight": self.truth["3.weight"][columns]})

    def save(self):
        tensors = {"packed": self.truth["0.weight"], "strided": self.truth["1.weight"].T}
        folder = self.folder / f"saved-{random.randrange(3)}"  # which others are saving to as well
        folder.mkdir(exist_ok=True)
        with contextlib.suppress(Cancel):
            tensorlift.save(tensors, folder / "model.safetensors", progress=random.choice([False, cancel]))
            assert_same(safetensors.numpy.load((folder / "model.safetensors").read_bytes()), tensors)

    def convert(self):
        """The result appears whole and sound, or not at all."""
        name = f"converted/{uuid.uuid4().hex}{random.choice(['.safetensors', '.tlpack'])}"
        (source, _), path = self.source(), self.folder / name
        try:
            with contextlib.suppress(Cancel):
                tensorlift.convert(source, path, progress=random.choice([False, False, cancel]))
                assert path.exists()
            if path.exists():
                assert_same(tensorlift.load(path, framework="np"), self.truth)
                with contextlib.suppress(Cancel):
                    assert tensorlift.verify(path, progress=random.choice([False, cancel]))["ok"]
        finally:
            path.unlink(missing_ok=True)

    def copy(self):
        try:
            content = Path(tensorlift.cached_path(self.remote())).read_bytes()
        except OSError as error:
            if error.errno in (errno.ENOENT, errno.ENOSPC):  # it is evicted already, or every entry is in use
                return
            raise
        assert content == self.path.read_bytes(), "a copy is wrong"

    def block(self, number):
        return [values[number : number + 50] for values in list(self.truth.values())[:3]]

    def put(self, store=None):
        numbers = random.sample(range(100), 4)
        job = (store or self.store).put([b"%d" % number for number in numbers], list(map(self.block, numbers)))
        fate = random.choice(["wait", "cancel", "drop"])
        if fate == "cancel":
            job.cancel()
        if fate != "drop":
            job.wait()
            assert set(job.results()) <= {"ok", "full", "cancelled"}, job.results()

    def get(self, store=None):
        numbers, rooms = random.sample(range(100), 4), np.zeros((4, 3, 50, 402), np.float32)[..., 1:]
        job = (store or self.store).get([b"%d" % number for number in numbers], [list(room) for room in rooms])
        fate = random.choice(["wait", "wait", "cancel", "drop"])
        if fate == "cancel":
            job.cancel()
        if fate != "drop":
            for number, room, found in zip(numbers, rooms, job.wait(), strict=True):
                assert not found or room.tobytes() == np.array(self.block(number)).tobytes(), "a block is wrong"
            assert set(job.results()) <= {"ok", "absent", "vanished", "cancelled"}, job.results()

    def reopen(self):
        with self.open_store() as store:
            self.put(store)
            self.get(store)

    def fork(self):
        child = os.fork()
        if child:
            assert os.waitpid(child, 0)[1] == 0
            return
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(600)
            self.use_inherited()
            random.choice([self.load, self.save, self.reopen])()
        except BaseException:
            fail()
        os._exit(0)

    def use_inherited(self):
        assert_refused(self.get)


def assert_refused(use):
    try:
        use()
    except tensorlift.Error as error:
        if "fork" in str(error):
            return
        raise
    raise AssertionError("a forked child used what belongs to its parent")
