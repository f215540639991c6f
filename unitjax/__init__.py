"""Speech as discrete units. `load` opens a trained model; `load_config` and `fit` train one."""

import importlib
from typing import TYPE_CHECKING, Any

from unitjax.errors import UserError

if TYPE_CHECKING:
    from unitjax.recipes import load_config
    from unitjax.tasks import fit, load
    from unitjax.tasks.chain import text_to_units

__all__ = ["UserError", "fit", "load", "load_config", "text_to_units"]

# Imported on first use, so that commands which need no JAX start at once.
_HOMES = {
    "text_to_units": "unitjax.tasks.chain",
    "fit": "unitjax.tasks",
    "load": "unitjax.tasks",
    "load_config": "unitjax.recipes",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'unitjax' has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return __all__
