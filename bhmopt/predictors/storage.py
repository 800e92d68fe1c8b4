"""Predictors in files: a zip archive of one JSON description and NumPy arrays, with no pickle and no code.

The dataclasses' own annotations are the schema, so a file can only ever yield the parts of a predictor.
"""

import json
import os
import secrets
import zipfile
from dataclasses import MISSING, dataclass, fields, is_dataclass
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, get_args, get_origin, get_type_hints

import numpy as np

from bhmopt.errors import BhmoptError, DataError, ModelError
from bhmopt.expressions import Formula
from bhmopt.expressions.formula import ARITHMETIC, FUNCTIONS
from bhmopt.predictors.base import Predictor
from bhmopt.predictors.glass_boxes.equation_model import EquationModel
from bhmopt.predictors.glass_boxes.function import ExplicitModel, GlassBox
from bhmopt.tables import listing

FORMAT = "bhmopt predictor"
VERSION = 1
_DESCRIPTION = "predictor.json"


@dataclass(frozen=True)
class ExternalModel:
    """Stands in the file for a glass box that is not made of formulas."""

    inputs: tuple[str, ...]
    parameters: tuple[str, ...]
    outputs: tuple[str, ...]


def save(predictor: Predictor, path: str | os.PathLike[str]) -> None:
    """Write `predictor` to `path`. Whatever was there stays until the new file is whole."""
    if type(predictor) not in _predictor_classes():
        raise ModelError(
            f"{type(predictor).__name__} is not one of bhmopt's predictors, so it cannot be saved."
        )
    arrays: list[np.ndarray] = []
    description = json.dumps({"format": FORMAT, "version": VERSION, "predictor": _encode(predictor, arrays)})
    target = Path(path).expanduser().resolve()
    draft = target.parent / f".bhmopt-{secrets.token_hex(8)}.tmp"
    try:
        with open(draft, "xb") as file:
            with zipfile.ZipFile(file, "w") as archive:
                archive.writestr(zipfile.ZipInfo(_DESCRIPTION), description)
                for number, array in enumerate(arrays):
                    with archive.open(f"{number}.npy", "w", force_zip64=True) as entry:
                        np.save(entry, array, allow_pickle=False)
            file.flush()
            os.fsync(file.fileno())
        if target.is_file():
            draft.chmod(target.stat().st_mode)
        os.replace(draft, target)
    except OSError as error:
        raise DataError(f"Cannot save to {os.fspath(path)!r}: {error.strerror}.") from error
    finally:
        if os.path.lexists(draft):
            draft.unlink()


def load(path: str | os.PathLike[str], *, glass_box: GlassBox | None = None) -> Predictor:
    """Read what a predictor's `save` wrote. This runs no code from the file, and needs no torch or PyMC.

    A glass box that is a function or a `bo.EquationModel` is in the file. One of your own class is not:
    pass it again as `glass_box`.
    """
    name = repr(os.fspath(path))
    try:
        file = Path(path).expanduser().open("rb")
    except OSError as error:
        raise DataError(f"Cannot read {name}: {error.strerror}.") from error
    try:
        with file, zipfile.ZipFile(file) as archive:
            description = json.loads(archive.read(_DESCRIPTION))
            if description["format"] != FORMAT or description["version"] < 1:
                raise ValueError("it has another format")
            if description["version"] > VERSION:
                raise DataError(
                    f"{name} has format version {description['version']}, but this bhmopt reads up to "
                    f"version {VERSION}. Upgrade bhmopt."
                )
            predictor = _Reader(archive, glass_box).decode(description["predictor"], Predictor)
    except BhmoptError:
        raise
    except Exception as error:
        # Damaged bytes can make zipfile, json and NumPy raise nearly anything.
        raise DataError(f"{name} is damaged, or was not written by a predictor's save ({error}).") from error
    if glass_box is not None and getattr(predictor, "glass_box", None) is not glass_box:
        raise ModelError(f"{name} is complete as it is, so leave out glass_box.")
    return predictor


def _predictor_classes(base: type = Predictor) -> list[type]:
    subclasses: list[type] = base.__subclasses__()
    own = [each for each in subclasses if each.__module__.startswith("bhmopt.")]
    return [*own, *(descendant for each in own for descendant in _predictor_classes(each))]


