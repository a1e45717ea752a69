"""`python -m tensorlift` and the `tensorlift` script: the command that comes with the package."""

import os
import signal
import sys
from typing import NoReturn


def main() -> NoReturn:
    command = os.path.join(os.path.dirname(__file__), "bin", "tensorlift")
    # Python ignores these, and the command, and whatever it runs, would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    os.environ.setdefault("TENSORLIFT_PYTHON", sys.executable)  # whose botocore gives AWS roles
    try:
        os.execv(command, [command, *sys.argv[1:]])
    except OSError as error:
        sys.exit(f"error: cannot start {command}: {error.strerror}. Install tensorlift again.")


if __name__ == "__main__":
    main()
