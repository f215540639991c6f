import jax
import jax.numpy as jnp
import numpy as np
import pytest

from unitjax.backend.accelerators import GpuBackend, TpuBackend
from unitjax.backend.cpu import CpuBackend
from unitjax.backend.plain import choose_kernel
from unitjax.backend.runtime import choose_backend
from unitjax.models.layers.attention import attend
from unitjax.models.layers.context import Context
from unitjax.models.layers.dropout import DropoutRng, keep_mask, split


def skip_without_gpu(kernel):
    if kernel == "cudnn" and jax.default_backend() != "gpu":
        pytest.skip("cuDNN needs a GPU")


def formula(queries, keys, values):
    time, per_frame = queries.shape[2], keys.shape[2] // queries.shape[2]
    scores = jnp.einsum("bcqhd,bckhd->bchqk", queries, keys, precision="highest") / queries.shape[-1] ** 0.5
    visible = np.arange(time)[:, None] >= np.arange(time * per_frame) // per_frame
    weights = jax.nn.softmax(jnp.where(visible, scores, -jnp.inf))
    return jnp.einsum("bchqk,bckhd->bcqhd", weights, values, precision="highest")


@pytest.mark.parametrize(
    ("kernel", "precision", "time", "keys"),
    [
        ("blockwise", "bfloat16", 7, 11),
        ("blockwise", "float32", 530, 1030),
        ("splash", "bfloat16", 130, 70),
        ("cudnn", "bfloat16", 7, 11),
        ("cudnn", "bfloat16", 1, 3),
        ("cudnn", "bfloat16", 300, 131),
    ],
)
def test_attention_to_the_first_keys_of_each_row_follows_the_formula(kernel, precision, time, keys):
    skip_without_gpu(kernel)
    random, lengths = np.random.default_rng(0), jnp.array([keys, 1, keys // 2])
    inputs = [jnp.float32(random.normal(size=(3, 1, size, 2, 8))) for size in (time, keys, keys)]

    def reference(*inputs):
        with jax.default_matmul_precision("highest"):
            return jax.nn.dot_product_attention(*(x[:, 0] for x in inputs), key_value_seq_lengths=lengths)[:, None]

    backend = choose_backend(precision, kernel)
    errors = relative_errors(lambda *inputs: attend(*inputs, backend, Context(lengths=lengths))[0], reference, *inputs)
    assert max(errors) < (1e-5 if precision == "float32" else 2e-2)


def relative_errors(function, reference, *inputs):
    """Of the output and of each input's gradient."""

    def results(function, inputs):
        out, backward = jax.vjp(lambda *inputs: function(*inputs).astype(jnp.float32), *inputs)
        return out, *backward(jnp.cos(jnp.arange(out.size, dtype=jnp.float32)).reshape(out.shape))

    pairs = zip(*(jax.jit(results, static_argnums=0)(each, inputs) for each in (function, reference)), strict=True)
    return [np.linalg.norm(ours - theirs) / max(np.linalg.norm(theirs), 1) for ours, theirs in pairs]


@pytest.mark.parametrize(
    ("kernel", "precision", "time", "per_frame", "width"),
    [
        ("blockwise", "float32", 37, 1, 8),
        ("blockwise", "float32", 601, 2, 8),
        ("blockwise", "bfloat16", 1, 1, 4),
        ("blockwise", "bfloat16", 64, 1, 32),
        ("blockwise", "bfloat16", 1100, 1, 16),
        ("splash", "bfloat16", 300, 1, 64),
        ("splash", "bfloat16", 128, 1, 64),
        ("cudnn", "bfloat16", 37, 1, 8),
        ("cudnn", "bfloat16", 2048, 1, 64),
    ],
)
def test_each_kernel_and_its_gradients_match_the_plain_formula(kernel, precision, time, per_frame, width):
    skip_without_gpu(kernel)
    random, backend = np.random.default_rng(0), choose_backend(precision, kernel)
    inputs = [random.standard_normal((1, 2, time * n, 3, width), np.float32) for n in (1, per_frame, per_frame)]
    errors = relative_errors(lambda *inputs: attend(*inputs, backend, Context())[0], formula, *inputs)
    assert max(errors) < (1e-5 if precision == "float32" else 1.5e-2)


@pytest.mark.parametrize(
    ("rows", "inputs", "outputs"), [(1, 16, 40), (2, 3, 5), (70, 40, 16), (130, 16, 200), (64, 1, 9)]
)
def test_bfloat16_products_and_their_gradients_are_close_in_any_shape(rows, inputs, outputs):
    random, backend = np.random.default_rng(0), choose_backend("bfloat16")
    x, weight = (random.standard_normal((size, inputs), np.float32) for size in (rows, outputs))
    errors = relative_errors(lambda x, w: backend.linear(x, w), lambda x, w: (x[:, None] * w).sum(-1), x, weight)
    assert max(errors) < 1e-2


@pytest.mark.parametrize(
    ("backend", "width", "per_frame", "expected"),
    [
        (CpuBackend(jnp.bfloat16, "auto"), 64, 1, "blockwise"),
        (GpuBackend(jnp.bfloat16, "auto"), 64, 1, "cudnn"),
        (TpuBackend(jnp.bfloat16, "auto"), 64, 1, "splash"),
        (TpuBackend(jnp.float32, "auto"), 64, 1, "blockwise"),
        (TpuBackend(jnp.bfloat16, "blockwise"), 64, 1, "blockwise"),
        (GpuBackend(jnp.float32, "auto"), 64, 1, "blockwise"),
        (GpuBackend(jnp.bfloat16, "cudnn"), 12, 1, "blockwise"),
        (TpuBackend(jnp.bfloat16, "auto"), 64, 2, "blockwise"),
    ],
)
def test_the_kernel_follows_the_platform_unless_it_cannot_take_the_shape(backend, width, per_frame, expected):
    assert choose_kernel(backend, width, per_frame) == expected


def test_attention_dropout_is_right_on_average_and_shares_its_mask_among_queries():
    ones = jnp.ones((4000, 1, 3, 1, 2))
    rng = DropoutRng.for_rows(jax.random.key(0), jnp.arange(4000))
    out = np.asarray(attend(ones, ones, ones, choose_backend("float32"), Context(rng), 0.25)[0])
    np.testing.assert_allclose(out.mean(0), 1, atol=0.03)
    # Query t averages keys 0 to t, so one shared mask can be read back from the outputs.
    mask = np.diff(out[:, 0, :, 0, 0] * [1, 2, 3] * 0.75, prepend=0)
    np.testing.assert_allclose(mask, mask > 0.5, atol=1e-5)


def test_dropout_masks_have_the_rate_and_are_independent_across_rows_sites_and_neighbours():
    first, second = split(DropoutRng.for_rows(jax.random.key(0), jnp.arange(2)), 2)
    masks = np.concatenate([keep_mask(rng, (2, 200_001), 0.1) for rng in (first, second)])
    np.testing.assert_allclose(masks.mean(1), 0.9, atol=0.003)
    np.testing.assert_allclose(np.corrcoef([*masks[:, 1:], masks[0, :-1]]), np.eye(5), atol=0.01)
