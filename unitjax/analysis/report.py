"""Turn-taking in several sets of dialogues, side by side: a table, a figure, and the numbers."""

import contextlib
import dataclasses
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from unitjax.analysis.timeline import add_legend, draw_lanes, new_figure, png
from unitjax.analysis.turns import EVENTS, Activity, TurnTaking, table
from unitjax.core.errors import optional
from unitjax.core.files import PathLike
from unitjax.core.outputs import writing_folder

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_TIMELINE_SECONDS = 60
FILES = ("turns.md", "turns.json", "turns.png")


@dataclasses.dataclass(frozen=True)
class Report:
    """A comparison of turn-taking between sets of dialogues. It prints as a table."""

    turns: dict[str, TurnTaking]  # by set: "real", and then such as "T = 0.9"
    examples: dict[str, Activity] = dataclasses.field(repr=False)  # who speaks in one dialogue of each
    channels: list[str]
    frame_rate: float
    prompt_frames: int = 0

    def __str__(self) -> str:
        return table(self.turns)

    _repr_markdown_ = __str__

    def figure(self) -> "Figure":
        """Histograms of the events' durations, above a timeline from each set."""
        figure = new_figure(11, 2.9 + 0.9 * len(self.examples))
        above, below = figure.subfigures(2, squeeze=False, height_ratios=[2.4, 0.5 + 0.9 * len(self.examples)])[:, 0]
        panels = above.subplots(1, len(EVENTS))
        for axes, (kind, title) in zip(panels, EVENTS.items(), strict=True):
            self._histogram(axes, kind)
            axes.set(title=title, xlabel="Seconds")
        panels[0].set_ylabel("Events a minute")
        panels[-1].legend(frameon=False)
        lanes = below.subplots(len(self.examples), squeeze=False, sharex=True)[:, 0]
        shown = self.prompt_frames + round(_TIMELINE_SECONDS * self.frame_rate)
        for axes, (name, active) in zip(lanes, self.examples.items(), strict=True):
            draw_lanes(axes, active[:, :shown], self.channels, self.prompt_frames, self.frame_rate)
            axes.set_ylabel(name)
        add_legend(lanes[0])
        lanes[-1].set_xlabel("Seconds")
        return figure

    def write(self, folder: PathLike) -> None:
        """Writes turns.md, turns.json and turns.png."""
        with writing_report(folder) as write:
            write(self)

    def contents(self) -> dict[str, bytes]:
        """The table, the numbers and the figure, by the name of their file."""
        numbers = dataclasses.asdict(self, dict_factory=lambda pairs: {k: x for k, x in pairs if k != "durations"})
        contents = f"{self}\n".encode(), json.dumps(numbers["turns"], indent=1).encode(), png(self.figure())
        return dict(zip(FILES, contents, strict=True))

    def _histogram(self, axes: "Axes", kind: str) -> None:
        """Draws the durations of one kind of event. Bins are whole frames, and the longest 2% lie beyond the axis."""
        every = np.concatenate([result.events[kind].durations for result in self.turns.values()])
        longest = max(np.percentile(every, 98) * self.frame_rate, 1) if len(every) else self.frame_rate
        width = np.ceil(longest / 16)
        edges = (np.arange(0, longest + width, width) + 0.5) / self.frame_rate
        for index, (name, result) in enumerate(self.turns.items()):
            heights = np.histogram(result.events[kind].durations, edges)[0] * 60 * self.frame_rate / result.frames
            style = {"linewidth": 1.5} if index else {"fill": True, "color": "#bbbbbb"}
            axes.stairs(heights, edges, label=name, **style)


@contextlib.contextmanager
def writing_report(folder: PathLike) -> Iterator[Callable[[Report], None]]:
    """Yields a function that writes a report's files. What would fail after the work fails before it."""
    optional("matplotlib", "plots")
    with writing_folder(Path(folder).expanduser(), "turns", expected=FILES) as staged:

        def write(report: Report) -> None:
            for name, content in report.contents().items():
                (staged / name).write_bytes(content)

        yield write
