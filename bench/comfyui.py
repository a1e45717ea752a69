"""ComfyUI with and without Tensorlift: its own nodes, called from a script, each trial in a fresh process.

    python bench/comfyui.py FOLDER --comfyui CHECKOUT [--gguf-pack CHECKOUT] [--cases same fp8 gguf volume]

same    The stock loader's output against the streaming loader's, for bf16 and scaled FP8, with and without LoRAs.
fp8     Wan 2.2: umT5, two experts as scaled FP8 with two LoRAs each, and two prompts. The workflow is unchanged.
gguf    The same with Q4_K experts, against ComfyUI-GGUF.
volume  The stock checkpoint loader, until each of SDXL's weights has been used on the device, from a volume with 2 ms
        round trips, 200 MB/s a stream and 1,000 MB/s in all.

Another process holds all but --vram of the GPU, which must also take the trial's CUDA context. Local files are in the
page cache. Peak RAM is the process's largest resident size: pinned memory and the cached pages that it has mapped
count, and cached pages that it has only read do not.
"""

import argparse
import contextlib
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch

import checkpoints
import comfyui_models as models
import harness

CASES = ["same", "fp8", "gguf", "volume"]
BALLAST = """
import sys, torch
ballast = torch.empty(max(0, torch.cuda.mem_get_info()[0] - int(sys.argv[1])), dtype=torch.uint8, device="cuda")
print(flush=True)
sys.stdin.read()
"""


def tables(case: str, options: argparse.Namespace) -> dict[str, models.Table]:
    names, layers = (["small"], min(4, options.layers)) if case == "same" else (["high", "low"], options.layers)
    kinds = {"fp8.safetensors": "F8_E4M3"} if case != "gguf" else {"q4.gguf": "Q4_K"}
    kinds |= {"bf16.safetensors": "BF16"} if case == "same" else {}
    found = {"text_encoders/umt5.safetensors": models.umt5()} if options.encoder and case != "same" else {}
    for name in names:
        found |= {f"loras/{name}-{at}.safetensors": models.lora(layers, options.width, options.rank) for at in (0, 1)}
        for suffix, kind in kinds.items():
            found[f"diffusion_models/{name}-{suffix}"] = models.wan(kind, layers, options.width)
    return found


def prepare(case: str, options: argparse.Namespace) -> list[Path]:
    """Writes the files that are not there yet, and has them all in the page cache."""
    folder = options.folder / "models"
    if case == "volume":
        import sdxl

        paths = [checkpoints.write(folder / "checkpoints/sdxl.safetensors", sdxl.single_file_shapes(1), torch.float16)]
    else:
        wanted = tables(case, options)
        paths = [folder / name for name in wanted]
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(models.write, paths, wanted.values()))
    for path in paths:
        harness.warm(path)
    return paths


