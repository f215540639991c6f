"""A dialogue drawn with a lane for each speaker."""

import io
import itertools
from collections.abc import Iterable, Mapping, Sequence
from importlib.util import find_spec
from typing import TYPE_CHECKING

import numpy as np

from unitjax.analysis.events import Activity, find_events, inside_ipus, runs
from unitjax.analysis.turn_prediction import TurnPredictions
from unitjax.analysis.turns import EVENTS, Dialogue, activity, rate_of, silent_symbols
from unitjax.core.errors import UserError, optional
from unitjax.data.batching.targets import TURN_SPANS
from unitjax.data.channels import SideChannels
from unitjax.data.formats.json_lines import Record
from unitjax.data.formats.units import RECORD_KEY, Units
from unitjax.data.recordings import channel_names
from unitjax.data.records import UnitRecord, channel_rows, speakers_of, units_of

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_LANE_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7")
_EVENT_COLOURS = {"pause": "#dddddd", "gap": "#f7e58a", "overlap": "#b9e4c9"}


class Conversation(UnitRecord):
    """A dict of unit strings that a notebook shows as a timeline."""

    def __init__(
        self,
        channels: Record | Iterable[tuple[str, str]] = (),
        units: Units | None = None,
        prompt_frames: int = 0,
        *,
        heard: bool = False,
    ):
        super().__init__(channels, units, heard=heard)
        self.prompt_frames = prompt_frames

    def _repr_png_(self) -> bytes | None:
        if not find_spec("matplotlib"):
            return None
        try:
            return png(timeline(self))
        except UserError:  # it is not known who the speakers are, and a notebook cannot ask, so it shows the units
            raw = {key: value for key, value in self.items() if key != RECORD_KEY}
            return png(timeline(raw, frame_rate=self.units.frame_rate, side_channels=()))


def new_figure(width: float, height: float) -> "Figure":
    """A Matplotlib figure that needs no window, and that a notebook shows whether or not pyplot was ever used."""

    class NotebookFigure(optional("matplotlib.figure", "plots").Figure):  # type: ignore[misc]
        _repr_png_ = png

    return NotebookFigure((width, height), layout="constrained")


def png(figure: "Figure") -> bytes:
    figure.savefig(buffer := io.BytesIO(), format="png", dpi=100)
    return buffer.getvalue()


def timeline(
    dialogue: Dialogue,
    silent_units: Iterable[int | str] | None = None,
    *,
    frame_rate: float | None = None,
    side_channels: SideChannels = None,
    turns: TurnPredictions | None = None,
) -> "Figure":
    """A Matplotlib figure of speech, pauses, gaps and overlaps or, if the silent units are unknown, of the units.

    Under it go `turns`, a model's predictions of who speaks next.
    """
    spans = len(TURN_SPANS) if turns else 0
    figure, rate = new_figure(11, 1.9 + 0.9 * spans), rate_of(dialogue, frame_rate)
    panels = figure.subplots(1 + spans, sharex=True, squeeze=False, height_ratios=[1.3] + [1] * spans)[:, 0]
    axes, prompt = panels[0], getattr(dialogue, "prompt_frames", 0)
    rows, place = {}, "The dialogue"
    if isinstance(dialogue, Mapping):
        rows = channel_rows(dialogue, speakers_of(dialogue, place, side_channels), place)
    if rows and silent_units is None and units_of(dialogue).silent_units is None:
        codes = np.unique(np.array(list(rows.values())), return_inverse=True)[1].reshape(len(rows), -1)
        extent = (0, max(codes.shape[1], 1) / rate, len(rows) - 0.5, -0.5)
        axes.imshow(codes % 20, "tab20", aspect="auto", interpolation="nearest", extent=extent)
        _label_axes(axes, list(rows), codes.shape[1], prompt, rate)
    else:
        active = activity(dialogue, silent_symbols(silent_units), place, side_channels)
        draw_lanes(axes, active, list(rows or turns or ()) or channel_names(len(active)), prompt, rate)
        add_legend(axes)
    if turns:
        _draw_predictions(panels[1:], turns, rate)
    panels[-1].set_xlabel("Seconds")
    return figure


def _draw_predictions(panels: Iterable["Axes"], turns: TurnPredictions, rate: float) -> None:
    for axes, (span, (start, end)) in zip(panels, TURN_SPANS.items(), strict=True):
        for colour, own in zip(itertools.cycle(_LANE_COLOURS), turns.values()):
            axes.plot(np.arange(len(own[span])) / rate, own[span], color=colour, linewidth=1)
        axes.set(ylim=(0, 1), ylabel=f"Speech in\n{start:g} to {end:g} s")


def draw_lanes(axes: "Axes", active: Activity, names: Sequence[str], prompt_frames: int, rate: float) -> None:
    """Draws each speaker's IPUs as bars, over bands for the pauses, gaps and overlaps."""
    events = find_events(active, rate)
    for kind, colour in _EVENT_COLOURS.items():
        axes.broken_barh(
            (np.transpose(events[kind]) / rate).tolist(), (-0.5, len(active)), color=colour, lw=0, label=EVENTS[kind]
        )
    for lane, row in enumerate(inside_ipus(active, rate)):
        colour = _LANE_COLOURS[lane % len(_LANE_COLOURS)]
        axes.broken_barh((np.transpose(runs(row)) / rate).tolist(), (lane - 0.3, 0.6), color=colour, lw=0)
    _label_axes(axes, names, active.shape[1], prompt_frames, rate)


def add_legend(axes: "Axes") -> None:
    axes.legend(loc="lower right", bbox_to_anchor=(1, 1), ncols=4, frameon=False, borderpad=0, borderaxespad=0.2)


def _label_axes(axes: "Axes", names: Sequence[str], frames: int, prompt_frames: int, rate: float) -> None:
    if 0 < prompt_frames < frames:
        axes.axvline(prompt_frames / rate, color="black", linestyle="--", linewidth=1, label="End of prompt")
    axes.set_yticks(range(len(names)), names, parse_math=False)
    axes.set(xlim=(0, max(frames, 1) / rate), ylim=(len(names) - 0.5, -0.5))
