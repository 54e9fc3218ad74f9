"""attention, and its gradients without autograd."""

from __future__ import annotations

from typing import Any, Generic, Literal, NamedTuple, TypedDict, Unpack, overload

from softmaxx.backends import formulas
from softmaxx.backends.base import Backend
from softmaxx.backends.dispatch import backend_of
from softmaxx.core import shapes
from softmaxx.core.dtypes import FLOATS
from softmaxx.core.op import Call
from softmaxx.core.types import Array, ArrayLike, ArrayT, Input, Rng, Shape
from softmaxx.ops import checks
from softmaxx.ops.attention import formula, labels, ops
from softmaxx.ops.attention.arguments import Arguments, Window, may_be_learned, parse


class AttentionGradients(NamedTuple, Generic[ArrayT]):
    """Each has its argument's shape. Those of arguments that were not given are None."""

    query: ArrayT
    key: ArrayT
    value: ArrayT
    bias: ArrayT | None
    sinks: ArrayT | None


class _Options(TypedDict, total=False):
    causal: bool
    window: Window
    offset: ArrayLike | None
    where: ArrayLike | None
    bias: ArrayLike | None
    scale: ArrayLike | None
    softcap: float | None
    sinks: ArrayLike | None
    dropout: float
    rng: Rng


@overload
def attention(
    query: Input[ArrayT],
    key: ArrayLike,
    value: ArrayLike,
    *,
    return_logsumexp: Literal[False] = False,
    **options: Unpack[_Options],
) -> ArrayT: ...
@overload
def attention(
    query: Input[ArrayT],
    key: ArrayLike,
    value: ArrayLike,
    *,
    return_logsumexp: Literal[True],
    **options: Unpack[_Options],
) -> tuple[ArrayT, ArrayT]: ...
def attention(
    query: Input[ArrayT],
    key: ArrayLike,
    value: ArrayLike,
    *,
    causal: bool = False,
    window: Window = None,
    offset: ArrayLike | None = None,
    where: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    scale: ArrayLike | None = None,
    softcap: float | None = None,
    sinks: ArrayLike | None = None,
    dropout: float = 0.0,
    rng: Rng = None,
    return_logsumexp: bool = False,
) -> ArrayT | tuple[ArrayT, ArrayT]:
    """softmax(scale * query @ key.T + bias) @ value, without ever holding the scores.

    Args:
        query: [..., H, L, D]. The leading axes broadcast, and 2-D inputs have no head axis.
        key: [..., G, S, D], where G divides H. Query head h uses key head h // (H // G).
        value: [..., G, S, E].
        causal: Keep only the keys up to a query's position.
        window: Keep only the keys from so many before a query's position to so many after. None is no limit.
        offset: Query i's position among the keys is offset + i. An integer, or one for each entry of the leading axes.
            `causal` and `window` need it if L is not S: it is S - L with a key-value cache, and 0 in PyTorch.
        where: Booleans that broadcast to [..., H, L, S]. False drops a key, whatever it and its value hold.
        bias: Added to the scores, after any soft cap. It broadcasts as `where` does, and -inf drops a key.
        scale: By default D**-0.5.
        softcap: Turns a score into softcap * tanh(score / softcap).
        sinks: A logit for each head, which counts in the normaliser and has no value.
        dropout: The chance that a probability is set to 0. The others are scaled up to make up for it.
        rng: A seed, generator or key for dropout, as in `sample`.
        return_logsumexp: Also give the log of each query's normaliser, by which results over parts of the keys merge.

    Returns:
        [..., H, L, E], in the query's type; and any logsumexp, [..., H, L], in float32 or wider. A query with no key
        left gives 0.

    >>> smx.attention([[1.0], [1.0]], [[0.0], [0.0]], [[10.0], [20.0]], causal=True)
    array([[10.],
           [15.]])
    """
    frame = (
        labels.Frame(query, key, value, where=where, bias=bias, sinks=sinks, offset=offset)
        if backend_of(query).has_labels
        else None
    )
    if frame:
        query, key, value, where, bias, sinks, offset = frame.values
    given = parse(query, key, value, causal, window, offset, where, bias, scale, softcap, sinks, dropout)
    backend, x, operands, dtype, has_heads = given
    function = None if return_logsumexp else backend.fused_attention(x)
    out: Any
    if function and _can_fuse(given, rng):
        out = formula.fused(formulas.Context(backend), function, x, **operands)
    else:
        out, logsumexp, _ = backend.apply(ops.ATTENTION, x, given.with_seeds(rng))
    out = backend.cast(out, dtype) if dtype else out
    if has_heads and not (frame or return_logsumexp):
        return out
    results: Any = [each if has_heads else each[0] for each in ((out, logsumexp) if return_logsumexp else (out,))]
    results = frame.relabelled(results) if frame else tuple(results)
    return results if return_logsumexp else results[0]


