"""Runs CPU kernels straight on the memory of tensors, and on PyTorch's own threads."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, get_default_dtype, get_num_threads

from softmaxx.backends import plans
from softmaxx.backends.numpy.buffers import is_large
from softmaxx.backends.plans import PLANS
from softmaxx.backends.torch import private
from softmaxx.backends.torch.memory import FLOAT, address_of, allocation_of, dtype_name, layout_of, with_huge_pages
from softmaxx.core.iteration import ArrayLayout
from softmaxx.core.op import Call
from softmaxx.cpu.runtime import threads

Launch = Callable[[], tuple[Tensor, ...]]  # gives a call's fresh results; the call's tensors must still be alive

# The call, the thread counts of PyTorch and of ours, and the default float type; then each value's shape, strides, type
Key = tuple[Any, ...]
Entry = tuple[Any, list[Callable[[], Tensor]]]  # a function of the addresses, and an allocator for each fresh result

_HAS_OPENMP = private.LIBRARY is not None and threads.borrow_openmp(private.LIBRARY)


def thread_config() -> threads.ThreadConfig:
    team = get_num_threads()
    return threads.ThreadConfig(min(team, threads.chosen_count or threads.MAX_THREADS), team if _HAS_OPENMP else 0)


def prepare(call: Call, values: Sequence[Any]) -> Launch | None:
    """None unless each value is a float or a plain CPU tensor, and any "out" can be written as it is."""
    key: list[Any] = [call, get_num_threads(), threads.chosen_count, get_default_dtype()]
    addresses: list[int | float] = []
    for value in values:
        if type(value) is float:
            key.append(FLOAT)
            addresses.append(value)
            continue
        address = address_of(value)
        if not (address and value.is_cpu) or value.is_nested:
            return None
        key.append((value.shape, value.stride(), value.dtype))
        addresses.append(address)
    run, allocators = PLANS.get(whole := tuple(key)) or _plan(whole)
    return run and functools.partial(_launch, run, allocators, addresses)


def _launch(run: Any, allocators: list[Callable[[], Tensor]], addresses: list[int | float]) -> tuple[Tensor, ...]:
    results = tuple(map(operator.call, allocators))
    run(*addresses, *map(Tensor.data_ptr, results))
    return results


def _plan(key: Key) -> Entry:
    call, _, _, default_float, *described = key
    arrays = [layout_of(name, *each) for name, each in zip(call.names, described, strict=True)]
    plan = plans.plan_for_cpu(call, arrays, dtype_name(default_float), thread_config())
    if plan is None:
        return plans.remember(key, (None, []))
    run, results = plans.with_own_scratch(call, plan)
    fresh = list(zip(results, call.op.returned, strict=True))[call.names[-1] == "out" :]
    if run is None:
        fillers: list[Callable[[], Tensor]] = [functools.partial(_filled, array, each.empty) for array, each in fresh]
        return plans.remember(key, (lambda *addresses: None, fillers))
    return plans.remember(key, (run, [_allocator(array) for array, _ in fresh]))


def _allocator(array: ArrayLayout) -> Callable[[], Tensor]:
    allocate = functools.partial(private.empty_on_cpu, *allocation_of(array))
    return (
        (lambda: with_huge_pages(allocate())) if is_large(math.prod(array.shape) * array.dtype.itemsize) else allocate
    )


def _filled(array: ArrayLayout, value: float | None) -> Tensor:
    return _allocator(array)().fill_(value or 0)


def learn_shortcut(call: Call, x: Tensor) -> None:
    """For a call of x and floats, with one result. One guard then stands for all that `prepare` looks at."""
    op, names, axis, dtype, keepdims, options = call
    is_simple = op.kernel is not None and options is None and len(op.returned) == 1 and x.is_floating_point()
    if launch := is_simple and prepare(call, [x, *[0.0] * (len(names) - 1)]):
        run, (allocate,), _ = launch.args  # type: ignore[attr-defined]
        key = op, axis, dtype, keepdims, get_num_threads(), threads.chosen_count, x.shape, names[1:]
        plans.remember(key, (private.layout_guard(x), run, allocate))
