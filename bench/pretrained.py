"""from_pretrained, end to end, from the page cache: patched against unpatched, with cores limited by affinity.

    python bench/pretrained.py FOLDER [--cases transformers ...] [--cores 2 4 16] [--size 8e9]

The cases are from_pretrained(...).to("cuda") for a Llama and for an SDXL pipeline, and the Llama with a device map.
Each trial is a forked child, which has done its imports and made its GPU context before its clock starts. The engine
starts cold.
"""

import argparse
import json
import os
import statistics
import tempfile
import time
from pathlib import Path

import torch

import checkpoints
import harness

CASES = ["transformers", "diffusers", "device_map"]
_PHASES = ("built", "to", "host", "peak")


def write_llama(folder: Path, size: float) -> checkpoints.Shapes:
    """A model that is shaped like Llama 3 8B with fewer layers, in two shards, with tied embeddings."""
    shapes = checkpoints.llama(size)
    names, half = list(shapes), (len(shapes) + 1) // 2
    shards = {f"model-0000{at + 1}-of-00002.safetensors": names[at * half :][:half] for at in range(2)}
    for file, members in shards.items():
        checkpoints.write(folder / file, {name: shapes[name] for name in members})
    index = {"metadata": {}, "weight_map": {name: file for file, members in shards.items() for name in members}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    config = {"model_type": "llama", "hidden_size": 4096, "intermediate_size": 14336, "num_key_value_heads": 8}
    config |= {"num_attention_heads": 32, "num_hidden_layers": sum("q_proj" in name for name in shapes)}
    config |= {"vocab_size": shapes["model.embed_tokens.weight"][0], "tie_word_embeddings": True, "dtype": "bfloat16"}
    (folder / "config.json").write_text(json.dumps(config))
    return shapes


def settle(model: torch.nn.Module) -> None:
    """Returns once the weights are really in memory: a mapped tensor is not, until each of its pages is touched."""
    for tensor in model.state_dict().values() if next(model.parameters()).is_cpu else ():
        if tensor.is_cpu and tensor.numel():
            values = tensor.as_strided((tensor.numel(),), (1,))
            values[:: 4096 // tensor.element_size()].sum()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


def warm_up(device: str) -> None:
    from transformers import AutoModelForCausalLM, LlamaConfig, logging

    logging.disable_progress_bar()
    config = LlamaConfig(vocab_size=8, hidden_size=64, intermediate_size=8, num_hidden_layers=1)
    with tempfile.TemporaryDirectory() as folder:
        AutoModelForCausalLM.from_config(config).save_pretrained(folder)
        settle(AutoModelForCausalLM.from_pretrained(folder, device_map=device))


def load(case: str, folder: Path, device: str) -> tuple[dict[str, torch.nn.Module], float]:
    """The models, and when from_pretrained returned."""
    if case == "diffusers":
        from diffusers import StableDiffusionXLPipeline

        import sdxl

        pipeline = StableDiffusionXLPipeline.from_pretrained(folder, torch_dtype=torch.float16, **sdxl.ABSENT)
        returned = time.perf_counter()
        parts = pipeline.to(device, silence_dtype_warnings=True).components
        return {name: part for name, part in parts.items() if isinstance(part, torch.nn.Module)}, returned
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(folder, device_map=device if case == "device_map" else None)
    returned = time.perf_counter()
    return {"": model.to(device) if case == "transformers" else model}, returned


def trial(case: str, patched: bool, cores: int, folder: Path, device: str) -> dict[str, float]:
    import tensorlift

    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:cores])
    torch.set_num_threads(cores)
    torch.ones(8).to(device)
    if patched:
        if device == "cpu":
            os.environ["TENSORLIFT_DISABLE_MMAP"] = "1"
        tensorlift.patch()

    memory, began = harness.HostMemory(), time.perf_counter()
    models, returned = load(case, folder, device)
    for model in models.values():
        settle(model)
    ended, added = time.perf_counter(), memory.added()

    peak, size = torch.cuda.max_memory_allocated() if torch.cuda.is_initialized() else 0, 0
    for model in models.values():
        weights = {name: each.detach() for name, each in model.named_parameters()}
        shapes = {name: tuple(each.shape) for name, each in weights.items()}
        checkpoints.check(weights, shapes, torch.float16 if case == "diffusers" else torch.bfloat16)
        size += sum(each.nbytes for each in weights.values())
    moved = tensorlift.stats()["bytes"]
    assert moved > 0.9 * size if patched else moved == 0, (moved, size)
    return dict(
        zip(_PHASES, (returned - began, ended - returned, added, peak), strict=True), rate=size / (ended - began)
    )


def prepare(case: str, root: Path, size: float) -> Path:
    """Writes the model, and loads it once to the CPU, so that no trial times an import."""
    if case == "diffusers":
        import diffusers

        import sdxl

        diffusers.utils.logging.disable_progress_bar()
        sdxl.write(folder := root / f"sdxl-{size:g}", None, size / 6.9e9)
    else:
        write_llama(folder := root / f"llama-{size:g}", size)
    load(case, folder, "cpu")
    harness.warm(folder)
    return folder


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="where the models are written, and kept for the next run")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=CASES)
    parser.add_argument("--cores", nargs="+", type=int, default=[2, 4, 16])
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--size", type=float, default=8e9, help="bytes of weights, roughly")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--output", type=Path, help="a file for the results, as JSON")
    options = parser.parse_args()

    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # else importing transformers starts CUDA, and no child can
    torch.set_num_threads(1)  # OpenMP's threads would not survive a fork
    warm_up("cpu")
    report = harness.Report(options.output)
    pcie = None if options.device == "cpu" else report.add("ceiling", "link", harness.in_child(harness.pcie_rates))
    for case in options.cases:
        folder = prepare(case, options.folder, options.size)
        for cores in options.cores:
            results: dict[bool, list[dict[str, float]]] = {False: [], True: []}
            for patched in [False, True] * options.repeats:
                results[patched].append(harness.in_child(trial, case, patched, cores, folder, options.device))
            rates = {}
            for patched, runs in results.items():
                name = f"{'patched' if patched else 'unpatched'}, {cores} cores"
                built, to, host, peak = (statistics.median(run[key] for run in runs) for key in _PHASES)
                note = f"from_pretrained {built:.3f} s, then {to:.3f} s; RAM {host / 1e9:.2f}, GPU {peak / 1e9:.2f} GB"
                rates[patched] = report.add(case, name, [run["rate"] for run in runs], ceiling=pcie, note=note)
            target = f"target: {3 if case == 'device_map' else 4}"
            report.add(case, f"ratio, {cores} cores", [rates[True] / rates[False]], unit="x", note=target)


if __name__ == "__main__":
    main()
