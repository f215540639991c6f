"""python -m unitjax.preprocess"""

import dataclasses
from pathlib import Path

from unitjax import cli
from unitjax.data.prepare_options import ManifestPreparation
from unitjax.options import changed_values, options


@options
class Arguments:
    """Prepares a data folder for a task, by default dialogue. --task=NAME --help lists another's options."""

    data: Path
    """The folder of text files or manifests."""


def main() -> None:
    data, task = cli.parse_common(Arguments, "preprocess").data, cli.named_task()
    settings = cli.parse_for_task(Arguments, "preprocess", task)
    if isinstance(settings, ManifestPreparation):
        from unitjax.data.prepare_manifests import prepare_manifests

        print(*prepare_manifests(task, data, **dataclasses.asdict(settings)), sep="\n")
        return
    from unitjax.data.prepare import prepare, prepare_pair

    for shard in (prepare if task == "dialogue" else prepare_pair)(data, **changed_values(settings)):
        lines = len(shard.file.sizes)
        print(f"{shard.origin}: {lines:,} lines, {len(shard.file.stored) - lines:,} units")
    print(f"Wrote {settings.destdir}")


if __name__ == "__main__":
    cli.run(main)
