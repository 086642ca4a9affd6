"""Progress messages. They go to stderr, so that stdout holds only results."""

import sys


def log_progress(message: str) -> None:
    print(message, file=sys.stderr, flush=True)
