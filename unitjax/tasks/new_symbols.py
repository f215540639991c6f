"""Fine-tuning with a dictionary that has symbols which the parent lacks."""

import logging
from collections.abc import Iterable

import numpy as np

from unitjax.data.formats.dictionary import UNK, Dictionary
from unitjax.models.parameters import Params

log = logging.getLogger(__name__)


def lacking(old: Dictionary, new: Dictionary) -> np.ndarray:
    """Which ids of the new dictionary stand for symbols that the old one does not have."""
    return (new.ids_in(old) == UNK) & (np.arange(len(new)) != UNK)


def reindexed(params: Params, names: Iterable[str], old: Dictionary, new: Dictionary, seed: int) -> Params:
    """The named tables [symbol, ...] in the new dictionary's order.

    A symbol that both dictionaries have keeps its row. The others get random rows, spread like the trained ones.
    """
    rows, fresh, random, tables = new.ids_in(old), lacking(old, new), np.random.default_rng(seed), {}
    for name in names:
        trained = np.asarray(params[name])
        table = tables[name] = trained[rows]
        table[fresh] = random.normal(trained.mean(0), trained.std(0), table[fresh].shape)
    log.info("%d of the new dictionary's %d symbols are not the parent's, and start untrained.", fresh.sum(), len(new))
    return tables
