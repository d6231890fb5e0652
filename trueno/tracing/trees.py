"""Walks the tuples, lists and dicts in which arguments and results hold their arrays."""

from collections.abc import Callable
from typing import Any


def mapped(function: Callable[[Any], Any], tree: Any) -> Any:
    """The same structure, with `function` of each leaf."""
    if isinstance(tree, tuple) and hasattr(tree, "_fields"):
        return type(tree)(*(mapped(function, item) for item in tree))
    if type(tree) in (tuple, list):
        return type(tree)(mapped(function, item) for item in tree)
    if isinstance(tree, dict):
        return {key: mapped(function, item) for key, item in tree.items()}
    return function(tree)


def leaves(tree: Any) -> list[Any]:
    found: list[Any] = []
    mapped(found.append, tree)
    return found


def frozen(function: Callable[[Any], Any], tree: Any) -> Any:
    """Like `mapped`, as something that hashes if the leaves do."""
    if isinstance(tree, dict):
        return dict, tuple((key, frozen(function, item)) for key, item in tree.items())
    if type(tree) in (tuple, list) or (isinstance(tree, tuple) and hasattr(tree, "_fields")):
        return type(tree), tuple(frozen(function, item) for item in tree)
    return function(tree)
