"""The operations whose best form depends on the hardware, in plain JAX.

Axes: B rows, C channels, T frames, H heads, S cache slots, D a width.
"""

import dataclasses
import functools
import logging
from collections.abc import Callable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from unitjax.backend.arrays import Taps, precision_for, product
from unitjax.backend.blockwise import blockwise_attention, masked_scores
from unitjax.backend.fused_attention import SPLASH_BLOCK, cudnn_attention, splash_attention
from unitjax.backend.gradients import with_tuned_gradient
from unitjax.core.options import Kernel

log = logging.getLogger(__name__)

NORM_EPSILON = 1e-5
Layer = Callable[..., tuple[Array, Any]]


@dataclasses.dataclass(frozen=True)
class Backend:
    """How a model computes, as opposed to what. Products have operands of `dtype`, and give float32."""

    dtype: DTypeLike = jnp.float32
    kernel: Kernel = "auto"

    native_kernel: ClassVar[str] = "blockwise"  # what "auto" means
    training_pass_frames: ClassVar[int | None] = None  # with a number, an update is cut into passes of about that size
    inference_pass_frames: ClassVar[int] = 16384  # on each device, with no cache and no gradient
    feature_tile_frames: ClassVar[int | None] = None  # with a number, a waveform is convolved that many at a time
    codec_batch: ClassVar[tuple[int, int]] = (8, 64)  # recordings, and frames of each, in a pass on each device
    hypotheses_at_once: ClassVar[int] = 2048  # in a batch of an encoder-decoder's search
    decoding_parts: ClassVar[int] = 1  # batches to make of decoding that would fit one, to run at once
    passes_per_check: ClassVar[int] = 1  # of decoding, between tests of whether it has finished

    @classmethod
    def guessed_frames(cls, samples: int) -> int:
        """How many frames a pass of sampling scores at once, with this many samples side by side."""
        return 5

    @property
    def scales_loss(self) -> bool:
        """Whether training must scale the loss, to keep small gradients within the range of `dtype`."""
        return self.dtype == jnp.float16

    def linear(self, x: Array, weight: Array) -> Array:
        """[..., in] times a weight [out, in], to [..., out]."""
        return _linear(x.astype(self.dtype), weight.astype(self.dtype))

    def convolve(self, x: Array, weight: Array, taps: Taps) -> Array:
        """A convolution of [B, C, T, in] over time. A weight [out, kernel * in / groups] sets the number of groups."""
        reach = (taps.kernel // 2 * taps.dilation, (taps.kernel - 1) // 2 * taps.dilation)
        y = lax.conv_general_dilated(
            x.reshape(-1, *x.shape[2:]).astype(self.dtype),
            weight.reshape(len(weight), taps.kernel, -1).astype(self.dtype),
            (taps.stride,),
            "VALID" if taps.valid else (reach,),
            rhs_dilation=(taps.dilation,),
            dimension_numbers=("NWC", "OWI", "NWC"),
            feature_group_count=taps.kernel * x.shape[3] // weight.shape[1],
            precision=precision_for(self.dtype),
        )
        return y.reshape(*x.shape[:2], *y.shape[1:]).astype(jnp.float32)

    def layer_norm(self, x: Array, scale: Array, bias: Array) -> Array:
        centered = x - x.mean(-1, keepdims=True)  # XLA makes one GPU kernel of this form, and two of standardize's
        return centered * lax.rsqrt((centered * centered).mean(-1, keepdims=True) + NORM_EPSILON) * scale + bias

    def row_sums(self, x: Array) -> Array:
        """Sums over the last axis, which stays."""
        return x.sum(-1, keepdims=True)

    def relu(self, x: Array) -> Array:
        return jax.nn.relu(x)

    def attend(self, queries: Array, keys: Array, values: Array, lengths: Array | None) -> Array:
        """Attention of scaled queries [B, T, H, D]: to each row's first `lengths` keys, or else causal.

        Causal keys may come several to a frame.
        """
        keys_per_frame = keys.shape[1] // queries.shape[1] if lengths is None else 1
        kernels: dict[str, Callable[..., Array]] = {
            "blockwise": self.attend_blockwise,
            "cudnn": cudnn_attention,
            "splash": functools.partial(splash_attention, emulate=self.native_kernel != "splash"),
        }
        name = choose_kernel(self, queries.shape[-1], keys_per_frame)
        if name == "splash" and self.kernel == "auto" and keys.shape[1] < SPLASH_BLOCK:  # it would be mostly padding
            return dense_attention(queries, keys, values, lengths)
        kernel = kernels[name]
        return with_tuned_gradient(kernel, dense_attention, queries, keys, values, constants=(lengths,))

    def attend_blockwise(self, queries: Array, keys: Array, values: Array, lengths: Array | None) -> Array:
        return blockwise_attention(queries, keys, values, lengths)

    def to_cache(self, x: Array) -> Array:
        """Keys or values in the form in which a cache holds them."""
        return x.astype(self.dtype)

    def attend_to_cache(self, queries: Array, keys: Array, values: Array, visible: Array) -> Array:
        """Attention of scaled queries [B, H, T, D] to the `visible` [B, T, S] slots of a cache [B, H, S, D].

        It reads every slot. A loop over those in use would make an accelerator wait for the host at each turn.
        """
        return _softmax_attention(queries, keys, values, visible[:, None])

    def recomputing(self, apply: Layer) -> Layer:
        """`apply(layer, x, ...)`, made to keep only its inputs for the backward pass."""
        return jax.checkpoint(apply)


def dense_attention(queries: Array, keys: Array, values: Array, lengths: Array | None) -> Array:
    """The formula that the attention kernels compute. It holds all scores at once."""
    time, places = queries.shape[1], jnp.arange(keys.shape[1])
    if lengths is None:
        visible = jnp.arange(time)[:, None] >= places // (len(places) // time)
    else:
        visible = places < lengths[:, None, None, None]
    queries, keys, values = (x.swapaxes(1, 2) for x in (queries, keys, values))
    return _softmax_attention(queries, keys, values, visible).swapaxes(1, 2).astype(queries.dtype)


def _softmax_attention(queries: Array, keys: Array, values: Array, visible: Array) -> Array:
    weights = jax.nn.softmax(masked_scores(queries, keys, visible))
    return product("...qk,...kd->...qd", weights, values, values.dtype)


@functools.cache
def choose_kernel(backend: Backend, width: int, keys_per_frame: int) -> str:
    """The attention kernel that was asked for, or else the platform's own, if it can take the shape."""
    wanted = backend.native_kernel if backend.kernel == "auto" else backend.kernel
    obstacle = None
    if wanted != "blockwise" and keys_per_frame > 1:
        obstacle = "cannot attend to several channels at once"
    elif wanted == "cudnn" and (backend.dtype == jnp.float32 or width % 8 or width > 128):
        obstacle = "needs 16-bit products and a head size that is a multiple of 8, up to 128"
    elif wanted == "splash" and backend.dtype != jnp.bfloat16:
        obstacle = "rounds its products to bfloat16"
    log.info("Attention kernel: %s", f"blockwise ({wanted} {obstacle})" if obstacle else wanted)
    return "blockwise" if obstacle else wanted


@jax.custom_jvp
def _linear(x: Array, weight: Array) -> Array:
    return product("...i,oi->...o", x, weight, x.dtype)


@_linear.defjvp
def _linear_tangent(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    """Tangents have the operands' type. JAX's own rule would multiply float32 gradients, at half the speed or less."""
    (x, weight), (d_x, d_weight) = primals, tangents
    multiply = functools.partial(jnp.einsum, "...i,oi->...o", precision=precision_for(x.dtype))
    return _linear(x, weight), (multiply(d_x, weight) + multiply(x, d_weight)).astype(jnp.float32)
