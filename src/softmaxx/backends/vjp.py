"""What an op's VJPs get as their first argument, in any framework."""

from collections.abc import Callable, Sequence
from typing import Any

from softmaxx.backends.base import Backend
from softmaxx.core.op import Call, Op, Role
from softmaxx.core.types import Array, Operands


class Backward:
    """One backward pass through a call. `saved` holds operands and results by name, and `needed` names operands."""

    def __init__(
        self, backend: Backend[Any], call: Call, saved: Operands, needed: tuple[str, ...], upstream: Sequence[Array]
    ) -> None:
        self.backend, self.call, self.saved, self.needed = backend, call, saved, needed
        self._upstream, self._bounds = upstream, saved.pop("bounds", None)
        self._found: dict[Callable[..., Any], Any] = {}

    def apply(self, op: Op, x: Array, operands: Operands) -> Any:
        """Another op, on the same rows, and with the same options if it takes that class of them."""
        operands = operands if self._bounds is None else operands | {"bounds": self._bounds}
        options = self.call.options if op.options is self.call.op.options else None
        return self.backend.apply(op, x, operands, self.call.axis, None, None, True, options)

    def apply_scaled(self, op: Op, upstream: Array) -> Any:
        """An op of the saved operands, and of the upstream gradient as "grad_scale"."""
        operands = self.saved | {"grad_scale": upstream}
        return self.apply(op, operands.pop("x"), operands)

    def gradient(self, name: str) -> Array:
        op = self.call.op
        if (vjp := op.vjps[name]) not in self._found:
            self._found[vjp] = vjp(self, *self._upstream)
        found = self._found[vjp]
        gradient = found[name] if type(found) is dict else found
        lacks_axes = op.role(name) is Role.PER_ROW and 0 < self.saved[name].ndim < gradient.ndim
        return gradient.reshape(self.saved[name].shape) if lacks_axes else gradient
