"""The multilayer perceptron of MAMF's towers, projections and prediction network."""

from collections.abc import Sequence

import tf_keras as keras


def build_mlp(
    name: str, input_dim: int, layer_sizes: Sequence[int], dropout: float = 0.0, linear_output: bool = False
) -> keras.Sequential:
    """Return an MLP that applies x ← dropout(ReLU(x W + b)) once for each of `layer_sizes`.

    With `linear_output`, the last layer is x W + b, without activation or dropout.
    """
    layers = [keras.Input([input_dim])]
    for index, layer_size in enumerate(layer_sizes):
        is_linear = linear_output and index == len(layer_sizes) - 1
        layers.append(keras.layers.Dense(layer_size, None if is_linear else "relu", name=f"{name}/dense{index}"))
        if dropout and not is_linear:
            layers.append(keras.layers.Dropout(dropout))
    return keras.Sequential(layers, name)
