"""Which classes a file can hold, under which names, and the readers of what older files hold instead."""

from collections.abc import Callable
from dataclasses import MISSING, Field, fields
from typing import TYPE_CHECKING, Any, NamedTuple, Self, TypeVar

from bhmopt.errors import listing

_Class = TypeVar("_Class", bound=type)
_Function = TypeVar("_Function", bound=Callable[..., Any])
_Instance = TypeVar("_Instance")


class Reader(NamedTuple):
    last_version: int
    function: Callable[..., Any]


#: For each stored class, its name in files and the attribute that each of its keys fills.
SCHEMA: dict[type, tuple[str, dict[str, str]]] = {}
READERS: dict[str, Reader] = {}
#: The metadata of a dataclass field that files and pickles leave out. It needs a default.
UNSAVED = {"saved": False}


def stored(name: str, keys: str, **renamed: str) -> Callable[[_Class], _Class]:
    """Let files hold a dataclass as `name`, with its fields under `keys`, separated by spaces.

    These names belong to the format. If a field is renamed, say so: `key="new_field"`. A field that is added
    needs a default, which older files get. Any other change needs a `reader`.
    """

    def register(kind: _Class) -> _Class:
        attributes = {key: renamed.get(key, key) for key in keys.split()}
        if unmatched := set(attributes.values()) ^ {each.name for each in _saved_fields(kind)}:
            raise TypeError(f"@stored and the fields of {kind.__name__} differ in {listing(unmatched)}.")
        SCHEMA[kind] = name, attributes
        return kind

    return register


def reader(name: str, *, last_version: int) -> Callable[[_Function], _Function]:
    """Let a function make today's object from what files up to `last_version` hold as `name`.

    Each of its annotated parameters takes the key of that name. If a class is still stored as `name`, the
    other keys arrive as that class's fields. Put a reader beside the class that it returns.
    """

    def register(function: _Function) -> _Function:
        READERS[name] = Reader(last_version, function)
        return function

    return register


def assembled(kind: type[_Instance], /, **values: Any) -> _Instance:
    """A dataclass from its fields, for one whose constructor takes what a user gives instead."""
    for each in fields(kind):  # type: ignore[arg-type]
        if each.name not in values and each.default_factory is not MISSING:
            values[each.name] = each.default_factory()
        if each.name not in values and each.default is MISSING:
            raise TypeError(f"{kind.__name__} lacks {each.name!r}")
    instance = kind.__new__(kind)
    vars(instance).update(values)
    return instance


def changed(instance: _Instance, /, **changes: Any) -> _Instance:
    """`dataclasses.replace` for such a class."""
    values = {each.name: getattr(instance, each.name) for each in fields(instance)}  # type: ignore[arg-type]
    return assembled(type(instance), **(values | changes))


class Immutable:
    """What never changes, so that clones of a Pyomo model can share it."""

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self


class Caching:
    """A dataclass whose pickles leave out what it has computed from its fields, which may be far larger."""

    def __getstate__(self) -> dict[str, Any]:
        return {each.name: getattr(self, each.name) for each in _saved_fields(self)}


class Supplied:
    """A glass box. If it is code, a file holds only its names, and `load` is given it again."""

    if TYPE_CHECKING:
        # Each may be a field or a property.
        @property
        def inputs(self) -> tuple[str, ...]: ...
        @property
        def parameters(self) -> tuple[str, ...]: ...
        @property
        def outputs(self) -> tuple[str, ...]: ...

    @classmethod
    def of(cls, model: Any) -> Any:
        """What takes the place of the `model` that `load` was given."""
        return model

    @property
    def is_code(self) -> bool:
        return type(self) not in SCHEMA


def _saved_fields(kind: Any) -> list[Field[Any]]:
    return [each for each in fields(kind) if each.metadata.get("saved", True)]
