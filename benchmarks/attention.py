"""Attention's cases and peers. The entries are called as those of peers.py are, with the query as x.

A case's shape is batch, heads, key heads, queries, keys and width. Every library gets contiguous arrays.
"""

import functools
import time

import numpy as np

from tests.reference import as_tensor, logits

WINDOW, DROPOUT = 256, 0.1


def inputs(case):
    batch, heads, key_heads, length, keys, width = case.shape
    query = logits((batch, heads, length, width), np.dtype(case.dtype), spread=1)
    key, value = (logits((batch, key_heads, keys, width), query.dtype, spread=1, seed=seed) for seed in (1, 2))
    options = {"key": key, "value": value}
    if "causal" in case.option:
        options |= {"causal": True, "offset": keys - length}
    if "window" in case.option:
        options["window"] = WINDOW - 1, 0
    if "padded" in case.option:  # the lengths run evenly from a third of the keys to all
        options["where"] = np.arange(keys) < np.linspace(keys // 3, keys, batch)[:, None, None, None]
    if "bias" in case.option:
        options["bias"] = logits((1, heads, length, keys), query.dtype, spread=1, seed=3)
    return query, options | ({"dropout": DROPOUT} if "dropout" in case.option else {})


def flops(case):
    batch, heads, _, length, keys, width = case.shape
    return 4 * batch * heads * length * keys * width


def _is_square_causal(options):
    return options.get("causal") and not options["offset"] and not options.keys() & {"window", "where", "bias"}


def _mask(x, options):
    """All the masks as one, for a peer that has no option for them. It is made off the clock."""
    if _is_square_causal(options):
        return None
    mask, gaps = options.get("where"), np.arange(options["key"].shape[2]) - np.arange(x.shape[2])[:, None]
    if options.get("causal"):
        band = (gaps <= options["offset"]) & (gaps > options["offset"] - WINDOW if "window" in options else True)
        mask = band[None, None] if mask is None else mask & band
    return mask


def _grouped(x, options):
    """Where no mask tells them apart, a group's heads become more queries. That is faster in the peers."""
    return x if options.keys() & {"causal", "bias"} else x.reshape(*options["key"].shape[:2], -1, x.shape[-1])


def _torch_job(function, case, x, options):
    import torch

    arrays = [as_tensor(each).requires_grad_(case.backward) for each in (x, options["key"], options["value"])]
    job, upstream = functools.partial(function, *arrays), as_tensor(x)
    return (lambda: torch.autograd.grad(job(), arrays, upstream)) if case.backward else job


def softmaxx_on_tensors(case, x, options):
    import softmaxx as smx

    settings = {name: as_tensor(each) if isinstance(each, np.ndarray) else each for name, each in options.items()}
    del settings["key"], settings["value"]
    return _torch_job(functools.partial(smx.attention, **settings), case, x, options)


def softmaxx(case, x, options):
    """Its gradient includes the forward pass."""
    import softmaxx as smx

    if case.backward:
        return functools.partial(smx.attention_grad, x, grad_output=x, rng=0, **options)
    return functools.partial(smx.attention, x, **options)


def pytorch(case, x, options):
    from torch.nn.functional import scaled_dot_product_attention

    x, mask = _grouped(x, options), options.get("bias", _mask(x, options))
    function = functools.partial(
        scaled_dot_product_attention,
        attn_mask=None if mask is None else as_tensor(mask),
        dropout_p=options.get("dropout", 0.0),
        is_causal=bool(_is_square_causal(options)),
        enable_gqa=x.shape[1] != options["key"].shape[1],
    )
    return _torch_job(function, case, x, options)


def jax(case, x, options):
    import jax

    batch, heads, key_heads, length, keys, _ = case.shape
    if batch * heads * length * keys > 2**28:
        return None  # it would hold gigabytes of scores
    mask, rate = np.tri(length, dtype=bool) if _is_square_causal(options) else _mask(x, options), options.get("dropout")

    def attend(query, key, value, mask, bias):
        """jax.nn.dot_product_attention has no dropout, and its order of axes is slower on a CPU."""
        grouped = query.reshape(batch, key_heads, -1, query.shape[-1])
        scores = (grouped @ key.mT).reshape(batch, heads, length, keys) * query.shape[-1] ** -0.5
        weights = jax.nn.softmax(scores if bias is None else scores + bias, where=mask)
        if rate:
            weights *= jax.random.bernoulli(jax.random.key(0), 1 - rate, weights.shape) / (1 - rate)
        return (weights.reshape(batch, key_heads, -1, keys) @ value).reshape(query.shape)

    def with_gradients(query, key, value, *masks):
        out, pull_back = jax.vjp(lambda *arrays: attend(*arrays, *masks), query, key, value)
        return out, pull_back(query.astype(out.dtype))

    arrays = jax.device_put((x, options["key"], options["value"], mask, options.get("bias")))
    jitted = jax.jit(with_gradients if case.backward else attend)
    return lambda: jax.block_until_ready(jitted(*arrays))


def _session(node, feeds):
    import onnxruntime
    from onnx import helper

    from softmaxx import get_num_threads

    inputs = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(each.dtype), each.shape)
        for name, each in feeds.items()
    ]
    outputs = [helper.make_tensor_value_info(name, inputs[0].type.tensor_type.elem_type, None) for name in node.output]
    opsets = [helper.make_opsetid("", 23), helper.make_opsetid("com.microsoft", 1)]
    model = helper.make_model(helper.make_graph([node], "case", inputs, outputs), ir_version=10, opset_imports=opsets)
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads, settings.log_severity_level = get_num_threads(), 3
    session = onnxruntime.InferenceSession(model.SerializeToString(), settings)
    return lambda: session.run(["y"], feeds)[0]


