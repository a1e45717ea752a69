"""Loads over HTTP, S3 and hf:// from a server limited for each connection and in all, beside Run:ai Model Streamer.

    python bench/remote.py FOLDER [--device cpu] [--size 4e9] [--repeats 5] [--link MS,STREAM_MB,LINK_MB]...

The server is this script's own, on loopback. It checks no signature, so that the CPU cores are left to the clients.
"""

import argparse
import base64
import contextlib
import functools
import hashlib
import http.client
import multiprocessing
import os
import re
import tempfile
import threading
import time
import zlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

import checkpoints
import harness
import loaders

SLICE, COMMIT = 256 << 10, "1" * 40
PEER = next(candidates[0] for candidates in loaders.PEERS if candidates[0].package == "runai-model-streamer")
PEER_SETTINGS = [
    {},
    *(
        {"RUNAI_STREAMER_CONCURRENCY": str(clients), "RUNAI_STREAMER_CHUNK_BYTESIZE": str(mib << 20)}
        for clients, mib in ((1, 8), (2, 5), (2, 8), (4, 16), (8, 32), (16, 8))
    ),
]


@dataclass
class Link:
    first_byte_ms: float
    stream_mb: float
    link_mb: float

    def __str__(self) -> str:
        return f"{self.first_byte_ms:g}ms {self.stream_mb:g}/{self.link_mb:g}"


class RateLimiter:
    """It makes up for delays of up to 5 ms, since sleeps overshoot."""

    def __init__(self, rate: float) -> None:
        self._rate, self._free_at, self._lock = rate, 0.0, threading.Lock()

    def reserve(self, size: int) -> float:
        """Returns when those bytes will have passed."""
        with self._lock:
            self._free_at = max(self._free_at, time.monotonic() - 0.005) + size / self._rate
            return self._free_at


@functools.cache
def checksums_of(path: Path) -> dict[str, bytes]:
    sha256, crc32 = hashlib.sha256(), 0
    with path.open("rb") as file:
        while block := file.read(SLICE):
            sha256.update(block)
            crc32 = zlib.crc32(block, crc32)
    return {"sha256": sha256.digest(), "crc32": crc32.to_bytes(4, "big")}


def make_server(path: Path, link: Link) -> ThreadingHTTPServer:
    """Answers every request with `path`, or a range of it. A bucket that is named for a checksum publishes that."""
    size, total, checksums = path.stat().st_size, RateLimiter(link.link_mb * 1e6), checksums_of(path)

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"
        disable_nagle_algorithm = True

        def log_message(self, *_: Any) -> None:
            pass

        def handle(self) -> None:
            with contextlib.suppress(OSError):
                super().handle()

        def send_head(self) -> tuple[int, int]:
            asked = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
            first, end = (int(asked[1]), min(int(asked[2]) + 1, size)) if asked else (0, size)
            time.sleep(link.first_byte_ms / 1000)
            self.send_response(206 if asked else 200)
            self.send_header("ETag", '"1"')
            self.send_header("Content-Length", str(end - first))
            if asked:
                self.send_header("Content-Range", f"bytes {first}-{end - 1}/{size}")
            elif (kind := self.path.split("/")[1]) in checksums:
                self.send_header(f"x-amz-checksum-{kind}", base64.b64encode(checksums[kind]).decode())
            self.end_headers()
            return first, end

        do_HEAD = send_head

        def answer_as_hub(self) -> None:
            """A listing finds no folder, and a file is a redirect that carries its hash."""
            time.sleep(link.first_byte_ms / 1000)
            self.send_response(302 if "/resolve/" in self.path else 404)
            self.send_header("Location", f"/store/{path.name}")
            self.send_header("X-Linked-Etag", f'"{checksums["sha256"].hex()}"')
            self.send_header("X-Repo-Commit", COMMIT)
            self.send_header("Content-Length", "0")
            self.end_headers()

        def do_GET(self) -> None:
            if COMMIT in self.path:
                self.answer_as_hub()
                return
            first, end = self.send_head()
            stream = RateLimiter(link.stream_mb * 1e6)
            with path.open("rb") as file:
                while first < end:
                    count = min(SLICE, end - first)
                    time.sleep(max(0, max(stream.reserve(count), total.reserve(count)) - time.monotonic()))
                    first += os.sendfile(self.connection.fileno(), file.fileno(), first, count)

    class Server(ThreadingHTTPServer):
        request_queue_size = 1024

    return Server(("127.0.0.1", 0), Handler)


@contextlib.contextmanager
def serving(path: Path, link: Link) -> Iterator[int]:
    with make_server(path, link) as server:
        process = multiprocessing.get_context("fork").Process(target=server.serve_forever)
        process.start()
        try:
            yield server.server_port
        finally:
            process.kill()
            process.join()


