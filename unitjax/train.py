"""python -m unitjax.train"""

import argparse
import dataclasses
import json
import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, get_type_hints

import tyro
from tyro.conf import OmitArgPrefixes

from unitjax import cli
from unitjax.backend.hosts import Hosts
from unitjax.cli.configs import load_config, shipped_configs
from unitjax.cli.flags import flag_names
from unitjax.cli.habits import refuse_habits
from unitjax.tasks.config import TaskConfig
from unitjax.tasks.registry import BUILT_IN, config_type


@dataclasses.dataclass(frozen=True, kw_only=True)
class Arguments:
    """Trains a model. The same command resumes a run that was stopped."""

    workdir: str | None = None
    """Where the run is kept, a folder or gs://...; by default runs/NAME, after the config."""
    hosts: OmitArgPrefixes[Hosts] = dataclasses.field(default_factory=Hosts)


@dataclasses.dataclass(frozen=True, kw_only=True)
class _WithoutConfig(Arguments):
    __doc__ = Arguments.__doc__
    config: Annotated[
        str,
        tyro.conf.arg(
            help=f"A config file, or one of {', '.join(shipped_configs())}. "
            "Change its options with --config.GROUP.NAME=VALUE; --config=NAME --help lists them."
        ),
    ]


def parse() -> tuple[Any, str, str]:
    """Returns the flags, the config's name and the workdir. The config is read first, as its type decides the flags."""
    first = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    first.add_argument("--config")
    chosen, rest = first.parse_known_args()
    config: Any = chosen.config and load_config(chosen.config)
    kinds = [type(config)] if config else map(config_type, BUILT_IN)
    refuse_habits(rest, flag_names(_WithoutConfig), {name: x for kind in kinds for name, x in _config_flags(kind)})
    name = chosen.config or cli.parse(_WithoutConfig, "train").config
    field = ("config", tyro.conf.FlagConversionOff[type(config)], dataclasses.field(default=config))  # type: ignore[misc]
    kind = dataclasses.make_dataclass(
        "Train", [field], bases=(Arguments,), frozen=True, namespace={"__doc__": Arguments.__doc__}
    )
    arguments: Any = cli.parse(kind, "train", rest)
    return arguments, name, arguments.workdir or f"runs/{Path(name).stem}"


def _config_flags(kind: type[TaskConfig]) -> Iterator[tuple[str, str]]:
    """Each option's name and flag."""
    for group, options in get_type_hints(kind).items():
        if dataclasses.is_dataclass(options):
            yield from ((field.name, f"--config.{group}.{field.name}") for field in dataclasses.fields(options))


def main() -> int:
    arguments, name, workdir = parse()
    leader = arguments.hosts.join()
    from unitjax.tasks.training import fit
    from unitjax.training.checkpoints import LATEST

    outcome = fit(arguments.config, workdir)
    if outcome.stopped_by:
        print(f"Saved step {outcome.step}. The same command goes on from there.")
        return 128 + outcome.stopped_by
    if leader:
        if outcome.validation:
            print(f"Validation at step {outcome.step}: {json.dumps(outcome.validation, indent=2)}")
        if outcome.best:
            print(f"Best checkpoint: {outcome.best}")
            if outcome.best.name != str(outcome.step):
                print(
                    f"--checkpoint={workdir} reads that one, and --checkpoint={workdir}/{LATEST} step {outcome.step}."
                )
        _suggest_generate(arguments.config, name, workdir)
    return 0


def _suggest_generate(config: TaskConfig, config_file: str, workdir: str) -> None:
    """Prints the command that tries the model on the example inputs, if its task wrote any."""
    commands, example = config.commands, f"{workdir}/{config.commands.example}"
    if "://" in workdir:
        print(f"Fetch some inputs with:\n  gcloud storage cp {shlex.quote(example)} .")
        example = commands.example
    elif not Path(example).expanduser().exists():
        return
    own = [] if config.task in BUILT_IN else [f"--config={config_file}"]
    flags = [f"--checkpoint={workdir}", *own, f"--input={example}", *commands.trial]
    print(f"Try the model with:\n  python -m unitjax.generate {shlex.join(flags)}")


if __name__ == "__main__":
    cli.run(main)
