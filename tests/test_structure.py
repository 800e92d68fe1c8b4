"""Imports run one way, and `import bhmopt` stays light."""

import ast
import subprocess
import sys
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

import bhmopt

PACKAGE = Path(bhmopt.__file__).parent
#: A package may import those of earlier lines, and those before it on its own line if that is a tuple.
LAYERS = [
    ("compile", "errors", "display", "checks", "deadline", "storage", "data", "numerics"),
    ("solver", "expressions"),
    ("predictors", "inference", "gp", "scenarios", "physics"),
    {"calibration", "networks", "dynamics"},
    ("filtering", "identification"),
    {"decisions", "control", "validation"},
    {"experiments", "idaes", "plots"},
]
ONLY_IN = {
    "casadi": {"compile", "solver", "dynamics", "filtering", "identification"},
    "cyipopt": {"solver"},
    "torch": {"networks"},
    "pymc": {"inference"},
    "pytensor": {"inference", "calibration"},
    "idaes": {"idaes"},
    "matplotlib": {"plots"},
}
MODULES = sorted(set(PACKAGE.rglob("*.py")) - {PACKAGE / "__init__.py"})


def imports(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from ([*node.module.split("."), alias.name] for alias in node.names)


def importable(package):
    line = next(i for i, layer in enumerate(LAYERS) if package in layer)
    beside = LAYERS[line][: LAYERS[line].index(package)] if isinstance(LAYERS[line], tuple) else ()
    return {package, *beside}.union(*LAYERS[:line])


def test_imports_run_one_way():
    wrong = []
    for path in MODULES:
        name = path.relative_to(PACKAGE).as_posix()
        layer = name.split("/")[0].removesuffix(".py")
        for top, *rest in imports(path):
            allowed = rest[0] in importable(layer) if top == "bhmopt" else layer in ONLY_IN.get(top, {layer})
            if not allowed:
                wrong.append(f"{name} imports {'.'.join([top, *rest])}")
    assert not wrong


def module_file(parts):
    """The file that an import of `parts` reads, whose last part may be a name inside a module."""
    path = PACKAGE.parent.joinpath(*parts)
    files = [file for file in (path.with_suffix(".py"), path / "__init__.py") if file.exists()]
    return files[0] if files else module_file(parts[:-1])


def test_no_import_cycle():
    # Imports inside functions and under TYPE_CHECKING count too.
    graph = {
        path: {module_file(parts) for parts in imports(path) if parts[0] == "bhmopt"} for path in MODULES
    }
    assert set(TopologicalSorter(graph).static_order()) >= set(MODULES)


def test_private_names_of_other_libraries_are_kept_in_one_place():
    # A private name is ours if some module defines it. Pyomo's `_ComponentDataClass` is meant to be set.
    ours = set()
    used = {}
    for path in (path for path in MODULES if not path.stem.endswith("_internals")):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            match node:
                case ast.FunctionDef(name=name) | ast.ClassDef(name=name) | ast.Name(name, ast.Store()):
                    ours.add(name)
                case ast.Attribute(ast.Name("self"), name, ast.Store()):
                    ours.add(name)
                case ast.Attribute(attr=name) | ast.alias(name=name) if name[0] == "_" and name[-1] != "_":
                    used[name] = path.name
    named_tuples = {"_replace", "_asdict", "_fields", "_make"}
    assert not {name: file for name, file in used.items() if name not in ours | named_tuples}


def test_the_top_level_stays_small():
    assert len(bhmopt.__all__) <= 55


def test_importing_loads_no_heavy_library():
    heavy = {"torch", "pymc", "pytensor", "arviz", "idaes", "matplotlib", "cyipopt", "mpisppy"}
    code = f"import sys, bhmopt; print(sorted({heavy} & set(sys.modules)))"
    assert (
        subprocess.check_output([sys.executable, "-c", code], cwd=PACKAGE.parent, text=True).strip() == "[]"
    )


@pytest.mark.parametrize("name", bhmopt.__all__)
def test_every_public_name_is_documented(name):
    assert getattr(bhmopt, name).__doc__
