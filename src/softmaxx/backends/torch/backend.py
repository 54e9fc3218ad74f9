"""Runs an Op on PyTorch tensors, by the cheapest way that is right for the call."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, get_num_threads, is_grad_enabled
from torch.compiler import is_dynamo_compiling

from softmaxx.backends import formulas, integers
from softmaxx.backends.numpy.backend import clobbers
from softmaxx.backends.plans import PLANS
from softmaxx.backends.torch import autograd, cpu, launch, native, operator, private, sparse
from softmaxx.backends.torch.arrays import TensorArrays
from softmaxx.backends.torch.memory import PLAIN_TYPES, address_of, as_numpy, layout_of
from softmaxx.backends.torch.modes import is_portable, is_tracing_or_transformed
from softmaxx.core import layouts, shapes
from softmaxx.core.op import Call, Op
from softmaxx.core.types import Axis, Operands, Shape
from softmaxx.cpu.runtime import threads

_are_floats = frozenset({float}).issuperset
_HALVES = (torch.float16, torch.bfloat16)


class TorchBackend(TensorArrays):
    has_sparse_gradients = has_tape = True

    def apply(
        self,
        op: Op,
        x: Tensor,
        operands: Operands,
        axis: Axis = (),
        dtype: str | None = None,
        out: object = None,
        keepdims: bool = False,
        options: tuple[object, ...] | None = None,
    ) -> Any:
        # On small tensors this Python is most of the time, so a lone one of a known layout goes by the shortest way.
        is_traced = is_tracing_or_transformed()
        if (
            not (is_traced or x.requires_grad)
            and out is None
            and (not operands or _are_floats(map(type, operands.values())))
        ):
            names = tuple(operands) if operands else ()
            try:
                fits, run, allocate = PLANS[
                    op, axis, dtype, keepdims, get_num_threads(), threads.chosen_count, x.shape, names
                ]
            except (KeyError, RuntimeError, TypeError):  # the shape is new, nested or symbolic
                pass
            else:
                if fits(x) and (address := x.data_ptr()):
                    result = allocate()
                    if operands:
                        run(address, *operands.values(), result.data_ptr())
                    else:
                        run(address, result.data_ptr())
                    return result
            cpu.learn_shortcut(Call(op, ("x", *names), axis, dtype, keepdims, options), x)

        if x.is_cuda and op.autocasts and dtype is out is None and x.dtype in _HALVES:
            dtype = "float32" if torch.is_autocast_enabled("cuda") else None
        call, values = Call(op, ("x", *operands), axis, dtype, keepdims, options), (x, *operands.values())
        if op.logits and (len(op.logits) > 1 or not x.is_floating_point()):
            values = self._converted(call, values)
            if integers.may_round(self, call, values):
                return integers.apply_shifted(self, call, values, out)
        if out is not None:
            results = self._evaluate_into(out, call, self._converted(call, values))
        else:
            results = self._evaluate_traced(call, values) if is_traced else self._evaluate(call, values)
        return results if len(results) > 1 else results[0]

    def _converted(self, call: Call, values: Sequence[Any]) -> tuple[Any, ...]:
        return tuple([self.asarray_like(name, each, values[0]) for name, each in zip(call.names, values, strict=True)])

    def _evaluate(self, call: Call, values: Sequence[Any]) -> tuple[Tensor, ...]:
        if results := self._launch(call, values):
            return results
        values = private.unwrap_dead_wrappers(self._converted(call, values))  # those that a torch.func.vjp saved
        return self._launch(call, values) or formulas.evaluate(self, call, values)

    def _launch(self, call: Call, values: Sequence[Any]) -> tuple[Tensor, ...] | None:
        if is_grad_enabled() and private.any_requires_grad(*values):
            return autograd.record(self, call, values)
        run = launch.prepare(self, call, values)
        return run() if run else None

    def _evaluate_traced(self, call: Call, values: Sequence[Any]) -> tuple[Tensor, ...]:
        values, is_compiling = self._converted(call, values), is_dynamo_compiling()
        if is_portable() or private.is_in_forward_mode() or not launch.is_supported(call, values[0]):
            return formulas.evaluate(self, call, values)
        if private.are_transforms_active():
            if is_compiling or not private.can_transform_functions():
                return formulas.evaluate(self, call, values)
            return autograd.Transformable.apply(self, call, *values)
        tensors = [(name, each) for name, each in zip(call.names, values, strict=True) if isinstance(each, Tensor)]
        lacks_vjp = is_grad_enabled() and any(each.requires_grad and name not in call.op.vjps for name, each in tensors)
        kinds = [type(each) for _, each in tensors]
        is_subclass = any(
            kind not in PLAIN_TYPES if is_compiling else private.has_own_operators(kind) for kind in kinds
        )
        return formulas.evaluate(self, call, values) if lacks_vjp or is_subclass else operator.evaluate(call, values)

    def _evaluate_into(self, out: object, call: Call, values: Sequence[Any]) -> tuple[Tensor, ...]:
        if not isinstance(out, Tensor):
            raise TypeError(f"out is a {type(out).__name__}; pass a tensor, like the first argument")
        if out.device != values[0].device:
            raise ValueError(f"out is on {out.device}, but the first argument is on {values[0].device}")
        tensors = [value for value in values if isinstance(value, Tensor)]
        if is_grad_enabled() and any(tensor.requires_grad for tensor in (out, *tensors)):
            raise ValueError(
                "out cannot record the gradient that this call needs; leave it out, or use torch.no_grad()"
            )
        geometry, is_traced = formulas.geometry_of(self, call, values), is_tracing_or_transformed()
        shapes.check_out(tuple(out.shape), self.dtype_of(out), geometry, call.op.results[0])
        if not is_traced and all(address_of(tensor) for tensor in (out, *tensors)):
            layouts.check_out(layout_of("out", out.shape, out.stride(), out.dtype), geometry, call.op.results[0])
            if out.is_inference() and not torch.is_inference_mode_enabled():
                raise ValueError("out was made in inference mode, so it is read-only here; pass a clone")
            run = call.op.kernel and cpu.prepare(call._replace(names=(*call.names, "out")), [*values, out])
            if run and not clobbers(as_numpy(out), map(as_numpy, tensors)):
                torch.autograd.graph.increment_version(out)
                return out, *run()
        first, *rest = self._evaluate_traced(call, values) if is_traced else self._evaluate(call, values)
        return out.copy_(first), *rest

    def native_formula(self, op: Op) -> Callable[..., Tensor] | None:
        return native.FORMULAS.get(op.name)

    def sparse_gradient(self, shape: Shape, ids: Tensor, scales: Tensor, vectors: Tensor) -> Tensor:
        return sparse.gradient(shape, ids, scales, vectors)

    def add_rows(self, matrix: Tensor, gradient: object, factor: float) -> None:
        sparse.add_rows(self, matrix, gradient, factor)


BACKEND = TorchBackend()
operator.register(BACKEND)
