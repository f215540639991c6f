"""Loads an encoder of either kind, with its centroids."""

import os
from pathlib import Path

from unitjax.audio.causal_encoder import CausalEncoder
from unitjax.audio.codec import Codec, is_codec
from unitjax.audio.encoder import Encoder
from unitjax.audio.windowed_encoder import WindowedEncoder
from unitjax.backend import runtime
from unitjax.core.errors import UserError
from unitjax.core.files import PathLike
from unitjax.core.options import Kernel, Precision
from unitjax.data.formats.audio import read_array
from unitjax.data.formats.units import Units
from unitjax.interop import kmeans

_WINDOW = 1024  # frames: about 20 s, near what these models train on
_FAIRSEQ_WINDOW = 5000  # its scripts read 100 s at a time, and many units depend on the window


def _is_joblib(path: Path) -> bool:
    return not path.is_dir() and path.suffix.lower() != ".npy"


def read_units(path: Path) -> Units:
    """The centroids in a folder that `encode` wrote, a .npy file or a joblib file, with what is known of them."""
    if path.is_dir():
        return Units.in_folder(path)
    centroids = kmeans.read_centroids(path) if _is_joblib(path) else read_array(path, path)
    units, beside = Units.of_centroids(centroids, path), Units.in_folder(path.parent)
    about_these = beside.centroids_digest in (None, units.centroids_digest)
    return units.joined(beside, path, path.parent) if about_these else units


def load_encoder(
    name: PathLike,
    layer: int | None = None,
    centroids: PathLike | Units | None = None,
    *,
    window: int | None = None,
    precision: Precision = "auto",
    attention_kernel: Kernel = "auto",
) -> Encoder:
    """Loads Mimi, HuBERT or wav2vec 2.0 from a Hugging Face name or folder, or the last two from a fairseq .pt file.

    Mimi has its own units and no window. For the others,
    `centroids` is a .npy or km.bin file, a folder that `encode` wrote, or a model's `units`. `layer` counts
    from 1; by default it is that of the centroids or, without any, the middle one. `window` is how many
    frames it reads at once; by default as for the centroids (5,000 for fairseq's km.bin), or else 1,024.
    """
    runtime.use_compile_cache()
    origin = "the model" if isinstance(centroids, Units) else centroids
    units = read_units(Path(centroids).expanduser()) if isinstance(centroids, str | os.PathLike) else centroids
    backend = runtime.choose_backend(precision, attention_kernel)
    encoder: Encoder
    if is_codec(os.fspath(name)):
        if layer or window:
            raise UserError(f"{name} is a codec, whose units have no {'layer' if layer else 'window'} to choose.")
        encoder = CausalEncoder(Codec(os.fspath(name), backend))
    else:
        if units and units.centroids and layer is None and (layer := units.layer) is None:
            raise UserError(
                f"{origin} does not say which layer it was fitted on. Give layer: 12 for dGSLM's Fisher units."
            )
        from_fairseq = isinstance(centroids, str | os.PathLike) and _is_joblib(Path(centroids).expanduser())
        usual = _FAIRSEQ_WINDOW if from_fairseq else _WINDOW
        window = Units(window=window).window or (units and units.window) or usual
        encoder = WindowedEncoder(os.fspath(name), layer, window, backend)
    runtime.release_free_memory()
    if units:
        encoder.quantize_with(units, origin)
    return encoder
