"""A dialogue model of your own. Copy this file anywhere and change it.

python -m unitjax.train --config=own_model.py
python -m unitjax.evaluate --checkpoint=runs/own_model --config=own_model.py
"""

import dataclasses

import jax.numpy as jnp
import optax

import unitjax
from unitjax.core.options import options
from unitjax.models.dialogue import DialogueTransformer
from unitjax.models.layers.attention import Attention
from unitjax.models.layers.linear import Linear
from unitjax.tasks import dialogue
from unitjax.tasks.dialogue.model import DialogueModel
from unitjax.tasks.dialogue.task import Dialogue


@options
class LossConfig(dialogue.LossConfig):
    partner_weight: float = 0.2
    """Weight of predicting the other speaker's next unit."""


@options
class Config(dialogue.Config):
    task = "partner_dialogue"  # the name that checkpoints store
    loss: LossConfig = dataclasses.field(default_factory=LossConfig)


class CappedAttention(Attention):
    """Keeps every feature of the queries and keys between -3 and 3."""

    def prepare(self, x, positions):
        return super().prepare(3 * jnp.tanh(x / 3), positions)


class Network(DialogueTransformer):
    def __init__(self, config, sizes, backend, rngs):
        super().__init__(config, sizes, backend, rngs)
        self.partner_head = Linear(self.width, sizes.vocabulary, backend, rngs)

    def choose_parts(self, config):
        return super().choose_parts(config)._replace(attention=CappedAttention)


class PartnerDialogue(Dialogue):
    Config = Config

    def build(self, rngs):
        return Network(self.config.model, self.sizes, self.backend, rngs)

    def head_sums(self, network, states, batch):
        logits = network.partner_head(network.apply_final_norm(states))
        nll = optax.softmax_cross_entropy_with_integer_labels(logits, jnp.roll(batch["target"], 1, axis=1))
        partner_nll = jnp.where(batch["scored"], nll, 0).sum(-1, keepdims=True)  # [row, channel, head]
        return super().head_sums(network, states, batch) | {"partner_nll": partner_nll}

    def loss(self, sums, counts, step=None):
        partner_nll = sums["partner_nll"].sum() / counts["next"][:, 0].sum()
        return super().loss(sums, counts, step) + self.config.loss.partner_weight * partner_nll

    def optimizer(self, schedule):
        return optax.nadamw(
            schedule, *self.config.optimizer.adam_betas, weight_decay=self.config.optimizer.weight_decay
        )


unitjax.register(PartnerDialogue, DialogueModel)


def get_config():
    small = unitjax.load_config("dgslm", {"optimizer.algorithm": "adam"})
    loss = LossConfig(duration_distribution=True)
    return Config(data=small.data, model=small.model, loss=loss, optimizer=small.optimizer, train=small.train)
