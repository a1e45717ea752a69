"""Streaming Wan 2.1 14B and Llama 3 8B, beside the resident models, accelerate and diffusers' group offloading.

    python bench/stream.py FOLDER [--trials wan cold ...] [--device cpu --tiny]

The models have their real architectures and random weights; they take 45 GB in FOLDER, and are kept for the next run.
Each trial has a process of its own, which has its imports and its GPU context before any clock starts. Every step's
output is compared bit for bit with the resident model's. All but the resident Wan have 12 GiB of the GPU.
"""

import argparse
import contextlib
import hashlib
import itertools
import math
import multiprocessing
import os
import statistics
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

import diffusers
import torch
import transformers

import harness
import tensorlift

GIB = 1 << 30
DTYPE = torch.bfloat16
LATE_CONTEXT = 256 << 20  # the driver loads each kernel when it first runs


class Setup(NamedTuple):
    wan: dict[str, int]
    llama: dict[str, int]
    latent: tuple[int, int]
    vram: int
    small_ram: int
    shard: str


FULL = Setup(
    wan={},
    llama={"vocab_size": 128256, "intermediate_size": 14336, "num_key_value_heads": 8},
    latent=(480 // 8, 832 // 8),
    vram=3 * GIB,
    small_ram=2 * GIB,
    shard="5GB",
)
TINY = Setup(
    wan={"num_attention_heads": 2, "ffn_dim": 1024, "text_dim": 64, "num_layers": 24},
    llama={"vocab_size": 1024, "hidden_size": 256, "intermediate_size": 1024, "num_attention_heads": 4},
    latent=(2, 4),
    vram=16 << 20,
    small_ram=8 << 20,
    shard="20MB",
)


class Steps(NamedTuple):
    seconds: list[float]
    outputs: set[str]
    streamed: list[int]

    @property
    def rates(self) -> list[float]:
        return [size / seconds for size, seconds in zip(self.streamed, self.seconds, strict=True)]


class Trial:
    """What a trial's process is given: the settings, what earlier trials found, and the way to report."""

    def __init__(self, options: argparse.Namespace, facts: dict[str, Any], parent: Connection) -> None:
        self.setup = TINY if options.tiny else FULL
        self.wan, self.llama = folders(options)
        self.device, self.repeats = torch.device(options.device), options.repeats
        self.on_gpu = self.device.type == "cuda"
        self.facts, self._parent = facts, parent
        torch.zeros(1, device=self.device)

    def learn(self, name: str, value: Any) -> None:
        self.facts[name] = value
        self._parent.send(("fact", name, value))

    def row(self, case: str, subject: str, values: list[float], **details: Any) -> None:
        self._parent.send(("row", (case, subject, values), details))

    def confine(self) -> None:
        """Leaves the process 12 GiB of the GPU, its context included."""
        if self.on_gpu:
            allowed = 12 * GIB - self._context() - LATE_CONTEXT
            torch.cuda.set_per_process_memory_fraction(allowed / torch.cuda.mem_get_info()[1])

    def _context(self) -> int:
        free, total = torch.cuda.mem_get_info()
        return total - free - torch.cuda.memory_reserved()

    def memory(self, case: str, subject: str) -> None:
        if self.on_gpu:
            peak = torch.cuda.max_memory_reserved() + self._context()
            self.row(f"{case} GPU", subject, [peak], unit="MiB", note="peak, with the context")
        self.row(f"{case} RAM", subject, [process_bytes("VmHWM")], unit="MiB", note="peak, with mapped files")

    def video(self, frames: int) -> dict[str, torch.Tensor]:
        generator = torch.Generator().manual_seed(frames)
        latents = torch.randn(1, 16, (frames - 1) // 4 + 1, *self.setup.latent, generator=generator)
        text = torch.randn(1, 512, self.setup.wan.get("text_dim", 4096), generator=generator)
        inputs = {"hidden_states": latents.to(DTYPE), "encoder_hidden_states": text.to(DTYPE)}
        return {name: each.to(self.device) for name, each in (inputs | {"timestep": torch.tensor([500.0])}).items()}

    def prompt(self) -> dict[str, torch.Tensor]:
        return {"input_ids": torch.arange(100, 116, device=self.device)[None]}

    def steps(self, model: Any, inputs: dict[str, torch.Tensor], count: int, streamer: Any = None) -> Steps:
        """Nothing but bookkeeping lies between the steps, so that prefetching gets no free time."""
        outputs, times, moved = [], [time.perf_counter()], [streamed_bytes(streamer)]
        for _ in range(count):
            with torch.no_grad():
                outputs.append(model(**inputs)[0])
            if self.on_gpu:
                torch.cuda.current_stream().synchronize()
            times.append(time.perf_counter())
            moved.append(streamed_bytes(streamer))
        return Steps(differences(times), {digest(output) for output in outputs}, differences(moved))

    def steady(self, model: Any, inputs: dict[str, torch.Tensor], count: int, streamer: Any = None) -> Steps:
        """Without the first step, which starts with whatever was fetched while the GPU was idle."""
        seconds, outputs, streamed = self.steps(model, inputs, count + 1, streamer)
        return Steps(seconds[1:], outputs, streamed[1:])

    def start(self, load: Callable[[], Any]) -> tuple[Any, Steps]:
        """The model, and the time from the call to the end of its first step."""
        inputs, began = self.video(81), time.perf_counter()
        model = load()
        loading, first = time.perf_counter() - began, self.steps(model, inputs, 1)
        return model, first._replace(seconds=[loading + first.seconds[0]])

    def settle(self, model: Any, inputs: dict[str, torch.Tensor], streamer: Any) -> None:
        """Steps until the blocks are where they are planned to be: RAM is pinned in the background."""
        deadline = time.perf_counter() + 12
        while time.perf_counter() < deadline:
            self.steps(model, inputs, 1)
            if all(block["current"] == block["planned"] for block in streamer.stats()["blocks"] if block["uses"]):
                return

    def reference(self, case: str, steps: Steps, subject: str = "resident") -> None:
        self.learn(case, steps)
        self.row(case, subject, steps.seconds, unit="s", note="" if len(steps.outputs) == 1 else "NOT REPEATABLE")

    def seconds(self, case: str) -> float:
        return statistics.median(self.facts[case].seconds)

    def verdict(self, like: str, steps: Steps) -> str:
        return "bit-identical" if steps.outputs == self.facts[like].outputs else "OUTPUT DIFFERS"

    def compare(self, case: str, subject: str, steps: Steps, like: str = "", note: str = "") -> None:
        """The share is that of the resident model's time."""
        note = "; ".join(filter(None, [self.verdict(like or case, steps), note]))
        self.row(case, subject, steps.seconds, unit="s", ceiling=self.seconds(like or case), note=note)


def differences(values: list[Any]) -> list[Any]:
    return [after - before for before, after in itertools.pairwise(values)]


def digest(output: torch.Tensor) -> str:
    values = output.cpu().contiguous()
    assert values.isfinite().all(), "the output is not finite"
    assert values.float().std() > 0, "the output is constant"
    return hashlib.sha256(values.view(torch.uint8).numpy()).hexdigest()


def streamed_bytes(streamer: Any) -> int:
    if streamer is None:
        return 0
    report = streamer.stats()
    return report["bytes_from_ram"] + report["bytes_from_storage"] - report["bytes_unused"]


def process_bytes(field: str) -> int:
    return int(Path("/proc/self/status").read_text().split(f"{field}:")[1].split()[0]) * 1024


def folders(options: argparse.Namespace) -> tuple[Path, Path]:
    size = "-tiny" if options.tiny else ""
    return options.folder / f"wan{size}", options.folder / f"llama-8b{size}"


def random_weights(model: torch.nn.Module, device: torch.device) -> dict[str, torch.Tensor]:
    """Of a scale that keeps activations near 1, since a GPU is faster on zeros and NaNs."""
    torch.manual_seed(0)
    weights = {}
    for name, blank in model.state_dict().items():
        mean = 1.0 if blank.ndim == 1 and name.endswith("weight") else 0.0
        spread = 0.02 if blank.ndim == 1 else math.prod(blank.shape[1:]) ** -0.5
        weights[name] = torch.empty(blank.shape, dtype=DTYPE, device=device).normal_(mean, spread)
    return weights


def write_models(trial: Trial) -> None:
    """The configuration comes last, and marks a folder as complete."""
    with torch.device("meta"):
        wan = diffusers.WanTransformer3DModel(**trial.setup.wan)
        llama = transformers.LlamaForCausalLM(
            transformers.LlamaConfig(architectures=["LlamaForCausalLM"], **trial.setup.llama)
        )
    for model, folder, stem, finish in (
        (wan, trial.wan, "diffusion_pytorch_model", wan.save_config),
        (llama, trial.llama, "model", llama.config.save_pretrained),
    ):
        if folder in trial.facts["needed"] and not (folder / "config.json").exists():
            folder.mkdir(parents=True, exist_ok=True)
            weights = random_weights(model, trial.device)
            tensorlift.save(weights, folder / f"{stem}.safetensors", {"format": "pt"}, trial.setup.shard)
            finish(folder)


def pcie(trial: Trial) -> None:
    if trial.on_gpu:
        rates = harness.pcie_rates()
        trial.learn("link", statistics.median(rates))
        trial.row("ceiling", "link", rates)


def wan_resident(trial: Trial) -> None:
    place = str(trial.device)
    model, first = trial.start(
        lambda: diffusers.WanTransformer3DModel.from_pretrained(trial.wan, dtype=DTYPE, device_map=place)
    )
    trial.reference("first step", first, "diffusers, loaded whole")
    trial.reference("Wan 81", trial.steps(model, trial.video(81), trial.repeats))
    trial.reference("Wan 17", trial.steady(model, trial.video(17), trial.repeats + 1))
    trial.memory("Wan", "resident")


def stream(trial: Trial, folder: Path, **settings: Any) -> Any:
    return tensorlift.stream(folder, dtype=DTYPE, device=trial.device, vram=trial.setup.vram, **settings)


def wan(trial: Trial) -> None:
    trial.confine()
    model, first = trial.start(lambda: stream(trial, trial.wan))
    trial.compare("first step", "tensorlift", first, note="target: 100%")
    streamer, short, long = tensorlift.Streamer.of(model), trial.video(17), trial.video(81)

    trial.settle(model, short, streamer)
    steps = trial.steady(model, short, trial.repeats + 1, streamer)
    transfer = statistics.median(steps.streamed) / trial.facts.get("link", math.inf)
    trial.compare("Wan 17", "tensorlift", steps, note=f"uncompressed, PCIe needs {transfer:.3f} s; target: 103%")
    trial.compare("Wan 81", "tensorlift", trial.steps(model, long, trial.repeats), note="target: 103%")
    trial.memory("Wan", "tensorlift")
    print(streamer, file=sys.stderr)

    streamer.resize(trial.setup.vram, trial.setup.small_ram)
    trial.steps(model, short, 1)
    steps = trial.steps(model, long, trial.repeats)
    trial.compare("Wan 81", "tensorlift, page cache", steps, note="2 GiB of RAM; target: 105%")
    print(streamer, file=sys.stderr)


def wan_peer(trial: Trial, subject: str, load: Callable[[], Any]) -> None:
    trial.confine()
    model, first = trial.start(load)
    trial.compare("first step", subject, first)
    trial.compare("Wan 81", subject, trial.steps(model, trial.video(81), max(1, trial.repeats - 1)))
    trial.compare("Wan 17", subject, trial.steady(model, trial.video(17), max(1, trial.repeats - 1)))
    trial.memory("Wan", subject)


def offloading(trial: Trial) -> dict[str, Any]:
    """accelerate keeps as much on the GPU as the budget allows, and the rest in RAM."""
    limits = {trial.device.index or 0: trial.setup.vram} if trial.on_gpu else {}
    return {"dtype": DTYPE, "device_map": "auto", "max_memory": limits | {"cpu": 1000 * GIB}}


def wan_accelerate(trial: Trial) -> None:
    wan_peer(
        trial, "accelerate", lambda: diffusers.WanTransformer3DModel.from_pretrained(trial.wan, **offloading(trial))
    )


def wan_groups(trial: Trial) -> None:
    """Block by block from pinned RAM, with the next block's copy on a stream of its own."""

    def load() -> Any:
        model = diffusers.WanTransformer3DModel.from_pretrained(trial.wan, dtype=DTYPE)
        streams = dict.fromkeys(("use_stream", "record_stream", "non_blocking"), trial.on_gpu)
        model.enable_group_offload(trial.device, offload_type="block_level", num_blocks_per_group=1, **streams)
        return model

    wan_peer(trial, "group offloading", load)


def own_memory_cgroup() -> tuple[Path, str]:
    """Its folder, and the file that holds a limit there."""
    groups = dict(line.split(":", 2)[1:] for line in Path("/proc/self/cgroup").read_text().splitlines())
    root = Path("/sys/fs/cgroup")
    if "memory" in groups:
        own = root / "memory" / groups["memory"].lstrip("/")
        return own if own.is_dir() else root / "memory", "memory.limit_in_bytes"  # a container sees its own as the root
    return root / groups.get("", "").lstrip("/"), "memory.max"


@contextlib.contextmanager
def limited_ram(limit: int) -> Iterator[str | None]:
    """Moves this process to a new cgroup below its own. It yields the reason if that cannot be done."""
    with contextlib.ExitStack() as undo:
        try:
            own, setting = own_memory_cgroup()
            group = own / f"tensorlift-bench-{os.getpid()}"
            group.mkdir()
            undo.callback(group.rmdir)
            with (group / setting).open("r+") as file:
                file.write(str(limit - process_bytes("VmRSS")))  # its present memory stays charged to the old cgroup
            (group / "cgroup.procs").write_text(str(os.getpid()))
            undo.callback((own / "cgroup.procs").write_text, str(os.getpid()))
            failure = None
        except OSError as error:
            failure = f"{error.strerror}: {error.filename}"
        yield failure


def bytes_read(streamer: Any) -> int:
    """By the kernel's count where it keeps one, since that leaves out what the page cache supplied."""
    account = Path("/proc/self/io")
    counted = int(account.read_text().split("read_bytes:")[1].split()[0]) if account.exists() else 0
    return counted or streamer.stats()["bytes_from_storage"]


def cold(trial: Trial) -> None:
    shards = sorted(trial.wan.glob("*.safetensors"))
    harness.drop_cache(trial.wan)
    rates = [harness.read_rate(shard, 16, 4 * harness.MIB, direct=True) for shard in shards[:2]]
    trial.row("ceiling", "disk", rates)
    trial.confine()
    with limited_ram(8 * GIB) as failure:
        # With no limit, the page cache would hold the model from the second step on.
        model = stream(trial, trial.wan, **({"ram": trial.setup.small_ram, "io": "direct"} if failure else {}))
        streamer = tensorlift.Streamer.of(model)
        first = trial.steps(model, trial.video(81), 1)
        inputs, before = trial.video(81), bytes_read(streamer)
        steps = trial.steps(model, inputs, 1)
        rate = (bytes_read(streamer) - before) / steps.seconds[0]
    limit = f"no memory cgroup ({failure}), so direct reads and ram=2GiB" if failure else "in a cgroup of 8 GiB"
    trial.compare("Wan 81", "tensorlift, cold, first", first)
    trial.compare("Wan 81", "tensorlift, cold", steps, note=limit)
    trial.row("cold", "tensorlift", [rate], ceiling=statistics.median(rates), note="target: 90%")
    trial.memory("cold", "tensorlift")
    print(streamer, file=sys.stderr)


def llama_resident(trial: Trial) -> None:
    model = transformers.LlamaForCausalLM.from_pretrained(trial.llama, dtype=DTYPE, device_map=trial.device)
    trial.reference("Llama", trial.steady(model, trial.prompt(), 5))


def llama_steps(trial: Trial, subject: str, vram: int) -> Steps:
    model = tensorlift.stream(trial.llama, dtype=DTYPE, device=trial.device, vram=vram)
    streamer = tensorlift.Streamer.of(model)
    first = trial.steps(model, trial.prompt(), 6)
    trial.row("Llama", f"{subject}, first", first.seconds, unit="s", note=" ".join(f"{s:.3f}" for s in first.seconds))
    trial.settle(model, trial.prompt(), streamer)
    steps = trial.steady(model, trial.prompt(), 5, streamer)
    trial.row("Llama", subject, steps.seconds, unit="s", note=trial.verdict("Llama", steps))
    trial.row("Llama pinned", subject, [streamer.stats()["used"]["ram"]], unit="MiB")
    print(streamer, file=sys.stderr)
    return steps


def llama(trial: Trial) -> None:
    steps = llama_steps(trial, "tensorlift", trial.setup.vram)
    trial.learn("Llama streamed", steps)
    note = f"{statistics.median(steps.streamed) / 1e9:.2f} GB a step; target: 135%"
    trial.row("Llama", "tensorlift, streamed", steps.rates, ceiling=trial.facts.get("link"), note=note)


def llama_nearly_fits(trial: Trial) -> None:
    weights = sum(file.stat().st_size for file in trial.llama.glob("*.safetensors"))
    llama_steps(trial, "tensorlift, 80%", weights * 8 // 10)


def llama_accelerate(trial: Trial) -> None:
    steps = trial.steady(
        transformers.LlamaForCausalLM.from_pretrained(trial.llama, **offloading(trial)), trial.prompt(), 2
    )
    trial.row("Llama", "accelerate", steps.seconds, unit="s", note=trial.verdict("Llama", steps))
    if "Llama streamed" in trial.facts:
        ratios = [seconds / trial.seconds("Llama streamed") for seconds in steps.seconds]
        trial.row("Llama", "accelerate / tensorlift", ratios, unit="x", note="target: 5")


# In the order that they run: the cold one empties the page cache.
WAN_TRIALS = {"wan": wan, "wan-groups": wan_groups, "wan-accelerate": wan_accelerate, "cold": cold}
LLAMA_TRIALS = {"llama": llama, "llama-80": llama_nearly_fits, "llama-accelerate": llama_accelerate}


def serve(parent: Connection, function: Callable[[Trial], None], options: argparse.Namespace) -> None:
    _ = diffusers.WanTransformer3DModel, transformers.LlamaForCausalLM  # imported on first use
    transformers.logging.disable_progress_bar()
    diffusers.utils.logging.disable_progress_bar()
    parent.send("ready")
    facts = parent.recv()
    try:
        function(Trial(options, facts, parent))
        parent.send(("done", None, None))
    except Exception:
        parent.send(("done", traceback.format_exc(limit=-6), None))
    parent.recv()


class Worker:
    """Spawned, since the libraries' imports may start CUDA. All get ready together, and then wait for their turn."""

    def __init__(self, function: Callable[[Trial], None], options: argparse.Namespace) -> None:
        context = multiprocessing.get_context("spawn")
        self.name, (self.pipe, theirs) = function.__name__, context.Pipe()
        self.process = context.Process(target=serve, args=(theirs, function, options), daemon=True)
        self.process.start()
        theirs.close()

    def run(self, facts: dict[str, Any], report: harness.Report, limit: float) -> bool:
        """Passes on its rows as they come, and says whether it finished."""
        began, failure = time.perf_counter(), f"no result in {limit:g} s"
        try:
            self.pipe.send(facts)
            while self.pipe.poll(max(0, began + limit - time.perf_counter())):
                kind, first, second = self.pipe.recv()
                if kind == "done":
                    failure = first
                    break
                report.add(*first, **second) if kind == "row" else facts.update({first: second})
        except (EOFError, OSError):
            failure = "its process died"
        self.process.kill()
        self.process.join()
        outcome = f"FAILED: {failure}" if failure else "done"
        print(f"[{self.name}, {time.perf_counter() - began:.0f} s] {outcome}", file=sys.stderr, flush=True)
        return not failure


def main() -> None:
    names = [*WAN_TRIALS, *LLAMA_TRIALS]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="where the models are written, and kept for the next run")
    parser.add_argument("--trials", nargs="+", choices=names, default=names, help="the resident models always run")
    parser.add_argument("--device", default="cuda:0")
    parser.add_argument("--tiny", action="store_true", help="small models and budgets, to try the benchmark itself")
    parser.add_argument("--repeats", type=int, default=2, help="timed steps of Wan at 81 frames")
    parser.add_argument("--limit", type=float, default=75, help="seconds after which a trial is given up")
    parser.add_argument("--output", type=Path, help="a file for the results, as JSON")
    options = parser.parse_args()

    groups = {}
    kinds = ((wan_resident, WAN_TRIALS), (llama_resident, LLAMA_TRIALS))
    for folder, (resident, trials) in zip(folders(options), kinds, strict=True):
        if chosen := [function for name, function in trials.items() if name in options.trials]:
            groups[folder] = [Worker(function, options) for function in (resident, *chosen)]
    writer, ceiling = Worker(write_models, options), Worker(pcie, options)
    for worker in (writer, ceiling, *(worker for workers in groups.values() for worker in workers)):
        worker.pipe.recv()

    facts, report = {"needed": list(groups)}, harness.Report(options.output)
    if not writer.run(facts, report, 10 * options.limit):
        sys.exit(1)
    finished = [ceiling.run(facts, report, options.limit)]
    for folder, (resident, *others) in groups.items():
        harness.warm(folder)
        finished.append(resident.run(facts, report, options.limit))
        if finished[-1]:
            finished += [worker.run(facts, report, options.limit) for worker in others]
    differs = any("DIFFERS" in row["note"] for row in report.rows if "tensorlift" in row["subject"])
    sys.exit(differs or not all(finished))


if __name__ == "__main__":
    main()
