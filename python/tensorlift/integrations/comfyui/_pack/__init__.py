"""Tensorlift's node pack. `tensorlift comfyui install` puts it here, with installed.json beside it."""

import importlib.machinery
import importlib.util
import json
import os
import sys
from pathlib import Path

_installed = json.loads(Path(__file__).with_name("installed.json").read_text(encoding="utf-8"))
for _name, _value in _installed["variables"].items():
    os.environ.setdefault(_name, _value)

# A Python without the package borrows the installer's, and none of the packages beside that.
if importlib.util.find_spec("tensorlift") is None:
    _spec = importlib.machinery.PathFinder.find_spec("tensorlift", [_installed["packages"]])
    if _spec is None or _spec.loader is None:
        raise ImportError(f"Tensorlift has left {_installed['packages']}. Run `tensorlift comfyui install` again.")
    sys.modules["tensorlift"] = importlib.util.module_from_spec(_spec)
    _spec.loader.exec_module(sys.modules["tensorlift"])

NODE_CLASS_MAPPINGS, NODE_DISPLAY_NAME_MAPPINGS = importlib.import_module("tensorlift.integrations.comfyui").nodes()
