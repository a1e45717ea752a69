"""Decoding one sequence of a mixture of experts in transformers: streamed, resident, and offloaded by accelerate.

    python bench/experts.py FOLDER [--trials qwen disk gpt-oss dense] [--device cpu --tiny]

The models have real shapes, fewer layers and random weights, and are kept in FOLDER (30 GB). Random routers are no
fair test of a cache, so a hook replaces their choices in every subject alike:

    uniform  every expert is as likely, which is the worst case
    skewed   the Nth most popular expert of a layer has a weight of 1/N, and popularity is shuffled every 50 tokens

Every token's logits are compared bit for bit with the first subject's. "Whole layers" is streaming without routing.
"""

import argparse
import collections
import contextlib
import gc
import inspect
import json
import statistics
import time
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import torch
import transformers

import harness
import tensorlift

GIB = 1 << 30
DTYPE = torch.bfloat16
SHUFFLE_TOKENS = 50
Auto = transformers.AutoModelForCausalLM

QWEN = {"vocab_size": 151936, "hidden_size": 2048, "head_dim": 128, "moe_intermediate_size": 768, "num_experts": 128}
QWEN |= {"num_experts_per_tok": 8, "num_attention_heads": 32, "num_key_value_heads": 4, "num_hidden_layers": 10}
LLAMA = {"vocab_size": 32000, "intermediate_size": 14336, "num_key_value_heads": 8, "num_hidden_layers": 8}
SHAPES = {"qwen3_moe": QWEN, "gpt_oss": {"num_hidden_layers": 6}, "llama": LLAMA}
SMALL = {"vocab_size": 512, "hidden_size": 256, "head_dim": 64, "num_attention_heads": 4, "num_key_value_heads": 2}
TINY = {
    "qwen3_moe": QWEN | SMALL | {"moe_intermediate_size": 64, "num_hidden_layers": 24},
    "gpt_oss": SMALL | {"intermediate_size": 64, "num_hidden_layers": 12},
    "llama": LLAMA | {"vocab_size": 512, "hidden_size": 1024, "intermediate_size": 2816, "num_attention_heads": 16},
}


class Run(NamedTuple):
    seconds: list[float]
    logits: list[torch.Tensor]


