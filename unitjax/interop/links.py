"""Which of a PyTorch model's weights make each of our parameters. A list of links is read in both directions.

The functions here give the links of common layers, from `ours` and `theirs`, the layer's two names.
"""

from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

import numpy as np

from unitjax.core.errors import UserError
from unitjax.models.layers.positions import FIRST_POSITION

Rearrangement = Callable[[np.ndarray], np.ndarray]


class Link(NamedTuple):
    """Our parameter is their weights, concatenated along the first axis and then rearranged."""

    ours: str
    theirs: list[str]
    copies: tuple[str, ...] = ()  # their other names for the same weight, where it is tied
    to_ours: Rearrangement = np.asarray
    to_theirs: Rearrangement = np.asarray


def state_dict(links: Iterable[Link], params: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Their weights. A parameter that has no link is refused."""
    state, left = dict[str, np.ndarray](), dict(params)
    for link in links:
        whole = link.to_theirs(left.pop(link.ours))
        state |= dict(zip(link.theirs, np.split(whole, len(link.theirs)), strict=True))
        state |= dict.fromkeys(link.copies, whole)
    if left:
        raise UserError(f"fairseq cannot express this model: it has no place for {min(left)}.")
    return state


def linear(ours: str, *theirs: str) -> list[Link]:
    return [Link(f"{ours}.{part}", [f"{name}.{part}" for name in theirs]) for part in ("weight", "bias")]


def norm(ours: str, theirs: str) -> list[Link]:
    return [Link(f"{ours}.scale", [f"{theirs}.weight"]), Link(f"{ours}.bias", [f"{theirs}.bias"])]


def side_by_side(filters: np.ndarray) -> np.ndarray:
    """A convolution's weight [out, in, kernel] as [out, kernel * in]."""
    return np.atleast_3d(filters).swapaxes(1, 2).reshape(len(filters), -1)


def convolution(ours: str, theirs: str, kernel: int) -> list[Link]:
    weight, bias = linear(ours, theirs)
    return [weight._replace(to_ours=side_by_side, to_theirs=lambda x: x.reshape(len(x), kernel, -1).mT), bias]


def positions(ours: str, theirs: str) -> Link:
    """Learned positions, before which fairseq keeps rows for padding."""
    padding = (FIRST_POSITION, 0), (0, 0)
    return Link(ours, [theirs], to_ours=lambda x: x[FIRST_POSITION:], to_theirs=lambda x: np.pad(x, padding))


def self_attention(layer: str, theirs: str) -> list[Link]:
    fused = linear(f"{layer}.self_attention.fused", *(f"{theirs}.{part}_proj" for part in "qkv"))
    return fused + linear(f"{layer}.self_attention.output", f"{theirs}.out_proj")


def layer(ours: str, theirs: str, cross: str | None) -> list[Link]:
    """One transformer layer. `cross` is fairseq's name for its second attention, if it has one."""
    links = norm(f"{ours}.self_norm", f"{theirs}.self_attn_layer_norm") + self_attention(ours, f"{theirs}.self_attn")
    if cross:
        links += norm(f"{ours}.cross_norm", f"{theirs}.{cross}_layer_norm")
        links += linear(f"{ours}.cross_attention.query", f"{theirs}.{cross}.q_proj")
        links += linear(f"{ours}.cross_attention.fused", *(f"{theirs}.{cross}.{part}_proj" for part in "kv"))
        links += linear(f"{ours}.cross_attention.output", f"{theirs}.{cross}.out_proj")
    links += norm(f"{ours}.feed_forward_norm", f"{theirs}.final_layer_norm")
    links += linear(f"{ours}.feed_forward.expand", f"{theirs}.fc1")
    return links + linear(f"{ours}.feed_forward.contract", f"{theirs}.fc2")
