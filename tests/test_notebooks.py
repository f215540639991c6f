"""Each notebook runs from top to bottom, with a tiny size set after its own parameters. Its install cell runs apart."""

import importlib
import shlex
import sys
from pathlib import Path

import nbclient
import nbformat
import pytest
from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

from tests.support import AUDIO, TINY, write_calls

ROOT = Path(__file__).parents[1]
SMALL = {name: value for name, value in TINY.items() if name != "data.path"} | {"train.max_update": 2}


def shown(name, folder, **parameters):
    """The kinds of output that the notebook displays."""
    notebook, cells = nbformat.read(ROOT / f"experiments/{name}.ipynb", 4), []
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
    files = {"ENCODER": str(AUDIO / "hubert.pt"), "CENTROIDS": str(AUDIO / "km.bin")}
    voice = {"model.codec": str(AUDIO / "mimi"), "model.layers": 1, "model.embed_dim": 16, "train.max_update": 2}
    outputs = shown("your_recordings", tmp_path, CHANGES=SMALL, FRAMES=16, LAYER=2, VOICE_CHANGES=voice, **files)
    assert sum("image/png" in data for data in outputs) == 3
    assert sum("<audio" in data.get("text/html", "") for data in outputs) == 2


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Runs a notebook's install cell with a mock pip, which adds one package, and returns pip's arguments."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])  # which the shell replaces
    shell = InteractiveShell(ipython_dir=str(tmp_path), config=Config(HistoryManager={"enabled": False}))

    def run(name, extra=None, package="unrelated"):
        script, arguments = Path("checkout/unitjax/backend/installed.py"), []
        script.parent.mkdir(parents=True)
        source = (ROOT / "unitjax/backend/installed.py").read_text()
        script.write_text(f"{source}\naccelerator_extra = lambda: {extra!r}")

        def pip(line):
            arguments.extend(shlex.split(line))
            (folder := tmp_path / f"{package}-99.dist-info").mkdir()
            (folder / "METADATA").write_text(f"Name: {package}\nVersion: 99\n")
            (folder / "top_level.txt").write_text(package)

        shell.register_magic_function(pip)
        cells = nbformat.read(ROOT / f"experiments/{name}.ipynb", 4).cells
        (cell,) = [cell for cell in cells if "install" in cell.metadata.get("tags", [])]
        shell.run_cell(cell.source).raise_error()
        return arguments

    return run


@pytest.mark.parametrize(
    ("name", "extra", "expected"),
    [
        ("quickstart", None, "./checkout[plots]"),
        ("quickstart", "cuda", "./checkout[plots,cuda]"),
        ("your_recordings", "tpu", "./checkout[audio,plots,tpu]"),
    ],
)
def test_the_install_cell_adds_the_extra_for_the_hardware(install, name, extra, expected):
    assert install(name, extra) == ["install", "-q", expected]


@pytest.mark.parametrize(("name", "package"), [("quickstart", "numpy"), ("your_recordings", "libtpu")])
def test_the_install_cell_stops_for_a_restart_if_it_changed_what_is_imported(install, name, package):
    importlib.import_module("jax")
    with pytest.raises(RuntimeError, match=f"changed {package}, already in use. Restart"):
        install(name, package=package)
