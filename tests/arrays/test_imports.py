"""The package's modules import each other in one direction only."""

import ast
import graphlib
from pathlib import Path

import jax_fp4

ROOT = Path(jax_fp4.__file__).parent
FILES = {
    ".".join(("jax_fp4", *file.relative_to(ROOT).with_suffix("").parts)): file
    for file in ROOT.rglob("*.py")
    if file.stem != "__init__"
}


def imported(node):
    """The modules that a file imports when it runs, inside functions too."""
    if isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING":
        return set()
    if isinstance(node, ast.ImportFrom):
        return {
            node.module,
            *(f"{node.module}.{alias.name}" for alias in node.names),
        } & FILES.keys()
    if isinstance(node, ast.Import):
        return {alias.name for alias in node.names} & FILES.keys()
    return set().union(*map(imported, ast.iter_child_nodes(node)))


IMPORTS = {name: imported(ast.parse(file.read_text())) for name, file in FILES.items()}


def test_there_is_no_import_cycle():
    assert "jax_fp4._arrays.array" in IMPORTS["jax_fp4._arrays.axes"]
    graphlib.TopologicalSorter(IMPORTS).prepare()  # Raises with the cycle, if there is one.


def test_the_containers_import_nothing_above_them():
    used = set().union(*(found for name, found in IMPORTS.items() if "._arrays." in name))
    assert {name.split(".")[1] for name in used} == {"_arrays"}