def _encode(value: Any, arrays: list[np.ndarray]) -> Any:
    if isinstance(value, GlassBox) and type(value) not in (ExplicitModel, EquationModel):
        value = ExternalModel(value.inputs, value.parameters, value.outputs)
    if is_dataclass(value):
        parts = {field.name: _encode(getattr(value, field.name), arrays) for field in fields(value)}
        return {"type": type(value).__name__, "fields": parts}
    if isinstance(value, np.ndarray):
        arrays.append(value)
        return {"type": "array", "file": f"{len(arrays) - 1}.npy"}
    if isinstance(value, dict):
        return {"type": "dict", "items": {key: _encode(each, arrays) for key, each in value.items()}}
    if isinstance(value, tuple):
        return [_encode(each, arrays) for each in value]
    return value.item() if isinstance(value, np.generic) else value


@dataclass(frozen=True)
class _Reader:
    archive: zipfile.ZipFile
    glass_box: GlassBox | None

    def decode(self, value: Any, annotation: Any) -> Any:
        """`value` as the one of the types in `annotation` that it says it is."""
        tag = value["type"] if isinstance(value, dict) else type(value).__name__
        for option in _options(annotation):
            kind, arguments = get_origin(option) or option, get_args(option)
            if tag == "list" and kind in (tuple, Any):
                kinds = [*arguments[:1], Any][:1] * len(value) if arguments[1:] in ((), (...,)) else arguments
                return tuple(self.decode(*pair) for pair in zip(value, kinds, strict=True))
            if tag == "dict" and kind is dict:
                return {key: self.decode(each, arguments[1]) for key, each in value["items"].items()}
            if tag == "array" and kind is np.ndarray:
                return self._array(value["file"])
            if is_dataclass(kind) and tag == option.__name__:
                return self._instance(option, value["fields"])
            if type(value) is kind or (kind is float and tag == "int"):
                return value
        raise ValueError(f"{tag} stands where {annotation} belongs")

    def _array(self, name: str) -> np.ndarray:
        with self.archive.open(name) as entry:
            array = np.lib.format.read_array(entry, allow_pickle=False)
            # Reading to the end is what checks the checksum.
            if entry.read() or array.dtype.kind not in "biuf":
                raise ValueError(f"{name} is not an array of numbers")
        return array

    def _instance(self, kind: Any, given: dict[str, Any]) -> Any:
        hints, known = get_type_hints(kind), {field.name: field for field in fields(kind)}
        if unknown := [name for name in given if name not in known]:
            raise ValueError(f"{kind.__name__} has no {listing(unknown)}")
        if absent := [name for name in known if name not in given and known[name].default is MISSING]:
            raise ValueError(f"{kind.__name__} lacks {listing(absent)}")
        instance = kind.__new__(kind)
        vars(instance).update({name: self.decode(value, hints[name]) for name, value in given.items()})
        if isinstance(instance, Formula):
            _check_operations(instance)
        return self._supplied(instance) if isinstance(instance, ExternalModel) else instance

    def _supplied(self, saved: ExternalModel) -> GlassBox:
        box, names = self.glass_box, ("inputs", "parameters", "outputs")
        if not isinstance(box, GlassBox) or any(getattr(box, name) != getattr(saved, name) for name in names):
            raise ModelError(
                "This hybrid model's glass box is an object of your own, which a file cannot hold. Pass it "
                f"as bo.load(path, glass_box=...), with the inputs {listing(saved.inputs)}, the parameters "
                f"{listing(saved.parameters)} and the outputs {listing(saved.outputs)}, in that order."
            )
        return box


def _options(annotation: Any) -> list[Any]:
    if isinstance(annotation, UnionType):
        return [option for each in get_args(annotation) for option in _options(each)]
    if annotation is Predictor:
        return _predictor_classes()
    if annotation is GlassBox:
        return [ExplicitModel, EquationModel, ExternalModel]
    return [Any, str, bool, int, float, NoneType] if annotation is Any else [annotation]


def _check_operations(formula: Formula) -> None:
    """A step's operation is looked up in NumPy by name, so only arithmetic may pass."""
    for position, (operation, *operands) in enumerate(formula.steps):
        if operation in ("argument", "constant"):
            valid = len(operands) == 1 and isinstance(operands[0], str) == (operation == "argument")
        else:
            valid = operation in (*ARITHMETIC, *FUNCTIONS) and all(
                each in range(position) for each in operands
            )
        if not valid:
            raise ValueError(f"step {position} of its formula, {operation!r}, is not arithmetic")
