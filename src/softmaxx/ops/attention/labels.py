"""Attention on pandas and xarray. Axes go by position, so labels that differ along an axis are an error."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from softmaxx.backends.dispatch import labels_of

_AXES = {  # each argument's last axes; those before them are the leading ones
    "query": ("head", "query", "key width"),
    "key": ("key head", "key", "key width"),
    "value": ("key head", "key", "value width"),
    "where": ("head", "query", "key"),
    "bias": ("head", "query", "key"),
    "sinks": ("head",),
    "offset": (),
    "grad_output": ("head", "query", "value width"),
    "grad_logsumexp": ("head", "query"),
}


class Frame:
    """The labels of one call's arguments. The query has some."""

    def __init__(self, query: Any, key: Any, value: object, **others: object) -> None:
        given = {"query": query, "key": key, "value": value, **others}
        self._labelled: dict[str, Any] = {}
        self._seen: dict[object, tuple[str, Any, Any]] = {}  # by axis: the first argument with it, its name and labels
        query_heads, key_heads = (np.shape(each)[-3:-2] for each in (query, key))
        self._is_grouped = query_heads != key_heads
        self.values = [self._checked(name, each) for name, each in given.items()]

    def _checked(self, name: str, argument: object) -> Any:
        if (own := labels_of(name, argument)) is None:
            return argument
        self._labelled[name], rank = own, len(own.indexes)
        axes = [*range(-rank, 0), *_AXES[name]][-rank:] if rank else []
        for i, axis in enumerate(axes):
            title, index = own.names and own.names[i], own.indexes[i]
            axis = "head" if axis == "key head" and not self._is_grouped else axis
            first, first_title, first_index = self._seen.setdefault(axis, (name, title, index))
            if first_index is None:
                self._seen[axis] = name, title or first_title, index
            has_other_labels = index is not None and first_index is not None and not index.equals(first_index)
            if has_other_labels or (title and first_title and title != first_title):
                advice = "attention goes by position, so give both the same axes and labels, or pass plain arrays"
                raise ValueError(f"axis {i} of {name} is not labelled as its counterpart in {first} is; {advice}")
        return own.values

    def upstream(self, grad_output: object, grad_logsumexp: object) -> tuple[Any, Any]:
        return self._checked("grad_output", grad_output), self._checked("grad_logsumexp", grad_logsumexp)

    def relabelled(self, results: Sequence[Any]) -> tuple[Any, ...]:
        query, value, (out, *logsumexp) = self._labelled["query"], self._labelled.get("value"), results
        if tuple(out.shape[:-1]) != tuple(query.values.shape[:-1]):
            raise ValueError(f"query has labels, so it needs all the result's leading axes, {tuple(out.shape[:-3])}")
        title, index = (value.title(-1), value.indexes[-1]) if value else (query.title(-1), None)
        rows = range(out.ndim - 1)
        return query.relabelled(out, [*rows, None], title, index), *(query.relabelled(each, rows) for each in logsumexp)

    def on_arguments(self, gradients: Sequence[Any]) -> list[Any]:
        owners = map(self._labelled.get, ("query", "key", "value", "bias", "sinks"))
        pairs = zip(owners, gradients, strict=True)
        return [own.relabelled(each, range(each.ndim)) if own else each for own, each in pairs]
