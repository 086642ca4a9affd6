"""Checks that an engine's hook is the one that its integration was tested with."""

import inspect
import pkgutil
from types import ModuleType


def check_hooks(engine: ModuleType, tested_version: str, signatures: dict[str, str]) -> None:
    """Raise `ImportError` unless `engine` defines each function in `signatures`, with exactly those parameters.

    A key is a path inside `engine`, as in `"module:Class.method"`. Its value has the parameter names, joined by ", ".
    """
    name = engine.__name__
    for path, expected in signatures.items():
        message = (
            f"fusedloss.integrations.{name.partition('.')[0]} is tested with {name} {tested_version}, and cannot use "
            f"the installed version, {engine.__version__}: {name}.{path}"
        )
        try:
            actual = ", ".join(inspect.signature(pkgutil.resolve_name(f"{name}.{path}")).parameters)
        except (ImportError, AttributeError) as error:
            raise ImportError(f"{message} cannot be imported ({error})") from error
        if actual != expected:
            raise ImportError(f"{message} takes ({actual}), not ({expected})")
