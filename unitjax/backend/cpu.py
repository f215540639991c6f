"""The operations as XLA's CPU backend runs them fastest.

It widens whole bfloat16 arrays to move parts of them, has a fast bfloat16 product for one operand order only, and
schedules work as early as it can.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from unitjax.backend.arrays import Taps, from_bits, moved, product, row_sums, to_bits
from unitjax.backend.blockwise import Softmax, absorb_keys, blockwise_attention
from unitjax.backend.gradients import with_tuned_gradient
from unitjax.backend.plain import NORM_EPSILON, Backend, Layer
from unitjax.backend.sharding import rows_are_spread

SLOT_BLOCK, SMALL_BLOCK = 256, 32  # slots of a cache that are read at a time
_STRIP = 64
_FEW_ROWS = 64  # up to which a float32 product is up to twice as fast with the weight on the left
_CACHED_SCORES = 2**18  # as many attention scores as stay in a core's cache
_dot = functools.partial(jnp.dot, precision=lax.Precision.HIGHEST)


class CpuBackend(Backend):
    training_pass_frames = 512  # short passes use the same memory again, while it is still in the cache
    inference_pass_frames = 1024
    feature_tile_frames = 64  # their samples stay in a core's cache through all the convolutions
    codec_batch = (1, 16)
    hypotheses_at_once = 160  # few enough that the rows of a batch end at about the same step
    decoding_parts = 2  # one fills the gaps that the other's small operations leave

    @classmethod
    def guessed_frames(cls, samples: int) -> int:
        """Fewer frames for several samples: a pass is then bound by arithmetic, and wrong guesses cost time."""
        return 3 if samples > 2 else 5

    def linear(self, x: Array, weight: Array) -> Array:
        tuned = functools.partial(_project, dtype=self.dtype)
        return with_tuned_gradient(tuned, super().linear, x.reshape(-1, x.shape[-1]), weight).reshape(*x.shape[:-1], -1)

    def convolve(self, x: Array, weight: Array, taps: Taps) -> Array:
        if (groups := taps.kernel * x.shape[3] // weight.shape[1]) > 1:
            inputs = jnp.moveaxis(x.reshape(*x.shape[:3], groups, -1), 3, 0)
            weights = weight.reshape(groups, -1, weight.shape[1])
            outputs = lax.map(lambda group: self.convolve(group[0], group[1], taps), (inputs, weights))
            return jnp.moveaxis(outputs, 0, 3).reshape(*outputs.shape[1:4], -1)
        return _convolve_by_product(x, weight, taps, self)

    def layer_norm(self, x: Array, scale: Array, bias: Array) -> Array:
        return with_tuned_gradient(_normalize, super().layer_norm, x, scale, bias)

    def row_sums(self, x: Array) -> Array:
        return row_sums(x)

    def relu(self, x: Array) -> Array:
        return _relu(x)

    def attend_blockwise(self, queries: Array, keys: Array, values: Array, lengths: Array | None) -> Array:
        return blockwise_attention(queries, keys, values, lengths, _CACHED_SCORES)

    def to_cache(self, x: Array) -> Array:
        return to_bits(x.astype(self.dtype))

    def attend_to_cache(self, queries: Array, keys: Array, values: Array, visible: Array) -> Array:
        return _attend_to_cache(queries, (keys, values), visible)

    def recomputing(self, apply: Layer) -> Layer:
        """XLA drops `jax.checkpoint`'s barrier and reuses the first pass. Depending on the gradient prevents that."""

        def recomputed(layer: Any, x: Array, context: Any) -> tuple[Array, Any]:
            if context.cache:
                return apply(layer, x, context)
            inputs, tree = jax.tree.flatten((x, layer, context))

            def plain(*inputs: Array) -> Array:
                x, layer, context = jax.tree.unflatten(tree, inputs)
                return apply(layer, x, context)[0]

            def backward(inputs: tuple[Array, ...], gradient: Array) -> tuple[Array, ...]:
                return jax.vjp(plain, inputs[0] + 0 * gradient[..., :1], *inputs[1:])[1](gradient)

            tuned = jax.custom_vjp(plain)
            tuned.defvjp(lambda *inputs: (plain(*inputs), inputs), backward)
            return with_tuned_gradient(tuned, plain, *inputs), {}

        return recomputed


@jax.custom_jvp
def _relu(x: Array) -> Array:
    return jnp.maximum(x, 0)


# Told from the output, which the next product keeps anyway, the slope needs no array of its own.
_relu.defjvps(lambda tangent, out, x: jnp.where(to_bits(out) != 0, tangent, 0))


# JAX's own derivative would multiply float32 gradients, at half the speed or less.
@functools.partial(jax.custom_vjp, nondiff_argnums=(2,))
def _project(x: Array, weight: Array, dtype: DTypeLike) -> Array:
    if dtype == jnp.float32 and len(x) <= _FEW_ROWS:
        # The right operand is repacked at every call, so the small one goes there. The barrier keeps that order.
        return lax.optimization_barrier(_dot(weight.astype(dtype), x.astype(dtype).T)).T
    return product("mi,oi->mo", x, weight, dtype)


def _project_forward(x: Array, weight: Array, dtype: DTypeLike) -> tuple[Array, tuple[Array, Array]]:
    return _project(x, weight, dtype), (x, weight)


def _project_backward(dtype: DTypeLike, saved: tuple[Array, Array], gradient: Array) -> tuple[Array, Array]:
    x, weight = saved
    x_gradient = product("mo,oi->mi", gradient, weight, dtype)
    if dtype == jnp.float32 or rows_are_spread():
        weight_gradient = product("mo,mi->oi", gradient, x, dtype)
    elif len(weight) <= weight.shape[1]:
        weight_gradient = product("om,mi->oi", _transpose(gradient.astype(dtype)), x, dtype)
    else:
        weight_gradient = _transpose(product("im,mo->io", _transpose(x.astype(dtype)), gradient, dtype))
    return x_gradient.astype(x.dtype), weight_gradient.astype(weight.dtype)


