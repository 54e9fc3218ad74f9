"""The exact cross-entropy of a linear layer's logits, a tile of rows at a time."""

import functools
import itertools
from typing import Any

from softmaxx.backends.formulas import Context
from softmaxx.backends.vjp import Backward
from softmaxx.core.dtypes import compute_type
from softmaxx.core.op import Op, Result
from softmaxx.core.types import Array, ArrayLike, ArrayT, Input, Label, Operand, Operands, Reduction
from softmaxx.core.validation import IGNORED
from softmaxx.ops import checks
from softmaxx.ops.layers import Layer, LayerGradients
from softmaxx.ops.losses.cross_entropy import target_operands
from softmaxx.ops.losses.cross_entropy_ops import CROSS_ENTROPY, is_ignored, row_weights
from softmaxx.ops.losses.reductions import check_reduction, reciprocal

TILE_ROWS = 256  # with fewer, a matrix product waits for the matrix to come from memory
TILE_ENTRIES = 1 << 20  # a small vocabulary gets more rows
MOST_TILES = 64  # but a tile never outgrows the matrix for this
GRADIENT_BLOCKS = 32

_LAYER = {"x": "n d", "matrix": "v d", "bias": "v"}
_BY_ROW = ("target", "temperature", "grad_scale")  # each of these is a scalar, or has an entry for each row
_OPERANDS = (
    _LAYER | dict.fromkeys(_BY_ROW, "...") | {"weight": "v", "ignore_index": "", "label_smoothing": "", "scale": ""}
)


