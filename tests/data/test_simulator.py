import numpy as np

from unitjax.data.simulator import SILENCE, UNITS, Simulator


def test_the_seed_decides_the_conversation():
    first, again, other = (Simulator(seed).conversation(500) for seed in (0, 0, 1))
    assert (first == again).all() and (first != other).any()


def test_speakers_mostly_take_turns_with_some_overlap_and_silence():
    units = Simulator().conversation(20_000)
    assert units.min() == 0 and units.max() < UNITS
    nobody, one, both = np.bincount((units != SILENCE).sum(0)) / units.shape[1]
    assert one > 0.7 and nobody > 0.05 and both > 0.002


def test_a_backchannel_follows_the_other_speakers_phrase():
    units = Simulator().conversation(20_000)
    starts = np.flatnonzero((units[0, 1:] == 1) & (units[0, :-1] != 1)) + 1
    assert len(starts) > 10
    assert all(units[1, start] == SILENCE and units[1, start - 4] != SILENCE for start in starts)