def _onnx_jobs(x, options):
    """The standard's operator, and each of ONNX Runtime's own that takes the case."""
    from onnx import helper

    x = _grouped(x, options)
    (batch, heads, length, _), (_, key_heads, keys, _) = x.shape, options["key"].shape
    mask, is_causal = options.get("bias", _mask(x, options)), int(bool(_is_square_causal(options)))
    feeds = {"q": x, "k": options["key"], "v": options["value"]}
    masks = {} if mask is None else {"mask": np.broadcast_to(mask, (*mask.shape[:2], length, keys)).copy()}
    yield _session(helper.make_node("Attention", [*feeds, *masks], ["y"], is_causal=is_causal), feeds | masks)

    own = functools.partial(helper.make_node, domain="com.microsoft", num_heads=heads)
    flat = {name: each.swapaxes(1, 2).reshape(batch, each.shape[2], -1).copy() for name, each in feeds.items()}
    if heads == key_heads and mask is None:
        yield _session(own("MultiHeadAttention", [*flat], ["y"], unidirectional=is_causal), flat)
        if not is_causal:
            yield _session(own("MultiHeadAttention", [*flat], ["y"]), feeds | {"q": flat["q"]})
    if "where" in options:
        padding = {"padding": options["where"][:, 0, 0].astype(np.int32)}
        node = own("MultiHeadAttention", [*flat, "", *padding], ["y"], unidirectional=int("causal" in options))
        yield _session(node, flat | padding)
    if options.get("causal") and length == keys and "where" not in options:
        sizes = {"lengths": np.full(batch, keys - 1, np.int32), "total": np.array([keys], np.int32)}
        names, window = ["q", "k", "v", "", "", "lengths", "total"], WINDOW if "window" in options else -1
        node = own(
            "GroupQueryAttention", names, ["y", "keys", "values"], kv_num_heads=key_heads, local_window_size=window
        )
        yield _session(node, flat | sizes)


def onnx_runtime(case, x, options):
    if case.backward or case.dtype != "float32":
        return None

    def seconds(job):
        job()
        start = time.perf_counter()
        job()
        return time.perf_counter() - start

    return min(_onnx_jobs(x, options), key=seconds)


def exports(variant):
    """A loop of independent FMAs, for the compiler. `count` is in floating-point operations."""
    from softmaxx.cpu.compiler.control import Variable, for_range
    from softmaxx.cpu.compiler.isa import fma, lanes_of
    from softmaxx.cpu.compiler.values import F32, I64

    def run(count):
        step = count.to(F32).broadcast(lanes_of(F32)) * 1e-12
        totals = Variable([step + float(i) for i in range(12)])
        for _ in for_range(0, count // (24 * step.lanes)):
            totals.value = [fma(step, step, total) for total in totals.value]
        return sum(totals.value).lane(0).to(I64)

    return {"run": run}


def floor(case, x, options):
    """For one query, reading the cache. For plain float32, its arithmetic at the peak FMA rate of the same threads."""
    import concurrent.futures
    import ctypes

    import torch

    from softmaxx import get_num_threads
    from softmaxx.cpu.compiler import jit

    if x.shape[2] == 1:
        return torch.cat([as_tensor(options[name]) for name in ("key", "value")]).view(torch.float32).sum
    if case.option or case.backward or case.dtype != "float32":
        return None
    run, threads = ctypes.CFUNCTYPE(None, ctypes.c_int64)(jit.load(__name__)("run")), get_num_threads()
    pool, steps = concurrent.futures.ThreadPoolExecutor(threads), 1 + 10**10 // flops(case)

    def job():
        list(pool.map(run, [flops(case) * steps // threads] * threads))

    job.steps = steps
    return job


PEERS = {
    "softmaxx": softmaxx,
    "softmaxx, tensors": softmaxx_on_tensors,
    "PyTorch": pytorch,
    "JAX": jax,
    "ONNX Runtime": onnx_runtime,
    "floor": floor,
}