class _Tiles:
    """A call's operands. With a `scale`, the result is that times the sum of the rows' losses."""

    def __init__(
        self,
        context: Context,
        x: Array,
        matrix: Array,
        bias: Array | None = None,
        scale: Operand | None = None,
        **operands: Any,
    ) -> None:
        self.backend, self.xp, self.x, self.matrix, self.bias = context.backend, context.xp, x, matrix, bias
        self.scale, self.operands, self.ops = scale, operands, CROSS_ENTROPY["ignore_index" in operands]["none"]
        if scale is not None and "grad_scale" in operands:
            operands["grad_scale"] = operands["grad_scale"] * scale
        count, (classes, width) = x.shape[0], matrix.shape
        most = max(TILE_ROWS, TILE_ENTRIES // classes, min(width, count // MOST_TILES))
        self.rows = most if count <= most else -(-count // -(-count // most))

    def vectors(self, tile: Any) -> Array:
        """Zero the ignored rows first, since they may hold anything."""
        if "ignore_index" not in self.operands:
            return self.x[tile]
        return self.xp.where(
            is_ignored(self.operands["target"][tile, None], self.operands["ignore_index"]), 0.0, self.x[tile]
        )

    def apply(self, op: Op, logits: Array, tile: Any, out: Array | None = None) -> Any:
        own = {
            name: each[tile] if name in _BY_ROW and not isinstance(each, float) and each.ndim > 0 else each
            for name, each in self.operands.items()
        }
        return self.backend.apply(op, logits, own, axis=-1, out=out)

    def reduced(self, losses: Array) -> Array:
        return losses if self.scale is None else losses.sum() * self.scale


def _formula(context: Context, x: Array, **operands: Any) -> list[Array]:
    tiles = _Tiles(context, x, **operands)

    def losses(tile: Any) -> Array:
        return tiles.apply(tiles.ops.value, context.backend.linear(tiles.vectors(tile), tiles.matrix, tiles.bias), tile)

    return [tiles.reduced(context.backend.map_tiles(losses, x, tiles.rows))]


def _gradients_formula(needed: tuple[str, ...], context: Context, x: Array, **operands: Any) -> list[Array]:
    """Only second derivatives and vmap come here, and they hold all the logits anyway."""
    tiles, every = _Tiles(context, x, **operands), slice(None)
    vectors = tiles.vectors(every)
    of_logits, losses = tiles.apply(
        tiles.ops.grad_and_value, context.backend.linear(vectors, tiles.matrix, tiles.bias), every
    )
    found = {"x": of_logits @ tiles.matrix, "matrix": of_logits.T @ vectors, "bias": of_logits.sum(0)}
    return [*(found[name] for name in needed), tiles.reduced(losses)]


def _in_place(needed: tuple[str, ...], context: Context, x: Any, **operands: Any) -> list[Array]:
    """The needed gradients, then the loss. A tile's logits turn into their own gradient in place."""
    tiles, xp = _Tiles(context, x, **operands), context.xp
    matrix, count, dtype = tiles.matrix, len(x), getattr(xp, compute_type(context.backend.dtype_of(x)))
    shapes, (classes, width) = {"x": x.shape, "matrix": matrix.shape, "bias": matrix.shape[:1]}, matrix.shape
    gradients = {name: xp.zeros(shapes[name], dtype=dtype, device=x.device) for name in needed}
    losses = xp.empty(count, dtype=dtype, device=x.device)
    workspace = xp.empty((min(tiles.rows, count), classes), dtype=x.dtype, device=x.device)
    block = max(-(-classes // GRADIENT_BLOCKS), TILE_ENTRIES // max(1, width))
    for start in range(0, count, tiles.rows):
        vectors = tiles.vectors(tile := slice(start, start + tiles.rows))
        logits = xp.matmul(vectors, matrix.T, out=workspace[: vectors.shape[0]])
        if tiles.bias is not None:
            logits += tiles.bias
        if not needed:
            losses[tile] = tiles.apply(tiles.ops.value, logits, tile)
            continue
        losses[tile] = tiles.apply(tiles.ops.grad_and_value, logits, tile, out=logits)[1]
        if "x" in needed:
            gradients["x"][tile] = logits @ matrix
        if "matrix" in needed:
            for first in range(0, classes, block):  # so that the product to add stays small
                gradients["matrix"][first : first + block] += logits[:, first : first + block].T @ vectors
        if "bias" in needed:
            gradients["bias"] += logits.sum(0, dtype=dtype)
    return [*gradients.values(), tiles.reduced(losses)]


def _ops(name: str, loss: Result) -> dict[tuple[str, ...], Op]:
    """By the operands whose gradients each gives before the loss."""

    def vjp(backward: Backward, upstream: Array) -> dict[str, Array]:
        return dict(zip(backward.needed, backward.apply_scaled(ops[backward.needed], upstream), strict=False))

    ops = {
        needed: Op(
            "_".join((name, *needed)),
            _OPERANDS,
            (*(Result(f"{each}_grad", _LAYER[each], "loss") for each in needed), loss),
            formula=functools.partial(_gradients_formula, needed),
            eager=functools.partial(_in_place, needed),
        )
        for count in (1, 2, 3)
        for needed in itertools.combinations(_LAYER, count)
    }
    vjps, fused, eager = dict.fromkeys(_LAYER, vjp), {} if loss.shape else ops, functools.partial(_in_place, ())
    return ops | {(): Op(name, _OPERANDS, (loss,), formula=_formula, eager=eager, vjps=vjps, fused_vjps=fused)}


_BY_ROWS = _ops("linear_cross_entropy", Result("losses", "n", "loss"))
_TOTALS = _ops("linear_cross_entropy_total", Result("loss", "", "loss"))


def linear_cross_entropy(
    hidden: Input[ArrayT],
    linear_weight: ArrayLike,
    target: ArrayLike,
    *,
    linear_bias: ArrayLike | None = None,
    temperature: ArrayLike = 1.0,
    weight: ArrayLike | None = None,
    ignore_index: Label = IGNORED,
    label_smoothing: float = 0.0,
    reduction: Reduction = "mean",
) -> ArrayT:
    """cross_entropy(hidden @ linear_weight.T + linear_bias, target), holding the logits of only a few hundred rows.

    `hidden` is [..., D], `linear_weight` [V, D] and `linear_bias` [V]. The rest is as in `cross_entropy`.

    >>> print(smx.linear_cross_entropy([[1.0, 0.0]], [[2.0, 5.0], [2.0, 7.0]], [0]).round(3))
    0.693
    """
    layer = Layer.of(hidden=hidden, linear_weight=linear_weight, linear_bias=linear_bias)
    x, operands = _arguments(layer, target, temperature, weight, ignore_index, label_smoothing, reduction)
    return layer.restored(layer.backend.apply((_TOTALS if "scale" in operands else _BY_ROWS)[()], x, operands))


def linear_cross_entropy_and_grad(
    hidden: Input[ArrayT],
    linear_weight: ArrayLike,
    target: ArrayLike,
    *,
    linear_bias: ArrayLike | None = None,
    temperature: ArrayLike = 1.0,
    weight: ArrayLike | None = None,
    ignore_index: Label = IGNORED,
    label_smoothing: float = 0.0,
    reduction: Reduction = "mean",
) -> tuple[ArrayT, LayerGradients]:
    """`linear_cross_entropy` and its gradients, for NumPy. With reduction="none" they are those of the sum.

    >>> smx.linear_cross_entropy_and_grad([[1.0, 0.0]], [[2.0, 5.0], [2.0, 7.0]], [0])[1].hidden
    array([[0., 1.]])
    """
    layer = Layer.of(hidden=hidden, linear_weight=linear_weight, linear_bias=linear_bias).without_autograd()
    x, operands = _arguments(layer, target, temperature, weight, ignore_index, label_smoothing, reduction)
    op = (_TOTALS if "scale" in operands else _BY_ROWS)[tuple(_LAYER)[: 2 + ("bias" in operands)]]
    *gradients, loss = layer.backend.apply(op, x, operands | {"grad_scale": 1.0})
    return layer.restored(loss), layer.gradients(*gradients)


def _arguments(
    layer: Layer,
    target: object,
    temperature: object,
    weight: object,
    ignore_index: object,
    smoothing: float,
    reduction: Reduction,
) -> tuple[Array, Operands]:
    backend, classes = layer.backend, layer.classes()
    (x, matrix, bias), _ = backend.promote_for_matmul(layer.vectors, layer.matrix, layer.bias)
    has_labels = checks.array("target", target, x).ndim != len(layer.batch_shape) + 1
    aim, ignore_index = (
        layer.targets(target, classes, ignore_index) if has_labels else (layer.flattened("target", target, classes), 0)
    )
    operands = checks.present(matrix=matrix, bias=bias) | target_operands(aim, has_labels, ignore_index, smoothing)
    operands |= checks.positive("temperature", layer.by_row("temperature", temperature), x)
    if not isinstance(given := operands.get("temperature", 1.0), float) and given.ndim:
        is_column = tuple(given.shape) == (*layer.batch_shape, 1)
        operands["temperature"] = layer.flattened("temperature", given[..., 0] if is_column else given)
    if weight is not None:
        operands["weight"] = backend.as_matrix_operand("weight", layer.by_class("weight", weight), x)
        if (shape := tuple(operands["weight"].shape)) != (classes,):
            raise ValueError(f"weight has shape {shape}; pass one number for each class, in shape {(classes,)}")
    if check_reduction(reduction) == "mean":
        context, dtype = Context(backend), compute_type(backend.dtype_of(x))
        weights = backend.cast(backend.arange(x.shape[0], x) >= 0, dtype) * row_weights(context, x, **operands)
        operands["scale"] = backend.cast(reciprocal(context, weights.sum()), dtype)
    elif reduction == "sum":
        operands["scale"] = 1.0
    return x, operands
