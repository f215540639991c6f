"""Imports run from commands to tasks to the rest, and never back."""

import ast
from pathlib import Path

import pytest

import unitjax

PACKAGE = Path(unitjax.__file__).parent
COMMANDS = {path.stem for path in PACKAGE.glob("*.py") if "cli.run(main)" in path.read_text(encoding="utf-8")}
ABOVE = {f"unitjax.{name}" for name in ("cli", *COMMANDS)}
NEVER = {"torch", "tensorflow", "fairseq", "experiments", "tests"}
JAX = {"jax", "flax", "optax", "unitjax.models", "unitjax.decode", "unitjax.training", "unitjax.interop"}
FORBIDDEN = {
    "tasks": set(),
    "training": {"unitjax.tasks", "unitjax.decode", "unitjax.interop", "unitjax.analysis"},
    "decode": {"unitjax.tasks", "unitjax.training", "unitjax.interop", "unitjax.analysis"},
    "interop": {"unitjax.tasks", "unitjax.training", "unitjax.decode", "unitjax.analysis"},
    "models": {"unitjax.tasks", "unitjax.training", "unitjax.interop", "unitjax.files", "pathlib"},
    "analysis": {"unitjax.tasks", *JAX},
    "data": {"unitjax.tasks", "unitjax.analysis", *JAX},
}


def imported(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            yield from (prefix + alias.name for alias in node.names)


@pytest.mark.parametrize("folder", [path.parent.name for path in sorted(PACKAGE.glob("*/__init__.py"))])
def test_a_folder_imports_only_what_is_below_it(folder):
    forbidden = tuple(f"{name}." for name in FORBIDDEN[folder] | ABOVE | NEVER)
    found = [(path.name, name) for path in (PACKAGE / folder).glob("*.py") for name in imported(path)]
    assert found and [(file, name) for file, name in found if f"{name}.".startswith(forbidden)] == []
