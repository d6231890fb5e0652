"""Walks the tuples, lists and dicts in which arguments and results hold their arrays."""

from collections.abc import Callable
from typing import Any


def _is_sequence(tree: Any) -> bool:
    """Of the subclasses, only named tuples can be made again from their items."""
    kind = type(tree)
    return kind is tuple or kind is list or (issubclass(kind, tuple) and hasattr(kind, "_fields"))


def mapped(function: Callable[[Any], Any], tree: Any) -> Any:
    """The same structure, with `function` of each leaf."""
    kind = type(tree)
    if _is_sequence(tree):
        items = [mapped(function, item) for item in tree]
        return kind(items) if kind in (tuple, list) else kind(*items)
    if issubclass(kind, dict):
        return {key: mapped(function, item) for key, item in tree.items()}
    return function(tree)


def leaves(tree: Any) -> list[Any]:
    if issubclass(type(tree), dict):
        tree = tree.values()
    elif not _is_sequence(tree):
        return [tree]
    found = []
    for item in tree:
        found += leaves(item)
    return found


def frozen(function: Callable[[Any], Any], tree: Any) -> Any:
    """Like `mapped`, as something that hashes if the leaves do."""
    if issubclass(type(tree), dict):
        return dict, tuple([(key, frozen(function, item)) for key, item in tree.items()])
    if _is_sequence(tree):
        return type(tree), tuple([frozen(function, item) for item in tree])
    return function(tree)
