"""in_python.py FOLDER ADDRESS DEVICE|exit: the soak's Python process, or one that exits with threads at work."""

import collections
import ctypes
import gc
import json
import math
import os
import random
import signal
import sys
import threading
import time
import warnings

from activities import WithNumPy, fail

THREADS = 6


def repeat(activities, deadline, done):
    try:
        while time.monotonic() < deadline:
            activity = random.choice(activities)
            activity()
            done.append(activity.__name__)
    except BaseException:
        fail()


def repeat_with_ctrl_c(activities, deadline, done):
    """The timer's signal has Ctrl-C's handler, and comes at any point of an activity."""
    while time.monotonic() < deadline:
        try:
            try:
                signal.setitimer(signal.ITIMER_REAL, 1e-4 + random.expovariate(20))
                random.choice(activities)()
            finally:
                signal.setitimer(signal.ITIMER_REAL, 0)
        except KeyboardInterrupt:
            done.append("ctrl_c")


def fail_unless_ctrl_c(unraisable):
    """Python drops one that comes in a finalizer."""
    if unraisable.exc_type is not KeyboardInterrupt:
        try:
            raise unraisable.exc_value
        except BaseException:
            fail()


def heap_in_use():
    class Counts(ctypes.Structure):
        _fields_ = (("before", ctypes.c_size_t * 4), ("mapped", ctypes.c_size_t), ("between", ctypes.c_size_t * 2),
                    ("used", ctypes.c_size_t), ("after", ctypes.c_size_t * 2))  # fmt: skip

    libc = ctypes.CDLL(None)
    libc.mallinfo2.restype = Counts
    gc.collect()
    libc.malloc_trim(0)
    counts = libc.mallinfo2()
    return counts.mapped + counts.used


def stay(folder, address, device):
    from torch_activities import WithTorch

    work = WithTorch(folder, address, device)
    everything = [*work.all, work.stream_shared]
    if device != "cpu":
        everything += [work.compute] * 4
    elif "TENSORLIFT_TEST_SANITIZED_PYTHON" not in os.environ:  # a sanitizer's own locks may be held in a child
        everything.append(work.fork)
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    sys.unraisablehook = fail_unless_ctrl_c
    for number, line in enumerate(sys.stdin):
        for activity in [] if number else everything:  # so that no import is interrupted
            activity()
        deadline, done = time.monotonic() + float(line.split()[0]), []
        threads = [threading.Thread(target=repeat, args=(everything, deadline, done)) for _ in range(THREADS)]
        for thread in threads:
            thread.start()
        repeat_with_ctrl_c(work.all, deadline, done)
        for thread in threads:
            thread.join()
        counts = dict.fromkeys(["ctrl_c", *(each.__name__ for each in everything)], 0) | collections.Counter(done)
        print(json.dumps(counts | {"heap": heap_in_use()}), flush=True)


def exit_at_work(folder, address):
    work, done = WithNumPy(folder, address), []
    for activity in work.all:
        threading.Thread(target=repeat, args=([activity], math.inf, done), daemon=True).start()
    enough = random.randint(1, 20)
    while len(done) < enough:
        time.sleep(0.002)


if __name__ == "__main__":
    warnings.filterwarnings("ignore", message=".*(cache|KV store|fork|no hash)")  # the stores are kept too small
    exit_at_work(*sys.argv[1:3]) if sys.argv[3] == "exit" else stay(*sys.argv[1:])
