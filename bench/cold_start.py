"""A program's second start with its model out of the page cache: under `tensorlift run`, and without it.

    python bench/cold_start.py FOLDER [--model DIR] [--size 14e9] [--device cuda] [--interpreter cached dropped]

The program imports transformers and calls from_pretrained, and the two are timed apart. Its command line does not name
the model, so `run` knows it only from a first start. With `--interpreter dropped`, the modules and libraries that the
first start used leave the page cache too, unless another process has them mapped. Every start must end with the same
checksums of all weights.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import harness

PROGRAM = """
import json, os, sys, time
import torch
from transformers import AutoConfig, AutoModelForCausalLM, logging
folder, device = os.environ["MODEL"], os.environ["DEVICE"]
AutoModelForCausalLM._model_mapping[type(AutoConfig.from_pretrained(folder))]  # imports the model's own module
logging.disable_progress_bar()
imported = time.monotonic()

model = AutoModelForCausalLM.from_pretrained(folder, device_map=device)
weights = [tensor.reshape(-1).view(torch.uint8) for tensor in model.state_dict().values()]
for tensor in weights:
    tensor[::4096].sum().item() if tensor.is_cpu else torch.cuda.synchronize()  # a mapped page is read when touched
loaded = time.monotonic()

words = [tensor.view(torch.int16) if len(tensor) % 2 == 0 else tensor for tensor in weights]
sums = [[tensor.sum().item(), tensor[::7].sum().item()] for tensor in words]
files = {getattr(module, "__dict__", {}).get("__cached__") for module in list(sys.modules.values())}
files |= {line.split(maxsplit=5)[-1].strip() for line in open("/proc/self/maps")}
files = [file for file in files if isinstance(file, str) and os.path.isfile(file)]
print(json.dumps({"imported": imported, "loaded": loaded, "sums": sums, "files": files}), flush=True)
os._exit(0)
"""


def write_model(folder: Path, size: float) -> None:
    import pretrained  # in a child: libraries that this process had mapped would stay cached

    pretrained.write_llama(folder, size)


def start(under_run: bool, environment: dict[str, str]) -> dict[str, Any]:
    launcher = [str(harness.BUILD / "tensorlift"), "run", "--"] if under_run else []
    began = time.monotonic()
    done = subprocess.run([*launcher, sys.executable, "-c", PROGRAM], env=environment, capture_output=True, text=True)
    if done.returncode:
        raise harness.TrialError(done.stderr)
    result: dict[str, Any] = json.loads(done.stdout)
    return result | {"imports": result["imported"] - began, "from_pretrained": result["loaded"] - result["imported"]}


def drop(files: list[str]) -> None:
    for file in files:
        with open(file, "rb") as opened:
            os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="where the model is written, and kept for the next run")
    parser.add_argument("--model", type=Path, help="a language model's folder, to use in place of a generated one")
    parser.add_argument("--size", type=float, default=14e9, help="bytes of generated weights, at least")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--interpreter", nargs="+", choices=["cached", "dropped"], default=["cached", "dropped"])
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--output", type=Path, help="a file for the results, as JSON")
    options = parser.parse_args()
    model = options.model or options.folder / f"llama-{options.size:g}"
    if not options.model:
        harness.in_child(write_model, model, options.size)
    options.folder.mkdir(parents=True, exist_ok=True)

    report = harness.Report(options.output)
    with tempfile.TemporaryDirectory(dir=options.folder.resolve()) as records:
        environment = os.environ | {"MODEL": str(model), "DEVICE": options.device, "XDG_CACHE_HOME": records}
        first = start(True, environment)
        for interpreter in options.interpreter:
            runs: dict[bool, list[dict[str, Any]]] = {False: [], True: []}
            for under_run in [False, True] * options.repeats:
                harness.drop_cache(model)
                drop(first["files"] if interpreter == "dropped" else [])
                runs[under_run].append(start(under_run, environment))
                assert runs[under_run][-1]["sums"] == first["sums"], "the weights differ"
            note = f"interpreter {interpreter}"
            for phase, target in (("imports", 1.1), ("from_pretrained", 0.2)):
                stock, ours = (
                    report.add(phase, name, [run[phase] for run in runs[under_run]], unit="s", note=note)
                    for under_run, name in ((False, "stock"), (True, "tensorlift run"))
                )
                report.add(phase, "run / stock", [ours / stock], unit="x", note=f"{note}; target: {target} at most")

    largest = max(harness.files_of(model), key=lambda file: file.stat().st_size)
    report.add("ceiling", "disk", [harness.read_rate(largest, 8, 16 * harness.MIB, direct=True)])


if __name__ == "__main__":
    main()
