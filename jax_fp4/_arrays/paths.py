"""Choosing parts of a model by their paths, such as "layers/0/mlp/kernel"."""

import contextlib
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import jax

from jax_fp4._arrays.pytrees import unlabelled

# A regular expression to search a path for, several of them, or a function of the path.
Filter = str | Sequence[str] | Callable[[str], bool] | None


def flatten(tree: Any, *leaf_types: type) -> tuple[list[str], list[Any], Any]:
    """The paths, leaves and structure of `tree`, with `leaf_types` kept whole."""
    pairs, structure = jax.tree.flatten_with_path(tree, lambda x: isinstance(x, leaf_types))
    return [joined(keys) for keys, _ in pairs], [leaf for _, leaf in pairs], structure


def joined(keys: Sequence[Any]) -> str:
    """A pytree's key path as a path of ours."""
    return "/".join(unlabelled(jax.tree_util.keystr((key,), simple=True)) for key in keys)


def choose(
    caller: str, what: str, paths: Sequence[str], include: Filter, exclude: Filter
) -> set[str]:
    """The `paths` that pass both filters. A filter that matches nothing raises."""
    if not paths:
        raise ValueError(f"{caller}: found no {what}.")
    chosen = set(paths) if include is None else matching(caller, "include", what, paths, include)
    if exclude is not None:
        chosen -= matching(caller, "exclude", what, paths, exclude)
    if not chosen:
        raise ValueError(f"{caller}: `exclude` leaves none of the {what}.")
    return chosen


def patterns(given: Any) -> Sequence[Any]:
    """A filter as a list of regular expressions and functions."""
    return given if isinstance(given, list | tuple) else [given]


def matching(caller: str, argument: str, what: str, paths: Sequence[str], given: Any) -> set[str]:
    """The `paths` that any pattern in `given` matches. Each pattern must match at least one."""
    found: set[str] = set()
    for pattern in patterns(given):
        try:
            matches = pattern if callable(pattern) else re.compile(pattern).search
        except (TypeError, re.error) as error:
            raise ValueError(
                f"{caller}: `{argument}` takes regular expressions or a function of the path; "
                f"got {pattern!r}: {error}."
            ) from None
        hits = {path for path in paths if matches(path)}
        if not hits:
            examples = ", ".join(map(repr, paths[:8])) + (", ..." if len(paths) > 8 else "")
            raise ValueError(
                f"{caller}: `{argument}` {pattern!r} matches none of the {what}: {examples}."
            )
        found |= hits
    return found


def named(paths: Sequence[str], special: Collection[str], include: Filter) -> set[str]:
    """Those of the `special` paths that `include` names, and does not merely cover.

    "layers" covers "layers/router" along with "layers/up", since it matches the same text in both.
    "router" and "up|router" name it, and so do a function and a pattern for any path, such as ".".
    """
    found: set[str] = set()
    for pattern in () if include is None else patterns(include):
        if callable(pattern) or re.search(pattern, "\0"):
            found |= {path for path in special if not callable(pattern) or pattern(path)}
            continue
        texts = {path: match[0] for path in paths if (match := re.search(pattern, path))}
        broad = {text for path, text in texts.items() if path not in special}
        found |= {path for path, text in texts.items() if text not in broad}
    return found


def by_pattern(
    caller: str, argument: str, what: str, paths: Sequence[str], given: Any
) -> dict[str, Any]:
    """The value of an option for each of `paths`. A path whose value is None is left out.

    `given` is one value for all, or a dict from patterns to values in which the first match wins. A
    key that is a whole path stands for that path alone, so "1" does not also match "11".
    """
    found = dict.fromkeys(paths, given)
    if isinstance(given, Mapping):
        known, found = set(paths), {}
        for key, value in reversed(list(given.items())):
            hits = [key] if key in known else matching(caller, argument, what, paths, key)
            found |= dict.fromkeys(hits, value)
    return {path: found[path] for path in paths if found.get(path) is not None}


@contextlib.contextmanager
def naming(caller: str, path: str) -> Iterator[None]:
    """Adds the path to the message of any `TypeError` or `ValueError` raised inside."""
    try:
        yield
    except (TypeError, ValueError) as error:
        kind = TypeError if isinstance(error, TypeError) else ValueError
        raise kind(f"{caller}: at {path!r}: {error}") from error
