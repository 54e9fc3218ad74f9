"""Checks the shapes and types of a call, and infers those of its results."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from numpy.exceptions import AxisError

from softmaxx.core.dtypes import FLOATS, check_real, compute_type
from softmaxx.core.op import Call, Op, Result, Role
from softmaxx.core.types import Axis, Shape


class Spec(NamedTuple):
    name: str
    shape: Shape
    dtype: str


class Geometry(NamedTuple):
    shape: Shape  # of x, widened by any operand that may do so
    axes: Shape
    dtype: str  # of results other than losses
    loss_dtype: str
    compute_dtype: str
    sizes: dict[str, Any]  # the dimensions of an op on matrices; or the length of "lists", or the count of "groups"

    @property
    def row_shape(self) -> Shape:
        return tuple(self.sizes.get("groups", 1) if i in self.axes else size for i, size in enumerate(self.shape))

    @property
    def batch_shape(self) -> Shape:
        return tuple(size for i, size in enumerate(self.shape) if i not in self.axes)

    @property
    def has_empty_rows(self) -> bool:
        return "groups" not in self.sizes and any(self.shape[i] == 0 for i in self.axes)

    def shape_of(self, result: Result, keepdims: bool) -> Shape:
        if result.shape == "rows":
            return self.row_shape if keepdims else self.batch_shape
        if result.shape == "lists":
            return (*self.shape[:-1], self.sizes["lists"])
        if result.shape in ("entries", "total"):
            return self.shape if result.shape == "entries" else ()
        return _shape(result.shape.split(), self.sizes)

    def dtype_of(self, result: Result) -> str:
        return {"input": self.dtype, "loss": self.loss_dtype, "float64": "float64", "index": "int64"}[result.dtype]


def infer(call: Call, specs: Sequence[Spec], default_float: str) -> Geometry:
    """`default_float` is the result's type for integers."""
    op, (_, shape, x_dtype) = call.op, specs[0]
    sizes = _dimensions(call, specs) if op.is_on_matrices else {}
    for name, own, _ in specs:
        if (role := op.role(name)) is Role.WIDENING:
            shape = widened(name, own, shape)
        elif role is Role.LISTS:
            sizes["lists"] = own[-1]
        elif role is Role.BOUNDS:
            sizes["groups"] = own[0] - 1
    dtype = call.dtype or (x_dtype if x_dtype in FLOATS else default_float)
    peers = [each.dtype for each in specs if op.role(each.name) is Role.MATCHING]
    loss_dtype = compute_type(dtype, *(peer if peer in FLOATS else default_float for peer in peers))
    compute_dtype = "float64" if op.computes_in_float64 else compute_type(dtype, x_dtype, *peers)
    return Geometry(shape, resolve_axes(call.axis, shape), dtype, loss_dtype, compute_dtype, sizes)


def _shape(names: Sequence[str], sizes: dict[str, Any]) -> Shape:
    parts = [sizes.get(name, name) for name in names]
    return tuple([size for part in parts for size in (part if isinstance(part, tuple) else (part,))])


def _dimensions(call: Call, specs: Sequence[Spec]) -> dict[str, Any]:
    """Each is a size, or a whole shape: that of an operand, or of the leading axes."""
    sizes: dict[str, Any] = {
        "*": (),
        **dict(zip(getattr(call.options, "_fields", ()), call.options or (), strict=True)),
    }
    for name, shape, _ in specs:
        shown, names = call.op.x_name if name == "x" else name, str(call.op.operands[name]).split()
        sizes[name] = own = shape
        if names == ["..."]:
            continue
        if "~" in names:
            full = _shape(names[1:], sizes)
            if not _fits((1,) * (len(full) - len(shape)) + shape, full):
                raise ValueError(f"{shown} has shape {shape}, which does not broadcast to {full}")
            continue
        if has_leading := "*" in names:
            names, leading, own = names[1:], shape[: 1 - len(names)], shape[1 - len(names) :]
            sizes["*"] = widened(f"the batch of {shown}", leading, sizes["*"], call.op.x_name)
        if len(names) != len(own) or any(sizes.setdefault(n, s) != s for n, s in zip(names, own, strict=True)):
            wanted = ", ".join(["..."] * has_leading + [str(sizes.get(each, each)) for each in names])
            raise ValueError(f"{shown} has shape {shape}; it needs ({wanted})")
    if call.op.check is not None:
        call.op.check(sizes)
    return sizes


