"""What a block is told: its sizes when it is built, and its context at each call."""

import dataclasses
from typing import NamedTuple

from jaxtyping import Array, Float, Int

from unitjax.backend.plain import Backend
from unitjax.core.options import Activation
from unitjax.models.layers.cache import LayerCache, Slots
from unitjax.models.layers.dropout import DropoutRng

States = Float[Array, "B C T D"]


@dataclasses.dataclass(frozen=True)
class BlockSettings:
    """The sizes and dropout rates of a transformer block."""

    backend: Backend
    width: int
    heads: int
    hidden: int  # the width inside the feed-forward part
    activation: Activation = "relu"
    dropout: float = 0.0
    attention_dropout: float = 0.0
    activation_dropout: float = 0.0
    norm_first: bool = True
    kernel: int = 1  # above 1, the feed-forward part convolves over time
    drop_attention_output: bool = True


class Context(NamedTuple):
    """All that a block reads besides its input. By default, frames attend to their past and nothing is dropped."""

    rng: DropoutRng | None = None  # given only in training
    lengths: Int[Array, " B"] | None = None  # with these, frames attend to their whole row
    positions: Int[Array, "#B T"] | None = None  # a stack fills in 0, 1, 2...
    memory: Float[Array, "B 1 S D"] | None = None  # an encoder's states, unless the cache holds them
    memory_lengths: Int[Array, " B"] | None = None
    cache: LayerCache | None = None  # a stack gives each block its own
    slots: Slots | None = None  # where the frames go in the cache; by default at its start
