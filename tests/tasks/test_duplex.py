import jax
import numpy as np
import pytest

from tests.support import reference_model
from unitjax import UserError


def speech(model, frames):
    units = [symbol for symbol, _ in model.dictionaries["unitA"].rows[:5]]
    random = np.random.default_rng(0)
    return np.repeat(random.choice(units, frames), random.integers(1, 5, frames))[:frames].tolist()


def streamed(stream, units, sizes):
    chunks = np.split(np.array(units), np.cumsum(np.resize(sizes, len(units))))
    return " ".join(stream.step({"unitA": chunk})["unitB"] for chunk in chunks).split()


@pytest.mark.parametrize(("name", "precision"), [("dlm5", "float32"), ("dlm5", "bfloat16"), ("dlm4", "float32")])
def test_within_the_context_any_chunks_give_the_offline_units(name, precision):
    model, options = reference_model(name, precision), {"seed": 3, "top_k": 5, "temperature": 1.5}
    units = speech(model, model.context)
    offline = model.sample([{"unitA": units, "unitB": ["<unk>"] * len(units)}], frames=0, **options)[0]["unitB"]
    assert len(set(offline.split())) > 2
    for sizes in ([1], [4], [7, 0, 2, 30]):
        assert streamed(model.stream(**options), units, sizes) == offline.split()


def test_with_nothing_given_it_is_sampling_from_nothing():
    model = reference_model("dlm5")
    assert model.stream(seed=1).step(frames=20) == model.sample([{"unitA": "", "unitB": ""}], frames=20, seed=1)[0]


def test_after_each_change_of_window_it_is_a_fresh_model_on_the_frames_that_it_kept():
    model, context = reference_model("dlm3"), 40
    units = speech(model, 7 * 20)
    own = streamed(model.stream(context=context, top_k=1), units, [3, 4])
    prompts = [
        {"unitA": units[start : start + 40], "unitB": own[start : start + 20] + ["<unk>"] * 20}
        for start in range(20, 101, 20)
    ]
    assert " ".join(x["unitB"].split(" ", 20)[20] for x in model.sample(prompts, frames=0, top_k=1)).split() == own[40:]


def test_a_long_stream_holds_no_more_memory_and_does_not_depend_on_its_chunks():
    model = reference_model("dlm5")
    units, stream = speech(model, 400), model.stream(context=16)
    before = sum(array.nbytes for array in jax.live_arrays())
    own = streamed(stream, units, [4])
    assert sum(array.nbytes for array in jax.live_arrays()) <= before and stream.frames == 400
    assert streamed(model.stream(context=16), units, [150]) == own


def test_mistakes_leave_the_stream_as_it_was():
    model = reference_model("dlm5")
    stream, unit = model.stream(), speech(model, 1)[0]
    for given, message in (({"unita": unit}, "Did you mean unitA"), ("oops", "'oops', frame 1 of unitA")):
        with pytest.raises(UserError, match=message):
            stream.step(given)
    assert stream(unit) == model.stream().step({"unitA": unit})
