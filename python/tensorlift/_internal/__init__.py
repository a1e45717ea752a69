"""All that integrations may use beyond the public package. This part imports no framework."""

from .._core import dtypes, engine, warnings
from .._core.checkpoint import Checkpoint
from .._core.framework import FRAMEWORKS
from .._core.read import Reader, Request
from .._core.transfer import Transfer
from .._core.types import Path
from .._core.warnings import log, warn
from .._core.weight_files import weight_files
