"""softmaxx by each of its ways to a result, behind one NumPy interface, so that one test serves them all."""

import importlib.util

import numpy as np
import torch
from reference import BFLOAT16, as_tensor

import softmaxx


class Portable(torch.Tensor):
    """A subclass gets the portable formula, as does a device without kernels."""


def as_array(tensor):
    tensor = tensor.detach().cpu().as_subclass(torch.Tensor)
    return tensor.view(torch.int16).numpy().view(BFLOAT16) if tensor.dtype == torch.bfloat16 else tensor.numpy()


class OnTensors:
    def __init__(self, place):
        self.place = place

    def tensor(self, value):
        return self.place(as_tensor(np.asarray(value))) if isinstance(value, np.ndarray | list) else value

    def __getattr__(self, name):
        def call(*arguments, **options):
            options = {key: self.tensor(value) for key, value in options.items()}
            results = getattr(softmaxx, name)(*map(self.tensor, arguments), **options)
            return tuple(map(as_array, results)) if isinstance(results, tuple) else as_array(results)

        return call


BACKENDS = {
    "numpy": softmaxx,
    "tensors": OnTensors(lambda tensor: tensor),
    "formula": OnTensors(lambda tensor: tensor.as_subclass(Portable)),
}
if torch.cuda.is_available():
    BACKENDS["gpu"] = OnTensors(lambda tensor: tensor.cuda())
elif importlib.util.find_spec("triton"):
    BACKENDS["gpu"] = OnTensors(lambda tensor: tensor)  # see interpreter.py
