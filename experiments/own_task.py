"""A task of your own: classifying lines of units. Copy this file anywhere and change it.

DIR has train.tsv and valid.tsv, whose lines are a class number, a tab and units.

python -m unitjax.train --config=own_task.py --config.data.path=DIR
python -m unitjax.evaluate --checkpoint=runs/own_task --config=own_task.py
"""

import dataclasses
from pathlib import Path

import numpy as np
import optax

import unitjax
from unitjax.core.options import options
from unitjax.data.batching.examples import DataOptions
from unitjax.data.batching.pipeline import Source
from unitjax.data.batching.plan import BatchPlan
from unitjax.data.formats.lines import Lines
from unitjax.models.configs.block import BlockConfig
from unitjax.models.layers.context import BlockSettings, Context
from unitjax.models.layers.linear import Linear, masked, table
from unitjax.models.layers.stack import Stack, StackSettings
from unitjax.tasks.base import Task
from unitjax.tasks.config import TaskConfig
from unitjax.tasks.trained_model import TrainedModel
from unitjax.training.config import OptimizerConfig, TrainConfig


@options
class ModelConfig(BlockConfig):
    units: int = 500
    classes: int = 2
    width: int = 64


@options
class Config(TaskConfig):
    task = "unit_classifier"
    data: DataOptions = dataclasses.field(default_factory=DataOptions)
    model: ModelConfig = dataclasses.field(default_factory=ModelConfig)


class Network(Stack):
    def __init__(self, config, backend, rngs):
        block = BlockSettings(backend, config.width, heads=4, hidden=4 * config.width, dropout=0.1)
        super().__init__(config, StackSettings(depth=1, scale_input=True, positions="sinusoids"), block, rngs)
        self.embedding = table(config.units, config.width, rngs)
        self.head = Linear(config.width, config.classes, backend, rngs)

    def __call__(self, units, lengths, rng):
        states, _ = self.states(self.embedding[...][units[:, None]], Context(rng, lengths))
        return self.head(masked(states[-1], lengths).sum((1, 2)) / lengths.clip(1)[:, None])


class LabelledLines:
    def __init__(self, path):
        rows = [np.array(line.split(), int) for line in path.read_text().splitlines()]
        self.labels, self.lines = np.int32([row[0] for row in rows]), Lines.of(row[1:] for row in rows)

    def read(self, indices, width, epoch):
        """A negative index is a row that only fills the batch. Its length is 0."""
        return {
            "units": self.lines.take(indices, width),
            "lengths": self.lines.lengths(indices),
            "label": self.labels[indices],
        }


class Classification(Task):
    Config = Config

    def build(self, rngs):
        return Network(self.config.model, self.backend, rngs)

    def source(self, data, split, *, training):
        examples = LabelledLines(Path(data.path, f"{split}.tsv"))
        return Source(examples, BatchPlan(examples.lines.sizes, data.max_tokens * self.config.train.update_freq))

    def counts(self, batch):
        return {"lines": batch["lengths"] > 0, "frames": batch["lengths"]}

    def sums(self, params, batch, rng):
        logits, real = self.bind(params)(batch["units"], batch["lengths"], rng), batch["lengths"] > 0
        nll = optax.softmax_cross_entropy_with_integer_labels(logits, batch["label"])
        return {"nll": real * nll, "right": real & (logits.argmax(-1) == batch["label"])}

    def loss(self, sums, counts, step=None):
        return sums["nll"] / counts["lines"]

    def metrics(self, sums, counts):
        return {"accuracy": float(sums["right"] / counts["lines"]), "frames": int(counts["frames"])}


unitjax.register(Classification, TrainedModel)


def get_config():
    return Config(optimizer=OptimizerConfig(lr=3e-3, warmup_updates=20), train=TrainConfig(max_update=200))
