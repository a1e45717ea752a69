"""Decoding one sequence of a mixture of experts in transformers: streamed, resident, and offloaded by accelerate.

    python bench/experts.py FOLDER [--trials qwen disk gpt-oss] [--release DIR] [--device cpu --tiny]

The models have real shapes, fewer layers and random weights, and are kept in FOLDER (27 GB). DIR holds another
version's `tensorlift` package. Random routers are no fair test of a cache, so a hook replaces their choices in every
subject alike:

    uniform  every expert is as likely, which is the worst case
    skewed   the Nth most popular expert of a layer has a weight of 1/N, and popularity is shuffled every 50 tokens

Each subject has a fresh process. Every token's logits are compared bit for bit with the first subject's.
"""

import argparse
import collections
import contextlib
import dataclasses
import hashlib
import inspect
import json
import os
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

import harness

GIB = 1 << 30
DTYPE = torch.bfloat16
ROUTINGS = ("uniform", "skewed")
SHUFFLE_TOKENS = 50
TOKENS = 32  # of which the first half warms the caches
DISK_TOKENS, DISK_SKIP = {"uniform": 40, "skewed": 72}, 16

QWEN = {"vocab_size": 151936, "hidden_size": 2048, "head_dim": 128, "moe_intermediate_size": 768, "num_experts": 128}
QWEN |= {"num_experts_per_tok": 8, "num_attention_heads": 32, "num_key_value_heads": 4, "num_hidden_layers": 10}
SHAPES = {"qwen3_moe": QWEN, "gpt_oss": {"num_hidden_layers": 6}}
SMALL = {"vocab_size": 512, "hidden_size": 128, "head_dim": 32, "num_attention_heads": 4, "num_key_value_heads": 2}
TINY = {
    "qwen3_moe": QWEN | SMALL | {"moe_intermediate_size": 32},
    "gpt_oss": SMALL | {"intermediate_size": 32, "num_hidden_layers": 12},
}


@dataclasses.dataclass
class Run:
    seconds: list[float] = dataclasses.field(default_factory=list)
    digests: list[bytes] = dataclasses.field(default_factory=list)
    skip: int = 0
    """How many of the times are of warming up."""
    note: str = ""
    read: int = 0
    """Bytes from storage, after that."""

    def add(self, model: Any, tokens: torch.Tensor, **settings: Any) -> None:
        """With a wait for the logits, as sampling has."""
        began = time.perf_counter()
        logits = model(tokens, **settings).logits.cpu()
        self.seconds.append(time.perf_counter() - began)
        assert logits.isfinite().all(), "the logits are not finite"
        self.digests.append(hashlib.sha256(logits.contiguous().view(torch.uint8).numpy()).digest())

    def milliseconds(self) -> list[float]:
        return [1e3 * each for each in self.seconds[self.skip :]]


Runs = dict[str, Run]


