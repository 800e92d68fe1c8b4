"""Models in files: what may be stored, the format, and how older files become today's classes."""

from bhmopt.storage.format import Saveable, load
from bhmopt.storage.schema import (
    SCHEMA,
    UNSAVED,
    Caching,
    Immutable,
    Supplied,
    assembled,
    changed,
    reader,
    stored,
)

__all__ = [
    "SCHEMA",
    "UNSAVED",
    "Caching",
    "Immutable",
    "Saveable",
    "Supplied",
    "assembled",
    "changed",
    "load",
    "reader",
    "stored",
]
