"""Every call that replaces one of the safetensors package's, on the CPU: our time over theirs, in alternating rounds.

Loads read the page cache, and sum every element while timed, since that package may only map the file. Its saves are
followed by one fsync of the file; ours also sync the folder, as both do in "save, folder too".
The command is compared with a Python process that does the same with NumPy.
"""

import argparse
import contextlib
import functools
import gc
import json
import os
import re
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors.numpy
import safetensors.torch
import torch

import tensorlift
import tensorlift.safetensors.numpy
import tensorlift.safetensors.torch
from harness import BUILD, Report

# Files, tensors in each, and the shape of those in int64.
CASES = {
    "100KB": (1, 8, (25, 64)),
    "2000tensors": (1, 2000, (8, 32)),
    "1000files": (1000, 2, (8, 32)),
    "1GB": (1, 64, (1024, 2048)),
}
METADATA = {"format": "pt"}

PEER_COMMAND = """
import pathlib, sys, safetensors
for path in pathlib.Path(sys.argv[2]).glob("*.safetensors"):
    with safetensors.safe_open(path, "np") as f:
        f.get_tensors() if sys.argv[1] == "load" else [print(k, f.get_slice(k).get_shape()) for k in f.keys()]
"""


class Row(NamedTuple):
    name: str
    theirs: Callable[[Any], Any]
    ours: Callable[[Any], Any]
    inputs: list[Any]
    check: Callable[[Any, Any], Any] = lambda given, result: result
    """Not timed. Turns a call's result into what must be equal on both sides."""
    patched: bool = False


def total(tensors: Iterable[Any]) -> int:
    return sum(int(tensor.sum()) for tensor in tensors)


def sync(path: str) -> None:
    handle = os.open(path, os.O_RDONLY)
    os.fsync(handle)
    os.close(handle)


def saved(path: str, _: object) -> int:
    result = total(safetensors.numpy.load_file(path).values())
    os.remove(path)
    return result