class Model:
    """A checkpoint. The methods that use its weights run in a child process."""

    def __init__(self, options: argparse.Namespace, kind: str) -> None:
        import transformers

        self.options, self.device = options, torch.device(options.device)
        self.on_gpu = self.device.type == "cuda"
        self.config = transformers.AutoConfig.for_model(kind, **(TINY if options.tiny else SHAPES)[kind])
        self.model_class = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(self.config)]  # imported once, for all
        self.folder = options.folder / (kind + "-tiny" * options.tiny)
        self.file = self.folder / "model.safetensors"
        if not (self.folder / "config.json").exists():
            harness.in_child(write_model, self.folder, self.config, self.device)
        self.size = self.file.stat().st_size

    def stream(self, vram: int, **settings: Any) -> tuple[Any, Any]:
        """The model and its streamer."""
        import tensorlift

        settings.setdefault("ram", 2 * self.size if self.on_gpu else None)
        model = tensorlift.stream(str(self.folder), dtype=DTYPE, device=self.device, vram=vram, **settings)
        return model, tensorlift.Streamer.of(model)

    def choices(self, routing: str) -> torch.Tensor:
        return make_choices(self.config, max(DISK_TOKENS.values()), routing == "skewed")

    def decode(self, model: Any, routing: str, count: int, skip: int, streamer: Any = None) -> Run:
        import transformers

        run, cache, step = Run(skip=skip), transformers.DynamicCache(config=model.config), [0]
        name = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
        with routed_by(model, self.choices(routing).to(self.device), step):
            for step[0] in range(count):
                if streamer and step[0] == skip:
                    before = streamer.stats()
                run.add(model, torch.tensor([[step[0]]], device=self.device), use_cache=True, **{name: cache})
        if streamer:
            now = streamer.stats()
            counts = {key: now["routed"][key] - each for key, each in before["routed"].items()}
            found = {tier: counts[f"from_{tier}"] for tier in ("device", "ram", "storage")}
            rates = ", ".join(f"{tier} {each / max(sum(found.values()), 1):.0%}" for tier, each in found.items())
            run.note = f"; {rates}; {counts['bytes'] / (count - skip) / 1e6:.0f} MB a token"
            run.read = now["bytes_from_storage"] - before["bytes_from_storage"]
        return run

    def prompt(self, model: Any, repeats: int) -> Run:
        run, tokens = Run(skip=1), torch.arange(128 if self.options.tiny else 4096, device=self.device)[None]
        for _ in range(repeats):
            run.add(model, tokens, logits_to_keep=1, use_cache=False)
        return run

    def wait_for_ram(self, streamer: Any) -> None:
        """It is pinned in the background."""
        before = -1
        while (pinned := streamer.stats()["used"]["ram"]) != before:
            before = pinned
            time.sleep(0.5 * self.on_gpu)

    def warm_up(self, model: Any, streamer: Any) -> None:
        """Tokens, which settle the plan; then prompts, until they have filled pinned RAM."""
        self.decode(model, "uniform", 2, 0)
        for _ in range(6 if self.on_gpu else 1):
            self.wait_for_ram(streamer)
            before = streamer.stats()["bytes_from_storage"]
            self.prompt(model, 1)
            if streamer.stats()["bytes_from_storage"] - before < self.size // 100:  # an embedding's rows
                return


class Table:
    """Runs subjects, and prints each case's times as a share of a baseline's."""

    def __init__(self, output: Path | None) -> None:
        self.report, self.has_failed, self.began = harness.Report(output), False, time.perf_counter()

    def run(self, subject: Callable[..., Runs], *arguments: Any) -> Runs:
        """A subject that fails does not stop the others."""
        try:
            return harness.in_child(torch.no_grad()(subject), *arguments, limit=120)
        except harness.TrialError as error:
            print(f"{subject.__name__} failed: {error}", flush=True)
            self.has_failed = True
            return {}
        finally:
            print(f"({time.perf_counter() - self.began:.0f} s)", flush=True)

    def verdict(self, run: Run, like: Run | None) -> str:
        if like is None:
            return "not compared"
        is_same = run.digests == like.digests[: len(run.digests)]
        self.has_failed |= not is_same
        return "bit-identical" if is_same else "OUTPUT DIFFERS"

    def add(self, prefix: str, subject: str, runs: Runs, baseline: Runs, reference: Runs | None = None) -> None:
        for case, run in runs.items():
            ceiling = statistics.median(baseline[case].milliseconds()) if case in baseline else None
            note = self.verdict(run, (reference or baseline).get(case)) + run.note
            self.report.add(prefix + case, subject, run.milliseconds(), ceiling=ceiling, unit="ms", note=note)


