"""Runs unitjax's own calls for hardware that is not there. Each program is compiled, and gives zeros."""

import contextlib
import os
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import topologies

from unitjax.backend import runtime
from unitjax.backend.accelerators import GpuBackend, TpuBackend

BACKENDS = {
    "H100": GpuBackend(jnp.dtype("bfloat16")),
    "V100": GpuBackend(jnp.dtype("float16"), "blockwise"),  # like a T4, it has neither bfloat16 nor cuDNN attention
    "TPU": TpuBackend(jnp.dtype("bfloat16")),
}


class Program(NamedTuple):
    text: str  # optimised HLO for a GPU, and StableHLO for a TPU, which can only be lowered
    memory: object


class _Done(Exception):
    pass


def use_gpu_compiler():
    """Call before JAX starts. There is no GPU to tune kernels on, and the CUDA tools come from NVIDIA's wheels."""
    import nvidia

    toolkit = next(path.parents[1] for folder in nvidia.__path__ for path in Path(folder).glob("*/bin/ptxas"))
    flags = "--xla_gpu_autotune_level=0 --xla_gpu_enable_cub_radix_sort=false"
    os.environ["XLA_FLAGS"] = f"{flags} --xla_gpu_cuda_data_dir={toolkit}"
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_enable_compilation_cache", False)


@contextlib.contextmanager
def pretending(hardware, count=1, *, only_first=False):
    """Yields a list, to which every program that unitjax would run on `count` devices is added.

    `only_first` ends the block after one program, for a caller that could make nothing of zeros.
    """
    programs, jit, devices = [], jax.jit, jax.devices()
    if hardware != "TPU":
        description = Path(__file__).with_name("gpus").joinpath(f"{hardware}.txtpb").read_text()
        shape = f"1x{count}x1"
        devices = topologies.get_topology_desc(platform="cuda", target_config=description, topology=shape).devices

    def compile_only(*function, **options):  # as a decorator with options, it gets no function
        jitted = jit(*function, **options)
        if "out_shardings" not in options:  # a part of another program
            return jitted

        def call(*arguments, **static):
            traced = jitted.trace(*arguments, **static)
            if hardware == "TPU":
                programs.append(Program(traced.lower(lowering_platforms=("tpu",)).as_text(), None))
            else:
                # cuDNN builds its attention only with a driver. XLA skips that step only along with cuBLAS.
                lowered = traced.lower()
                without_libraries = "__cudnn$fmha" in lowered.as_text()
                compiled = lowered.compile({"xla_gpu_experimental_disable_binary_libraries": without_libraries})
                programs.append(Program(compiled.as_text(), compiled.memory_analysis()))
            if only_first:
                raise _Done
            return jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), traced.out_info)

        return call

    def shape_only(shape, sharding, read):
        return jax.ShapeDtypeStruct(shape, jax.dtypes.canonicalize_dtype(read(...).dtype), sharding=sharding)

    with (
        contextlib.suppress(_Done),
        mock.patch.multiple(jax, jit=compile_only, devices=lambda: devices, make_array_from_callback=shape_only),
        mock.patch.object(jax, "make_mesh", lambda _, *names, **types: jax.sharding.Mesh(devices, *names, **types)),
        mock.patch.dict(runtime.BACKENDS, cpu=type(BACKENDS[hardware])),
    ):
        yield programs