def framework_rows(framework: str, paths: list[str], outputs: list[str]) -> Iterator[Row]:
    module = {"pt": "torch", "np": "numpy"}[framework]
    theirs, ours = getattr(safetensors, module), getattr(tensorlift.safetensors, module)

    def load_file(package: Any, path: str) -> int:
        return total(package.load_file(path).values())

    def each(use: Callable[[Any, str], Any], finish: Callable[[Any], Any] = total) -> Callable[[Any, str], Any]:
        def run(package: Any, path: str) -> Any:
            with package.safe_open(path, framework) as file:
                return finish([use(file, name) for name in file.keys()])  # noqa: SIM118 - it is no dict

        return run

    def pair(name: str, run: Callable[[Any, Any], Any], inputs: list[Any] = paths) -> Row:
        return Row(name, functools.partial(run, theirs), functools.partial(run, ours), inputs)

    plain = pair("load_file", load_file)
    yield plain._replace(name="load", ours=lambda path: total(tensorlift.load(path, framework=framework).values()))
    yield plain
    yield plain._replace(name="patch load_file", ours=plain.theirs, patched=True)
    yield (loop := pair("get_tensor", each(lambda file, name: file.get_tensor(name))))
    yield loop._replace(name="patch get_tensor", ours=loop.theirs, patched=True)
    with safetensors.safe_open(paths[0], "np") as first:
        rows, columns = (size // 2 for size in first.get_slice(first.keys()[0]).get_shape())
    yield pair("row slices", each(lambda file, name: file.get_slice(name)[:rows]))
    yield pair("column slices", each(lambda file, name: file.get_slice(name)[:, :columns]))
    yield pair("shapes", each(lambda file, name: file.get_slice(name).get_shape(), list))
    contents = [Path(path).read_bytes() for path in paths]
    yield pair("load bytes", lambda package, content: total(package.load(content).values()), contents)
    contents.clear()

    copy = torch.clone if framework == "pt" else np.copy
    state = {name: copy(tensor) for name, tensor in theirs.load_file(paths[0]).items()}

    def save_and_sync(path: str) -> None:
        theirs.save_file(state, path, METADATA)
        sync(path)

    def save_and_sync_folder(path: str) -> None:
        save_and_sync(path)
        sync(os.path.dirname(path))

    yield Row("save", save_and_sync, lambda path: tensorlift.save(state, path, METADATA), outputs, saved)
    yield Row(
        "save, folder too", save_and_sync_folder, lambda path: tensorlift.save(state, path, METADATA), outputs, saved
    )
    yield Row("save_file", save_and_sync, lambda path: ours.save_file(state, path, METADATA), outputs, saved)
    yield pair("save bytes", lambda package, _: package.save(state, METADATA))._replace(
        check=lambda _, content: total(safetensors.numpy.load(content).values())
    )


def model_rows(paths: list[str], outputs: list[str]) -> Iterator[Row]:
    model = torch.nn.Module()
    for name, tensor in safetensors.torch.load_file(paths[0]).items():
        layer = torch.nn.Module()
        layer.register_buffer("weight", torch.zeros_like(tensor))
        model.add_module(name.removesuffix(".weight"), layer)

    def loaded(_: str, result: object) -> int:
        found = total(model.buffers())
        for buffer in model.buffers():
            buffer.zero_()
        return found

    def save_and_sync(path: str) -> None:
        safetensors.torch.save_model(model, path)
        sync(path)

    def metadata(path: str) -> Any:
        with safetensors.safe_open(path, "np") as file:
            return file.metadata()

    ours, load_model = tensorlift.safetensors.torch, functools.partial(safetensors.torch.load_model, model)
    yield Row("load_into", load_model, functools.partial(tensorlift.load_into, model), paths, loaded)
    yield Row("load_model", load_model, functools.partial(ours.load_model, model), paths, loaded)
    load_model(paths[0])
    yield Row("save_model", save_and_sync, functools.partial(ours.save_model, model), outputs, saved)
    yield Row("metadata", metadata, tensorlift.metadata, paths)


def command_rows(folder: Path, files: int, tensors: dict[str, Any]) -> Iterator[Row]:
    """One process for each case, so the files are shards of one checkpoint."""
    folder.mkdir()
    shards = {f"model-{i + 1:05}-of-{files:05}.safetensors": f"file{i}." for i in range(files)}
    for shard, prefix in shards.items():
        safetensors.numpy.save_file({prefix + name: tensor for name, tensor in tensors.items()}, folder / shard)
        sync(str(folder / shard))
    names = {prefix + name: shard for shard, prefix in shards.items() for name in tensors}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": names}))

    def process(*line: Any) -> Callable[[Any], Any]:
        return lambda source: subprocess.run([*line, source], check=True, capture_output=True).returncode

    for command, *flags in (["load", "--device", "cpu"], ["inspect"]):
        theirs = process(sys.executable, "-c", PEER_COMMAND, command)
        yield Row(f"command {command}", theirs, process(BUILD / "tensorlift", command, *flags), [folder])


def cpu_seconds() -> float:
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.process_time() + children.ru_utime + children.ru_stime


def trial(
    row: Row, call: Callable[[Any], Any], patched: bool, clock: Callable[[], float], warm_up: bool
) -> tuple[float, list[Any]]:
    """The seconds that the calls took, and what they gave."""
    seconds, results = 0.0, []
    with contextlib.ExitStack() as stack:
        if patched:
            tensorlift.patch()
            stack.callback(tensorlift.unpatch)
        if warm_up:
            row.check(row.inputs[0], call(row.inputs[0]))
        began = time.perf_counter()
        while not results or (len(row.inputs) == 1 and time.perf_counter() - began < 0.02):
            for given in row.inputs:
                start = clock()
                result = call(given)
                seconds += clock() - start
                results.append(row.check(given, result))
    return seconds * len(row.inputs) / len(results), results[: len(row.inputs)]


def compare(report: Report, case: str, row: Row, arguments: argparse.Namespace) -> None:
    warm_up = case in ("100KB", "1000files") and not row.name.startswith("command")  # patch() empties the CPU's caches
    clock = time.perf_counter
    if arguments.cpu_time:
        clock = cpu_seconds if row.name.startswith("command") else time.process_time
    times: tuple[list[float], list[float]] = [], []
    deadline = time.perf_counter() + arguments.seconds
    while len(times[0]) < arguments.rounds or time.perf_counter() < deadline:
        results = {}
        for side in (0, 1) if len(times[0]) % 2 else (1, 0):
            taken, results[side] = trial(
                row, row.ours if side else row.theirs, row.patched and side == 1, clock, warm_up
            )
            times[side].append(taken)
        if results[0] != results[1]:
            raise SystemExit(f"{case}, {row.name}: the results differ")
    theirs, ours = map(min, times)
    note = f"best {ours / theirs:.2f}: {ours * 1e3:.3f} ms against {theirs * 1e3:.3f}"
    report.add(case, row.name, [b / a for a, b in zip(*times, strict=True)], unit="x", note=note)


def rows_of(case: str, folder: Path, wants: Callable[[str], object]) -> Iterator[Row]:
    files, count, shape = CASES[case]
    values = np.random.default_rng(0).integers(1 << 20, size=shape)
    tensors = {f"layer{i}.weight": values + i for i in range(count)}
    paths = [str(folder / f"{i}.safetensors") for i in range(files)]
    for number, path in enumerate(paths):
        tensors["layer0.weight"] = values - number
        safetensors.numpy.save_file(tensors, path, METADATA)
        sync(path)
    outputs = [str(folder / f"new{i}.safetensors") for i in range(files)]
    for framework in ("pt", "np"):
        yield from (row._replace(name=f"{framework} {row.name}") for row in framework_rows(framework, paths, outputs))
    yield from model_rows(paths, outputs)
    if wants(f"{case} command load") or wants(f"{case} command inspect"):
        yield from command_rows(folder / "shards", files, tensors)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="on a local disk, with 3 GB free")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--calls", default="", help='a regular expression to find in "CASE CALL"')
    parser.add_argument("--rounds", type=int, default=3, help="for each call, at least")
    parser.add_argument("--seconds", type=float, default=0.15, help="likewise")
    parser.add_argument("--cpu-time", action="store_true", help="of all threads, for a machine that is not idle")
    parser.add_argument("--json", type=Path)
    arguments = parser.parse_args()
    print(f"safetensors {safetensors.__version__}, PyTorch {torch.__version__}, NumPy {np.__version__}")
    report, wants = Report(arguments.json), re.compile(arguments.calls).search
    gc.freeze()  # or a round now and then pays for scanning PyTorch's objects
    for case in arguments.cases:
        with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
            for row in rows_of(case, Path(folder), wants):
                if wants(f"{case} {row.name}"):
                    compare(report, case, row, arguments)


if __name__ == "__main__":
    main()
