"""Running a command: logging, and errors without a traceback."""

import contextlib
import gc
import logging
import os
import sys
import threading
import traceback
from collections.abc import Callable
from typing import NoReturn

from tqdm import tqdm

from unitjax.core.errors import UserError

_OUT_OF_MEMORY = (
    "Out of memory. Lower max_tokens (in training, raise train.update_freq to match), or choose a smaller model."
)


def run(main: Callable[[], int | None]) -> NoReturn:
    """Runs a command's `main` and exits. A user's mistake is reported without a traceback."""
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    log = logging.getLogger("unitjax")
    log.addHandler(logging.StreamHandler())
    log.setLevel(logging.INFO)
    log.propagate = False
    _hide_repeated_errors()
    tqdm.set_lock(threading.RLock())  # its own is a semaphore, which Python would report as leaked after an error
    # Looking for cycles among JAX's modules, while they load and again at exit, costs a command about a second.
    gc.set_threshold(200_000)
    try:
        status = main()
        gc.freeze()
        sys.exit(status)
    except KeyboardInterrupt:
        _fail("interrupted", 130)
    except UserError as error:
        _fail(str(error))
    except OSError as error:
        _fail(f"{error.filename}: {error.strerror}" if error.filename else str(error))
    except Exception as error:
        _fail(_OUT_OF_MEMORY if _is_out_of_memory(error) else traceback.format_exc())


def _is_out_of_memory(error: Exception) -> bool:
    """Recognises the different errors of NumPy, of XLA on an accelerator and of XLA on a CPU."""
    signs = ("resource_exhausted", "out of memory", "bad_alloc")
    return isinstance(error, MemoryError) or any(sign in str(error).lower() for sign in signs)


def _hide_repeated_errors() -> None:
    """Silences Orbax's threads and abandoned reads, which repeat an error that it also raises in our thread."""

    def report(unraisable: "sys.UnraisableHookArgs") -> None:
        if str(unraisable.exc_value) != "Event loop is closed":
            sys.__unraisablehook__(unraisable)

    sys.unraisablehook = report
    logging.getLogger("asyncio").disabled = True
    logging.getLogger("absl").addFilter(lambda x: not (x.exc_info or str(x.msg).startswith("Failed to get metadata")))


def _fail(message: str, status: int = 1) -> NoReturn:
    with contextlib.suppress(OSError):
        sys.stdout.flush()
    print(f"error: {message}", file=sys.stderr, flush=True)
    os._exit(status)  # a normal exit would wait minutes for other hosts, or for the threads of a failed save
