"""Makes the time limit and a termination signal stop a report as Ctrl-C does."""

import contextlib
import signal
from collections.abc import Iterator


@contextlib.contextmanager
def interrupt_after(seconds: float | None) -> Iterator[None]:
    """Within this context, raise `KeyboardInterrupt` on SIGTERM, on SIGHUP, and after `seconds` if it is not None."""
    numbers = [signal.SIGALRM, signal.SIGTERM]
    if signal.getsignal(signal.SIGHUP) is not signal.SIG_IGN:  # nohup ignores it
        numbers.append(signal.SIGHUP)
    previous_handlers = {number: signal.signal(number, signal.default_int_handler) for number in numbers}
    try:
        signal.setitimer(signal.ITIMER_REAL, seconds or 0)
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)