@jax.jit
def _transpose(matrix: Array) -> Array:
    """The CPU's bfloat16 kernel needs the summed axis last on the left, and XLA folds a plain transpose away.

    A loop over strips keeps it, and is four times as fast as one strided copy.
    """
    bits, rows = to_bits(matrix), len(matrix)
    strip = min(_STRIP, -(-rows // 2))

    def copy(index: Array, out: Array) -> Array:
        part = lax.dynamic_slice_in_dim(bits, index * strip, strip)  # the last strip may overlap the one before
        return lax.dynamic_update_slice_in_dim(out, part.T, index * strip, 1)

    # All of it is overwritten. XLA would allocate constant zeros at the very start of the update.
    return from_bits(lax.fori_loop(0, -(-rows // strip), copy, jnp.full(bits.shape[::-1], bits[0, 0])))


_project.defvjp(_project_forward, _project_backward)


def _convolve_by_product(x: Array, weight: Array, taps: Taps, backend: Backend) -> Array:
    """A convolution as one matrix product. XLA's own has no bfloat16 kernel, and is 50 times as slow inside a loop.

    Some taps are gathered before it and the others added up after it, whichever way moves the least memory.
    """
    (kernel, stride, dilation, _), outputs, frames = taps, len(weight), taps.frames(x.shape[2])
    choices = [count for count in range(1, kernel + 1) if kernel % count == 0 and (stride == 1 or count == kernel)]
    gathered = min(choices, key=lambda count: count * x.shape[3] + 2 * kernel // count * outputs)
    if weight.size > kernel * x.size:  # with few frames, rearranging the weight would cost the most
        gathered = kernel
    windows = taps.gather(x.astype(backend.dtype), gathered, frames + (kernel - gathered) * dilation)
    if gathered == kernel:
        return backend.linear(windows, weight)
    by_shift = moved(lambda w: jnp.concatenate(jnp.split(w, kernel // gathered, 1)), weight)
    parts = jnp.split(backend.linear(windows, by_shift), kernel // gathered, -1)
    shifts = (part[:, :, index * gathered * dilation :][:, :, :frames] for index, part in enumerate(parts))
    return functools.reduce(jnp.add, shifts)


# This keeps one array for the backward pass, where the plain form keeps four.
@jax.custom_vjp
def _normalize(x: Array, scale: Array, bias: Array) -> Array:
    return _norm_forward(x, scale, bias)[0]


def _norm_forward(x: Array, scale: Array, bias: Array) -> tuple[Array, tuple[Array, ...]]:
    mean = row_sums(x) / len(scale)
    gain = lax.rsqrt(jnp.maximum(row_sums(x * x) / len(scale) - mean * mean, 0) + NORM_EPSILON)
    return (x - mean) * gain * scale + bias, (x, mean, gain, scale)


def _norm_backward(saved: tuple[Array, ...], gradient: Array) -> tuple[Array, ...]:
    """Weighted sums are written as products with a vector, because XLA stores any broadcast that feeds a sum."""
    shape, scale = gradient.shape, saved[3]
    x, mean, gain, gradient = (array.reshape(-1, array.shape[-1]) for array in (*saved[:3], gradient))
    with_x = gradient * x
    shift = _dot(gradient, scale)[:, None] / len(scale)
    along_x = (_dot(with_x, scale)[:, None] / len(scale) - mean * shift) * gain * gain
    d_x = gain * (gradient * scale - shift - (x - mean) * along_x)
    d_scale = _dot(gain[:, 0], with_x) - _dot((gain * mean)[:, 0], gradient)
    return d_x.reshape(shape), d_scale, gradient.sum(0)


_normalize.defvjp(_norm_forward, _norm_backward)


@jax.jit
def _attend_to_cache(queries: Array, cache: tuple[Array, Array], visible: Array) -> Array:
    """Scaled queries [row, head, frame, d] over the blocks of slots that are in use."""
    rows, _, capacity, _ = cache[0].shape
    if capacity < SLOT_BLOCK and (capacity % SMALL_BLOCK or capacity == SMALL_BLOCK):
        softmax = absorb_keys(None, queries, from_bits(cache[0]), from_bits(cache[1]), visible[:, None])
        return softmax.weighted / softmax.total
    block = math.gcd(capacity, SLOT_BLOCK if capacity >= SLOT_BLOCK else SMALL_BLOCK)
    group = 1 if block == SLOT_BLOCK else rows  # alone, a large block stays in the core's cache
    # Slots are handed out lowest first, but an old one may lie above those being written.
    filled = jnp.where(visible.any(1), jnp.arange(capacity) // block + 1, 0).reshape(-1, group * capacity).max(1)

    def attend(index: Array) -> Array:
        own = lax.dynamic_slice_in_dim(queries, index * group, group)

        def absorb(j: Array, softmax: Softmax) -> Softmax:
            def part(x: Array) -> Array:
                start = (index * group, 0, j * block, 0)[: x.ndim]
                return lax.dynamic_slice(x, start, (group, x.shape[1], block, *x.shape[3:]))

            keys, values = (from_bits(part(pool)) for pool in cache)
            return absorb_keys(softmax, own, keys, values, part(visible)[:, None])

        softmax = lax.fori_loop(0, filled[index], absorb, Softmax.empty(own.shape))
        return softmax.weighted / softmax.total

    return lax.map(attend, jnp.arange(rows // group)).reshape(queries.shape)
