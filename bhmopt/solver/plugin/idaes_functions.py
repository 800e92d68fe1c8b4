"""Let IDAES build and evaluate its cubic equations of state and cube roots without its compiled libraries."""

import sys
from contextlib import ExitStack
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from pyomo.opt import SolverFactory

from bhmopt.compile.functions.native import NativeFunction


def supply_idaes_functions(undo: ExitStack) -> None:
    """Do so until `undo` is closed. Models that are built meanwhile keep working afterwards."""
    if "idaes" in sys.modules:
        _patch(undo)
    else:
        # Importing IDAES takes seconds and reconfigures logging, so that is left to whoever needs it.
        sys.meta_path.insert(0, finder := _PatchOnImport(undo))
        undo.callback(sys.meta_path.remove, finder)


def _patch(undo: ExitStack) -> None:
    cubic = import_module("idaes.models.properties.modular_properties.eos.ceos_common")
    for module, name, value in (
        (cubic, "ExternalFunction", NativeFunction),
        (cubic, "cubic_so_path", cubic.cubic_so_path or "bhmopt"),  # IDAES only asks whether this is None
        (import_module("idaes.models.unit_models.heat_exchanger"), "ExternalFunction", NativeFunction),
        (import_module("idaes.core.solvers"), "ipopt_has_linear_solver", _has_linear_solver),
        (import_module("idaes.core.solvers.features"), "ipopt_has_linear_solver", _has_linear_solver),
    ):
        undo.callback(setattr, module, name, getattr(module, name))
        setattr(module, name, value)


def _has_linear_solver(linear_solver: str) -> bool:
    """IDAES's own version waits for a solve to fail, but ours fall back on another linear solver."""
    return bool(SolverFactory("ipopt").has_linear_solver(linear_solver))


class _PatchOnImport:
    def __init__(self, undo: ExitStack) -> None:
        self._undo, self._searching = undo, False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name != "idaes" or self._searching:
            return None
        self._searching = True
        try:
            spec: Any = find_spec(name)
        finally:
            self._searching = False
        if spec and spec.loader:
            spec.loader = _ThenPatch(spec.loader, self._undo)
        return spec


class _ThenPatch:
    """A module loader that patches IDAES once it has run."""

    def __init__(self, loader: Any, undo: ExitStack) -> None:
        self._loader, self._undo = loader, undo

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        _patch(self._undo)
