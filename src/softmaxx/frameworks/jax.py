"""Runs an Op on JAX arrays and tracers."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from softmaxx.frameworks import Axis, Op, Shape, jax_primitive, layouts, numpy, numpy_groups, shapes
from softmaxx.frameworks import jax_gradients as jax_gradients  # it registers itself
from softmaxx.frameworks.formulas import Rows
from softmaxx.frameworks.jax_assertions import asserted as asserted
from softmaxx.frameworks.jax_assertions import can_assert as can_assert
from softmaxx.frameworks.jax_calls import Call, put_beside
from softmaxx.frameworks.jax_calls import cast as cast
from softmaxx.frameworks.jax_calls import default_float as default_float
from softmaxx.frameworks.jax_calls import peek as peek
from softmaxx.frameworks.jax_routines import add_rows as add_rows
from softmaxx.frameworks.jax_routines import factors as factors
from softmaxx.frameworks.jax_routines import linear as linear
from softmaxx.frameworks.jax_routines import perform as perform
from softmaxx.frameworks.numpy import crew as crew
from softmaxx.frameworks.numpy import dtype_name as dtype_name
from softmaxx.frameworks.numpy import positions as positions
from softmaxx.frameworks.numpy_inputs import as_array

xp = jnp


def apply(op: Op, x: Any, others: dict[str, Any], axis: Axis, dtype: str | None, out: Any, keepdims: bool) -> Any:
    if out is not None:
        raise TypeError("out is given, but a JAX array cannot change; leave it out")
    dtype = dtype and jax.dtypes.canonicalize_dtype(dtype).name
    values = [beside(x, name, value) for name, value in others.items()]
    results = jax_primitive.evaluate(Call(op, ("x", *others), axis, dtype, keepdims), x, *values)
    return tuple(results) if len(results) > 1 else results[0]


def to_array(name: str, value: Any) -> Any:
    return value if isinstance(value, jax.Array) else as_array(name, value)


def beside(x: Any, name: str, value: Any) -> Any:
    if isinstance(value, jax.Array):
        return value
    return float(value) if isinstance(value, float) else as_operand(x, name, value)


def as_operand(x: Any, name: str, value: Any) -> Any:
    if isinstance(value, jax.Array):
        shapes.check_real(name, value.dtype.name)
        return value
    array = numpy.as_operand(None, name, value)
    array = array.astype(layouts.type_name(array.dtype), copy=False)
    narrow = jax.dtypes.canonicalize_dtype(array.dtype)
    if array.dtype.kind in "iu" and array.dtype != narrow:  # a label must not wrap round into range
        array = array.clip(np.iinfo(narrow).min, np.iinfo(narrow).max)
    return jnp.asarray(array)


def uniforms(x: Any, shape: Shape, rng: Any) -> Any:
    """In float64, whatever JAX's default."""
    has_state = rng is None or isinstance(rng, np.random.Generator)
    if has_state and any(isinstance(each, jax.core.Tracer) for each in (x, jax.lax.neg(0.0))):  # jit traces even that
        raise TypeError(f"rng is {rng}, whose draws would be fixed when this is traced; pass a key of jax.random")
    count = math.prod(shape)
    if not isinstance(rng, jax.Array):
        words = numpy.uniforms(x, (count, 1), rng).view(np.uint32)
    else:  # made as bits, since float64 arithmetic may be off: each lower power of two is half as likely
        key = jax.random.key(rng) if not rng.ndim and jnp.issubdtype(rng.dtype, np.integer) else rng
        scale, high, low = jax.random.bits(key, (3, count), np.uint32)
        words = jnp.stack([low, (1022 - jax.lax.clz(scale)) << 20 | high >> 12], -1)
    with jax.enable_x64(True):
        return jax.lax.bitcast_convert_type(words, np.float64).reshape(shape)


def is_deferred(array: Any) -> bool:
    return isinstance(array, jax.core.Tracer)


def to_numpy(array: Any) -> Any:
    return None if isinstance(array, jax.core.Tracer) else np.asarray(array)


class _Groups(Rows):
    def __init__(self, ids: Any, count: int) -> None:
        super().__init__(jnp, (0,))
        self.ids, self.count = ids.astype(np.int32), count

    def sum(self, values: Any) -> Any:
        return jax.ops.segment_sum(values, self.ids, self.count)

    def max(self, values: Any) -> Any:
        return jax.ops.segment_max(values, self.ids, self.count)

    def spread(self, per_row: Any) -> Any:
        return per_row[self.ids]


def apply_to_groups(op: Op, x: Any, segment_ids: Any) -> Any:
    x = x if x.dtype.name in shapes.FLOATS else cast(as_operand(x, "x", x), "float64")
    if peek(x) is not None and (not isinstance(segment_ids, jax.Array) or peek(segment_ids) is not None):
        return put_beside(x, numpy.apply_to_groups(op, np.asarray(x), segment_ids))
    known = to_numpy(segment_ids := to_array("segment_ids", segment_ids))
    numpy_groups.check_ids(shapes.Input("segment_ids", segment_ids.shape, segment_ids.dtype.name), x.shape)
    if known is not None and known.min(initial=0) < 0:
        raise ValueError(f"segment_ids holds {known.min()}; ids must be 0 or more")
    if known is None:
        segment_ids = jnp.where(asserted(segment_ids >= 0, segment_ids, numpy_groups.NEGATIVE_ID), segment_ids, 0)
    if op.results[0].extent == "entries":  # any numbering will do, so take one whose size is known
        ranks = jnp.searchsorted(jnp.sort(segment_ids), segment_ids) if known is None else np.unique_inverse(known)[1]
        groups = _Groups(ranks, len(x))
    elif known is None:
        raise TypeError("segment_ids is traced, so the result has no known length; pass ids that are a constant")
    else:
        groups = _Groups(known, int(known.max(initial=-1)) + 1)
    return op.formula(groups, cast(x, shapes.work_type(x.dtype.name)))[0].astype(x.dtype)
