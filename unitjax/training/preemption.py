"""Turns SIGTERM and Ctrl-C into a request to stop, at one step on all hosts."""

import contextlib
import logging
import signal
import threading
from collections.abc import Callable, Iterator

import jax
from jax.experimental import multihost_utils

log = logging.getLogger(__name__)


@contextlib.contextmanager
def stop_requests() -> Iterator[Callable[[int], signal.Signals | None]]:
    """Yields a function to call after every step, which gives the signal once it is time to stop."""
    received: list[signal.Signals] = []
    several_hosts = jax.process_count() > 1

    def note(number: int, frame: object) -> None:
        if number == signal.SIGINT and number in received:
            raise KeyboardInterrupt
        received.append(signal.Signals(number))
        log.info("Stopping after this update%s.", "; press Ctrl-C again to lose it" * (number == signal.SIGINT))
        if several_hosts:
            signal.raise_signal(signal.SIGTERM)

    def requested(step: int) -> signal.Signals | None:
        stop = multihost_utils.reached_preemption_sync_point(step) if several_hosts else received
        return [*received, signal.SIGTERM][0] if stop else None

    # With several hosts, JAX's own SIGTERM handler agrees on a step with the others.
    handled = [signal.SIGINT] if several_hosts else [signal.SIGINT, signal.SIGTERM]
    in_main_thread = threading.current_thread() is threading.main_thread()
    previous = {number: signal.signal(number, note) for number in handled if in_main_thread}
    try:
        yield requested
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