def link_rate(port: int, size: int, streams: int) -> float:
    """The bandwidth of raw clients that split the file among them and discard its bytes."""

    def fetch(number: int) -> int:
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
            asked = f"bytes={size * number // streams}-{size * (number + 1) // streams - 1}"
            connection.request("GET", "/", headers={"Range": asked})
            reply, buffer = connection.getresponse(), bytearray(SLICE)
            return sum(iter(lambda: reply.readinto(buffer), 0))

    began = time.perf_counter()
    with ThreadPoolExecutor(streams) as pool:
        received = sum(pool.map(fetch, range(streams)))
    return received / (time.perf_counter() - began)


def measure_hub(link: Link, port: int, path: Path, options: argparse.Namespace, report: harness.Report) -> None:
    """A first load that fills the hub's cache, against one that keeps nothing."""
    url, shapes = f"hf://org/repo@{COMMIT}/{path.name}", checkpoints.llama(options.size)
    plain, filling, kept = [], [], 0
    for _ in range(options.repeats):
        with tempfile.TemporaryDirectory(dir=options.folder) as home:
            os.environ.update(HF_ENDPOINT=f"http://127.0.0.1:{port}", HF_HOME=home)
            plain += loaders.trial(loaders.tensorlift(cache=""), url, shapes, options.device).rates
            filling += loaders.trial(loaders.tensorlift(), url, shapes, options.device).rates
            kept += any(Path(home).glob("hub/*/snapshots/*/*"))
    ceiling = report.add(str(link), "hub, no cache", plain)
    report.add(str(link), "hub, into its cache", filling, ceiling=ceiling, note=f"whole in {kept} of {options.repeats}")


def measure(link: Link, port: int, path: Path, options: argparse.Namespace, report: harness.Report) -> None:
    def rate(loader: loaders.Loader, url: str) -> float:
        return loaders.trial(loader, url, checkpoints.llama(options.size), options.device).rates[0]

    os.environ["AWS_ENDPOINT_URL"] = f"http://127.0.0.1:{port}"
    urls = {"HTTP": f"http://127.0.0.1:{port}/{path.name}", "S3": f"s3://bucket/{path.name}"}
    urls |= {f"S3, checked by {kind}": f"s3://{kind}/{path.name}" for kind in checksums_of(path)}
    streams = round(2 * link.link_mb / link.stream_mb)
    ceiling = report.add(str(link), "link", [link_rate(port, path.stat().st_size, streams) for _ in range(3)])
    for name, url in urls.items():
        rates = [rate(loaders.tensorlift(), url) for _ in range(options.repeats)]
        report.add(str(link), f"tensorlift, {name}", rates, ceiling=ceiling)

    tried = []
    for settings in PEER_SETTINGS if options.peer_repeats else []:
        peer = replace(PEER, env=settings)
        try:
            tried.append((rate(peer, urls["S3"]), peer))
        except harness.TrialError as error:
            print(f"{link}: {peer.package} {settings} failed: {str(error).strip().splitlines()[-1]}")
    if tried:
        first, best = max(tried, key=lambda pair: pair[0])
        rates = [first] + [rate(best, urls["S3"]) for _ in range(options.peer_repeats - 1)]
        report.add(str(link), f"{best.package}, S3", rates, ceiling=ceiling, note=str(best))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--size", type=float, default=4e9)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--peer-repeats", type=int, default=3)
    parser.add_argument("--link", action="append", type=lambda text: Link(*map(float, text.split(","))))
    parser.add_argument("--only-hub", action="store_true")
    parser.add_argument("--json", type=Path)
    options = parser.parse_args()

    for name in [name for name in os.environ if name.startswith(("AWS_", "HF_")) or name.lower().endswith("_proxy")]:
        del os.environ[name]
    os.environ.update(AWS_EC2_METADATA_DISABLED="true", AWS_REGION="us-east-1", AWS_ACCESS_KEY_ID="bench")
    os.environ.update(AWS_SECRET_ACCESS_KEY="bench", RUNAI_STREAMER_S3_USE_VIRTUAL_ADDRESSING="0")
    os.environ.update(AWS_CONFIG_FILE=os.devnull, AWS_SHARED_CREDENTIALS_FILE=os.devnull)

    path = checkpoints.write(options.folder / "llama.safetensors", checkpoints.llama(options.size))
    harness.warm(path)
    report = harness.Report(options.json)
    for link in options.link or [Link(20, 50, 500), Link(20, 10, 300), Link(20, 100, 1000)]:
        with serving(path, link) as port:
            if not options.only_hub:
                measure(link, port, path, options, report)
            measure_hub(link, port, path, options, report)


if __name__ == "__main__":
    main()
