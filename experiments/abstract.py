"""The programs of a config for hardware that is not there: shapes in, lowered or compiled code out."""

import jax
import numpy as np
from jax.sharding import NamedSharding

from unitjax.backend.sharding import EVERYWHERE
from unitjax.data.batching.pipeline import Layout
from unitjax.data.batching.targets import run_targets
from unitjax.data.formats.dictionary import Dictionary
from unitjax.tasks.base import dictionary_assets
from unitjax.tasks.dialogue.task import Dialogue
from unitjax.training.optimizer import Optimizer
from unitjax.training.step import BATCH, abstract_state, compile_update


def dialogue_for(config, backend):
    dictionary = Dictionary((str(unit), 1) for unit in range(500))
    assets = dictionary_assets(dict.fromkeys(["unitA", "unitB"], dictionary))
    return Dialogue(config, assets, backend)


def shaped(tree, mesh, spec=EVERYWHERE):
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=NamedSharding(mesh, spec)), tree)


def update_and_arguments(config, mesh, backend):
    task, data, train = dialogue_for(config, backend), config.data, config.train
    optimizer = Optimizer(config.optimizer, train.max_update, task.optimizer)
    state = abstract_state(task.abstract_model.shapes, optimizer, mesh, sharded=train.fully_sharded)
    layout = Layout(mesh.size, tuple(range(mesh.size)), train.update_freq)
    rows = layout.local_rows(data.max_tokens * train.update_freq // data.tokens_per_sample, data.tokens_per_sample)
    tokens = np.zeros((1, 2, data.tokens_per_sample), np.int32)
    one = run_targets(tokens, tokens, delayed=True, cap=None)
    batch = {name: np.broadcast_to(array, rows.shape + array.shape[1:]) for name, array in one.items()} | {"row": rows}
    update = compile_update(task, optimizer, state, scale_loss=backend.scales_loss)
    return update, (state, shaped(batch, mesh, BATCH), shaped(np.uint32(0), mesh))
