"""The C interface as source: prototypes, fields in their order, and constants. The headers are its documentation."""

import re
import subprocess
from pathlib import Path

import pytest
from pycparser import CParser, c_ast
from pycparser.c_generator import CGenerator

INCLUDE = Path(__file__).parents[3] / "include"
HEADERS = sorted((INCLUDE / "tensorlift").glob("*.h"))
INCLUDE_ALL = "".join(f"#include <tensorlift/{header.name}>\n" for header in HEADERS)


def output(*line, given=None):
    return subprocess.run(line, input=given, stdout=subprocess.PIPE, text=True, check=True).stdout


@pytest.fixture(scope="module")
def declarations():
    """Those of our own headers. The system's are not plain C, so the types that come from them are made up."""
    ours, keep = [], False
    for line in output(
        "cc", "-E", "-std=c11", "-D__attribute__(x)=", f"-I{INCLUDE}", "-", given=INCLUDE_ALL
    ).splitlines():
        if line.startswith("# "):
            keep = f'"{INCLUDE}' in line
        elif keep:
            ours.append(line)
    text = "\n".join(ours)
    borrowed = sorted(set(re.findall(r"\b(?:\w+_t|Vk\w+|PFN_\w+)\b", text)))
    return CParser().parse("".join(f"typedef int {name};" for name in borrowed) + text).ext[len(borrowed) :]


def defined(declarations, kind):
    return [node.type.type for node in declarations if isinstance(getattr(node.type, "type", None), kind)]


def type_of(node):
    """Without the names of parameters, which may change."""
    if isinstance(node, c_ast.FuncDecl):
        return f"({', '.join(type_of(each.type) for each in node.args.params)}) -> {type_of(node.type)}"
    if isinstance(node, c_ast.PtrDecl):
        return f"{type_of(node.type)} *{' '.join(node.quals)}".replace("* *", "**")
    if isinstance(node, c_ast.ArrayDecl):
        return f"{type_of(node.type)}[{node.dim.value}]"
    if isinstance(node.type, c_ast.Union):
        return "union"
    if isinstance(node.type, c_ast.Struct):
        return " ".join([*node.quals, node.type.name])
    return " ".join([*node.quals, *node.type.names]).replace("_Bool", "bool")


def fields(struct, prefix=""):
    for field in struct.decls or ():
        yield prefix + field.name, type_of(field.type)
        if type_of(field.type) == "union":
            yield from fields(field.type.type, f"{field.name}.")


def functions(declarations):
    return {node.name: type_of(node.type) for node in declarations if isinstance(node.type, c_ast.FuncDecl)}


def test_the_interface_keeps_what_it_has_published(published, declarations):
    facts = [f"header {header.name}" for header in HEADERS]
    facts += [f"function {name}{kind}" for name, kind in functions(declarations).items()]
    for enum in defined(declarations, c_ast.Enum):
        facts += [f"enum {enum.name}: {each.name} = {CGenerator().visit(each.value)}" for each in enum.values]
    for struct in defined(declarations, c_ast.Struct):
        facts += [f"struct {struct.name} field {at:2}: {kind} {name}" for at, (name, kind) in enumerate(fields(struct))]
    macros = output("cc", "-E", "-dM", f"-I{INCLUDE}", "-", given=INCLUDE_ALL)
    facts += [
        f"macro {name}"
        for name in re.findall(r"^#define (TL_(?!VERSION|API|VISIBLE|NODISCARD).*)", macros, re.MULTILINE)
    ]
    published("c.txt", facts)


def test_the_library_exports_what_the_headers_declare_and_no_more(declarations, build, linux_build):
    listed = output("nm", "--dynamic", "--defined-only", build / "libtensorlift.so")
    assert set(re.findall(r" T (\w+)", listed)) == functions(declarations).keys()


def test_the_soname_changes_with_each_minor_release_since_structs_may_grow(build, linux_build):
    (release,) = re.findall(r'TL_VERSION "(\d+\.\d+)\.', (INCLUDE / "tensorlift/base.h").read_text())
    assert f"[libtensorlift.so.{release}]" in output("readelf", "--dynamic", build / "libtensorlift.so")
