"""The KV store with Llama 8B's layout: 32K tokens, 4 GiB, in 32 KiB segments of a paged cache, and 32 MiB chunks.

    python bench/kv.py FOLDER [CASE...] [--device cuda:0] [--peers NAME...] [--repeats 3] [--json FILE]
                       [--layout paged|mla|views]

    put      to the disk and synced, beside raw direct writes; and how many more tokens fit than uncompressed
    cold     gets from the disk, beside raw direct reads
    cached   gets from the page cache, beside PCIe bandwidth
    ram      gets from the pinned tier, beside PCIe bandwidth
    first    the time to the first token of a cached prompt, beside recomputing it
    decode   decoding while puts run, beside decoding alone
    volume   gets and lookups on the simulated 2 ms volume, to the CPU; it runs only when named

Rates count tensor bytes, of normal BF16 values. Peers run only in the paged layout. For 4 cores, use `taskset -c 0-3`.

FOLDER must be on the disk to be measured, and nothing is left there. Every byte of every get is checked. A peer that is
too slow for --peer-seconds moves fewer tokens, and its rows say so. "ucm" needs `pip install 'uc-manager[cu130]'`, and
"lmcache" `pip install lmcache==0.5.3`, the last release whose kernels load in PyTorch 2.11. For a quick check:
--device cpu --tokens 1024 --layers 2 --peers safetensors.
"""

import argparse
import collections
import mmap
import os
import shutil
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import harness
import kv_stores

TRANSFERS = ("put", "cold", "cached", "ram")
CASES = (*TRANSFERS, "first", "decode")
Rates = dict[str, list[float]]


def empty_folder(folder: Path) -> Path:
    """Commits the removal too, so that the next trial does not pay for it."""
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    os.sync()
    return folder


