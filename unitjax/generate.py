"""python -m unitjax.generate"""

import dataclasses
from pathlib import Path

from tyro.conf import OmitArgPrefixes

from unitjax import cli
from unitjax.backend.hosts import Hosts
from unitjax.core.errors import UserError
from unitjax.core.options import changed_values, options
from unitjax.core.outputs import writing_lines
from unitjax.data.recordings import is_audio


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
    if arguments.voice.vocoder:
        if changed_values(arguments.hosts):
            raise UserError("A vocoder runs on one host. Generate units here, and then run unitjax.vocode.")
        vocoder, model = arguments.voice.load(), arguments.model.load(arguments.data)
        if not model.config.commands.writes_records:
            raise UserError(
                f"A {model.config.task} model writes plain lines. If they are units, run unitjax.vocode on them."
            )
        settings = cli.parse_for_task(Arguments, "generate", model.config.task)
        return vocoder.write_outputs(model, arguments.input, settings, arguments.output)
    leader = arguments.hosts.join()
    if is_audio(arguments.output):
        raise UserError(f"Writing audio to {arguments.output} needs --vocoder.")
    with writing_lines(arguments.output if leader else None, arguments.input) as write:
        model = arguments.model.load(arguments.data)
        write(model.output_lines(arguments.input, cli.parse_for_task(Arguments, "generate", model.config.task)))


if __name__ == "__main__":
    cli.run(main)
