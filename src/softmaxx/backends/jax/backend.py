"""Runs an Op on JAX arrays and tracers."""

from typing import Any

import jax
from jax import Array

from softmaxx.backends import integers
from softmaxx.backends.dispatch import NUMPY, peek
from softmaxx.backends.jax import primitive
from softmaxx.backends.jax.arrays import JaxArrays, put_beside
from softmaxx.core.dtypes import FLOATS
from softmaxx.core.op import Call, Op
from softmaxx.core.types import Axis, Operands


class JaxBackend(JaxArrays):
    def apply(
        self,
        op: Op,
        x: Array,
        operands: Operands,
        axis: Axis = (),
        dtype: str | None = None,
        out: object = None,
        keepdims: bool = False,
        options: tuple[object, ...] | None = None,
    ) -> Any:
        if out is not None:
            raise TypeError("out is given, but a JAX array cannot change; leave it out")
        call = Call(op, ("x", *operands), axis, dtype and jax.dtypes.canonicalize_dtype(dtype).name, keepdims, options)
        values = [x, *(self.asarray_like(name, value, x) for name, value in operands.items())]
        if integers.may_round(self, call, values):
            return integers.apply_shifted(self, call, values)
        results = primitive.evaluate(self, call, values)
        return tuple(results) if len(results) > 1 else results[0]

    def apply_to_groups(self, op: Op, x: Array, segment_ids: object) -> Array:
        values, ids = self.peek(x), peek(segment_ids)
        if values is None or ids is None or self.dtype_of(x) not in FLOATS:
            return super().apply_to_groups(op, x, segment_ids)
        return put_beside(x, NUMPY.apply_to_groups(op, values, ids))  # each new count of groups would compile again


BACKEND = JaxBackend()
