"""Matches case names and contender names against globs."""

import fnmatch
from collections.abc import Iterable, Sequence


def matches_any(name: str, globs: Iterable[str]) -> bool:
    """Return True if `name` matches one of `globs`. A bare loss name matches all cases of that loss."""
    return any(fnmatch.fnmatchcase(name, glob) or name.partition("/")[0] == glob for glob in globs)


def check_contender_globs(globs: Iterable[str], known_names: Sequence[str], source: str) -> None:
    """Raise `ValueError` if one of `globs` matches none of `known_names`, the contenders of `source`.

    A misspelled glob would otherwise silently exclude a contender.
    """
    for glob in globs:
        if not any(matches_any(name, [glob]) for name in known_names):
            raise ValueError(
                f"no contender matches {glob!r}; {source} have {', '.join(dict.fromkeys(known_names)) or 'none'}"
            )
