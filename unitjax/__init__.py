"""Speech as discrete units. `load` opens a trained model; `load_config` and `fit` train one."""

import importlib
from typing import TYPE_CHECKING, Any

from unitjax.errors import UserError as UserError

if TYPE_CHECKING:
    from unitjax.analysis.timeline import timeline as timeline
    from unitjax.analysis.turns import turn_taking as turn_taking
    from unitjax.recipes import load_config as load_config
    from unitjax.tasks import fit as fit
    from unitjax.tasks import load as load
    from unitjax.tasks.chain import text_to_units as text_to_units
    from unitjax.tasks.encode_corpus import encode_corpus as encode_corpus
    from unitjax.tasks.encoder import load_encoder as load_encoder
    from unitjax.tasks.minimal_pairs import score_pairs as score_pairs
    from unitjax.tasks.turn_report import compare_turns as compare_turns
    from unitjax.tasks.vocoder import load_vocoder as load_vocoder

# Imported on first use, so that commands which need no JAX start at once.
_HOMES = {
    "compare_turns": "tasks.turn_report",
    "encode_corpus": "tasks.encode_corpus",
    "fit": "tasks",
    "load": "tasks",
    "load_config": "recipes",
    "load_encoder": "tasks.encoder",
    "load_vocoder": "tasks.vocoder",
    "score_pairs": "tasks.minimal_pairs",
    "text_to_units": "tasks.chain",
    "timeline": "analysis.timeline",
    "turn_taking": "analysis.turns",
}
__all__ = ["UserError", *_HOMES]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'unitjax' has no attribute {name!r}")
    return getattr(importlib.import_module(f"unitjax.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