class Bench:
    def __init__(self, options: argparse.Namespace) -> None:
        self.options, self.device = options, torch.device(options.device)
        self.on_gpu = self.device.type == "cuda"
        self.report = harness.Report(options.output)

    def folder(self, kind: str) -> Path:
        folder = self.options.folder / (kind + "-tiny" * self.options.tiny)
        if not (folder / "config.json").exists():
            config = transformers.AutoConfig.for_model(kind, **(TINY if self.options.tiny else SHAPES)[kind])
            write_model(folder, config, self.device)
        return folder  # type: ignore[no-any-return]

    def resident(self, folder: Path) -> Any:
        return Auto.from_pretrained(folder, dtype=DTYPE, device_map=self.device)

    def stream(self, folder: Path, vram: int, **settings: Any) -> Any:
        settings.setdefault("ram", 2 * size_of(folder) if self.on_gpu else None)
        return tensorlift.stream(folder, dtype=DTYPE, device=self.device, vram=vram, **settings)

    def decode(self, model: Any, tokens: range, choices: torch.Tensor | None = None) -> Run:
        """With a KV cache, and a wait for each token's logits, as sampling has."""
        run, cache, step = Run([], []), transformers.DynamicCache(config=model.config), [0]
        name = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
        with routed_by(model, choices, step):
            for step[0] in tokens:
                token, began = torch.tensor([[step[0] % 500]], device=self.device), time.perf_counter()
                run.logits.append(model(token, use_cache=True, **{name: cache}).logits.cpu())
                run.seconds.append(time.perf_counter() - began)
        return run

    def prompt(self, model: Any, repeats: int) -> Run:
        run = Run([], [])
        tokens = torch.arange(256 if self.options.tiny else 4096, device=self.device)[None]
        for _ in range(repeats):
            began = time.perf_counter()
            run.logits.append(model(tokens % model.config.vocab_size, logits_to_keep=1, use_cache=False).logits.cpu())
            run.seconds.append(time.perf_counter() - began)
        return run

    def warm_up(self, model: Any) -> None:
        """Prompts, until pinned RAM has stopped growing and has been filled."""
        streamer, before = tensorlift.Streamer.of(model), -1
        self.prompt(model, 2)
        while (pinned := streamer.stats()["used"]["ram"]) != before:
            before = pinned
            time.sleep(0.3 * self.on_gpu)
        self.prompt(model, 2)

    def row(self, case: str, subject: str, run: Run, like: Run, skip: int, note: str = "") -> None:
        """The share is that of the time of `like`."""
        assert all(each.isfinite().all() for each in run.logits), "the logits are not finite"
        verdict = "bit-identical" if all(map(torch.equal, run.logits, like.logits)) else "OUTPUT DIFFERS"
        ceiling = 1e3 * statistics.median(like.seconds[len(like.seconds) // 2 :])
        values = [1e3 * each for each in run.seconds[skip:]]
        self.report.add(case, subject, values, ceiling=ceiling, unit="ms", note=f"{verdict}{note}")

    def routed_row(self, case: str, model: Any, choices: torch.Tensor, like: Run) -> None:
        streamer, count = tensorlift.Streamer.of(model), len(like.seconds)
        before = streamer.stats()["routed"]
        run = self.decode(model, range(count), choices)
        now: Any = streamer.stats()["routed"]
        found = {tier: now[f"from_{tier}"] - before[f"from_{tier}"] for tier in ("device", "ram", "storage")}  # type: ignore[literal-required]
        rates = ", ".join(f"{tier} {each / max(sum(found.values()), 1):.0%}" for tier, each in found.items())
        moved = (now["bytes"] - before["bytes"]) / count / 1e6
        self.row(case, "Tensorlift", run, like, count // 2, f"; {rates}; {moved:.0f} MB a token")

    def fits(self, case: str, folder: Path, resident: Any, choices: torch.Tensor | None) -> None:
        """In turns, since the difference is less than a machine's drift."""
        model, runs = self.stream(folder, 3 * size_of(folder)), [Run([], []), Run([], [])]
        self.decode(model, range(34), choices)  # past the checksums of the first uses
        for _ in range(7):
            for subject, run in zip((resident, model), runs, strict=True):
                seconds, logits = self.decode(subject, range(4), choices)
                run.seconds.extend(seconds), run.logits.extend(logits)  # type: ignore[func-returns-value]
        best = min(runs[1].seconds) / min(runs[0].seconds)
        self.row(case, "resident", runs[0], runs[0], len(runs[0].seconds) // 2)
        self.row(case, "Tensorlift", runs[1], runs[0], len(runs[0].seconds) // 2, f"; {best:.3f} of the best time")
        close(model)


def write_model(folder: Path, config: Any, device: torch.device) -> None:
    """gpt-oss's experts are MXFP4, as published."""
    folder.mkdir(parents=True, exist_ok=True)
    torch.manual_seed(0)
    with torch.device("meta"):
        empty = Auto.from_config(config, dtype=DTYPE)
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


def size_of(folder: Path) -> int:
    return (folder / "model.safetensors").stat().st_size


def close(model: Any) -> None:
    tensorlift.Streamer.of(model).close()


def make_choices(config: Any, tokens: int, skewed: bool) -> torch.Tensor:
    """By token, layer and pick."""
    experts = getattr(config, "num_experts", None) or config.num_local_experts
    shape, generator = (tokens, config.num_hidden_layers, experts), torch.Generator().manual_seed(1)
    ranks = torch.rand(shape, generator=generator).argsort()[torch.arange(tokens) // SHUFFLE_TOKENS]
    weights = (ranks + 1.0) ** -float(skewed)
    return weights.view(-1, experts).multinomial(config.num_experts_per_tok, generator=generator).view(*shape[:2], -1)


@contextlib.contextmanager
def routed_by(model: Any, choices: torch.Tensor | None, step: list[int]) -> Any:
    with contextlib.ExitStack() as hooks:
        routers = [each for each in model.modules() if type(each).__name__.endswith("Router")]
        for layer, router in enumerate(routers) if choices is not None else ():
            own = choices[:, layer, None].contiguous().to(model.device).unbind()  # type: ignore[index]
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


def qwen(bench: Bench) -> None:
    folder, count = bench.folder("qwen3_moe"), 32
    resident, fifth = bench.resident(folder), size_of(folder) // 5
    choices = {name: make_choices(resident.config, 40, name == "skewed").contiguous() for name in ("uniform", "skewed")}
    like = {name: bench.decode(resident, range(count), each) for name, each in choices.items()}
    like["prompt"] = bench.prompt(resident, 4)
    for name, run in like.items():
        bench.row(name, "resident", run, run, len(run.seconds) // 2)
    bench.fits("experts fit", folder, resident, choices["uniform"])
    del resident

    model = bench.stream(folder, fifth)
    bench.warm_up(model)
    bench.row("prompt", "Tensorlift", bench.prompt(model, 4), like["prompt"], 1)
    for name, each in choices.items():
        bench.routed_row(name, model, each, like[name])
    close(model)

    with mock.patch("tensorlift._stream.model.find_tables", return_value=[]):
        model = bench.stream(folder, fifth)
    bench.warm_up(model)
    bench.warm_up(model)
    bench.row("prompt", "whole layers", bench.prompt(model, 4), like["prompt"], 1)
    bench.row("uniform", "whole layers", bench.decode(model, range(5), choices["uniform"]), like["uniform"], 2)
    close(model)

    if bench.on_gpu:
        memory = {bench.device.index or 0: fifth, "cpu": 4 * size_of(folder)}
        model = Auto.from_pretrained(folder, dtype=DTYPE, device_map="auto", max_memory=memory)
        bench.row("uniform", "accelerate", bench.decode(model, range(3), choices["uniform"]), like["uniform"], 1)


def disk(bench: Bench) -> None:
    """The caches have room for a third of the experts. On a GPU that is all RAM."""
    folder, count, skip = bench.folder("qwen3_moe"), 100, 25
    config = transformers.AutoConfig.from_pretrained(folder)
    expert = 3 * config.hidden_size * config.moe_intermediate_size * DTYPE.itemsize
    table, cells = expert * config.num_experts, config.num_hidden_layers * config.num_experts // 3
    embedding = config.vocab_size * config.hidden_size * DTYPE.itemsize * (not bench.options.tiny)
    fixed = size_of(folder) - (config.num_hidden_layers - 1) * table - embedding
    ceiling = harness.read_rate(folder / "model.safetensors", 16, 4 * harness.MIB, direct=True)
    for name in ("uniform", "skewed"):
        budget = {"vram": fixed, "ram": cells * expert} if bench.on_gpu else {"vram": fixed + cells * expert}
        model, choices = bench.stream(folder, io="direct", **budget), make_choices(config, count, name == "skewed")
        streamer = tensorlift.Streamer.of(model)
        bench.decode(model, range(skip), choices)
        before = streamer.stats()
        seconds = sum(bench.decode(model, range(skip, count), choices).seconds)
        after = streamer.stats()
        read = after["bytes_from_storage"] - before["bytes_from_storage"]
        waited = after["waited_seconds"] - before["waited_seconds"]
        ratio = read / expert / lru_misses(choices, cells, skip)
        note = f"{ratio:.2f} times LRU's bytes; {read / waited / ceiling:.0%} of the disk's rate while it waits"
        bench.report.add(f"disk {name}", "Tensorlift", [read / seconds], ceiling=ceiling, note=note)
        close(model)


def gpt_oss(bench: Bench) -> None:
    """16 GiB serve 36 layers. The output layer, one slot and one layer's dequantised experts do not shrink."""
    folder, count = bench.folder("gpt_oss"), 32
    config = transformers.AutoConfig.from_pretrained(folder)
    values = 3 * config.num_local_experts * config.hidden_size * config.intermediate_size
    fixed = (values + config.vocab_size * config.hidden_size) * DTYPE.itemsize + values * 17 // 32
    vram = 2 * fixed if bench.options.tiny else fixed + (16 * GIB - fixed) * config.num_hidden_layers // 36
    choices = {name: make_choices(config, count, name == "skewed") for name in ("uniform", "skewed")}
    for subject, budget in (("resident in BF16", 6 * size_of(folder)), ("resident as stored", size_of(folder) + fixed)):
        model = bench.stream(folder, budget)
        bench.prompt(model, 2)
        like = {name: bench.decode(model, range(count), each) for name, each in choices.items()}
        bench.row("gpt-oss uniform", subject, like["uniform"], like["uniform"], count // 2)
        close(model)
    model = bench.stream(folder, vram)
    bench.warm_up(model)
    for name, each in choices.items():
        bench.routed_row(f"gpt-oss {name}", model, each, like[name])
    close(model)


def dense(bench: Bench) -> None:
    folder = bench.folder("llama")
    bench.fits("dense fits", folder, bench.resident(folder), None)


TRIALS = {"qwen": qwen, "disk": disk, "gpt-oss": gpt_oss, "dense": dense}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--trials", nargs="+", choices=TRIALS, default=list(TRIALS))
    parser.add_argument("--device", default="cuda:0")
    parser.add_argument("--tiny", action="store_true")
    parser.add_argument("--output", type=Path)
    bench = Bench(parser.parse_args())
    transformers.logging.disable_progress_bar()
    for name in bench.options.trials:
        with torch.no_grad():
            TRIALS[name](bench)
        gc.collect()
        torch.cuda.empty_cache()


if __name__ == "__main__":
    main()
