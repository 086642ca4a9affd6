"""Checks that TRL's private functions are as expected, and copies them so that they call fusedloss."""

import inspect
from collections.abc import Callable
from types import FunctionType
from typing import Any, NoReturn

import trl


def raise_incompatible_trl(mismatch: str) -> NoReturn:
    raise RuntimeError(
        f"patch_trainer cannot patch this trainer: {mismatch}. It relies on private parts of TRL, of which version "
        f"{trl.__version__} is installed. `pip install 'fusedloss[trl]'` installs a tested one"
    )


def check_parameter_names(function: Callable[..., Any], expected: tuple[str, ...]) -> None:
    if (actual := tuple(inspect.signature(function).parameters)) != expected:
        raise_incompatible_trl(f"{function.__qualname__} takes ({', '.join(actual)}), not ({', '.join(expected)})")


def get_global(function: Any, name: str) -> Any:
    """Return the value of the global `name` of `function`. Raise if `function` does not use that name."""
    if not isinstance(function, FunctionType) or name not in function.__code__.co_names:
        raise_incompatible_trl(f"{getattr(function, '__qualname__', function)} does not use {name}")
    return function.__globals__[name]


def copy_with_globals(function: FunctionType, **replacements: Any) -> FunctionType:
    """Return a copy of `function` whose globals include `replacements`. The module of `function` is not modified."""
    for name in replacements:
        get_global(function, name)
    # torch.compile caches on the code object and finds globals through `__name__`, so the copy must share neither.
    code, namespace = function.__code__.replace(), function.__globals__ | replacements
    del namespace["__name__"]
    function_copy = FunctionType(code, namespace, None, function.__defaults__, function.__closure__)
    function_copy.__kwdefaults__ = function.__kwdefaults__
    return function_copy
