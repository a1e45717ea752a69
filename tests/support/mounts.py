"""FUSE file systems for the length of a test."""

import contextlib
import os
import subprocess
from pathlib import Path

import pytest
from support.command import wait_for


@contextlib.contextmanager
def mounted(line, point):
    with mounted_process(line, point):
        yield point


@contextlib.contextmanager
def mounted_process(line, point):
    point.mkdir()
    environment = os.environ | {"LSAN_OPTIONS": "detect_leaks=0"}  # libfuse leaks when it is stopped
    with subprocess.Popen(list(map(str, line)), env=environment, stderr=subprocess.PIPE, text=True) as process:
        wait_for(lambda: process.poll() is not None or f" {point} " in Path("/proc/self/mounts").read_text())
        if process.poll() is not None:
            pytest.skip(f"cannot mount a FUSE file system: {process.stderr.read().strip()}")
        try:
            yield process
        finally:
            process.terminate()
