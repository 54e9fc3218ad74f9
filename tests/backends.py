"""softmaxx by each of its ways to a result, behind one NumPy interface, so that one test serves them all."""

import importlib.util
import operator

import numpy as np
import torch
from reference import BFLOAT16, as_tensor

import softmaxx


class Portable(torch.Tensor):
    """A subclass gets the portable formula, as does a device without kernels."""


def as_array(tensor):
    tensor = tensor.detach().cpu().as_subclass(torch.Tensor)
    return tensor.view(torch.int16).numpy().view(BFLOAT16) if tensor.dtype == torch.bfloat16 else tensor.numpy()


class Converting:
    """Calls the library with each array made into another kind, and makes NumPy arrays of the results."""

    def call(self, function, arguments, options):
        return function(*arguments, **options)

    def __getattr__(self, name):
        def call(*arguments, **options):
            def convert(value):
                return self.convert(np.asarray(value), arguments[0]) if isinstance(value, np.ndarray | list) else value

            options = {key: convert(value) for key, value in options.items()}
            results = self.call(operator.attrgetter(name)(softmaxx), list(map(convert, arguments)), options)
            parts = [
                each if each is None else self.restore(each)
                for each in (results if isinstance(results, tuple) else [results])
            ]
            return getattr(results, "_make", tuple)(parts) if isinstance(results, tuple) else parts[0]

        return call

    def restore(self, result):
        return np.asarray(result)


class OnTensors(Converting):
    def __init__(self, place):
        self.place = place

    def convert(self, array, first):
        return self.place(as_tensor(array))

    def restore(self, result):
        return as_array(result)


class OnPandas(Converting):
    def convert(self, array, first):
        import pandas

        fits = array.ndim in (1, 2) and array.dtype != BFLOAT16 and array.shape == np.shape(first)
        return (pandas.Series, pandas.DataFrame)[array.ndim - 1](array) if fits else array


class OnXarray(Converting):
    def convert(self, array, first):
        import xarray

        return xarray.DataArray(array) if array.shape == np.shape(first) else array


class OnDask(Converting):
    def convert(self, array, first):
        """Every axis is cut."""
        import dask.array

        return (
            dask.array.from_array(array, [max(1, -(-size // 2)) for size in array.shape])
            if array.shape == np.shape(first)
            else array
        )


class OnJax(Converting):
    def __init__(self, is_traced):
        self.is_traced = is_traced

    def convert(self, array, first):
        import jax

        with jax.enable_x64(True):
            return jax.numpy.asarray(array) if array.shape == np.shape(first) else array

    def call(self, function, arguments, options):
        import jax

        def of_first(first):
            return function(first, *arguments[1:], **options)

        with jax.enable_x64(True):
            return (jax.jit(of_first) if self.is_traced else of_first)(arguments[0])


BACKENDS = {
    "numpy": softmaxx,
    "tensors": OnTensors(lambda tensor: tensor),
    "formula": OnTensors(lambda tensor: tensor.as_subclass(Portable)),
    "pandas": OnPandas(),
    "xarray": OnXarray(),
    "dask": OnDask(),
    "jax": OnJax(is_traced=False),
    "jit": OnJax(is_traced=True),
}
if torch.cuda.is_available():
    BACKENDS["gpu"] = OnTensors(lambda tensor: tensor.cuda())
elif importlib.util.find_spec("triton"):
    BACKENDS["gpu"] = OnTensors(lambda tensor: tensor)  # see interpreter.py
