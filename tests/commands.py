"""Running a command in this process, which is much quicker than starting one."""

import contextlib
import importlib
import sys
from unittest import mock


def call(command, *flags, cwd):
    with contextlib.chdir(cwd), mock.patch.object(sys, "argv", [command, *map(str, flags)]):
        importlib.import_module(f"unitjax.{command}").main()


def snapshot(folder):
    """Everything under a folder, with each file's content."""
    return {path.relative_to(folder).as_posix(): path.is_file() and path.read_bytes() for path in folder.rglob("*")}
