import zipfile

import hypothesis
import hypothesis.strategies as st
import numpy as np
import pytest
import soundfile

from unitjax import UserError
from unitjax.data.batching.plan import BatchPlan, Order
from unitjax.data.formats import audio
from unitjax.data.formats.dictionary import Dictionary
from unitjax.data.formats.manifest import Manifest
from unitjax.data.formats.speech_config import BpeTokenizer, PreTokenizer, SpecAugment, SpeechConfig
from unitjax.data.formats.tokenizers import Tokenizer
from unitjax.data.frontend import Frontend, deltas, spec_augment
from unitjax.data.speech import Recordings, Utterances

CLEAN = 'id\ttgt_text\na\tsaid "so\nb\t\n'


def tone(rate, seconds=0.5):
    return 0.5 * np.sin(2 * np.pi * 1000 * np.arange(int(rate * seconds)) / rate)


def recordings(folder, rows, header="id\taudio", **settings):
    (folder / "m.tsv").write_text("\n".join([header, *(f"{n}\t{row}" for n, row in enumerate(rows))]))
    return Recordings(Manifest.read(folder / "m.tsv"), Frontend(SpeechConfig(**settings), None), [], "config.yaml")


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        "My corpus\n\n" + CLEAN.replace("\n", "\n\n"),
        CLEAN.replace("id\ttgt_text", "ID \t Tgt_Text\t").replace("so\n", "so\t\n"),
        '"id"\t"tgt_text"\n"a"\t"said ""so"\n"b"\t""',
    ],
)
def test_a_manifest_as_people_save_it_gives_the_clean_columns(tmp_path, text):
    (tmp_path / "m.tsv").write_bytes(text.encode())
    assert Manifest.read(tmp_path / "m.tsv").columns == {"id": ("a", "b"), "tgt_text": ('said "so', "")}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("id,audio\na,b", "line 1: .* tabs"),
        (CLEAN + "c\n", "line 4: 1 columns"),
        ("id\tx\n", "no rows"),
        ("", "header"),
    ],
)
def test_a_bad_manifest_is_named_by_line(tmp_path, text, message):
    (tmp_path / "m.tsv").write_text(text)
    with pytest.raises(UserError, match=message):
        Manifest.read(tmp_path / "m.tsv")


def test_a_file_a_zip_member_a_segment_and_another_rate_give_the_same_features(tmp_path):
    soundfile.write(tmp_path / "a.flac", tone(16000), 16000)
    soundfile.write(
        tmp_path / "long.wav", np.concatenate([np.zeros(100), soundfile.read(tmp_path / "a.flac")[0]]), 16000
    )
    soundfile.write(tmp_path / "high.wav", np.stack([tone(44100)] * 2, 1), 44100)
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.write(tmp_path / "a.flac", "a.flac")
    rows = ["a.flac", f"a.zip:36:{(tmp_path / 'a.flac').stat().st_size}", "long.wav:100:8000", "high.wav"]
    read = recordings(tmp_path, [f"{row}\t8000" for row in rows], "id\taudio\tn_frames")
    plain, zipped, segment, resampled = (read.read(index, 0) for index in range(4))
    assert read.sizes.tolist() == [48] * 4 and np.array_equal(plain, zipped) and np.array_equal(plain, segment)
    mels = np.linspace(*(1127 * np.log1p(np.array([20, 8000]) / 700)), 82)[1:-1]
    assert plain[20].argmax() == np.abs(mels - 1127 * np.log1p(1000 / 700)).argmin()
    assert resampled[20].max() == pytest.approx(plain[20].max(), abs=0.02)


def test_a_stored_waveform_of_integers_is_the_same_sound_as_one_of_floats(tmp_path):
    samples = (tone(16000) * 2**15).astype(np.int16)
    np.save(tmp_path / "integers.npy", samples)
    np.save(tmp_path / "floats.npy", samples / 2**15)
    read = recordings(tmp_path, ["integers.npy", "floats.npy"])
    np.testing.assert_array_equal(read.read(0, 0), read.read(1, 0))


