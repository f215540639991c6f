"""Each notebook runs from top to bottom, with a tiny size set after its own parameters."""

from pathlib import Path

import nbclient
import nbformat

from tests.support import AUDIO, TINY, VOCODER, write_calls

SMALL = {name: value for name, value in TINY.items() if name != "data.path"} | {"train.max_update": 2}


def shown(name, folder, **parameters):
    """The kinds of output that the notebook displays."""
    notebook, cells = nbformat.read(Path(__file__).parents[1] / f"experiments/{name}.ipynb", 4), []
    for cell in notebook.cells:
        tags = cell.metadata.get("tags", [])
        if "parameters" in tags:
            cell.source += "".join(f"\n{key} = {value!r}" for key, value in parameters.items())
        cells += [] if "install" in tags else [cell]
    notebook.cells = cells
    nbclient.NotebookClient(notebook, timeout=240, resources={"metadata": {"path": str(folder)}}).execute()
    return [output["data"] for cell in cells for output in cell.get("outputs", []) if "data" in output]


def test_the_quickstart_shows_a_curve_two_timelines_a_table_and_a_figure(tmp_path):
    outputs = shown("quickstart", tmp_path, CHANGES=SMALL, FRAMES=16)
    assert sum("image/png" in data for data in outputs) == 4
    assert any("Overlap" in data.get("text/markdown", "") for data in outputs)


def test_recordings_become_continuations_to_see_and_hear(tmp_path):
    write_calls(tmp_path / "calls")
    files = {"ENCODER": str(AUDIO / "hubert.pt"), "CENTROIDS": str(AUDIO / "km.bin"), "VOCODER": str(VOCODER)}
    outputs = shown("your_recordings", tmp_path, CHANGES=SMALL, FRAMES=16, LAYER=2, **files)
    assert sum("image/png" in data for data in outputs) == 3
    assert sum("<audio" in data.get("text/html", "") for data in outputs) == 2
