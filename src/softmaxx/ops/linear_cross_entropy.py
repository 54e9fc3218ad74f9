"""The exact cross-entropy of a linear layer's logits, a tile of rows at a time."""

from collections.abc import Sequence
from typing import Any

from softmaxx.cpu.runtime.threads import ThreadConfig
from softmaxx.frameworks import PullBack, Routine, shapes
from softmaxx.frameworks.dispatch import framework_of
from softmaxx.frameworks.formulas import Rows, Tools
from softmaxx.ops import checks
from softmaxx.ops.cross_entropy import IGNORED, label_options
from softmaxx.ops.cross_entropy_ops import CROSS_ENTROPY, row_weights
from softmaxx.ops.layers import Layer, LayerGradients
from softmaxx.ops.losses import check_reduction, share_of

TILE_ROWS = 256  # with fewer, a matrix product waits for the matrix to come from memory
TILE_ENTRIES = 1 << 20  # a small vocabulary gets more rows
MOST_TILES = 64  # but a tile never outgrows the matrix for this
GRADIENT_BLOCKS = 32


class _Tiles:
    """A call's inputs. Both ways to the result make their logits, and ask for their losses, through this."""

    def __init__(
        self, hidden: Any, matrix: Any, bias: Any, target: Any, temperature: Any, weight: Any, **options: Any
    ) -> None:
        self.framework = framework_of(type(hidden))
        self.xp, self.hidden, self.matrix, self.bias = self.framework.xp, hidden, matrix, bias
        self.reduction = options.pop("reduction")
        self.by_row = checks.present(target=target, temperature=temperature)
        self.options, self.ops = options | checks.present(weight=weight), CROSS_ENTROPY[target.ndim == 1]["none"]
        self.work_type = shapes.work_type(self.framework.dtype_name(hidden.dtype))
        count, (classes, width) = len(hidden), matrix.shape
        most = max(TILE_ROWS, TILE_ENTRIES // classes, min(width, count // MOST_TILES))
        self.rows = max(1, -(-count // max(1, -(-count // most))))

    def vectors(self, tile: slice) -> Any:
        """An ignored row may hold anything."""
        if "ignore_index" not in self.options:
            return self.hidden[tile]
        return self.xp.where(
            self.by_row["target"][tile, None] == int(self.options["ignore_index"]), 0.0, self.hidden[tile]
        )

    def run(self, op: Any, logits: Any, tile: slice, out: Any = None, **more: Any) -> Any:
        own = {name: each[tile] if getattr(each, "ndim", 0) else each for name, each in (self.by_row | more).items()}
        return self.framework.apply(op, logits, own | self.options, -1, None, out, False)

    def share(self) -> Any:
        """What each row's loss counts for in the result."""
        if self.reduction != "mean":
            return 1.0
        ones = self.framework.cast(self.xp.ones_like(self.hidden[:, :1].sum(1)), self.work_type)[:, None]
        blank = self.xp.broadcast_to(ones, (len(ones), len(self.matrix)))
        weights = row_weights(Rows(self.xp, (1,)), blank, self.by_row["target"][:, None], **self.options)
        return self.framework.cast(share_of(self.xp, self.xp.sum(ones * weights)), self.work_type)

    def reduced(self, losses: Any) -> Any:
        return losses if self.reduction == "none" else losses.sum() * self.share()


def _formula(tools: Tools, *inputs: Any, **options: Any) -> Any:
    tiles = _Tiles(*inputs, **options)

    def losses(tile: slice) -> Any:
        return tiles.run(tiles.ops.value, tiles.framework.linear(tiles.vectors(tile), tiles.matrix, tiles.bias), tile)

    return tiles.reduced(tools.by_tiles(losses, len(tiles.hidden), tiles.rows))


def _sweep(tiles: _Tiles, needs: Sequence[bool], upstream: Any) -> tuple[Any, list[Any]]:
    """Each row's loss, and the gradients that are needed. A tile's logits turn into their own gradient in place."""
    xp, hidden, matrix, work = tiles.xp, tiles.hidden, tiles.matrix, getattr(tiles.xp, tiles.work_type)
    sizes = hidden.shape, matrix.shape, matrix.shape[:1]
    gradients = [
        xp.zeros(shape, dtype=work, device=hidden.device) if need else None
        for shape, need in zip(sizes, needs, strict=False)
    ]
    (of_hidden, of_matrix, of_bias), grad_scale = gradients, upstream * tiles.share() if any(needs) else None
    losses = xp.empty(len(hidden), dtype=work, device=hidden.device)
    room = xp.empty((min(tiles.rows, len(hidden)), len(matrix)), dtype=hidden.dtype, device=hidden.device)
    block = max(-(-len(matrix) // GRADIENT_BLOCKS), TILE_ENTRIES // max(1, matrix.shape[1]))
    for start in range(0, len(hidden), tiles.rows):
        vectors = tiles.vectors(tile := slice(start, start + tiles.rows))
        logits = xp.matmul(vectors, matrix.T, out=room[: len(vectors)])
        if tiles.bias is not None:
            logits += tiles.bias
        if grad_scale is None:
            losses[tile] = tiles.run(tiles.ops.value, logits, tile)
            continue
        losses[tile] = tiles.run(tiles.ops.grad_and_value, logits, tile, logits, grad_scale=grad_scale)[1]
        if of_hidden is not None:
            of_hidden[tile] = logits @ matrix
        if of_matrix is not None:
            for first in range(0, len(matrix), block):  # so that the product to add stays small
                of_matrix[first : first + block] += logits[:, first : first + block].T @ vectors
        if of_bias is not None:
            of_bias += logits.sum(0, dtype=work)
    return losses, gradients


def _forward(crew: ThreadConfig, needs: Sequence[bool], *inputs: Any, **options: Any) -> tuple[Any, PullBack]:
    """Making the gradients now saves making the logits twice. float16 must wait for any loss scale."""
    tiles = _Tiles(*inputs, **options)
    is_early = tiles.reduction != "none" and tiles.framework.dtype_name(tiles.hidden.dtype) != "float16"
    losses, gradients = _sweep(tiles, needs if is_early else [False] * 3, 1.0)

    def pull_back(upstream: Any) -> list[Any]:
        if not is_early:
            return _sweep(tiles, needs, upstream)[1]
        for gradient in gradients if tiles.framework.peek(upstream) != 1 else ():
            if gradient is not None:
                gradient *= upstream
        return gradients

    return tiles.reduced(losses), pull_back


_LINEAR_CROSS_ENTROPY = Routine(_forward, _formula, differentiable=3, is_for_numpy=False)


def linear_cross_entropy(
    hidden: Any,
    linear_weight: Any,
    target: Any,
    *,
    linear_bias: Any = None,
    temperature: Any = 1.0,
    weight: Any = None,
    ignore_index: int = IGNORED,
    label_smoothing: float = 0.0,
    reduction: str = "mean",
) -> Any:
    """cross_entropy(hidden @ linear_weight.T + linear_bias, target), holding the logits of only a few hundred rows.

    `hidden` is [..., D], `linear_weight` [V, D] and `linear_bias` [V]. The rest is as in `cross_entropy`.
    """
    layer = Layer.of(hidden=hidden, linear_weight=linear_weight, linear_bias=linear_bias)
    inputs, options = _arguments(layer, target, temperature, weight, ignore_index, label_smoothing, reduction)
    return layer.reduced(layer.framework.perform(_LINEAR_CROSS_ENTROPY, inputs, **options))


def linear_cross_entropy_and_grad(
    hidden: Any,
    linear_weight: Any,
    target: Any,
    *,
    linear_bias: Any = None,
    temperature: Any = 1.0,
    weight: Any = None,
    ignore_index: int = IGNORED,
    label_smoothing: float = 0.0,
    reduction: str = "mean",
) -> tuple[Any, LayerGradients]:
    """`linear_cross_entropy` and its gradients, for NumPy. With reduction="none" they are those of the sum."""
    layer = Layer.of(hidden=hidden, linear_weight=linear_weight, linear_bias=linear_bias).without_autograd()
    inputs, options = _arguments(layer, target, temperature, weight, ignore_index, label_smoothing, reduction)
    tiles = _Tiles(*inputs, **options)
    losses, gradients = _sweep(tiles, (True, True, linear_bias is not None), 1.0)
    return layer.reduced(tiles.reduced(losses)), layer.gradients(*gradients)


def _arguments(
    layer: Layer, target: Any, temperature: Any, weight: Any, ignore_index: Any, label_smoothing: Any, reduction: Any
) -> tuple[list[Any], dict[str, Any]]:
    framework, classes = layer.framework, layer.classes()
    given, target = target, checks.array("target", target, layer.vectors)
    has_labels = target.ndim != len(layer.batch_shape) + 1
    if has_labels and layer.labels is not None:
        target, ignore_index = layer.positions("target", given, classes, ignore_index)
    options = label_options(has_labels, ignore_index, label_smoothing) | {"reduction": check_reduction(reduction)}
    if has_labels:
        target = layer.targets_by_position(target, ignore_index, classes)
    else:
        target = layer.flattened("target", target, classes)
    temperature = checks.positive("temperature", layer.by_row("temperature", temperature), layer.vectors).get(
        "temperature"
    )
    if getattr(temperature, "ndim", 0):
        is_column = tuple(temperature.shape) == (*layer.batch_shape, 1)
        temperature = layer.flattened("temperature", temperature[..., 0] if is_column else temperature)
    if weight is not None:
        weight = framework.as_operand(layer.vectors, "weight", layer.by_class("weight", weight))
        if tuple(weight.shape) != (classes,):
            raise ValueError(
                f"weight has shape {tuple(weight.shape)}; pass one number for each class, in shape {(classes,)}"
            )
    return [*framework.factors(layer.vectors, layer.matrix, layer.bias)[0], target, temperature, weight], options