def test_raw_audio_is_resampled_and_standardised_only_if_asked(tmp_path):
    soundfile.write(tmp_path / "a.wav", tone(8000), 8000)
    plain, scaled = (
        recordings(tmp_path, ["a.wav"], use_audio_input=True, standardize_audio=x).read(0, 0) for x in (0, 1)
    )
    assert plain.shape == (8000, 1) and [plain.std(), scaled.std()] == pytest.approx([0.5**1.5, 1], abs=0.01)


def test_bad_sources_are_named_with_their_row(tmp_path):
    np.save(tmp_path / "narrow.npy", np.zeros((5, 3)))
    np.save(tmp_path / "pickle.npy", np.array([{}]))
    (tmp_path / "text.wav").write_text("version https://git-lfs")
    for name, message in {
        "narrow.npy": "is 80",
        "pickle.npy": "not a .npy",
        "text.wav": "neither",
        "no.wav": "exist",
    }.items():
        with pytest.raises(UserError, match=f"m.tsv, line 2: .*{message}"):
            recordings(tmp_path, [name])
    assert audio.split_location("C:/a.zip:1:2") == ("C:/a.zip", (1, 2))


def test_deltas_are_slopes():
    np.testing.assert_allclose(deltas(3 * np.arange(9.0)[:, None], 5)[:, 0], [1.5, 2.4, 3, 3, 3, 3, 3, 2.4, 1.5], 1e-6)


@hypothesis.given(st.integers(1, 60), st.integers(0, 99))
def test_spec_augment_masks_within_its_policy_and_warps_in_order(frames, seed):
    x, random = 1.0 + np.tile(np.arange(frames)[:, None], (1, 20)), np.random.default_rng(seed)
    policy = SpecAugment(freq_mask_N=1, freq_mask_F=6, time_mask_N=2, time_mask_T=9, time_mask_p=0.2, mask_value=0)
    hidden = spec_augment(x, policy, random) == 0
    assert hidden.all(0).sum() < 6 and hidden.all(1).sum() <= 2 * min(8, frames // 5) and x.all()
    assert np.array_equal(hidden, hidden.all(0) | hidden.all(1)[:, None])
    warped = spec_augment(x, SpecAugment(time_wrap_W=5), random)[:, 0]
    assert (np.diff(warped) >= 0).all() and np.abs(warped - x[:, 0]).max() < 5


def test_sampling_alpha_gives_each_manifest_its_share_of_an_epoch(tmp_path):
    np.save(tmp_path / "a.npy", np.ones((10, 80)))
    utterances = Utterances([recordings(tmp_path, ["a.npy"] * count) for count in (900, 100)], {}, 80, 0)
    plan = BatchPlan(utterances.sizes, 1000, order=Order(repeats=utterances.repeats(0.5)))
    first, second = (np.concatenate([plan.batch(i, 1, epoch).indices for i in range(len(plan))]) for epoch in (0, 1))
    counts = np.bincount(first, minlength=1000)
    assert counts[900:].sum() == pytest.approx(250, abs=15) and set(counts[900:]) == {2, 3} and counts[:900].max() == 1
    assert set(first) != set(second)


def test_moses_and_characters_split_and_join_again():
    tokenizer, text = Tokenizer(PreTokenizer(tokenizer="moses"), BpeTokenizer(), None), "Well, it's late."
    assert tokenizer.split(text) == ["Well", ",", "it", "&apos;s", "late", "."]
    for each in (tokenizer, Tokenizer(PreTokenizer(), BpeTokenizer(bpe="characters"), None)):
        dictionary = Dictionary((symbol, 1) for symbol in set(each.split(text)))
        assert each.decode(each.encode(text, dictionary), dictionary) == text