def transfers(
    kind: Any, options: argparse.Namespace, tokens: int, folder: Path, repeats: int, bare: bool
) -> tuple[Rates, str]:
    """One store's rates in each case. A disk's rate drifts, so with `bare` its ceilings take turns with the store."""
    paged = kv_stores.Paged(tokens, options.layers, options.device, options.layout)
    size, entries, plain = paged.state.nbytes, folder / "entries", folder / "plain"
    rates: Rates = collections.defaultdict(list)

    def put() -> float:
        store, began = kind(empty_folder(entries), paged, "put"), time.perf_counter()
        store.put()
        os.sync()
        return size / (time.perf_counter() - began)

    for number in range(repeats if "put" in options.cases else 1):
        if bare and "put" in options.cases:
            rates["direct writes"].append(
                harness.write_rate(plain, size // 2, *[(4, 16 << 20), (16, 4 << 20)][number % 2])
            )
        rates["put"].append(put())
    note = f"; {size / sum(map(os.path.getsize, harness.files_of(entries))):.3f} times the tokens fit" if bare else ""
    for case in ("cold", "cached", "ram"):
        if case not in options.cases or (case == "ram" and not kind.has_ram):
            continue
        store = kind(entries, paged, case)
        if case != "cold":
            harness.warm(entries)
            paged.timed_get(store.get)  # pins buffers, and fills the RAM tier
        if case == "ram":
            harness.drop_cache(entries)  # so that a block from anywhere else would show
        for number in range(repeats if case == "cold" else 2 * repeats + 1):
            if case == "cold":
                harness.drop_cache(entries)
                rates["direct reads"] += [read_rate(entries, *[(16, 4), (4, 16)][number % 2])] if bare else []
            rates[case].append(paged.timed_get(store.get))
        if bare and case == "ram" and store.store.stats()["ram_hits"] != len(rates[case]) * len(paged.keys):
            raise AssertionError("not every block came from RAM")
    return rates, kind.note + note


def read_rate(folder: Path, threads: int, mib: int) -> float:
    """Raw direct `pread`s of a store's own files, which the threads interleave."""
    handles = [os.open(file, os.O_RDONLY | os.O_DIRECT) for file in harness.files_of(folder)]
    reads = iter([(handle, offset) for handle in handles for offset in range(0, os.fstat(handle).st_size, mib << 20)])

    def read(buffer: mmap.mmap) -> int:
        return sum(os.preadv(handle, [buffer], offset) for handle, offset in reads)

    buffers, began = harness.buffers(threads, mib << 20), time.perf_counter()
    with ThreadPoolExecutor(threads) as pool:
        rate = sum(pool.map(read, buffers)) / (time.perf_counter() - began)
    for handle in handles:
        os.close(handle)
    return rate


class Bench:
    def __init__(self, options: argparse.Namespace, folder: Path) -> None:
        self.options, self.folder = options, folder
        self.report = harness.Report(options.json)
        self.ceilings: dict[str, float] = {}

    def attempt(self, name: str, function: Callable[..., Any], *arguments: Any, limit: float = 300) -> Any:
        """In a fresh process. None, and a line that says why, if it fails."""
        try:
            return harness.in_child(function, *arguments, limit=limit)
        except harness.TrialError as error:
            print(f"{name} failed: {str(error).strip()}", flush=True)
            return None

    def transfers(self) -> None:
        options = self.options
        if options.device != "cpu" and {"cached", "ram"} & set(options.cases):
            pcie = self.report.add("link", "pinned to GPU", harness.in_child(harness.pcie_rates))
            self.ceilings = {"cached": pcie, "ram": pcie}
        self.store("tensorlift", kv_stores.Tensorlift, options.tokens, options.repeats)
        for name in options.peers if options.layout == "paged" else ():
            if tokens := self.affordable_tokens(name, kv_stores.PEERS[name]):
                self.store(name, kv_stores.PEERS[name], tokens, options.peer_repeats)

    def affordable_tokens(self, name: str, kind: Any) -> int:
        """The tokens that a peer moves in its time, by a trial with a sixteenth of them. 0 if that fails."""
        options, chunk = self.options, kv_stores.CHUNK_TOKENS
        few = max(options.tokens // 16 // chunk, 1) * chunk
        outcome = self.attempt(name, transfers, kind, options, few, self.folder, options.peer_repeats, False, limit=60)
        if not outcome:
            return 0
        token_bytes = options.layers * kv_stores.LAYER_TOKEN_BYTES
        token_seconds = sum(token_bytes / rate for rates in outcome[0].values() for rate in rates)
        return min(max(int(options.peer_seconds / token_seconds) // chunk * chunk, few), options.tokens)

    def store(self, name: str, kind: Any, tokens: int, repeats: int) -> None:
        bare = kind is kv_stores.Tensorlift
        rates, note = self.attempt(name, transfers, kind, self.options, tokens, self.folder, repeats, bare) or ({}, "")
        note += f"; only {tokens:,} tokens" if tokens < self.options.tokens else ""
        for case, ceiling in (("put", "direct writes"), ("cold", "direct reads")):
            if rates.get(ceiling):
                self.ceilings[case] = self.report.add(case, ceiling, rates[ceiling])
        for case in self.options.cases:
            if rates.get(case):
                self.report.add(case, name, rates[case], ceiling=self.ceilings.get(case), note=note)

    def model(self) -> list[dict[str, Any]]:
        """Like `volume`, it runs in a child process, and so hands the report's rows back."""
        import kv_model

        options, add = self.options, self.report.add
        model = kv_model.llama(options.layers, options.device)
        if "first" in options.cases:
            found = kv_model.first_token(model, self.folder / "prefix", options.tokens, options.repeats)
            add("first", "opening the cache", [found["opening"]], unit="ms", note="hashes every weight")
            add("first", "hashing the model", found["hashing"], unit="ms", note="a part of every call")
            recomputed = add("first", "recomputed", found["recomputed"], unit="ms")
            sooner = recomputed / statistics.median(found["cached"])
            add("first", "tensorlift", found["cached"], unit="ms", note=f"{sooner:.1f} times sooner; {found['note']}")
        if "decode" in options.cases:
            paged = kv_stores.Paged(options.tokens // 2, options.layers, options.device)
            folder = self.folder / "decode"
            for batch, context in ((1, options.tokens // 32), (32, options.tokens // 8)):  # bound by the CPU; the GPU
                repeats = options.repeats * (3 if batch == 1 else 1)  # the CPU's speed varies far more than 5%
                found, case = (
                    kv_model.decoding(model, folder, paged, batch, context, repeats),
                    f"decode {batch}x{context}",
                )
                alone = add(case, "alone", found["alone"], unit="t/s")
                note = f"the puts ran at {statistics.median(found['put rate']) / 1e9:.2f} GB/s"
                add(case, "beside puts", found["beside puts"], ceiling=alone, unit="t/s", note=note)
                add(case, "beside bare writes", found["beside bare writes"], ceiling=alone, unit="t/s")
        return self.report.rows

    def volume(self) -> list[dict[str, Any]]:
        options, entries = self.options, empty_folder(self.folder / "entries")
        paged = kv_stores.Paged(options.tokens, options.layers, "cpu")
        kv_stores.Tensorlift(entries, paged, "put").put()
        with harness.volume(entries) as point:
            lookups, rates = [], []
            for _ in range(options.repeats):
                store, began = kv_stores.Tensorlift(point, paged, "cold"), time.perf_counter()
                if store.store.longest_prefix(paged.keys) != len(paged.keys):
                    raise AssertionError("the lookup missed a key")
                lookups.append(1e3 * (time.perf_counter() - began))
                rates.append(paged.timed_get(store.get))
                store.store.close()
        self.report.add("volume", "get", rates, ceiling=1e9, note="of the volume's 1 GB/s")
        self.report.add("volume", "longest prefix", lookups, unit="ms", note=f"{len(paged.keys)} keys, in a new store")
        return self.report.rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("cases", nargs="*", default=CASES, metavar="CASE")
    parser.add_argument("--device", default="cuda:0")
    parser.add_argument("--tokens", type=int, default=32768)
    parser.add_argument("--layers", type=int, default=32)
    parser.add_argument("--layout", choices=kv_stores.LAYOUTS, default="paged")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--peers", nargs="*", choices=kv_stores.PEERS, default=list(kv_stores.PEERS))
    parser.add_argument("--peer-repeats", type=int, default=1)
    parser.add_argument("--peer-seconds", type=float, default=20, help="for all of one peer's timed transfers")
    parser.add_argument("--json", type=Path)
    options = parser.parse_args()
    if unknown := set(options.cases) - {*CASES, "volume"}:
        parser.error(f"there is no case {unknown.pop()}")
    options.folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        bench = Bench(options, Path(folder))
        if set(TRANSFERS) & set(options.cases):
            bench.transfers()
        for name, cases in (("model", {"first", "decode"}), ("volume", {"volume"})):
            if cases & set(options.cases):
                bench.report.rows = bench.attempt(name, getattr(bench, name)) or bench.report.rows


if __name__ == "__main__":
    main()
