"""Rejects a release of an integrated library whose formulas differ from those that the drop-in classes compute."""

import importlib.metadata


def require_version(library: str, minimum: tuple[int, ...]) -> None:
    """Raise `ImportError` if the installed `library`, which is also the name of an extra, is older than `minimum`."""
    installed = importlib.metadata.version(library)
    if tuple(map(int, installed.split(".")[: len(minimum)])) < minimum:
        raise ImportError(
            f"fusedloss's integration requires {library} {'.'.join(map(str, minimum))}, but {installed} is installed: "
            f"run `pip install --upgrade 'fusedloss[{library}]'`"
        )
