"""Imports run from commands to tasks to the rest, and never back."""

import ast
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

import unitjax

PACKAGE = Path(unitjax.__file__).parent
COMMANDS = {path.stem for path in PACKAGE.glob("*.py") if "cli.run(main)" in path.read_text(encoding="utf-8")}
ABOVE = {f"unitjax.{name}" for name in ("cli", "tasks", *COMMANDS)}
NEVER = {"torch", "tensorflow", "fairseq", "experiments", "tests"}
JAX = {"jax", "flax", "optax", "unitjax.models", "unitjax.decode", "unitjax.training", "unitjax.interop"}
FORBIDDEN = {
    "tasks": set(),
    "audio": {"unitjax.training", "unitjax.decode"},
    "training": {"unitjax.decode", "unitjax.interop", "unitjax.analysis"},
    "decode": {"unitjax.training", "unitjax.interop", "unitjax.analysis"},
    "interop": {"unitjax.training", "unitjax.decode", "unitjax.analysis"},
    "models": {"unitjax.training", "unitjax.interop", "unitjax.files", "pathlib"},
    "analysis": JAX,
    "data": {"unitjax.analysis", *JAX},
}


def imported(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            yield from (prefix + alias.name for alias in node.names)


@pytest.mark.parametrize("folder", [path.parent.name for path in sorted(PACKAGE.glob("*/__init__.py"))])
def test_a_folder_imports_only_what_is_below_it(folder):
    forbidden = tuple(f"{name}." for name in (FORBIDDEN[folder] | ABOVE | NEVER) - {f"unitjax.{folder}"})
    found = [(path.name, name) for path in (PACKAGE / folder).rglob("*.py") for name in imported(path)]
    assert found and [(file, name) for file, name in found if f"{name}.".startswith(forbidden)] == []


def test_flags_and_configs_need_no_jax():
    """That keeps --help, and the answer to a mistyped flag, within a second."""
    script = f"""
import sys, unitjax.recipes, {", ".join(f"unitjax.{name}" for name in COMMANDS)}
print(len([unitjax.load_config(name) for name in unitjax.recipes.shipped_configs()]) > 6, "jax" in sys.modules)
"""
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout == "True False\n"


def test_a_wheel_would_hold_every_folder():
    listed = tomllib.loads((PACKAGE.parent / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    folders = {".".join(path.parent.relative_to(PACKAGE.parent).parts) for path in PACKAGE.rglob("*.py")}
    assert set(listed) == folders | {"unitjax.configs"}
