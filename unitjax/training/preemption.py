"""Turns SIGTERM and Ctrl-C into a request to stop, at one step on all hosts."""

import contextlib
import itertools
import logging
import os
import signal
import threading
from collections.abc import Callable, Iterator

import jax
from jax.experimental import multihost_utils

log = logging.getLogger(__name__)


@contextlib.contextmanager
def stop_requests() -> Iterator[Callable[[], signal.Signals | None]]:
    """Yields a function to call after every batch, on every host. It gives the signal once it is time to stop."""
    received: list[signal.Signals] = []
    several_hosts = jax.process_count() > 1

    def note(number: int, frame: object) -> None:
        if number == signal.SIGINT and number in received:
            raise KeyboardInterrupt
        received.append(signal.Signals(number))
        if several_hosts:
            signal.raise_signal(signal.SIGTERM)
        if log.isEnabledFor(logging.INFO):
            again = b"; press Ctrl-C again to lose it" if number == signal.SIGINT else b""
            with contextlib.suppress(OSError):  # not through the log, which this may have interrupted
                os.write(2, b"Stopping after this update%s.\n" % again)

    calls, agreed = itertools.count(), False

    def requested() -> signal.Signals | None:
        nonlocal agreed
        if not agreed:
            agreed = multihost_utils.reached_preemption_sync_point(next(calls)) if several_hosts else bool(received)
        return [*received, signal.SIGTERM][0] if agreed else None

    # With several hosts, JAX's own SIGTERM handler agrees on a step with the others.
    handled = [signal.SIGINT] if several_hosts else [signal.SIGINT, signal.SIGTERM]
    in_main_thread = threading.current_thread() is threading.main_thread()
    previous = {number: signal.signal(number, note) for number in handled if in_main_thread}
    try:
        yield requested
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
