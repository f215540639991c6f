"""GPUs and TPUs, whose compilers do well with the plain operations."""

from unitjax.backend.plain import Backend


class GpuBackend(Backend):
    native_kernel = "cudnn"
    passes_per_check = 4  # the device waits for the host at each test


class TpuBackend(Backend):
    native_kernel = "splash"
