"""Speech as discrete units. `load` opens a trained model; `load_config` and `fit` train one."""

import importlib
from typing import TYPE_CHECKING, Any

from unitjax.core.errors import UserError as UserError

if TYPE_CHECKING:
    from unitjax.analysis.timeline import timeline as timeline
    from unitjax.analysis.turns import turn_taking as turn_taking
    from unitjax.audio.corpus import encode_corpus as encode_corpus
    from unitjax.audio.loading import load_encoder as load_encoder
    from unitjax.cli.configs import load_config as load_config
    from unitjax.serve.session import Talker as Talker
    from unitjax.tasks.chain import text_to_units as text_to_units
    from unitjax.tasks.dialogue.minimal_pairs import score_pairs as score_pairs
    from unitjax.tasks.dialogue.turn_report import compare_turns as compare_turns
    from unitjax.tasks.dialogue.turn_report import score_turn_predictions as score_turn_predictions
    from unitjax.tasks.loading import load as load
    from unitjax.tasks.registry import register as register
    from unitjax.tasks.training import fit as fit
    from unitjax.tasks.voice.loading import load_vocoder as load_vocoder
    from unitjax.training.description import compare_runs as compare_runs

# Imported on first use, so that commands which need no JAX start at once.
_HOMES = {
    "Talker": "serve.session",
    "compare_runs": "training.description",
    "compare_turns": "tasks.dialogue.turn_report",
    "encode_corpus": "audio.corpus",
    "fit": "tasks.training",
    "load": "tasks.loading",
    "load_config": "cli.configs",
    "load_encoder": "audio.loading",
    "load_vocoder": "tasks.voice.loading",
    "register": "tasks.registry",
    "score_pairs": "tasks.dialogue.minimal_pairs",
    "score_turn_predictions": "tasks.dialogue.turn_report",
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
