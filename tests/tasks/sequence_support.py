"""Comparing encoder-decoder models with fairseq's recorded outputs."""

import jax
import numpy as np
import pytest

from unitjax.data.batching.sequences import SequenceExamples


def batch_of(model, folder, split, indices, **changes):
    """The given rows as one batch, as wide as the split's longest."""
    examples = model.task.open(model._data(folder, **changes), split, training=False)
    selection = model.task.select(examples, skip=False)
    return SequenceExamples(examples, selection, model.task.per_step).read(np.array(indices), selection.longest, 0)


def forward(model, batch):
    """The encoder's result, the logits, and the auxiliary heads' outputs."""

    def run(params, batch):
        bound = model.task.bind(params)
        return bound.encode(batch), *bound(batch)

    return jax.device_get(jax.jit(run)(model.params, batch))


def close(ours, theirs):
    np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-4)


def assert_same_hypotheses(model, found, expected):
    for ours, theirs in zip(found, expected, strict=True):
        assert [each.text for each in ours] == [model.task.decode(np.array(each["tokens"][:-1])) for each in theirs]
        assert [each.score for each in ours] == pytest.approx([each["score"] for each in theirs], abs=1e-4)
        close(ours[0].token_scores, theirs[0]["positional_scores"])
