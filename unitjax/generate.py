"""python -m unitjax.generate"""

import dataclasses
from pathlib import Path
from typing import TYPE_CHECKING

from tyro.conf import OmitArgPrefixes

from unitjax import cli
from unitjax.backend.hosts import Hosts
from unitjax.core.errors import UserError
from unitjax.core.options import changed_values, options
from unitjax.core.outputs import writing_lines
from unitjax.data.recordings import is_audio

if TYPE_CHECKING:
    from unitjax.audio.vocoder import Vocoder
    from unitjax.tasks.any_model import AnyModel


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
    if arguments.voice.vocoder or is_audio(arguments.output) or arguments.output.is_dir():
        return _speak(arguments)
    leader = arguments.hosts.join()
    with writing_lines(arguments.output if leader else None, arguments.input) as write:
        model = arguments.model.load(arguments.data)
        write(model.output_lines(arguments.input, cli.parse_for_task(Arguments, "generate", model.config.task)))


def _speak(arguments: Arguments) -> None:
    if changed_values(arguments.hosts):
        raise UserError("A vocoder runs on one host. Generate units into a file here, and then run unitjax.vocode.")
    given = arguments.voice.vocoder and arguments.voice.load()
    model = arguments.model.load(arguments.data)
    vocoder = given or _vocoder_in_yaml(model, arguments)
    if not model.config.commands.writes_records:
        raise UserError(
            f"A {model.config.task} model writes plain lines. If they are units, run unitjax.vocode on them."
        )
    settings = cli.parse_for_task(Arguments, "generate", model.config.task)
    vocoder.write_outputs(model, arguments.input, settings, arguments.output)


def _vocoder_in_yaml(model: "AnyModel", arguments: Arguments) -> "Vocoder":
    """The YAML file is looked for in --data, beside the checkpoint, and in the data of training."""
    from unitjax.tasks.voice.loading import load_named_vocoder

    data, output = model.config.data, arguments.output
    if hasattr(data, "config_yaml") and model.config.commands.writes_records:
        folders = arguments.data, Path(arguments.model.checkpoint[0]).parent, data.path
        files = (Path(folder).expanduser() / data.config_yaml for folder in folders if folder)
        if (found := next(filter(Path.is_file, files), None)) and (vocoder := load_named_vocoder(found)):
            return vocoder
    if output.is_dir():
        raise UserError(f"{output} is a folder; give a file name, or --vocoder for audio.")
    raise UserError(f"Writing audio to {output} needs --vocoder.")


if __name__ == "__main__":
    cli.run(main)
