"""Listing the arrays in a compiled function's nested result, each with its names and a quick way to reach it again."""

from __future__ import annotations

import collections
import dis
import inspect
import operator
from collections.abc import Mapping
from typing import Any, Callable, Iterator, NamedTuple


class Key(NamedTuple):
    """One level of the path from a result down to an array: an item or an attribute."""

    name: object  # An int for a position.
    text: str  # As it would be written in Python, such as `['loss']` or `.loss`.
    get: Callable[[Any], Any]  # Given the container, returns the value.


class Leaf(NamedTuple):
    """An array in a function's result."""

    keys: tuple[Key, ...]
    value: Any
    parent: Any  # The container that holds it.
    axes: int = 0
    variable: str = ""  # Its name in the function's `return` statement, if that is known.

    @property
    def names(self) -> list[str]:
        """The dictionary keys and attribute names on its path, without the positions."""
        return [key.name for key in self.keys if isinstance(key.name, str)]

    def __str__(self) -> str:
        return "result" + "".join(key.text for key in self.keys)


def leaves(result: Any, is_container: Callable[[Any], bool], count_axes: Callable[[Any], int | None]) -> Iterator[Leaf]:
    """The values in `result` for which `count_axes` gives a number, the shallowest first."""
    pending = collections.deque([Leaf(keys=(), value=result, parent=None)])
    visited = {}  # By id, since an object's attributes may lead back to it. Holding each one keeps its id unique.
    while pending:
        node = pending.popleft()
        axes = count_axes(node.value)
        if axes is not None:
            yield node._replace(axes=axes)
        elif id(node.value) not in visited and is_container(node.value):
            container = node.value
            visited[id(container)] = container
            for key in _keys_of(container):
                pending.append(Leaf(keys=(*node.keys, key), value=key.get(container), parent=container))


def with_variable_names(arrays: list[Leaf], function: Any) -> list[Leaf]:
    """The same leaves, with `variable` set for those that the function returns as plain variables in a tuple."""
    variables = _returned_variables(function)
    named = []
    for leaf in arrays:
        if type(leaf.parent) is tuple and len(leaf.parent) == len(variables):
            position = leaf.keys[-1]
            named.append(leaf._replace(variable=position.get(variables)))
        else:
            named.append(leaf)
    return named


def _keys_of(container: Any) -> list[Key]:
    if isinstance(container, Mapping):
        return [_item_key(name) for name in container]
    is_namedtuple = hasattr(container, "_fields")
    if isinstance(container, (tuple, list)) and not is_namedtuple:
        return [_item_key(position) for position in range(len(container))]
    return [_attribute_key(name) for name in _attribute_names(container)]


def _item_key(name: object) -> Key:
    return Key(name, f"[{name!r}]", operator.itemgetter(name))


def _attribute_key(name: str) -> Key:
    return Key(name, f".{name}", operator.attrgetter(name))


def _attribute_names(container: Any) -> list[str]:
    """The fields of a namedtuple, a dataclass or any other object."""
    names = [
        *getattr(type(container), "_fields", ()),
        *getattr(type(container), "__slots__", ()),
        *getattr(container, "__dict__", ()),
    ]
    return [name for name in names if not name.startswith("__") and hasattr(container, name)]


def _returned_variables(function: Any) -> list[str]:
    """For a function that ends in `return update(state), norm, loss`, this is ["", "norm", "loss"].

    In the bytecode, that is a run of loaded variables, then BUILD_TUPLE, then RETURN_VALUE.
    """
    code = getattr(inspect.unwrap(function), "__code__", None)
    if code is None:
        return []
    loaded: list[str] = []  # The variables on top of the interpreter's stack.
    just_built: list[str] = []  # The items of the tuple, if the previous instruction built one.
    returned: list[str] = []
    for instruction in dis.get_instructions(code):
        if instruction.opname == "RETURN_VALUE":
            returned = just_built
        just_built = []
        if instruction.opname == "BUILD_TUPLE" and instruction.argval:
            size = instruction.argval
            padded = [""] * size + loaded
            just_built = padded[-size:]
        loaded = _loaded_after(instruction, loaded)
    return returned


def _loaded_after(instruction: dis.Instruction, loaded: list[str]) -> list[str]:
    """The variables on top of the interpreter's stack after this instruction, given those before it."""
    operation = instruction.opname
    if "LOAD_FAST" not in operation and operation != "LOAD_DEREF":
        return []
    # Python 3.13 fuses pairs of instructions, and gives both names.
    if operation.startswith("STORE_"):  # STORE_FAST_LOAD_FAST
        return [instruction.argval[1]]
    if isinstance(instruction.argval, tuple):  # LOAD_FAST_LOAD_FAST
        return [*loaded, *instruction.argval]
    return [*loaded, instruction.argval]
