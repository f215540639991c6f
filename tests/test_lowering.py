"""The published configs lower for accelerators. That shows that the programs are valid, not how they run."""

import os
import re
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AbstractMesh, AxisType

import unitjax
from experiments.abstract import dialogue_for, shaped, update_and_arguments
from unitjax.backend.accelerators import GpuBackend, TpuBackend
from unitjax.backend.sharding import AXIS, ROWS
from unitjax.decode.driver import Driver
from unitjax.decode.rules import Rules
from unitjax.models.ensembles import DialogueEnsemble

TARGETS = [("tpu", TpuBackend(jnp.bfloat16)), ("cuda", GpuBackend(jnp.bfloat16, "blockwise"))]


def mesh_of(devices):
    return AbstractMesh((devices,), (AXIS,), (AxisType.Auto,))


def lowered(function, target, *arguments, **static):
    """Exporting refuses callbacks, so a program that passes never returns to Python."""
    exported = jax.export.export(function, platforms=[target])(*arguments, **static)
    assert ("tpu_custom_call" in exported.mlir_module()) == (target == "tpu")
    assert "6144x6144" not in exported.mlir_module()
    return exported


@pytest.mark.parametrize(("target", "backend"), TARGETS)
@pytest.mark.parametrize("name", ["dgslm_base", "dgslm_big"])
def test_the_update_lowers(name, target, backend):
    update, arguments = update_and_arguments(unitjax.load_config(name), mesh_of(8), backend)
    assert lowered(update, target, *arguments).nr_devices == 8


def test_the_big_model_lowers_fully_sharded_over_256_tpu_devices():
    changes = {"train.fully_sharded": True, "data.max_tokens": 256 * 6144, "train.update_freq": 1}
    update, arguments = update_and_arguments(
        unitjax.load_config("dgslm_big", changes), mesh_of(256), TpuBackend(jnp.bfloat16)
    )
    assert lowered(update, "tpu", *arguments).nr_devices == 256
    leaves = jax.tree.leaves(arguments[0])
    assert sum(np.prod(x.sharding.shard_shape(x.shape)) for x in leaves) < sum(x.size for x in leaves) / 150


@pytest.mark.parametrize(("target", "backend"), TARGETS)
@pytest.mark.parametrize("name", ["dgslm_base", "dgslm_big"])
def test_each_decoder_lowers_as_one_program(name, target, backend):
    task, mesh = dialogue_for(unitjax.load_config(name), backend), mesh_of(4)
    rules = Rules(np.ones((2, 504), bool), np.ones(2, np.float32), np.float32(1))
    decoder = Driver(lambda params, batch, temperature: DialogueEnsemble([task.bind(params)]), [], rules, mesh)
    rows = {"given": np.zeros((4, 2, 2048), "i4"), "known": np.zeros(4, "i4"), "total": np.zeros(4, "i4")}
    batch = shaped(rows | {"frame_seeds": np.zeros((4, 1, 2048), "u4")}, mesh, ROWS)
    shared = shaped((task.abstract_model.shapes, rules, np.uint32(0), np.float32(0.9)), mesh)
    assert (
        lowered(
            decoder.sample_batch.compiled, target, batch, shared, prefill=1536, slots=0, top_k=20, chunk=5
        ).nr_devices
        == 4
    )
    assert (
        lowered(decoder.search_batch.compiled, target, batch, shared[:2], prefill=1536, slots=0, beam=5).nr_devices == 4
    )


@pytest.mark.parametrize("sharded", [False, True])
def test_devices_exchange_weights_and_gradients_but_never_activations(sharded):
    code = f"""
import jax, unitjax
from experiments.abstract import update_and_arguments
from unitjax.backend.cpu import CpuBackend
from unitjax.backend.sharding import device_mesh
changes = {{"data.tokens_per_sample": 1000, "data.max_tokens": 4000, "train.fully_sharded": {sharded}}}
changes |= {{"model.dropout": 0.1, "model.decoder_layers": 2, "model.checkpoint_activations": {sharded}}}
config = unitjax.load_config("dgslm", changes)
update, arguments = update_and_arguments(config, device_mesh(), CpuBackend(jax.numpy.bfloat16))
print(update.lower(*arguments).compile().as_text())
"""
    env = os.environ | {"JAX_NUM_CPU_DEVICES": "4", "JAX_PLATFORMS": "cpu"}
    program = subprocess.check_output([sys.executable, "-c", code], env=env, cwd=Path(__file__).parents[1], text=True)
    exchanged = re.findall(r"= (.*) (?:all-gather|all-reduce|all-to-all|reduce-scatter|collective-permute)\(", program)
    assert exchanged and not [shape for shape in exchanged if re.search(r"\b\d000\b", shape)]
