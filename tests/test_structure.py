"""Imports run one way, and `import bhmopt` stays light."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

import bhmopt

PACKAGE = Path(bhmopt.__file__).parent
BASICS = {"errors", "display", "tables", "expressions"}
BELOW = BASICS | {"scenarios", "predictors", "solver"}
MAY_IMPORT = {
    "solver": set(),
    "errors": {"solver"},
    **dict.fromkeys(["display", "tables", "expressions"], BASICS),
    **dict.fromkeys(["predictors", "scenarios", "learning", "decisions", "control"], BELOW),
    **dict.fromkeys(["idaes", "plots"], BELOW | {"decisions"}),
}
ONLY_IN = {
    "casadi": "solver",
    "cyipopt": "solver",
    "torch": "learning",
    "pymc": "learning",
    "pytensor": "learning",
}
ONLY_IN |= {"idaes": "idaes", "matplotlib": "plots"}
# `Network.update` is training, reached through a method for convenience.
EXCEPTIONS = {("predictors/network.py", "learning")}
MODULES = sorted(set(PACKAGE.rglob("*.py")) - {PACKAGE / "__init__.py"})


def imports(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from ([*node.module.split("."), alias.name] for alias in node.names)


def test_imports_run_one_way():
    wrong = []
    for path in MODULES:
        name = path.relative_to(PACKAGE).as_posix()
        layer = name.split("/")[0].removesuffix(".py")
        for top, *rest in imports(path):
            if top == "bhmopt":
                allowed = rest[0] in MAY_IMPORT[layer] | {layer} or (name, rest[0]) in EXCEPTIONS
            else:
                allowed = ONLY_IN.get(top, layer) == layer
            if not allowed:
                wrong.append(f"{name} imports {'.'.join([top, *rest])}")
    assert not wrong


def test_importing_loads_no_heavy_library():
    heavy = {"torch", "pymc", "pytensor", "arviz", "idaes", "matplotlib", "cyipopt", "mpisppy"}
    code = f"import sys, bhmopt; print(sorted({heavy} & set(sys.modules)))"
    assert (
        subprocess.check_output([sys.executable, "-c", code], cwd=PACKAGE.parent, text=True).strip() == "[]"
    )


@pytest.mark.parametrize("name", bhmopt.__all__)
def test_every_public_name_is_documented(name):
    assert getattr(bhmopt, name).__doc__
