"""The attention function, and its choice of kernel."""

import functools
import logging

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
    dropout_rate: float = 0.0,
    noise: Noise | None = None,
    cache: KeyValues | None = None,
    slots: Slots | None = None,
) -> tuple[Array, KeyValues | None]:
    """Causal attention over [row, channel, time, head, d]. Keys may come several to a frame.

    With a cache, the keys and values are stored in it: from its start, or in `slots`, which then also
    say what each query sees.
    """
    rows, channels, time, heads, width = queries.shape
    # One mask per head and key, shared by the queries, is the same as dropping values: any kernel can do it.
    values = dropout(values, dropout_rate, noise, (*values.shape[:-1], 1))
    queries, keys, values = (x.astype(numerics.dtype) for x in (queries * width**-0.5, keys, values))

    def heads_first(x: Array) -> Array:
        return x.swapaxes(2, 3).reshape(rows, channels * heads, -1, width)

    if cache is not None and slots is not None:
        slots = slots.for_keys(keys.shape[2] // time)
        cache = cache.write(heads_first(keys), heads_first(values), slots.write)
        out = attend_to_cache(heads_first(queries), cache, slots, numerics.platform)
        return out.reshape(rows, channels, heads, time, width).swapaxes(2, 3), cache
    if cache is not None:
        cache = cache.write(heads_first(keys), heads_first(values), None)
    kernel = _KERNELS[choose_kernel(numerics, width, keys.shape[2] // time)]
    sequences = (x.reshape(rows * channels, -1, heads, width) for x in (queries, keys, values))
    out = on_own_rows(functools.partial(kernel, platform=numerics.platform))(*sequences)
    return out.reshape(queries.shape), cache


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


def _cudnn(queries: Array, keys: Array, values: Array, platform: str) -> Array:
    return jax.nn.dot_product_attention(queries, keys, values, scale=1.0, is_causal=True, implementation="cudnn")


def _splash(queries: Array, keys: Array, values: Array, platform: str) -> Array:
    from jax.experimental.pallas.ops.tpu import splash_attention as splash  # slow to import

    _, time, heads, _ = queries.shape
    padded = time + -time % 128  # padding comes last, where the causal mask hides it
    block = next(size for size in (512, 256, 128) if padded % size == 0)
    sizes = dict.fromkeys(("block_q", "block_kv", "block_q_dkv", "block_kv_dkv", "block_q_dq", "block_kv_dq"), block)
    kernel = splash.make_splash_mha_single_device(
        splash.MultiHeadMask([splash.CausalMask((padded, padded))] * heads),
        block_sizes=splash.BlockSizes(**sizes),  # type: ignore[arg-type]
        interpret=platform != "tpu",
    )
    inputs = (jnp.pad(x.swapaxes(1, 2), ((0, 0), (0, 0), (0, padded - time), (0, 0))) for x in (queries, keys, values))
    return jnp.asarray(jax.vmap(kernel)(*inputs))[:, :, :time].swapaxes(1, 2)


_KERNELS = {"blockwise": blockwise_attention, "cudnn": _cudnn, "splash": _splash}
