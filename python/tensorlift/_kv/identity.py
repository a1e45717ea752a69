"""What the servers' connectors share in naming a model: where its files are, their hash, and its settings as text."""

import json
import os
import time
from pathlib import Path
from typing import Any

from .fingerprints import change_times, fingerprint_files
from .keys import digest


def as_text(facts: dict[str, Any]) -> str:
    """The same in every process, and wherever the model lies."""
    return json.dumps(_canonical(facts), default=repr)


def _canonical(value: Any) -> Any:
    if isinstance(value, dict):
        return {str(key): _canonical(value[key]) for key in sorted(value, key=str) if key != "_name_or_path"}
    if isinstance(value, list | tuple):
        return [_canonical(item) for item in value]
    return sorted(map(repr, value)) if isinstance(value, set | frozenset) else value


def hub_snapshot(repository: str, revision: str | None, cache: str | None) -> str:
    """The folder that the server has just downloaded."""
    import huggingface_hub

    return huggingface_hub.snapshot_download(
        repository, revision=revision, cache_dir=cache, local_files_only=True, ignore_patterns="*"
    )


def fingerprint_once(source: str, cache: Path | None = None, local_copies: bool = False) -> bytes:
    """`fingerprint_files` under a lock, so that only one rank reads."""
    import filelock

    cache = cache or fingerprint_cache()
    try:
        cache.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(cache / f"{digest(source).hex()}.lock").acquire()
    except OSError:
        return fingerprint_files(source, None, local_copies)
    with lock:
        return fingerprint_files(source, cache, local_copies)


def fingerprint_cache() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "tensorlift-fingerprints")


def changed_since(started_ns: int, source: str) -> bool:
    """If so, the files that are there now may not be those that the server loaded."""
    return any(started_ns < changed <= time.time_ns() for changed in change_times(source))
