"""The options of a block, and JAX's transformations on whole networks."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import unitjax
from tests.support import reference_model
from unitjax.backend.arrays import Taps
from unitjax.backend.cpu import CpuBackend
from unitjax.backend.plain import Backend
from unitjax.backend.runtime import choose_backend
from unitjax.models.layers.positions import rotate
from unitjax.tasks import registry

MODERN = {f"model.{name}": True for name in ("rotary_positions", "qk_norm", "rms_norm", "gated_feed_forward")}


def waves(tree):
    return jax.tree.map(lambda x: jnp.cos(jnp.arange(x.size, dtype=jnp.float32)).reshape(x.shape).astype(x.dtype), tree)


def dot(left, right):
    return sum(jnp.vdot(x, y) for x, y in zip(*map(jax.tree.leaves, (left, right)), strict=True))


def test_rotary_scores_depend_only_on_the_distance():
    query, key = np.random.default_rng(0).normal(size=(2, 1, 1, 1, 1, 8))
    score = lambda at, to: float((rotate(query, jnp.array([[at]])) * rotate(key, jnp.array([[to]]))).sum())  # noqa: E731
    assert score(5, 2) == pytest.approx(score(103, 100), abs=1e-4) != score(5, 3)
    assert score(10**9 + 5, 10**9 + 2) == pytest.approx(score(5, 2), abs=1e-4)
    assert score(7, 7) == pytest.approx((query * key).sum(), abs=1e-5)


@pytest.mark.parametrize("name", ["translation", "speech_to_text", "g2p", "text_to_unit"])
def test_every_task_takes_the_modern_parts_and_recomputation_changes_no_gradient(name):
    def objective(recompute):
        changes = MODERN | {"model.checkpoint_activations": recompute, "model.encoder_layers": 1}
        config = unitjax.load_config(name, changes | ({} if name == "g2p" else {"model.decoder_layers": 1}))
        kind = registry.find(name).task
        task = kind(config, kind.gather_assets(config, None), choose_backend("float32"))
        source = task.source(config.data, "valid", training=False)
        batch = source.examples.read(source.plan.batch(0).indices[:2], source.plan.batch(0).width, 0)
        total = lambda tree: jax.tree.map(lambda x: x.sum(0), tree)  # noqa: E731
        return task, lambda params: task.loss(total(task.sums(params, batch, None)), total(task.counts(batch)))

    (task, plain), (_, recomputed) = objective(False), objective(True)
    random = np.random.default_rng(0)
    params = {name: np.float32(random.normal(0, 0.1, x.shape)) for name, x in task.abstract_model.shapes.items()}
    assert not [name for name in params if name.endswith(("self_norm.bias", "layers.0.norms.0.bias"))]
    assert [name for name in params if name.endswith("head_norm.scale")]
    expected, found = (jax.jit(jax.grad(each))(params) for each in (plain, recomputed))
    for name, gradient in expected.items():
        np.testing.assert_allclose(found[name], gradient, rtol=1e-3, atol=1e-5, err_msg=name)
    assert dot(expected, expected) > 0


def test_a_loaded_network_takes_jvp_checkpoint_vmap_and_second_derivatives():
    network, tokens = reference_model("mono").network, np.arange(4, 14).reshape(2, 1, 5)
    direction = waves(network)

    def value(network, tokens=tokens):
        return jnp.sin(network.predict(network(tokens)[0]).logits).sum()

    def slope(step):
        return dot(jax.grad(value)(jax.tree.map(lambda x, d: x + step * d, network, direction)), direction)

    expected = jax.jit(slope)(0.0)
    np.testing.assert_allclose(jax.jit(lambda: jax.jvp(value, (network,), (direction,))[1])(), expected, rtol=1e-3)
    by_row = jax.jit(jax.vmap(lambda row: dot(jax.grad(jax.checkpoint(value))(network, row[None]), direction)))
    np.testing.assert_allclose(by_row(tokens).sum(), expected, rtol=1e-3)
    difference = (jax.jit(slope)(1e-5) - jax.jit(slope)(-1e-5)) / 2e-5
    np.testing.assert_allclose(jax.jit(jax.grad(slope))(0.0), difference, rtol=0.05)


VISIBLE = np.arange(512) % 3 < np.array([1, 2])[None, :, None]
OPERATIONS = {
    "linear": (lambda backend, x, weight: backend.linear(x, weight), [(3, 70, 24), (10, 24)]),
    "convolve": (lambda backend, x, weight: backend.convolve(x, weight, Taps(3, dilation=2)), [(2, 1, 9, 4), (6, 12)]),
    "strided": (lambda backend, x, weight: backend.convolve(x, weight, Taps(5, stride=2)), [(2, 1, 9, 4), (6, 20)]),
    "grouped": (lambda backend, x, weight: backend.convolve(x, weight, Taps(4)), [(2, 1, 9, 4), (6, 8)]),
    "layer_norm": (lambda backend, *inputs: backend.layer_norm(*inputs), [(2, 5, 8), (8,), (8,)]),
}


@pytest.mark.parametrize("name", OPERATIONS)
def test_the_cpus_bfloat16_operations_and_gradients_equal_the_plain_ones(name):
    operation, shapes = OPERATIONS[name]
    inputs = [np.random.default_rng(0).standard_normal(shape, np.float32) for shape in shapes]

    def results(backend):
        output, pullback = jax.vjp(lambda *x: operation(backend, *x), *inputs)
        return output, *pullback(waves(output))

    tuned, plain = (jax.jit(results, static_argnums=0)(each) for each in (CpuBackend(jnp.bfloat16), Backend()))
    for ours, theirs in zip(tuned, plain, strict=True):
        assert np.linalg.norm(ours - theirs) < 0.015 * np.linalg.norm(theirs)


def test_the_cpus_loop_over_a_cache_equals_reading_all_of_it():
    random = np.random.default_rng(0)
    queries, keys, values = (random.standard_normal((1, 2, size, 8), np.float32) for size in (2, 512, 512))
    tuned, plain = (
        backend.attend_to_cache(queries, *(backend.to_cache(jnp.asarray(x)) for x in (keys, values)), VISIBLE)
        for backend in (CpuBackend(), Backend())
    )
    np.testing.assert_allclose(tuned, plain, atol=1e-5)