def widened(name: str, own: Shape, common: Shape, x_name: str = "x") -> Shape:
    rank = max(len(own), len(common))
    pairs = list(zip(*((1,) * (rank - len(shape)) + shape for shape in (own, common)), strict=True))
    if any(size != 1 and other != 1 and size != other for size, other in pairs):
        raise ValueError(f"{name} has shape {own}, which does not broadcast with {x_name}'s {common}")
    return tuple(other if size == 1 else size for size, other in pairs)


def resolve_axes(axis: Axis, shape: Shape) -> Shape:
    if axis is None or (not shape and axis in (0, -1, (0,), (-1,))):  # a scalar is a row of one
        return tuple(range(len(shape)))
    given = axis if isinstance(axis, tuple) else (axis,)
    for each in given:
        if not -len(shape) <= each < len(shape):
            raise AxisError(each, len(shape))
    axes = tuple(each % len(shape) for each in given)
    if len(set(axes)) < len(axes):
        raise ValueError(f"axis is {axis}, in which one is repeated")
    return axes


def align(op: Op, specs: Sequence[Spec], geometry: Geometry) -> list[Shape]:
    """Each operand's shape with ones put in, so that it broadcasts to x's. Raises if the call makes no sense."""
    for name, _, dtype in specs:
        check_real(op.x_name if name == "x" else name, dtype)
        if name == "where" and dtype != "bool":
            raise TypeError(f"where has dtype {dtype}; pass booleans, such as `where=mask != 0`")
    if geometry.has_empty_rows and any(each.empty is None for each in op.results):
        axes = ", ".join(map(str, geometry.axes))
        raise ValueError(f"{op.x_name} has shape {geometry.shape}, so its rows along axis {axes} are empty")
    return [_aligned(op, each, geometry) for each in specs]


def _aligned(op: Op, spec: Spec, geometry: Geometry) -> Shape:
    (name, shape, dtype), role, full = spec, op.role(spec.name), geometry.shape
    padded = (1,) * (len(full) - len(shape)) + shape
    if isinstance(role, str) or role is Role.BOUNDS:
        return shape
    if role is Role.LISTS or (role is Role.PER_ROW and not shape):
        return padded
    if role is Role.ROW_DATA:
        if not _fits(padded[:-1], full[:-1]):
            raise ValueError(f"{name} has leading axes {shape[:-1]}; they must broadcast to the rows', {full[:-1]}")
        return padded
    if role is Role.PER_ROW:
        if _fits(shape, geometry.row_shape):
            return shape
        if len(shape) == len(geometry.batch_shape) and shape == geometry.batch_shape:
            return geometry.row_shape
        choices = f"{geometry.batch_shape} or {geometry.row_shape}"
        raise ValueError(f"{name} has shape {shape}; pass a scalar, or one per row in shape {choices}")
    if role is Role.LABELS:
        if shape not in (geometry.batch_shape, geometry.row_shape):
            raise ValueError(f"{name} has shape {shape}; pass integer labels in shape {geometry.batch_shape}")
        if dtype in FLOATS and 0 not in shape:
            raise TypeError(f"{name} has dtype {dtype}; pass integer labels in shape {geometry.batch_shape}")
        return geometry.row_shape
    if role is Role.PER_CLASS:
        wanted = tuple(full[i] for i in geometry.axes)
        padded = tuple(size if i in geometry.axes else 1 for i, size in enumerate(full))
        if shape not in (wanted, padded):
            raise ValueError(f"{name} has shape {shape}; pass one number for each class, in shape {wanted}")
    elif role is Role.PROBABILITIES and (shape != full or dtype not in FLOATS):
        advice = f"pass integer labels in shape {geometry.batch_shape}, or float probabilities in shape {full}"
        raise ValueError(f"{name} has shape {shape} and dtype {dtype}; {advice}")
    elif role is Role.MATCHING and shape != full:
        raise ValueError(f"{name} has shape {shape}; it needs that of {op.x_name}, {full}")
    elif not _fits(padded, full):
        raise ValueError(f"{name} has shape {shape}, which does not broadcast to that of {op.x_name}, {full}")
    return padded


def _fits(shape: Shape, full: Shape) -> bool:
    return len(shape) == len(full) and all(own in (size, 1) for own, size in zip(shape, full, strict=True))


def check_out(shape: Shape, dtype: str, geometry: Geometry, result: Result) -> None:
    if shape != geometry.shape_of(result, keepdims=False):
        raise ValueError(f"out has shape {shape}; it needs the result's, {geometry.shape_of(result, keepdims=False)}")
    if dtype != geometry.dtype:
        raise TypeError(f"out has dtype {dtype}; it needs the result's, {geometry.dtype}")
