"""What the commands share: flags from dataclasses, finding configs, and errors without a traceback."""

from unitjax.cli.arguments import DirectionArguments, ModelArguments, VocoderArguments
from unitjax.cli.flags import named_task, parse, parse_common, parse_for_task
from unitjax.cli.main import run

__all__ = [
    "DirectionArguments",
    "ModelArguments",
    "VocoderArguments",
    "named_task",
    "parse",
    "parse_common",
    "parse_for_task",
    "run",
]
