"""The accelerators' own attention kernels, over scaled queries, keys and values [row, time, head, d]."""

import math

import jax
import jax.numpy as jnp
from jax import Array

SPLASH_BLOCK = 128  # the fewest frames that the TPU's kernel takes at a time


def cudnn_attention(queries: Array, keys: Array, values: Array, lengths: Array | None) -> Array:
    """cuDNN's kernel for NVIDIA GPUs. Its gradient needs even lengths, so a frame is added that the mask hides."""
    even = (jnp.pad(x, ((0, 0), (0, x.shape[1] % 2), (0, 0), (0, 0))) for x in (queries, keys, values))
    return jax.nn.dot_product_attention(
        *even,
        scale=1.0,
        is_causal=lengths is None,
        key_value_seq_lengths=None if lengths is None else jnp.maximum(lengths, 1),  # a filler row has none
        implementation="cudnn",
    )[:, : queries.shape[1]]


def splash_attention(queries: Array, keys: Array, values: Array, lengths: Array | None, emulate: bool) -> Array:
    """Pallas's kernel for TPUs. Other hardware can only `emulate` it."""
    from jax.experimental.pallas.ops.tpu import splash_attention as splash  # slow to import

    def padded(x: Array) -> Array:
        """Padding comes last, where either mask hides it."""
        return jnp.pad(x.swapaxes(1, 2), ((0, 0), (0, 0), (0, -x.shape[1] % _splash_block(x.shape[1])), (0, 0)))

    rows, time, heads, _ = queries.shape
    queries, keys, values = map(padded, (queries, keys, values))
    shape = (queries.shape[2], keys.shape[2])
    block = math.gcd(*shape, 512)
    sizes = dict.fromkeys(("block_q", "block_kv", "block_q_dkv", "block_kv_dkv", "block_q_dq", "block_kv_dq"), block)
    kernel = splash.make_splash_mha_single_device(
        splash.MultiHeadMask([splash.CausalMask(shape) if lengths is None else splash.FullMask(shape)] * heads),
        block_sizes=splash.BlockSizes(**sizes),  # type: ignore[arg-type]
        interpret=emulate,
    )
    segments = None
    if lengths is not None:
        hidden = jnp.arange(shape[1]) >= jnp.maximum(lengths, 1)[:, None]
        segments = splash.SegmentIds(jnp.zeros((rows, shape[0]), jnp.int32), hidden.astype(jnp.int32))
    return jnp.asarray(jax.vmap(kernel)(queries, keys, values, segments))[:, :, :time].swapaxes(1, 2)


def _splash_block(time: int) -> int:
    """The largest block size that adds at most an eighth of padding."""
    return next((block for block in (512, 256) if -time % block <= time // 8), SPLASH_BLOCK)
