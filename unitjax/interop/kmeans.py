"""The centroids of a scikit-learn k-means model that joblib saved, without running its pickle."""

import math
import mmap
import pickle
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from jaxtyping import Float

from unitjax.core.errors import UserError
from unitjax.core.files import refuse_pointer
from unitjax.interop.inert import InertUnpickler, plain


class _Unpickler(InertUnpickler):
    """An unpickler for joblib, which writes an array's bytes into the stream after an object that describes them."""

    stack: list[Any]

    def __init__(self, content: mmap.mmap):
        super().__init__(content)
        self._content = content

    def build(self) -> None:
        InertUnpickler.dispatch[pickle.BUILD[0]](self)
        if type(self.stack[-1]).__name__ != "NumpyArrayWrapper":
            return
        about = self.stack[-1].state
        dtype = np.dtype(about["dtype"].state[1] + about["dtype"].args[0])
        if about.get("numpy_array_alignment_bytes"):
            self._content.read(self._content.read_byte())
        values = np.frombuffer(self._content.read(math.prod(about["shape"]) * dtype.itemsize), dtype)
        self.stack[-1] = values.reshape(about["shape"], order=about["order"])

    dispatch: ClassVar = InertUnpickler.dispatch | {pickle.BUILD[0]: build}


def read_centroids(path: Path) -> Float[np.ndarray, "clusters width"]:
    refuse_pointer(path)
    with path.open("rb") as file:
        try:
            model = _Unpickler(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)).load()
            return plain(model)["cluster_centers_"].astype(np.float32, casting="same_kind")
        except Exception:  # a damaged pickle can fail in any way
            raise UserError(
                f"{path} is damaged, or is not a k-means model that joblib saved without compression."
            ) from None
