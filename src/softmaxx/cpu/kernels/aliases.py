"""Draws from Walker's alias table: a bucket, then a coin between the two numbers in it."""

import collections
from typing import Any

from softmaxx.cpu.codegen import loops
from softmaxx.cpu.codegen.memory import gather_at, store
from softmaxx.cpu.codegen.simd import F64, I64, Int, minimum, vector, where
from softmaxx.cpu.kernels import shares
from softmaxx.cpu.kernels.shares import Share
from softmaxx.cpu.records import WORD, MatrixVariant

Operands = collections.namedtuple("Operands", "buckets classes seed ids count")


def _draws(share: Share) -> None:
    given = share.operands

    def draw(_: None, index: Int, count: Int) -> None:
        places = index + vector(range(share.lanes), I64)
        own = minimum((share.uniform(places) * given.classes.to(F64)).to(I64), given.classes - 1)
        chance, alias = (gather_at(given.buckets + WORD * field, own * (2 * WORD), F64) for field in (0, 1))
        store(given.ids + WORD * index, where(share.uniform(given.count + places) < chance, own, alias.to(I64)), count)

    loops.fold_vectors(*share.span(given.count), share.lanes, None, draw)


def exports(variant: MatrixVariant) -> dict[str, Any]:
    return shares.exports(variant, Operands, _draws)
