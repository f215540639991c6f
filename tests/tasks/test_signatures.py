"""What editors, type checkers and `inspect.signature` know of the public functions and methods."""

import dataclasses
import inspect
import typing

import pytest

import unitjax
from tests.support import reference_model
from unitjax.tasks import registry

MODELS = {registry.find(name).model for name in registry.BUILT_IN}
METHODS = {x for model in MODELS for name, x in inspect.getmembers(model, inspect.isfunction) if name[0] != "_"}
WITH_OPTIONS = {x for x in {*METHODS, unitjax.compare_turns, unitjax.text_to_units} if hasattr(x, "options_class")}


@pytest.mark.parametrize("options", sorted({x.options_class for x in WITH_OPTIONS}, key=str), ids=lambda x: x.__name__)
def test_every_option_is_a_keyword_of_the_same_type_and_default(options):
    types, fields, offered = typing.get_type_hints(options), dataclasses.fields(options), set()
    for function in (x for x in WITH_OPTIONS if x.options_class is options):
        parameters = inspect.signature(function).parameters
        offered |= parameters.keys()
        for field in fields:
            if (shown := parameters.get(field.name)) and shown.kind is shown.KEYWORD_ONLY:
                assert (shown.annotation, shown.default) == (types[field.name], field.default), (function, field.name)
    # `evaluate` inherits samples only to refuse it.
    assert {field.name for field in fields} - offered == ({"samples"} if hasattr(options, "prefix_size") else set())


def test_no_signature_hides_its_options_or_its_result():
    names = ("load", "fit", "load_config", "compare_turns", "score_pairs", "text_to_units")
    for function in {*METHODS, *(getattr(unitjax, name) for name in names)}:
        signature = inspect.signature(function)
        assert signature.return_annotation not in (typing.Any, signature.empty), function
        assert all(x.kind is not x.VAR_KEYWORD for x in signature.parameters.values()), function


@pytest.mark.parametrize("method", ["sample", "beam_search"])
def test_a_mistyped_keyword_gets_a_suggestion(method):
    with pytest.raises(unitjax.UserError, match=r"no option frame\. Did you mean.*frames"):
        getattr(reference_model("dlm5"), method)([], frame=3)
