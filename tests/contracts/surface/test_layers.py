"""Includes and imports point up the tables of layers in docs/architecture.md."""

import ast
import importlib.util
import re
from pathlib import Path

ROOT = Path(__file__).parents[3]

# Each may use those before it, but for its equals.
LAYERS = [
    {"base"},
    {"os"},
    {"codec"},
    {"device", "storage", "format"},
    {"engine"},
    {"checkpoint", "kv"},
    {"stream", "doctor", "launch"},
]


def includes(folder):
    for path in sorted((ROOT / folder).rglob("*.[ch]")):
        for name in re.findall(r'^#include "(.*)"', path.read_text(), re.MULTILINE):
            yield path, name


def test_the_library_includes_only_lower_layers():
    rank = {layer: number for number, equals in enumerate(LAYERS) for layer in equals}
    assert rank.keys() == {path.name for path in (ROOT / "src").iterdir() if path.is_dir()}
    wrong = [
        f"{path.relative_to(ROOT)} includes {name}"
        for layer in rank
        for path, name in includes(f"src/{layer}")
        if (used := name.split("/")[0]) != layer and rank[used] >= rank[layer]
    ]
    assert wrong == []


def test_http_includes_nothing_that_is_built_on_it():
    above = ("storage/s3/", "storage/hub/", "storage/cache/")
    assert [f"{path.name}: {name}" for path, name in includes("src/storage/http") if name.startswith(above)] == []


def test_features_leave_file_system_calls_to_the_storage_layer():
    call = re.compile(r"\bos_(?:file_(?!error)|path_|folder_|read_text)\w*\(")
    sources = [path for layer in ("checkpoint", "format", "kv") for path in (ROOT / "src" / layer).glob("*.[ch]")]
    assert sources
    assert [f"{path.name}: {name}" for path in sources for name in call.findall(path.read_text())] == []


def test_the_command_the_binding_and_the_examples_include_only_the_public_headers_and_their_own():
    wrong = [
        f"{path.relative_to(ROOT)} includes {name}"
        for folder in ("cli", "python/native", "examples")
        for path, name in includes(folder)
        if not ((found := (path.parent / name).resolve()).exists() and found.is_relative_to(ROOT / folder))
    ]
    assert wrong == []


CORE = {"_native", "_core"}
MAY_IMPORT = {
    "_core": CORE,
    "_io": CORE,
    "_kv": CORE,
    "_stream": CORE | {"_io"},
    "_internal": CORE | {"_io", "_kv", "_stream"},
    "safetensors": CORE | {"_io"},
    "integrations": {"_native", "_internal", "safetensors", "public"},
    "_autopatch": {"public", "integrations"},
}


def imported_layers(path):
    """What a module imports of the package, at any depth of its code."""
    package = ".".join(path.relative_to(ROOT / "python").parent.parts)
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            names = [each.name for each in node.names]
        elif isinstance(node, ast.ImportFrom):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            names = [f"{module}.{each.name}" for each in node.names]
        else:
            continue
        for top, layer, *_ in (f"{name}.".split(".") for name in names):
            if top == "tensorlift":
                yield layer if layer in {*MAY_IMPORT, "_native"} else "public"


def test_the_package_imports_only_lower_layers():
    package = ROOT / "python/tensorlift"
    assert {path.relative_to(package).parts[0] for path in package.glob("*/**/*.py")} == MAY_IMPORT.keys()
    wrong = [
        f"{path.relative_to(package)} imports {used}"
        for layer, allowed in MAY_IMPORT.items()
        for path in (package / layer).rglob("*.py")
        for used in imported_layers(path)
        if used not in allowed | {layer}
    ]
    assert wrong == []
