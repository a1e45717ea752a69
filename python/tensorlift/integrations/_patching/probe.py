"""Decides whether a patch works with a release that Tensorlift was not tested with, by trying it."""

import contextlib
import contextvars
import threading
from collections.abc import Iterator
from typing import NamedTuple

from ... import _native
from ..._internal import engine as _engine
from .host import Host

# These releases need no self-test. Any other is served once it has passed one.
TESTED = {
    "module_to": ((2, 11), (2, 16)),  # of PyTorch: a self-test that reads no file has a row of its own
    "safetensors": ((0, 4), (0, 8)),
    "transformers": ((5, 0), (5, 27)),
    "diffusers": ((0, 35), (0, 44)),
    "vllm": ((0, 32), (0, 32)),
    "torch_load": ((2, 16), (2, 16)),  # of PyTorch
}


class _Trial(NamedTuple):
    patched: str | None  # the one host whose loads are served


_trial: contextvars.ContextVar[_Trial | None] = contextvars.ContextVar("trial", default=None)


def in_self_test() -> bool:
    return _trial.get() is not None


class Probe:
    """One feature's self-test: a function of `self_tests`, and its arguments after the folder."""

    def __init__(self, host: Host, feature: str, test: str, *arguments: str) -> None:
        self._host, self._feature, self._test, self._arguments = host, feature, test, arguments
        self._started = threading.Lock()
        self._passed = _is_tested(host, test) if test in TESTED else all(map(_is_tested, (host, Host("safetensors"))))
        self.failure: str | None = None

    def passes(self) -> bool:
        """The first call runs the test. Other threads get False meanwhile: the test may be waiting for them."""
        if trial := _trial.get():
            return trial.patched == self._host.name
        if not self._passed and self._started.acquire(blocking=False):
            try:
                cause = contextvars.Context().run(self._run)
            except Exception as error:
                cause = f"its self-test raised {error!r:.300}"
            except BaseException:
                self._started.release()
                raise
            self._passed = cause is None
            if cause:
                self.failure = f"{self._feature} of {self._host.name} failed its self-test"
                self._host.report_off(self._feature, cause)
        return self._passed

    def _run(self) -> str | None:
        """Why the feature must be off, if it must."""
        import pathlib
        import tempfile

        from . import self_tests

        _engine.override.set(engine := _native.Engine())
        _trial.set(_Trial(None))
        with tempfile.TemporaryDirectory(prefix="tensorlift-") as folder, _unlogged(self._host.name):
            for name, load in getattr(self_tests, self._test)(pathlib.Path(folder), *self._arguments).items():
                _trial.set(_Trial(None))
                expected, before = load(), engine.stats()["bytes"]
                _trial.set(_Trial(self._host.name))
                if load() != expected:
                    return f"its self-test gave another result with Tensorlift ({name})"
                if engine.stats()["bytes"] == before:
                    return f"its self-test did not read through Tensorlift ({name})"
        return None


def _is_tested(host: Host, test: str | None = None) -> bool:
    oldest, newest = TESTED[test or host.name]
    return oldest <= host.version <= newest


@contextlib.contextmanager
def _unlogged(host: str) -> Iterator[None]:
    """Drops what this thread logs through the host, and keeps what other threads do."""
    import logging

    def is_the_programs(record: object) -> bool:
        return not in_self_test()

    loggers = [
        logger
        for name, logger in logging.root.manager.loggerDict.copy().items()
        if name.partition(".")[0] in (host, "accelerate", "tensorlift") and isinstance(logger, logging.Logger)
    ]
    for logger in loggers:
        logger.addFilter(is_the_programs)
    try:
        yield
    finally:
        for logger in loggers:
            logger.removeFilter(is_the_programs)