def write_model(folder: Path, config: Any, device: torch.device) -> None:
    """gpt-oss's experts are MXFP4, as published."""
    import transformers

    import tensorlift

    folder.mkdir(parents=True, exist_ok=True)
    torch.manual_seed(0)
    with torch.device("meta"):
        empty = transformers.AutoModelForCausalLM.from_config(config, dtype=DTYPE)
    tensors = {}
    with device:
        for name, blank in empty.state_dict().items():
            if config.model_type == "gpt_oss" and blank.ndim == 3:
                groups = (blank.shape[0], blank.shape[2], blank.shape[1] // 32)
                tensors[f"{name}_blocks"] = torch.randint(256, (*groups, 16), dtype=torch.uint8)
                tensors[f"{name}_scales"] = torch.randint(118, 122, groups, dtype=torch.uint8)
                continue
            values = torch.empty(blank.shape, dtype=DTYPE).normal_(float("norm" in name), 0.02)
            prefix, _, last = name.rpartition(".")
            if blank.ndim != 3:
                tensors[name] = values
            for number, expert in enumerate(values) if blank.ndim == 3 else ():  # Qwen stores each on its own
                halves = last == "gate_up_proj"
                parts = zip(("gate_proj", "up_proj"), expert.chunk(2), strict=True) if halves else [(last, expert)]
                tensors |= {f"{prefix}.{number}.{part}.weight": each for part, each in parts}
    tensorlift.save(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    settings = config.to_dict() | {"dtype": "bfloat16", "architectures": [type(empty).__name__]}
    if config.model_type == "gpt_oss":
        settings["quantization_config"] = {"quant_method": "mxfp4"}
    (folder / "config.json").write_text(json.dumps(settings))


def make_choices(config: Any, tokens: int, skewed: bool) -> torch.Tensor:
    """By token, layer and pick."""
    experts = getattr(config, "num_experts", None) or config.num_local_experts
    shape, generator = (tokens, config.num_hidden_layers, experts), torch.Generator().manual_seed(1)
    ranks = torch.rand(shape, generator=generator).argsort()[torch.arange(tokens) // SHUFFLE_TOKENS]
    weights = (ranks + 1.0) ** -float(skewed)
    return weights.view(-1, experts).multinomial(config.num_experts_per_tok, generator=generator).view(*shape[:2], -1)


@contextlib.contextmanager
def routed_by(model: Any, choices: torch.Tensor, step: list[int]) -> Iterator[None]:
    routers = [each for each in model.modules() if type(each).__name__.endswith("Router")]
    with contextlib.ExitStack() as hooks:
        for router, picks in zip(routers, choices.unbind(1), strict=True):
            own = [each.clone() for each in picks[:, None]]
            hooks.enter_context(router.register_forward_hook(lambda _, __, out, own=own: (*out[:-1], own[step[0]])))
        yield


def lru_misses(choices: torch.Tensor, cells: int, skip: int) -> int:
    cached, misses = collections.OrderedDict[tuple[int, int], None](), 0
    for token, layers in enumerate(choices.tolist()):
        for layer, picks in enumerate(layers):
            keys = [(layer, each) for each in picks]
            misses += sum(key not in cached for key in keys) * (token >= skip)
            for key in keys:
                cached[key] = None
                cached.move_to_end(key)
            while len(cached) > cells:
                cached.popitem(last=False)
    return misses


def resident(stored: Model) -> Runs:
    model = stored.model_class.from_pretrained(stored.folder, dtype=DTYPE, device_map=stored.device)
    runs = {name: stored.decode(model, name, DISK_TOKENS[name], TOKENS // 2) for name in ROUTINGS}
    return runs | {"prompt": stored.prompt(model, 4)}


def routed(stored: Model, vram: int, with_prompt: bool) -> Runs:
    model, streamer = stored.stream(vram)
    stored.warm_up(model, streamer)
    runs = {"prompt": stored.prompt(model, 4)} if with_prompt else {}
    return {name: stored.decode(model, name, TOKENS, TOKENS // 2, streamer) for name in ROUTINGS} | runs


def release(stored: Model, vram: int) -> Runs:
    sys.path.insert(0, str(stored.options.release))
    model, streamer = stored.stream(vram)
    assert "routed" not in streamer.stats(), "--release holds no earlier version"
    stored.warm_up(model, streamer)
    return {"uniform": stored.decode(model, "uniform", 6, 2), "prompt": stored.prompt(model, 4)}


def accelerate(stored: Model, vram: int) -> Runs:
    """It offloads to RAM; or from the CPU, to the disk."""
    memory = {stored.device.index or 0: vram, "cpu": 4 * stored.size} if stored.on_gpu else {"cpu": vram}
    settings = {"device_map": "auto", "max_memory": memory, "offload_folder": stored.options.folder / "offloaded"}
    model = stored.model_class.from_pretrained(stored.folder, dtype=DTYPE, **settings)
    return {"uniform": stored.decode(model, "uniform", 3, 1)}


def from_disk(stored: Model, routing: str) -> Runs:
    """The caches have room for a third of the experts. On a GPU that is all RAM."""
    config, count = stored.config, DISK_TOKENS[routing]
    expert = 3 * config.hidden_size * config.moe_intermediate_size * DTYPE.itemsize
    cells = config.num_hidden_layers * config.num_experts // 3
    embedding = config.vocab_size * config.hidden_size * DTYPE.itemsize * (not stored.options.tiny)
    slots = 1 if stored.on_gpu else 2  # a budget with room to spare has a second, for prompts
    vram = stored.size - (config.num_hidden_layers - slots) * config.num_experts * expert - embedding + expert // 2
    budget = {"vram": vram, "ram": cells * expert} if stored.on_gpu else {"vram": vram + cells * expert}
    model, streamer = stored.stream(io="direct", **budget)
    stored.decode(model, routing, 3, 0)
    stored.wait_for_ram(streamer)
    run = stored.decode(model, routing, count, DISK_SKIP, streamer)
    least = expert * lru_misses(stored.choices(routing)[:count], cells, DISK_SKIP)
    run.note = f"; {run.read / least:.2f} times LRU's bytes{run.note}"
    return {routing: run}


def all_on_device(stored: Model, vram: int) -> Runs:
    model, _ = stored.stream(vram)
    stored.prompt(model, 2)
    return {name: stored.decode(model, name, TOKENS, TOKENS // 2) for name in ROUTINGS}


def qwen(options: argparse.Namespace, table: Table) -> None:
    stored = Model(options, "qwen3_moe")
    fifth = stored.size // 5
    harness.warm(stored.file)
    like = table.run(resident, stored)
    table.add("", "resident", like, like)
    if "qwen" in options.trials:
        table.add("", "Tensorlift", table.run(routed, stored, fifth, True), like)
        if options.release:
            table.add("", "the release", table.run(release, stored, fifth), like)
        table.add("", "accelerate", table.run(accelerate, stored, fifth), like)
    if "disk" in options.trials:
        harness.drop_cache(stored.file)
        rate = harness.read_rate(stored.file, 16, 4 * harness.MIB, direct=True)
        table.report.add("disk", "direct reads", [rate])
        for routing in ROUTINGS:
            for run in table.run(from_disk, stored, routing).values():
                note = (
                    f"{table.verdict(run, like.get(routing))}{run.note}; {statistics.mean(run.milliseconds()):.0f} ms"
                )
                values = [run.read / sum(run.seconds[run.skip :])]
                table.report.add(f"disk {routing}", "Tensorlift", values, ceiling=rate, note=note)


def gpt_oss(options: argparse.Namespace, table: Table) -> None:
    """16 GiB serve 36 layers. The output layer, one slot and one layer's dequantised experts do not shrink."""
    stored = Model(options, "gpt_oss")
    config = stored.config
    values = 3 * config.num_local_experts * config.hidden_size * config.intermediate_size
    fixed = (values + config.vocab_size * config.hidden_size) * DTYPE.itemsize + values * 17 // 32
    vram = 2 * fixed if options.tiny else fixed + (16 * GIB - fixed) * config.num_hidden_layers // 36
    harness.warm(stored.file)
    in_bf16 = stored.size + config.num_hidden_layers * values * DTYPE.itemsize + 2 * fixed
    plain, packed = (table.run(all_on_device, stored, budget) for budget in (in_bf16, stored.size + fixed))
    table.add("oss ", "resident in BF16", plain, packed, plain)
    table.add("oss ", "resident as stored", packed, packed, plain)
    table.add("oss ", "Tensorlift", table.run(routed, stored, vram, False), packed, plain)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--trials", nargs="+", choices=(trials := ["qwen", "disk", "gpt-oss"]), default=trials)
    parser.add_argument("--release", type=Path)
    parser.add_argument("--device", default="cuda:0")
    parser.add_argument("--tiny", action="store_true")
    parser.add_argument("--output", type=Path)
    options = parser.parse_args()
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # else importing transformers starts CUDA, and no child can
    import transformers

    transformers.logging.disable_progress_bar()
    table = Table(options.output)
    if {"qwen", "disk"} & set(options.trials):
        qwen(options, table)
    if "gpt-oss" in options.trials:
        gpt_oss(options, table)
    sys.exit(table.has_failed)


if __name__ == "__main__":
    main()
