"""Warnings that point at the caller's line."""

import contextlib
import os
import sys
import warnings

_OURS = (os.path.dirname(__file__) + os.sep, contextlib.__file__)  # the latter runs the package's `with` blocks


def warn(message: str) -> None:
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_code.co_filename.startswith(_OURS):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)
