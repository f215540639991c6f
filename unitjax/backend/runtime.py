"""What this machine is good at, and the settings of JAX that follow from it."""

import ctypes
import functools
import logging
import os
import platform
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Protocol, get_args

import jax
import jax.numpy as jnp
import numpy as np

from unitjax.backend.accelerators import GpuBackend, TpuBackend
from unitjax.backend.cpu import CpuBackend
from unitjax.backend.installed import accelerator_extra
from unitjax.backend.plain import Backend
from unitjax.backend.sharding import from_every_host, unstack
from unitjax.core.cache import compiled_folder
from unitjax.core.errors import UserError, suggestion
from unitjax.core.options import Kernel, Precision

log = logging.getLogger(__name__)


_SMALL_ACCELERATOR_BYTES = 2**33
_TRAINING_BYTES = 16  # for a parameter, its gradient and its two moments, in float32
_CPU_WORKING_BYTES = 2**30
BACKENDS = {"cpu": CpuBackend, "gpu": GpuBackend, "tpu": TpuBackend}


class _Indexed(Protocol):
    """A batch that knows which examples it holds."""

    @property
    def indices(self) -> np.ndarray: ...


def backend_type() -> type[Backend]:
    """The operations and sizes for the devices that JAX uses."""
    return BACKENDS.get(jax.default_backend(), Backend)


def choose_backend(precision: Precision = "auto", kernel: Kernel = "auto") -> Backend:
    for name, value, choices in (("precision", precision, Precision), ("attention_kernel", kernel, Kernel)):
        if value not in get_args(choices):
            raise UserError(f"{name} cannot be {value!r}. {suggestion(str(value), get_args(choices))}")
    if kernel == "cudnn" and not _has_cudnn_attention():
        raise UserError("The cudnn attention kernel needs an NVIDIA GPU of the Ampere generation or later.")
    if kernel == "auto" and jax.default_backend() == "gpu" and not _has_cudnn_attention():
        kernel = "blockwise"
    if precision == "auto":
        precision = _fastest_precision()
    _warn_of_unused_accelerator()
    return backend_type()(jnp.dtype(precision), kernel)


def _nvidia_generation() -> float:
    """The GPU's compute capability: 7 for the first with tensor cores, 8 for Ampere. Other devices have 0."""
    device = jax.local_devices()[0]
    return float(device.compute_capability) if "cuda" in device.client.platform_version.lower() else 0


def _has_cudnn_attention() -> bool:
    return _nvidia_generation() >= 8


def _fastest_precision() -> Precision:
    if jax.default_backend() == "cpu":
        description = Path("/proc/cpuinfo")
        has_bfloat16 = description.exists() and "avx512_bf16" in description.read_text(encoding="utf-8")
    else:
        has_bfloat16 = jax.default_backend() == "tpu" or _nvidia_generation() >= 8
    return "bfloat16" if has_bfloat16 else "float16" if _nvidia_generation() >= 7 else "float32"


@functools.cache
def _warn_of_unused_accelerator() -> None:
    """JAX falls back on the CPU without its plugin, or with one of another version."""
    chosen = jax.config.values["jax_platforms"] == "cpu" or os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if jax.default_backend() == "cpu" and not chosen and (extra := accelerator_extra()):
        log.warning(
            'This machine has a %s, but JAX is using the CPU. In unitjax\'s folder, run: pip install -e ".[%s]"',
            "GPU" if extra == "cuda" else "TPU",
            extra,
        )


def pass_frames() -> int | None:
    return backend_type().training_pass_frames


def inference_frames() -> int:
    """Over all devices, in a pass that keeps no cache and no gradient."""
    return backend_type().inference_pass_frames * jax.device_count()


def working_bytes() -> int:
    """How much memory a batch of inference may fill, over all devices."""
    if jax.default_backend() == "cpu":
        return _CPU_WORKING_BYTES
    limit = (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit", _SMALL_ACCELERATOR_BYTES)
    return (min(from_every_host(limit >> 20)) << 20) // 6 * jax.device_count()


def overlapped[T, R](function: Callable[[T], R], batches: Iterable[T], at_once: int = 2) -> Iterator[tuple[T, R]]:
    """Each batch with its result. On one device two run at once, which fills the gaps that small operations leave.

    Several devices must all start their programs in the same order.
    """
    batches = list(batches)
    if min(at_once, len(batches)) < 2 or jax.device_count() > 1:
        yield from zip(batches, map(function, batches), strict=True)
        return
    with ThreadPoolExecutor(at_once) as threads:
        yield from zip(batches, threads.map(function, batches), strict=True)


def best_parts() -> int:
    """Into how many batches to split decoding that would fit one. They are then `overlapped`."""
    return backend_type().decoding_parts if jax.device_count() == 1 else 1


def by_row[B: "_Indexed"](function: Callable[[B], Any], batches: Iterable[B]) -> list[Any]:
    """Each example's row of its batch's result, in the examples' order."""
    found: dict[int, Any] = {}
    for batch, result in overlapped(function, batches):
        found.update(zip(batch.indices.tolist(), unstack(result, len(batch.indices)), strict=True))
    return [found[index] for index in range(len(found))]


def check_training_memory(parameters: int) -> None:
    """Refuses a model that cannot be trained in a CPU's memory, where the system would kill it without a word."""
    needed = parameters * _TRAINING_BYTES / jax.process_count()
    if jax.default_backend() == "cpu" and needed > (memory := os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")):
        raise UserError(
            f"Out of memory: training {parameters / 1e6:,.0f} M parameters takes at least {needed / 2**30:,.0f} GiB, "
            f"and this machine has {memory / 2**30:,.0f}. Choose a smaller model."
        )


def release_free_memory() -> None:
    """Has glibc give back what compiling and loading left behind, often several hundred MB."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


@functools.cache
def use_compile_cache() -> None:
    """Keeps compiled programs between runs, unless JAX's cache was already set up or turned off."""
    if jax.config.values["jax_compilation_cache_dir"] is not None:
        return
    if jax.distributed.is_initialized():
        return  # only process 0 would write to its own, and hosts that compile different things wait for each other
    if folder := compiled_folder():
        jax.config.update("jax_compilation_cache_dir", str(folder))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.2)
