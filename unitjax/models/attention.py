"""The attention function, and its choice of kernel."""

import functools
import logging
import math

import jax
import jax.numpy as jnp
from jax import Array

from unitjax.models.blockwise import blockwise_attention
from unitjax.models.cache import KeyValues, Slots, attend_to_cache
from unitjax.models.dropout import Noise, dropout
from unitjax.models.numerics import Numerics
from unitjax.sharding import on_own_rows

log = logging.getLogger(__name__)


def attention(
    queries: Array,
    keys: Array,
    values: Array,
    numerics: Numerics,
    *,
    lengths: Array | None = None,
    dropout_rate: float = 0.0,
    noise: Noise | None = None,
    cache: KeyValues | None = None,
    slots: Slots | None = None,
) -> tuple[Array, KeyValues | None]:
    """Attention over [row, channel, time, head, d]: to a row's first `lengths` keys, or else causal.

    Causal keys may come several to a frame.

    With a cache, the keys and values are stored in it: from its start, or in `slots`, which then also
    say what each query sees.
    """
    rows, channels, time, heads, width = queries.shape
    per_frame = keys.shape[2] // time if lengths is None else 1
    # One mask per head and key, shared by the queries, is the same as dropping values: any kernel can do it.
    values = dropout(values, dropout_rate, noise, (*values.shape[:-1], 1))
    keys, values = keys.astype(numerics.dtype), values.astype(numerics.dtype)
    if cache is not None and slots is not None:
        slots = slots.for_keys(per_frame)
        cache = cache.write(heads_first(keys), heads_first(values), slots.write)
        return recall(queries, cache, slots.visible, numerics), cache
    if cache is not None:
        cache = cache.write(heads_first(keys), heads_first(values), None)
    kernel = functools.partial(_KERNELS[choose_kernel(numerics, width, per_frame)], platform=numerics.platform)
    sequences = (x.reshape(rows * channels, -1, heads, width) for x in (_scaled(queries, numerics), keys, values))
    out = on_own_rows(kernel)(*sequences, None if lengths is None else jnp.repeat(lengths, channels))
    return out.reshape(queries.shape), cache


def recall(queries: Array, cache: KeyValues, visible: Array, numerics: Numerics) -> Array:
    """Attention to the `visible` [row, time, slot] keys of a cache, which stays as it is."""
    rows, channels, time, heads, width = queries.shape
    out = attend_to_cache(heads_first(_scaled(queries, numerics)), cache, visible, numerics.platform)
    return out.reshape(rows, channels, heads, time, width).swapaxes(2, 3)


def heads_first(x: Array) -> Array:
    """The layout of a cache."""
    rows, channels, time, heads, width = x.shape
    return x.swapaxes(2, 3).reshape(rows, channels * heads, time, width)


def _scaled(queries: Array, numerics: Numerics) -> Array:
    return (queries * queries.shape[-1] ** -0.5).astype(numerics.dtype)


@functools.cache
def choose_kernel(numerics: Numerics, width: int, keys_per_frame: int) -> str:
    """The kernel asked for, or else the platform's own, if it can take the shape."""
    wanted: str = numerics.kernel
    if wanted == "auto":
        wanted = {"gpu": "cudnn", "tpu": "splash"}.get(numerics.platform, "blockwise")
    obstacle = None
    if wanted != "blockwise" and keys_per_frame > 1:
        obstacle = "cannot attend to several channels at once"
    elif wanted == "cudnn" and (numerics.dtype != jnp.bfloat16 or width % 8 or width > 128):
        obstacle = "needs bfloat16 and a head size that is a multiple of 8, up to 128"
    log.info("Attention kernel: %s", f"blockwise ({wanted} {obstacle})" if obstacle else wanted)
    return "blockwise" if obstacle else wanted


def _cudnn(queries: Array, keys: Array, values: Array, lengths: Array | None, platform: str) -> Array:
    return jax.nn.dot_product_attention(
        queries,
        keys,
        values,
        scale=1.0,
        is_causal=lengths is None,
        key_value_seq_lengths=None if lengths is None else jnp.maximum(lengths, 1),  # a filler row has none
        implementation="cudnn",
    )


def _splash(queries: Array, keys: Array, values: Array, lengths: Array | None, platform: str) -> Array:
    from jax.experimental.pallas.ops.tpu import splash_attention as splash  # slow to import

    def padded(x: Array) -> Array:
        """Padding comes last, where either mask hides it."""
        return jnp.pad(x.swapaxes(1, 2), ((0, 0), (0, 0), (0, -x.shape[1] % 128), (0, 0)))

    rows, time, heads, _ = queries.shape
    queries, keys, values = map(padded, (queries, keys, values))
    shape = (queries.shape[2], keys.shape[2])
    block = math.gcd(*shape, 512)
    sizes = dict.fromkeys(("block_q", "block_kv", "block_q_dkv", "block_kv_dkv", "block_q_dq", "block_kv_dq"), block)
    kernel = splash.make_splash_mha_single_device(
        splash.MultiHeadMask([splash.CausalMask(shape) if lengths is None else splash.FullMask(shape)] * heads),
        block_sizes=splash.BlockSizes(**sizes),  # type: ignore[arg-type]
        interpret=platform != "tpu",
    )
    segments = None
    if lengths is not None:
        hidden = jnp.arange(shape[1]) >= jnp.maximum(lengths, 1)[:, None]
        segments = splash.SegmentIds(jnp.zeros((rows, shape[0]), jnp.int32), hidden.astype(jnp.int32))
    return jnp.asarray(jax.vmap(kernel)(queries, keys, values, segments))[:, :, :time].swapaxes(1, 2)


_KERNELS = {"blockwise": blockwise_attention, "cudnn": _cudnn, "splash": _splash}
