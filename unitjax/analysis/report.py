"""Reports on turn-taking and on its prediction. Each has tables, a figure, and the numbers."""

import abc
import contextlib
import dataclasses
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from unitjax.analysis.events import Activity
from unitjax.analysis.timeline import add_legend, draw_lanes, new_figure, png, timeline
from unitjax.analysis.turn_prediction import TESTS, Scores, TurnPredictions
from unitjax.analysis.turns import EVENTS, TurnTaking, markdown, numbers, table
from unitjax.core.errors import optional
from unitjax.core.files import JsonObject, PathLike
from unitjax.core.outputs import writing_folder

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_TIMELINE_SECONDS = 60
FILES = ("turns.md", "turns.json", "turns.png")


class WrittenReport(abc.ABC):
    """A result that prints as Markdown, and can be written to a folder."""

    @abc.abstractmethod
    def figure(self) -> "Figure": ...

    @abc.abstractmethod
    def numbers(self) -> JsonObject:
        """What turns.json holds."""

    def _repr_markdown_(self) -> str:
        return str(self)

    def write(self, folder: PathLike) -> None:
        """Writes turns.md, turns.json and turns.png."""
        with writing_report(folder) as write:
            write(self)

    def contents(self) -> dict[str, bytes]:
        """The table, the numbers and the figure, by the name of their file."""
        contents = f"{self}\n".encode(), json.dumps(self.numbers(), indent=1).encode(), png(self.figure())
        return dict(zip(FILES, contents, strict=True))


@dataclasses.dataclass(frozen=True)
class Report(WrittenReport):
    """A comparison of turn-taking between sets of dialogues. It prints as a table."""

    turns: dict[str, TurnTaking]  # by set: "real", and then such as "T = 0.9"
    examples: dict[str, Activity] = dataclasses.field(repr=False)  # who speaks in one dialogue of each
    channels: list[str]
    frame_rate: float
    prompt_frames: int = 0
    settings: dict[str, JsonObject] = dataclasses.field(default_factory=dict)  # what made each set
    talking_over: dict[str, float] = dataclasses.field(default_factory=dict)
    """If a real speaker was given: in each set, the share of that speech during which another speaks too."""

    def __str__(self) -> str:
        shares = {name: numbers([share]) for name, share in self.talking_over.items()}
        return table(self.turns) + ("\n\n" + markdown(["Given speech", "Share talked over"], shares) if shares else "")

    def numbers(self) -> JsonObject:
        sets, real = {}, self.turns["real"]
        for name, turns in self.turns.items():
            own = dataclasses.asdict(turns, dict_factory=lambda pairs: {k: x for k, x in pairs if k != "durations"})
            distances = None if turns is real else turns.distances(real)
            extras = {
                "distances": distances,
                "talking_over": self.talking_over.get(name),
                "settings": self.settings.get(name),
            }
            sets[name] = own | {key: value for key, value in extras.items() if value is not None}
        return sets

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


@dataclasses.dataclass(frozen=True)
class PredictionReport(WrittenReport):
    """How well a model predicts turns, beside two baselines. It prints as a table."""

    tests: dict[str, Scores]
    example: tuple[Activity, TurnPredictions] = dataclasses.field(repr=False)  # one dialogue
    frame_rate: float
    settings: JsonObject

    def __str__(self) -> str:
        header = ["Area under the ROC curve", "Cases of each answer", "Model", "Majority class", "Logistic regression"]
        return markdown(header, {TESTS[name]: [str(x.cases), *numbers(x[1:])] for name, x in self.tests.items()})

    def numbers(self) -> JsonObject:
        return {name: scores._asdict() for name, scores in self.tests.items()} | {"settings": self.settings}

    def figure(self) -> "Figure":
        """The start of one dialogue, with the predictions under it."""
        (active, turns), shown = self.example, round(_TIMELINE_SECONDS * self.frame_rate)
        return timeline(active[:, :shown], frame_rate=self.frame_rate, turns=turns)


@contextlib.contextmanager
def writing_report(folder: PathLike) -> Iterator[Callable[[WrittenReport], None]]:
    """Yields a function that writes a report's files. What would fail after the work fails before it."""
    optional("matplotlib", "plots")
    with writing_folder(Path(folder).expanduser(), "turns", expected=FILES) as staged:

        def write(report: WrittenReport) -> None:
            for name, content in report.contents().items():
                (staged / name).write_bytes(content)

        yield write
