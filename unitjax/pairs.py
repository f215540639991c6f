"""python -m unitjax.pairs"""

import json
from pathlib import Path

from unitjax import cli
from unitjax.core.errors import UserError
from unitjax.core.files import json_line
from unitjax.core.options import options
from unitjax.core.outputs import writing_lines
from unitjax.data.formats.json_lines import read_records


@options
class Arguments(cli.ModelArguments):
    """Scores minimal pairs, as in sWUGGY and sBLIMP, and prints how often the good one wins."""

    input: Path
    """One record a line, whose keys good and bad are each a string of units or a dialogue."""
    output: Path | None = None
    """Where to write the records again, with both scores."""
    silence: str | None = None
    """The unit for the channels that a string leaves out; by default the commonest silent one."""
    data: str | None = None
    """The folder of a .pt file's dictionaries, if they are not beside it."""


def main() -> None:
    arguments = cli.parse(Arguments, "pairs")
    with writing_lines(arguments.output, arguments.input) as write:
        if not (records := dict(read_records(arguments.input))):
            raise UserError(f"{arguments.input} holds no pairs.")
        from unitjax.tasks.dialogue.minimal_pairs import score_pairs

        model = arguments.load(arguments.data, "dialogue")
        found = score_pairs(model, list(records.values()), arguments.silence, list(records))
        scores = zip(records.values(), found.means.tolist(), found.totals.tolist(), strict=True)
        write(json_line({**record, "means": means, "totals": totals}) for record, means, totals in scores)
    print(json.dumps({"pairs": len(records), "accuracy": found.accuracy, "accuracy_by_total": found.accuracy_by_total}))


if __name__ == "__main__":
    cli.run(main)