@contextlib.contextmanager
def small_gpu(options: argparse.Namespace) -> Iterator[None]:
    if options.cpu:
        yield
        return
    line = [sys.executable, "-c", BALLAST, str(int(options.vram * 2**30))]
    with subprocess.Popen(line, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        if not holder.stdout or not holder.stdout.readline():
            sys.exit("cannot take the GPU's memory")
        yield


def trial(case: str, tensorlift: bool, options: argparse.Namespace) -> Any:
    variables = {"TENSORLIFT_COMFYUI_STREAM": "on" if case in ("fp8", "gguf") else "auto"}
    flags = options.flags.split() + ["--cpu"] * options.cpu
    if case == "same":  # leaves less than either model needs, so that it does stream
        flags += ["--reserve-vram", str(options.vram - 4)]
    with contextlib.ExitStack() as stack:
        job = {name: getattr(options, name) for name in ("folder", "comfyui", "gguf_pack", "video", "steps", "encoder")}
        job |= {"case": case, "tensorlift": tensorlift, "flags": flags}
        job["result"] = Path(stack.enter_context(tempfile.TemporaryDirectory()), "result")
        if case == "volume":
            job["volume"] = stack.enter_context(harness.volume(options.folder / "models/checkpoints"))
        line = [sys.executable, Path(__file__).with_name("comfyui_trial.py"), json.dumps(job, default=str)]
        log = options.logs / f"comfyui-{case}-{'tensorlift' if tensorlift else 'stock'}.log"
        with log.open("w") as out, contextlib.suppress(subprocess.TimeoutExpired):
            subprocess.run(line, env=os.environ | variables, stdout=out, stderr=out, timeout=options.limit)
        if not job["result"].exists():
            raise harness.TrialError(f"{log} ends without a result:\n{log.read_text()[-2500:]}")
        return torch.load(job["result"])


def distance(ours: torch.Tensor, theirs: torch.Tensor) -> float:
    """Relative, and not a number unless both are finite."""
    return float((ours.double() - theirs.double()).norm() / theirs.double().norm())


def compare_outputs(report: harness.Report, options: argparse.Namespace) -> None:
    result = trial("same", True, options)
    outputs = result["outputs"]
    for kind in ("bf16", "fp8"):
        stock, ours = outputs[kind, False, 0], outputs[kind, True, 0]
        note = f"{'bit-identical' if torch.equal(ours, stock) else 'DIFFERENT'}; {result['facts']}"
        report.add("same", kind, [100 * distance(ours, stock)], unit="%", note=note)
        patched = outputs[kind, False, 2]
        note = f"the LoRAs themselves change it by {distance(stock, patched):.1%}"
        report.add("same", f"{kind}, two LoRAs", [100 * distance(outputs[kind, True, 2], patched)], unit="%", note=note)


def compare_speed(case: str, report: harness.Report, options: argparse.Namespace) -> None:
    sides = []
    for name in ("tensorlift", "ComfyUI-GGUF" if case == "gguf" else "stock"):
        try:
            runs = [trial(case, name == "tensorlift", options) for _ in range(options.repeats)]
        except harness.TrialError as error:
            print(f"{case}: {name} failed: {error}", flush=True)
            continue
        note = " + ".join(f"{seconds:.1f}" for seconds in runs[0]["seconds"]) + f"; {runs[0]['facts']}"
        seconds = report.add(case, name, [sum(run["seconds"]) for run in runs], unit="s", note=note)
        ram = report.add(case, f"{name}, RAM", [run["ram"] / 1e9 for run in runs], unit="GB")
        sides.append((seconds, ram, runs[0]["outputs"]))
    if len(sides) == 2:
        (seconds, ram, ours), (their_seconds, their_ram, theirs) = sides
        report.add(
            case, "speed-up", [their_seconds / seconds], unit="x", note=f"target: {5 if case == 'volume' else 1}"
        )
        if case != "volume":
            report.add(case, "share of their RAM", [ram / their_ram], unit="x", note="target: 0.5")
        report.add(
            case, "outputs differ by", [100 * distance(*pair) for pair in zip(ours, theirs, strict=True)], unit="%"
        )


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="where the models are written, and kept for the next run: 65 GB")
    parser.add_argument("--comfyui", type=Path, default=os.environ.get("COMFYUI_DIR"), help="or COMFYUI_DIR")
    parser.add_argument("--gguf-pack", type=Path, help="ComfyUI-GGUF, if it is not in the checkout's custom_nodes")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=CASES)
    parser.add_argument("--flags", default="", help="ComfyUI's own, for both sides")
    parser.add_argument("--vram", type=float, default=12, help="in GiB")
    parser.add_argument("--video", type=int, nargs=3, default=[832, 480, 17], metavar=("WIDTH", "HEIGHT", "FRAMES"))
    parser.add_argument("--steps", type=int, default=4, help="half for each expert, without guidance")
    parser.add_argument("--layers", type=int, default=40)
    parser.add_argument("--width", type=int, default=5120)
    parser.add_argument("--rank", type=int, default=32, help="of each LoRA")
    parser.add_argument("--no-encoder", dest="encoder", action="store_false", help="use random prompts, not umT5")
    parser.add_argument("--cpu", action="store_true")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--limit", type=float, default=600, help="seconds for one trial")
    parser.add_argument("--write-only", action="store_true", help="only write the models")
    parser.add_argument("--delete", action="store_true", help="delete each case's diffusion models after it")
    parser.add_argument("--output", type=Path, help="a file for the results, as JSON; the logs go beside it")
    options = parser.parse_args()
    if options.comfyui is None:
        parser.error("name a checkout of ComfyUI with --comfyui")
    options.gguf_pack = options.gguf_pack or options.comfyui / "custom_nodes/ComfyUI-GGUF"
    options.logs = options.output.parent if options.output else options.folder
    return options


def main() -> None:
    options = parse()
    report = harness.Report(options.output)
    if options.write_only:
        for case in options.cases:
            prepare(case, options)
        return
    with small_gpu(options):
        for case in options.cases:
            paths = prepare(case, options)
            try:
                compare_outputs(report, options) if case == "same" else compare_speed(case, report, options)
            except harness.TrialError as error:
                print(f"{case} failed: {error}", flush=True)
            for path in paths:
                if options.delete and path.parent.name in ("diffusion_models", "checkpoints"):
                    path.unlink()


if __name__ == "__main__":
    main()
