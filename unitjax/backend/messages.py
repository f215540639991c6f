"""Messages between hosts that each work on their own devices, and may wait hours for one another.

They go through JAX's coordinator, since collectives time out and cannot carry an error.
"""

import contextlib
import itertools
import json
import time
from collections.abc import Iterator

import jax
from jax._src.distributed import global_state  # JAX has no public way to its coordinator's store

from unitjax.core.errors import UserError
from unitjax.core.files import Json

_ERRORS = "unitjax/errors"
_POLL_SECONDS = 0.1
_rounds = itertools.count()


def exchange(message: Json = None) -> list[Json]:
    """What each process passed, in order. All of them must call this, inside `failing_together`."""
    if jax.process_count() == 1:
        return [json.loads(json.dumps(message))]
    folder, messages = f"unitjax/{next(_rounds)}", []
    _post(f"{folder}/{jax.process_index()}", message)
    for process in range(jax.process_count()):
        while not (posted := _read(f"{folder}/{process}")):
            stop_if_another_failed()
            time.sleep(_POLL_SECONDS)
        messages += posted
    return messages


def stop_if_another_failed() -> None:
    """Raises the error that another host met. Long work should call this now and then."""
    if jax.process_count() > 1 and (errors := [error for error in _read(_ERRORS) if error]):
        raise _FailedElsewhere(errors[0])


@contextlib.contextmanager
def failing_together() -> Iterator[None]:
    """A block that all hosts leave together. An error on one is raised on all, and disconnects them."""
    try:
        yield
        exchange()
    except BaseException as error:
        if jax.process_count() > 1:
            reason = f"Process {jax.process_index()} stopped: {str(error) or type(error).__name__}"
            _post(_ERRORS, None if isinstance(error, _FailedElsewhere) else reason)
            while len(_read(_ERRORS)) < jax.process_count():  # a host that just left would have the others aborted
                time.sleep(_POLL_SECONDS)
            jax.distributed.shutdown()
        raise


class _FailedElsewhere(UserError):
    """Another host's error."""


def _post(folder: str, message: Json) -> None:
    assert global_state.client is not None
    global_state.client.key_value_set(f"{folder}/{jax.process_index()}", json.dumps(message))


def _read(folder: str) -> list[Json]:
    assert global_state.client is not None
    return [json.loads(message) for _, message in sorted(global_state.client.key_value_dir_get(folder))]
