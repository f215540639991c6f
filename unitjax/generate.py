"""python -m unitjax.generate"""

import dataclasses
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tyro.conf import OmitArgPrefixes

from unitjax import cli
from unitjax.data.recordings import is_audio
from unitjax.errors import UserError
from unitjax.files import read_lines, writing_lines
from unitjax.hosts import Hosts
from unitjax.options import changed_values, options


@options
class Arguments:
    """Runs a model on a file of inputs. The other options depend on its task: --task=NAME --help lists them."""

    model: OmitArgPrefixes[cli.ModelArguments]
    input: Path
    """The prompts, recordings, sentences, words or manifest to read."""
    output: Path
    """Where to write the results, in the order of the input."""
    data: str | None = None
    """The folder of a .pt file's dictionaries and YAML files, if they are not beside it."""
    voice: OmitArgPrefixes[cli.VocoderArguments] = dataclasses.field(default_factory=cli.VocoderArguments)
    hosts: OmitArgPrefixes[Hosts] = dataclasses.field(default_factory=Hosts)


def main() -> None:
    arguments = cli.parse_common(Arguments, "generate")
    leader = arguments.hosts.join()
    if arguments.voice.vocoder:
        return speak(arguments)
    if is_audio(arguments.output):
        raise UserError(f"Writing audio to {arguments.output} needs --vocoder.")
    with writing_lines(arguments.output if leader else None, arguments.input) as write:
        write(results(arguments, arguments.model.load(arguments.data)))


def results(arguments: Arguments, model: Any) -> Iterator[str]:
    yield from model.output_lines(arguments.input, cli.parse_for_task(Arguments, "generate", model.config.task))


def speak(arguments: Arguments) -> None:
    if changed_values(arguments.hosts):
        raise UserError("A vocoder runs on one host. Generate units here, and then run unitjax.vocode.")
    vocoder, model = arguments.voice.load(), arguments.model.load(arguments.data)
    if model.config.task not in ("dialogue", "speech_to_unit", "text_to_unit"):
        raise UserError(
            f"A {model.config.task} model writes plain lines. If they are units, run unitjax.vocode on them."
        )
    if is_dialogue := model.config.task == "dialogue":
        vocoder.check(model.units, arguments.model.checkpoint[0])
        vocoder.vocode([[]] * len(model.channels))  # what does not fit fails now, and not after the work
    if is_audio(arguments.output) and _gives_several(arguments, model.config.task):
        raise UserError(f"There will be several results, so the output must be a folder, not {arguments.output}.")
    records = ((f"Result {number}", json.loads(line)) for number, line in enumerate(results(arguments, model), 1))
    vocoder.write(records, arguments.output, model.channels if is_dialogue else None, arguments.input)


def _gives_several(arguments: Arguments, task: str) -> bool:
    settings, path = cli.parse_for_task(Arguments, "generate", task), arguments.input
    if any((getattr(settings, name, None) or 1) > 1 for name in ("samples", "nbest")):
        return True
    header = path.suffix.lower() == ".tsv" or task != "dialogue"
    is_list = path.is_file() and not is_audio(path) and path.suffix != ".npy"
    return is_list and sum(1 for line in read_lines(path) if line.strip()) > 1 + header


if __name__ == "__main__":
    cli.run(main)
