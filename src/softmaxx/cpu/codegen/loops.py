"""Loops in traced code, for bodies that close over Values. A state is any tree of them."""

from collections.abc import Callable
from typing import Any

from softmaxx.cpu.codegen import trees
from softmaxx.cpu.codegen.simd import Int, Value, as_value, emit
from softmaxx.cpu.codegen.trees import Tree


def repeat(state: Tree, continues: Callable[[Tree], Value], advance: Callable[[Tree], Tree]) -> Tree:
    """while continues(state): state = advance(state)"""
    builder, (shape, initial) = emit.builder, trees.flatten(state)
    entry, (head, body, done) = builder.block, (builder.append_basic_block() for _ in range(3))
    builder.branch(head)
    builder.position_at_end(head)
    carried = [value.holding(builder.phi(value.ir.type)) for value in initial]
    state = trees.unflatten(shape, carried)
    builder.cbranch(continues(state).ir, body, done)
    builder.position_at_end(body)
    for phi, first, following in zip(carried, initial, trees.flatten(advance(state))[1], strict=True):
        phi.ir.add_incoming(first.ir, entry)
        phi.ir.add_incoming(following.ir, builder.block)
    builder.branch(head)
    builder.position_at_end(done)
    return state


def fold(start: Int, stop: Int, step: Int, state: Any, advance: Callable[[Any, Value], Any]) -> Any:
    """for index in range(start, stop, step): state = advance(state, index)"""
    pair = as_value(start), state
    return repeat(pair, lambda now: now[0] < stop, lambda now: (now[0] + step, advance(now[1], now[0])))[1]


def for_each(stop: Int, action: Callable[[Value], None]) -> None:
    fold(0, stop, 1, None, lambda _, index: action(index))


def only_if(condition: Value, state: Tree, advance: Callable[[Tree], Tree]) -> Tree:
    """if condition: state = advance(state)"""
    return repeat((condition, state), lambda now: now[0], lambda now: (as_value(False), advance(now[1])))[1]


def fold_vectors(start: Int, stop: Int, lanes: int, state: Any, advance: Callable[[Any, Value, Int], Any]) -> Any:
    """state = advance(state, index, count) for each vector. `count` is None for a whole one."""
    whole = stop - (as_value(stop) - start) % lanes
    state = fold(start, whole, lanes, state, lambda now, index: advance(now, index, None))
    return only_if(whole < stop, state, lambda now: advance(now, whole, stop - whole))
