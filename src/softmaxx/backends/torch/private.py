"""Every private interface of PyTorch that we use. Each has a fallback, which is slower but gives the same results."""

import operator
import sys
import types
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
import torch.autograd.forward_ad
from torch import Tensor
from torch.compiler import is_dynamo_compiling

Function = TypeVar("Function", bound=Callable[..., object])


def _find(path: str, fallback: Any = None) -> Any:
    try:
        return operator.attrgetter(path)(torch)
    except AttributeError:
        return fallback


def _ignore(*arguments: object) -> None:
    pass


# Where one of these is gone we assume the worst, which sends a call to the operator or to the formula.
are_transforms_active: Callable[[], bool] = _find("_C._are_functorch_transforms_active", lambda: True)
dispatch_modes: Callable[[], int] = _find("_C._len_torch_dispatch_stack", lambda: 1)
saved_tensor_hooks: Callable[[bool], object] = _find("_C._autograd._top_saved_tensors_default_hooks", lambda _: True)
is_any_autocast_enabled: Callable[[], bool] = _find("_C._is_any_autocast_enabled", lambda: True)
is_jit_tracing: Callable[[], bool] = _find("_C._is_tracing", _find("jit.is_tracing", lambda: False))
_transforms = _find("_C._functorch.get_interpreter_stack", _ignore)
_forward_ad: Any = torch.autograd.forward_ad
_forward_ad = _forward_ad if hasattr(_forward_ad, "_current_level") else types.SimpleNamespace(_current_level=0)

any_requires_grad: Callable[..., bool] = _find(
    "_C._any_requires_grad", lambda *values: any(isinstance(each, Tensor) and each.requires_grad for each in values)
)
unwrap_dead_wrappers: Callable[[tuple[Any, ...]], tuple[Any, ...]] = _find(
    "_functorch.utils.unwrap_dead_wrappers", tuple
)
assert_in_graph: Callable[[Tensor, str], None] = _find("_assert_async", _ignore)
assume: Callable[[bool], None] = _find("_check", _ignore)  # tells the compiler a fact about a size
LIBRARY: str | None = _find("_C.__file__")  # it links to PyTorch's OpenMP, if there is one

empty_on_cpu: Callable[[Sequence[int], Sequence[int], torch.dtype], Tensor] = _find(  # at half the cost of torch.empty
    "_C._dynamo.guards._empty_strided_cpu",
    lambda shape, strides, dtype: torch.empty_strided(shape, strides, dtype=dtype, device="cpu"),
)
_TensorGuards = _find("_C._dynamo.guards.TensorGuards")


def is_compiler_loaded() -> bool:
    return "torch._dynamo" in sys.modules or torch.compiler.is_compiling()


def is_in_forward_mode() -> bool:
    return _forward_ad._current_level >= 0


def is_tracing_or_transformed() -> bool:
    """Whether something must see each operation: a compiler, a tracer, a transform or forward-mode autograd."""
    return (
        is_dynamo_compiling()
        or are_transforms_active()
        or dispatch_modes() > 0
        or is_jit_tracing()
        or _forward_ad._current_level >= 0
    )


def can_transform_functions() -> bool:
    """Whether torch.func is active, and has a rule for an autograd.Function. `functionalize` has none."""
    stack = _transforms()
    return bool(stack) and not any("Functionalize" in str(each.key()) for each in stack)


def layout_guard(x: Tensor) -> Callable[[Tensor], bool]:
    """A test, in C, that a tensor is just like x but for its address."""
    try:
        return _TensorGuards(x, dynamic_dims_sizes=[list(x.shape)], dynamic_dims_strides=[list(x.stride())]).check
    except (TypeError, AttributeError):
        return lambda tensor: False


def fast_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """Function.apply, without its slow look for transforms."""
    return getattr(super(torch.autograd.Function, function), "apply", function.apply)


def constant_under_compile(function: Function) -> Function:
    """What torch.compiler.assume_constant_result does, without the second that it takes to import the compiler."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def rows_and_values(sparse: Tensor) -> tuple[Tensor, Tensor]:
    """Of a COO tensor. Coalescing it would cost a sort."""
    if hasattr(sparse, "_indices"):
        return sparse._indices()[0], sparse._values()
    return (coalesced := sparse.coalesce()).indices()[0], coalesced.values()


@constant_under_compile
def has_own_operators(kind: type[Tensor]) -> bool:
    """As DTensor does. The tensors that PyTorch traces with stand for plain ones."""
    is_overridden = getattr(kind, "__torch_dispatch__", None) is not getattr(Tensor, "__torch_dispatch__", None)
    return is_overridden and not kind.__module__.startswith("torch._subclasses")
