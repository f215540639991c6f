"""Array types that the data code shares.

Axes: B rows of a batch, C channels, T time, D features, N examples or lines, V symbols, K clusters or buckets.
"""

import numpy as np
from jaxtyping import Float, Int

Indices = Int[np.ndarray, " B"]  # the example in each row of a batch; a negative one marks a row of padding
Lengths = Int[np.ndarray, " N"]
Ids = Int[np.ndarray, " T"]
Frames = Int[np.ndarray, "B C T"]  # a batch of unit ids
Features = Float[np.ndarray, "T D"]
Samples = Float[np.ndarray, "T C"]  # a waveform
