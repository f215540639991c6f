import jax
import numpy as np
import pytest

from unitjax.backend.runtime import choose_backend
from unitjax.models.configs.dialogue import ModelConfig
from unitjax.models.dialogue import DialogueTransformer, Sizes
from unitjax.models.ensembles import DialogueEnsemble
from unitjax.models.layers.context import Context
from unitjax.models.layers.dropout import DropoutRng
from unitjax.models.parameters import AbstractModel


def tiny_model(**changes):
    shape = {"decoder_layers": 2, "decoder_embed_dim": 16, "decoder_ffn_embed_dim": 24, "decoder_attention_heads": 2}
    config = ModelConfig(**shape | changes)
    sizes = Sizes(vocabulary=12, output_vocabulary=12, positions=64, heads=1, durations=True)
    abstract_model = AbstractModel(lambda rngs: DialogueTransformer(config, sizes, choose_backend("float32"), rngs))
    random = np.random.default_rng(0)
    return abstract_model.bind(
        {name: jax.numpy.float32(random.normal(0, 0.4, x.shape)) for name, x in abstract_model.shapes.items()}
    )


def tokens(channels, time):
    return np.random.default_rng(1).integers(4, 11, (2, channels, time))


@jax.jit
def full_pass(model, tokens):
    return DialogueEnsemble([model])(tokens)


@pytest.mark.parametrize("channels", [1, 2, 3])
def test_every_channel_sees_the_present_of_the_others_and_the_future_of_none(channels):
    model, original = tiny_model(), tokens(channels, 12)
    for channel in range(channels):
        changed = original.copy()
        changed[0, channel, 6] += 1
        moved = np.abs(full_pass(model, changed).logits - full_pass(model, original).logits).max((3, 4)) > 1e-6
        assert moved[0, :, 6:].all() and not moved[0, :, :6].any() and not moved[1].any()


@pytest.mark.parametrize(
    ("channels", "option"),
    [
        (1, "rms_norm"),
        (2, "decoder_learned_pos"),
        (3, "gated_feed_forward"),
        (3, "rotary_positions"),
        (2, "embedded_runs"),
    ],
)
def test_cached_chunks_in_scattered_slots_equal_the_full_pass(channels, option):
    model, inputs = tiny_model(**{option: 3 if option == "embedded_runs" else True}), tokens(channels, 12) // 2 * 2
    expected = full_pass(model, inputs)
    step = jax.jit(lambda model, *arguments: DialogueEnsemble([model]).step(*arguments))
    prediction, cache = jax.jit(lambda model: DialogueEnsemble([model]).prefill(inputs[..., :6], 512))(model)
    predictions = [prediction]
    slots = np.array([[0, 1, 2, 3, 4, 5, 300, 7, 511, 6, 256, 255], range(12)])
    visible = (slots[..., None] == np.arange(512)).cumsum(1) > 0
    for chunk in (np.s_[6:9], np.s_[9:12]):
        positions = np.tile(np.arange(12)[chunk], (2, 1))
        prediction, cache = step(model, inputs[..., chunk], positions, cache, slots[:, chunk], visible[:, chunk])
        predictions.append(prediction)
    for ours, theirs in zip(zip(*(x[:2] for x in predictions), strict=True), expected[:2], strict=True):
        np.testing.assert_allclose(np.concatenate(ours, 2), theirs[:, :, :, 0], atol=2e-5)


def test_rematerialisation_changes_no_gradient_even_with_dropout():
    rng = DropoutRng.for_rows(jax.random.key(0), np.arange(2))

    def gradients(remat):
        model = tiny_model(checkpoint_activations=remat, attention_dropout=0.2, activation_dropout=0.2)
        return jax.tree.leaves(
            jax.jit(jax.grad(lambda model: (model(tokens(2, 8), Context(rng))[0] ** 2).mean()))(model)
        )

    for plain, recomputed in zip(gradients(False), gradients(True), strict=True):
        np.testing.assert_allclose(plain, recomputed, rtol=1e-4, atol=1e-4)


def test_rematerialisation_saves_memory():
    def bytes_needed(remat):
        model = tiny_model(decoder_layers=6, checkpoint_activations=remat)
        gradient = jax.jit(jax.grad(lambda model, inputs: (model(inputs)[0] ** 2).mean()))
        return gradient.lower(model, np.zeros((32, 2, 16), int)).compile().memory_analysis().temp_size_in_bytes

    assert bytes_needed(True) < 0.6 * bytes_needed(False)