def _can_fuse(given: Arguments, rng: Rng) -> bool:
    """Raises if the shapes do not fit."""
    backend, x, operands, _, _ = given
    call = Call(ops.ATTENTION, ("x", *operands), (), None, False, None)
    specs = formulas.specs_of(backend, call, [x, *operands.values()])
    shapes.align(call.op, specs, shapes.infer(call, specs, backend.default_float()))
    is_plain = "softcap" not in operands and "sinks" not in operands and (rng is None or "dropout" not in operands)
    return is_plain and all(each.dtype == specs[0].dtype and 0 not in each.shape for each in specs[:3])


def attention_grad(
    query: Input[ArrayT],
    key: ArrayLike,
    value: ArrayLike,
    grad_output: ArrayLike,
    *,
    grad_logsumexp: ArrayLike | None = None,
    causal: bool = False,
    window: Window = None,
    offset: ArrayLike | None = None,
    where: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    scale: ArrayLike | None = None,
    softcap: float | None = None,
    sinks: ArrayLike | None = None,
    dropout: float = 0.0,
    rng: Rng = None,
) -> AttentionGradients[ArrayT]:
    """The gradients of `attention`'s arrays, given those of its results. It runs the forward pass again.

    With dropout, `rng` must be the seed or key that `attention` got.

    >>> smx.attention_grad([[1.0]], [[0.0], [0.0]], [[10.0], [20.0]], [[1.0]]).key
    array([[-2.5],
           [ 2.5]])
    """
    frame = (
        labels.Frame(query, key, value, where=where, bias=bias, sinks=sinks, offset=offset)
        if backend_of(query).has_labels
        else None
    )
    if frame:
        query, key, value, where, bias, sinks, offset = frame.values
        grad_output, grad_logsumexp = frame.upstream(grad_output, grad_logsumexp)
    given = parse(query, key, value, causal, window, offset, where, bias, scale, softcap, sinks, dropout)
    backend, x, operands, _, has_heads = given
    operands = given.with_seeds(checks.repeatable(rng) if "dropout" in operands else None)
    saved = operands | dict(zip(ops.RESULT_NAMES, backend.apply(ops.TILED, x, operands), strict=True)) | {"x": x}
    for name, upstream in checks.present(output=grad_output, logsumexp=grad_logsumexp).items():
        saved[f"grad_{name}"] = _upstream(backend, f"grad_{name}", upstream, saved[name], has_heads)
    arrays = {"x": query, "key": key, "value": value, "bias": bias, "sinks": sinks}
    found = ops.gradients(backend, saved, tuple(name for name in arrays if name in saved))
    if may_be_learned(scale):
        found["x"] = found["x"] * scale
    gradients = [each if each is None else _like(backend, found[name], each) for name, each in arrays.items()]
    return AttentionGradients(*(frame.on_arguments(gradients) if frame else gradients))


def _upstream(backend: Backend[Any], name: str, value: object, result: Array, has_heads: bool) -> Array:
    array, shape = (
        backend.as_matrix_operand(name, value, result),
        tuple(result.shape if has_heads else result.shape[1:]),
    )
    if array.ndim and tuple(array.shape) != shape:
        raise ValueError(f"{name} has shape {tuple(array.shape)}; it needs the result's, {shape}")
    return backend.xp.broadcast_to(array, result.shape)


def _like(backend: Backend[Any], gradient: Array, argument: object) -> Array:
    """Summed over the axes along which the argument was broadcast, and in its type if that is a float."""
    array = backend.as_matrix_operand("an argument", argument, gradient)
    shape: Shape = (1,) * (gradient.ndim - array.ndim) + tuple(array.shape)
    dtype = own if (own := backend.dtype_of(array)) in FLOATS else backend.dtype_of(gradient)
    if axes := tuple(i for i, size in enumerate(shape) if size != gradient.shape[i]):
        gradient = backend.cast(gradient, "float64" if dtype == "float64" else "float32").sum(axes)
    return backend.cast(gradient.reshape(tuple(array.shape)), dtype)
