"""The format: a zip archive of one JSON description and NumPy arrays, with no pickle and no code.

A file can only ever yield classes marked `@stored`, with fields of the types that they declare.
"""

import json
import os
import secrets
import zipfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from inspect import signature
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, get_args, get_origin, get_type_hints

import numpy as np
import pandas as pd

from bhmopt.errors import BhmoptError, DataError, ModelError, listing
from bhmopt.storage.schema import READERS, SCHEMA, Supplied, assembled, stored

FORMAT = "bhmopt predictor"
VERSION = 3
_DESCRIPTION = "predictor.json"


class Saveable:
    """What a file holds at its top."""

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write this model to one file, which `bo.load` reads."""
        _save(self, path)


@stored("ExternalModel", "inputs parameters outputs")
@dataclass(frozen=True)
class ExternalModel:
    """Stands in the file for a glass box that is not made of formulas."""

    inputs: tuple[str, ...]
    parameters: tuple[str, ...]
    outputs: tuple[str, ...]


def _save(predictor: Saveable, path: str | os.PathLike[str]) -> None:
    """Write `predictor` to `path`. Whatever was there stays until the new file is whole."""
    if type(predictor) not in SCHEMA:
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


def load(path: str | os.PathLike[str], *, glass_box: Any = None) -> Any:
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
            decoder = _Decoder(archive, description["version"], glass_box)
            predictor = decoder.decode(description["predictor"], Saveable)
    except BhmoptError:
        raise
    except Exception as error:
        # Damaged bytes can make zipfile, json and NumPy raise nearly anything.
        raise DataError(f"{name} is damaged, or was not written by a predictor's save ({error}).") from error
    if glass_box is not None and not decoder.took_glass_box:
        raise ModelError(f"{name} is complete as it is, so leave out glass_box.")
    return predictor


def _encode(value: Any, arrays: list[np.ndarray]) -> Any:
    if isinstance(value, Supplied) and value.is_code:
        value = ExternalModel(value.inputs, value.parameters, value.outputs)
    if type(value) in SCHEMA:
        name, attributes = SCHEMA[type(value)]
        parts = {key: _encode(getattr(value, attribute), arrays) for key, attribute in attributes.items()}
        return {"type": name, "fields": parts}
    if callable(value):
        raise ModelError(
            f"The external function '{value}' is code, which a file never holds. Write it with Pyomo's own "
            "functions, or put it in a bo.EquationModel, which is passed to bo.load as glass_box."
        )
    if isinstance(value, np.ndarray):
        arrays.append(value)
        return {"type": "array", "file": f"{len(arrays) - 1}.npy"}
    if isinstance(value, pd.DataFrame):
        return {
            "type": "table",
            "parts": _encode((value.to_numpy(float), value.index, value.columns), arrays),
        }
    if isinstance(value, pd.Index):
        return {"type": "index", "labels": [_encode_label(label) for label in value.tolist()]}
    if isinstance(value, dict):
        return {"type": "dict", "items": {key: _encode(each, arrays) for key, each in value.items()}}
    if isinstance(value, tuple):
        return [_encode(each, arrays) for each in value]
    return value.item() if isinstance(value, np.generic) else value


def _encode_label(label: Any) -> Any:
    """A row's label. One that is not a number, a time or a tuple of those is kept as text."""
    if isinstance(label, tuple):
        return [_encode_label(part) for part in label]
    if isinstance(label, pd.Timestamp):
        return {"time": label.isoformat()}
    label = label.item() if isinstance(label, np.generic) else label
    return label if isinstance(label, int | float | NoneType) else str(label)


def _decode_label(label: Any) -> Any:
    if isinstance(label, list):
        return tuple(map(_decode_label, label))
    return pd.Timestamp(label["time"]) if isinstance(label, dict) else label


@dataclass
class _Decoder:
    archive: zipfile.ZipFile
    version: int
    glass_box: Any
    took_glass_box: bool = False

    def decode(self, value: Any, annotation: Any) -> Any:
        """`value` as the one of the types in `annotation` that it says it is."""
        tag = value["type"] if isinstance(value, dict) else type(value).__name__
        is_object = isinstance(value, dict) and "fields" in value
        instance = self._instance(tag, value["fields"]) if is_object else None
        for option in _options(annotation):
            kind = get_origin(option) or option
            arguments = get_args(option)
            if tag == "list" and kind in (tuple, Any):
                kinds = [*arguments[:1], Any][:1] * len(value) if arguments[1:] in ((), (...,)) else arguments
                return tuple(self.decode(*pair) for pair in zip(value, kinds, strict=True))
            if tag == "dict" and kind in (dict, Any):
                inner = arguments[1] if arguments else Any
                return {key: self.decode(each, inner) for key, each in value["items"].items()}
            if tag == "array" and kind is np.ndarray:
                return self._array(value["file"])
            if tag == "table" and kind is pd.DataFrame:
                return pd.DataFrame(*map(self.decode, value["parts"], (np.ndarray, pd.Index, pd.Index)))
            if tag == "index" and kind is pd.Index:
                return pd.Index([_decode_label(label) for label in value["labels"]])
            if isinstance(instance, ExternalModel) and issubclass(kind, Supplied):
                return kind.of(self._supplied(instance))
            if is_object and kind is not Any and isinstance(instance, kind):
                return instance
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

    def _instance(self, name: str, given: dict[str, Any]) -> Any:
        make, attributes, hints = self._maker(name)
        if unknown := [key for key in given if key not in attributes]:
            raise ValueError(f"{name} has no {listing(unknown)}")
        values = {attributes[key]: self.decode(value, hints[attributes[key]]) for key, value in given.items()}
        instance = make(**values)
        if hasattr(instance, "check_loaded"):
            instance.check_loaded()
        return instance

    def _maker(self, name: str) -> tuple[Callable[..., Any], dict[str, str], dict[str, Any]]:
        """What makes the objects called `name`, the argument that each key fills, and their types."""
        make: Callable[..., Any] | None = None
        attributes: dict[str, str] = {}
        hints: dict[str, Any] = {}
        for kind, (stored_name, keys) in SCHEMA.items():
            if stored_name == name:
                make = partial(assembled, kind)
                attributes = keys
                hints = get_type_hints(kind)
        if name in READERS and self.version <= READERS[name].last_version:
            make = READERS[name].function
            named = [each for each in signature(make).parameters.values() if each.kind != each.VAR_KEYWORD]
            older = {each.name: each.annotation for each in named}
            attributes = attributes | {key: key for key in older}
            hints |= older
        if make is None:
            raise ValueError(f"it holds a {name}")
        return make, attributes, hints

    def _supplied(self, saved: ExternalModel) -> Any:
        if any(getattr(self.glass_box, role, None) != names for role, names in vars(saved).items()):
            raise ModelError(
                "This hybrid model's glass box is or calls your own code, which a file cannot hold. Pass it "
                f"as bo.load(path, glass_box=...), with the inputs {listing(saved.inputs)}, the parameters "
                f"{listing(saved.parameters)} and the outputs {listing(saved.outputs)}, in that order."
            )
        self.took_glass_box = True
        return self.glass_box


def _options(annotation: Any) -> list[Any]:
    if isinstance(annotation, UnionType):
        return [option for each in get_args(annotation) for option in _options(each)]
    return [Any, str, bool, int, float, NoneType] if annotation is Any else [annotation]
