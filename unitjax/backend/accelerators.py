"""GPUs and TPUs, whose compilers do well with the plain operations."""

from unitjax.backend.plain import Backend


class GpuBackend(Backend):
    native_kernel = "cudnn"


class TpuBackend(Backend):
    native_kernel = "splash"
