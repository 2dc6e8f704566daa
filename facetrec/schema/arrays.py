"""The type of a signature's inputs and outputs."""

import numpy as np

# Maps each input or output name to an array whose first dimension is the batch.
Arrays = dict[str, np.ndarray]
