"""python -m unitjax.convert"""

import dataclasses

from tyro.conf import OmitArgPrefixes

from unitjax import cli
from unitjax.cli.configs import import_task
from unitjax.core.options import Count, options


@options
class Arguments:
    """Writes a model for sharing, as the Hugging Face hub expects it, or as a .pt file that fairseq loads."""

    checkpoint: str
    """A fairseq .pt file, a run's folder for its best step, RUN/latest, or one checkpoint in it."""
    output: str
    """The folder to create, or a .pt file, which gets its dictionaries beside it."""
    data: str | None = None
    """The folder of a .pt file's dictionaries, if they are not beside it. Data in it is used to check them."""
    average: Count | None = None
    """Average this many of the run's last checkpoints."""
    config: str | None = None
    """For a model of your own: the file that defines it, as given to train."""
    direction: OmitArgPrefixes[cli.DirectionArguments] = dataclasses.field(default_factory=cli.DirectionArguments)


def main() -> None:
    arguments = cli.parse(Arguments, "convert")
    from unitjax.tasks.loading import export

    if arguments.config:
        import_task(arguments.config)
    languages = arguments.direction.source_lang, arguments.direction.target_lang
    export(arguments.checkpoint, arguments.output, data=arguments.data, average=arguments.average, languages=languages)
    print(f"Wrote {arguments.output}")


if __name__ == "__main__":
    cli.run(main)
