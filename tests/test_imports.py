"""What commands import at their start, and what a wheel holds."""

import subprocess
import sys
import tomllib
from pathlib import Path

import unitjax

PACKAGE = Path(unitjax.__file__).parent
COMMANDS = {path.stem for path in PACKAGE.glob("*.py") if "cli.run(main)" in path.read_text(encoding="utf-8")}


def test_flags_and_configs_need_no_jax():
    """That keeps --help, and the answer to a mistyped flag, within a second."""
    script = f"""
import sys, unitjax.cli.configs, {", ".join(f"unitjax.{name}" for name in COMMANDS)}
print(len([unitjax.load_config(name) for name in unitjax.cli.configs.shipped_configs()]) > 6, "jax" in sys.modules)
"""
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout == "True False\n"


def test_a_wheel_would_hold_every_folder():
    listed = tomllib.loads((PACKAGE.parent / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    folders = {".".join(path.parent.relative_to(PACKAGE.parent).parts) for path in PACKAGE.rglob("*.py")}
    assert set(listed) == folders | {"unitjax.configs"}
