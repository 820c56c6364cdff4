"""The arrays in a compiled function's results, each with its name and a quick way to reach it again."""

from __future__ import annotations

import collections
import dis
import inspect
import operator
from collections.abc import Mapping
from typing import Any, Callable, Iterator, NamedTuple


class Key(NamedTuple):
    """One level of the way from the results down to an array."""

    name: object  # An int for a position.
    text: str  # As it would be written in Python.
    get: Callable[[Any], Any]


class Leaf(NamedTuple):
    keys: tuple[Key, ...]
    value: Any
    parent: Any
    axes: int = 0
    variable: str = ""  # Its name in the function's `return` statement, if that is known.

    @property
    def names(self) -> list[str]:
        """Its keys and fields, without the positions."""
        return [key.name for key in self.keys if isinstance(key.name, str)]

    def __str__(self) -> str:
        return "result" + "".join(key.text for key in self.keys)


def leaves(result: Any, is_container: Callable[[Any], bool], axes: Callable[[Any], int | None]) -> Iterator[Leaf]:
    """The values for which `axes` gives a number, the shallowest first."""
    pending = collections.deque([Leaf((), result, None)])
    seen = {}  # An object's attributes may lead back to it.
    while pending:
        leaf = pending.popleft()
        count = axes(leaf.value)
        if count is not None:
            yield leaf._replace(axes=count)
        elif id(leaf.value) not in seen and is_container(leaf.value):
            seen[id(leaf.value)] = leaf.value
            pending.extend(Leaf((*leaf.keys, key), key.get(leaf.value), leaf.value) for key in _keys(leaf.value))


def with_variables(found: list[Leaf], function: Any) -> list[Leaf]:
    """Name the leaves that the function returns as plain variables."""
    variables = _returned_variables(function)
    return [_with_variable(leaf, variables) for leaf in found]


def _keys(container: Any) -> list[Key]:
    if isinstance(container, Mapping):
        return [_item(name) for name in container]
    if isinstance(container, (tuple, list)) and not hasattr(container, "_fields"):
        return [_item(position) for position in range(len(container))]
    return [Key(name, f".{name}", operator.attrgetter(name)) for name in _fields(container)]


def _item(name: object) -> Key:
    return Key(name, f"[{name!r}]", operator.itemgetter(name))


def _fields(container: Any) -> list[str]:
    """Those of a namedtuple, a dataclass or any other object."""
    kind = type(container)
    names = [*getattr(kind, "_fields", ()), *getattr(kind, "__slots__", ()), *getattr(container, "__dict__", ())]
    return [name for name in names if not name.startswith("__") and hasattr(container, name)]


def _with_variable(leaf: Leaf, variables: list[str]) -> Leaf:
    if type(leaf.parent) is tuple and len(leaf.parent) == len(variables):
        return leaf._replace(variable=leaf.keys[-1].get(variables))
    return leaf


def _returned_variables(function: Any) -> list[str]:
    """For a function that ends in `return update(state), norm, loss`, this is ["", "norm", "loss"]."""
    code = getattr(inspect.unwrap(function), "__code__", None)
    if code is None:
        return []
    variables: list[str] = []
    built: list[str] = []
    returned: list[str] = []
    for instruction in dis.get_instructions(code):
        name, argument = instruction.opname, instruction.argval
        if name == "RETURN_VALUE":
            returned = built
        built = []
        if name == "BUILD_TUPLE" and argument:
            built = ([""] * argument + variables)[-argument:]
        variables = _follow_loads(variables, name, argument)
    return returned


def _follow_loads(variables: list[str], operation: str, argument: Any) -> list[str]:
    """The variables that are on top of the interpreter's stack after this operation."""
    if "LOAD_FAST" not in operation and operation != "LOAD_DEREF":
        return []
    if operation.startswith("STORE_"):  # Python 3.13 fuses pairs of instructions.
        return [argument[1]]
    if isinstance(argument, tuple):
        return [*variables, *argument]
    return [*variables, argument]
