"""Stopping a run early, for SIGTERM, Ctrl-C or data that cannot be read, at one step on all hosts."""

import contextlib
import enum
import logging
import os
import signal
import threading
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding

from unitjax.backend.messages import failing_together
from unitjax.backend.sharding import EVERYWHERE, ROWS

log = logging.getLogger(__name__)


class _Reason(enum.IntEnum):
    """Why a host wants to stop. The highest of all hosts' counts."""

    NONE = 0
    SIGNAL = 1
    DATA = 2


class StopRequests(contextlib.AbstractContextManager["StopRequests"]):
    """Collects this host's reasons to stop, and agrees on them with the other hosts.

    The hosts vote on the devices, in the queue of the updates, so a vote that is read one update later costs no wait.
    JAX's own agreement is of no use here: Orbax also calls it, with other numbers, and a request then gets lost.
    Every host must make the same calls in the same order, except for `note_data_error`.
    """

    def __init__(self, mesh: Mesh):
        self._mesh, self._alone = mesh, jax.process_count() == 1
        self._highest = jax.jit(jnp.max, out_shardings=NamedSharding(mesh, EVERYWHERE))
        self._vote: Any = _Reason.NONE
        self._signals: list[signal.Signals] = []
        self._errors: list[Exception] = []

    def __enter__(self) -> Self:
        handled = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
        self._handlers = {number: signal.signal(number, self._note_signal) for number in handled}
        return self

    def __exit__(self, *error: object) -> None:
        for number, handler in self._handlers.items():
            signal.signal(number, handler)

    def note_data_error(self, error: Exception) -> None:
        self._errors.append(error)

    def vote(self) -> None:
        """Starts a vote, without waiting for it."""
        if not self._alone:
            own = np.full(len(self._mesh.local_devices), self._own_reason(), np.int32)
            self._vote = self._highest(jax.make_array_from_process_local_data(NamedSharding(self._mesh, ROWS), own))

    def agreed(self) -> bool:
        """Whether the last vote was to stop."""
        return self._reason() != _Reason.NONE

    def poll(self) -> bool:
        """Gives the last vote's result, and starts the next."""
        agreed = self.agreed()
        self.vote()
        return agreed

    def settle(self) -> bool:
        """Whether any host wants to stop by now. It waits for the devices."""
        self.vote()
        return self.agreed()

    def stopping_signal(self) -> signal.Signals | None:
        """The signal that stopped the run; SIGTERM where another host got it."""
        return [*self._signals, signal.SIGTERM][0] if self._reason() == _Reason.SIGNAL else None

    def data_failed(self) -> bool:
        """Whether the run stopped because some host could not read its data."""
        return self._reason() == _Reason.DATA

    def raise_data_error(self) -> None:
        """Raises that host's error on all of them, once none needs the others for a save."""
        with failing_together():
            if self._errors:
                raise self._errors[0]

    def _reason(self) -> _Reason:
        return self._own_reason() if self._alone else _Reason(int(self._vote))

    def _own_reason(self) -> _Reason:
        return _Reason.DATA if self._errors else _Reason.SIGNAL if self._signals else _Reason.NONE

    def _note_signal(self, number: int, frame: object) -> None:
        if number == signal.SIGINT and number in self._signals:
            raise KeyboardInterrupt
        self._signals.append(signal.Signals(number))
        if log.isEnabledFor(logging.INFO):
            again = b"; press Ctrl-C again to lose it" if number == signal.SIGINT else b""
            with contextlib.suppress(OSError):  # not through the log, which this may have interrupted
                os.write(2, b"Stopping after this update%s.\n" % again)
