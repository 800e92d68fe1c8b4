"""Load a library of functions that were compiled for AMPL, and stand in for AMPL while they run.

Pyomo's own loader drops the data that a function registers, the services that it may call, and its errors.
"""

import ctypes
import sys
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np

from bhmopt.compile.pyomo_internals import AmplCall, AmplServices

# The services that are the C library's functions of the same name.
_FROM_C = ["FprintF", "PrintF", "SprintF", "SnprintF", "VfprintF", "VsprintF", "VsnprintF", "Puts", "Sscanf"]
_FROM_C += ["Fopen", "Fclose", "Feof", "Ferror", "Fflush", "Fgetc", "Fgets", "Fputc", "Fputs", "Fread"]
_FROM_C += ["Fwrite", "Fscanf", "Fseek", "Ftell", "Rewind", "Strtod", "Getenv"]


class Library:
    """One library, with the functions that it registers."""

    def __init__(self, path: str) -> None:
        self._registered: dict[str, tuple[Any, int | None]] = {}
        self._memory: list[Any] = []  # lent for the length of one call
        # A library keeps this table's address, so the table and its callbacks must live as long as it does.
        self._services = services = AmplServices(ASLdate=20160307)
        services.Addfunc = AmplServices.ADDFUNC(self._register)
        services.Addrandinit = AmplServices.ADDRANDINIT(lambda _, set_seed, data: set_seed(data, 1))
        services.AtReset = AmplServices.ATRESET(lambda *_: None)
        services.AtExit = ctypes.cast(services.AtReset, ctypes.c_void_p)
        self._lender = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t)(self._lend)
        services.Tempmem = ctypes.cast(self._lender, ctypes.c_void_p)
        c = ctypes.CDLL("msvcrt" if sys.platform == "win32" else None)
        for name in _FROM_C:
            setattr(services, name, ctypes.cast(getattr(c, name.lower(), 0), ctypes.c_void_p))
        fdopen = getattr(c, "_fdopen" if sys.platform == "win32" else "fdopen")
        fdopen.restype = ctypes.c_void_p
        services.StdOut, services.StdErr = fdopen(1, b"w"), fdopen(2, b"w")
        ctypes.CDLL(path).funcadd_ASL(ctypes.byref(services))

    def function(self, name: str) -> Callable[[list[Any], int, list[bool]], Any]:
        """(arguments, order, fixed) → the value, gradient or packed Hessian. An error gives NaN."""
        return partial(self._call, *self._registered[name])

    def _register(self, name: bytes, function: Any, kind: int, count: int, data: int | None, _: Any) -> None:
        self._registered[name.decode()] = function, data

    def _lend(self, _: Any, size: int) -> int:
        self._memory.append(ctypes.create_string_buffer(size))
        return ctypes.addressof(self._memory[-1])

    def _call(self, function: Any, data: Any, arguments: list[Any], order: int, fixed: list[bool]) -> Any:
        self._memory.clear()
        record = AmplCall(arguments, order, fixed)
        record.funcinfo = data
        record.AE = ctypes.addressof(self._services)
        result = function(ctypes.byref(record))
        if order:
            result = record.derivs[: record.nr] if order == 1 else record.hes[: sum(range(record.nr + 1))]
        # In AMPL's convention, a message that begins with a double quote is only about the Hessian.
        message = record.Errmsg
        if message is not None and message[:1] == b'"':
            return [0.0] if order == 2 else result
        return result if message is None else np.multiply(result, np.nan)


@cache
def load_library(path: str | None) -> Library:
    if not path:
        raise OSError("no library was found")
    return Library(path)
