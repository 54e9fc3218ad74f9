"""The one registry of libraries to time. Each gets its best form, set up before the clock starts.

An entry takes a case, its input and its options, and returns a function of no arguments that does the job.
"""

import functools

import numpy as np

from benchmarks import (
    activation_peers,
    attention,
    decoding_peers,
    kind_peers,
    loss_peers,
    relative_peers,
    serving_peers,
    sweep,
    vocabulary_peers,
)
from tests.reference import as_tensor


def softmaxx(case, x, options):
    import softmaxx

    function = getattr(softmaxx, case.function)
    axis = {} if "segment_ids" in options else {"axis": case.axis}
    return functools.partial(function, x, **axis, **options) if options else functools.partial(function, x, case.axis)


def usual(case, x, options):
    """softmaxx itself, on ordinary data of the same shape and with no options."""
    return softmaxx(case, *case._replace(data="", option="").inputs())


def _logits(x, where_function, bias=None, temperature=None, where=None):
    x = x if bias is None else x + bias
    x = x if temperature is None else x / temperature
    return x if where is None else where_function(where, x, -np.inf)


def scipy(case, x, options):
    import scipy.special

    function = getattr(scipy.special, case.function)
    return lambda: function(_logits(x, np.where, **options), case.axis)


def _reduceat_softmax(x, ids):
    starts = np.flatnonzero(np.concatenate(([True], ids[1:] != ids[:-1])))
    sizes = np.diff(starts, append=len(ids))
    exps = np.exp(x - np.repeat(np.maximum.reduceat(x, starts), sizes, 0))
    exps /= np.repeat(np.add.reduceat(exps, starts), sizes, 0)
    return exps


def _sort_and_reduceat_softmax(x, ids):
    order, result = np.argsort(ids), np.empty_like(x)
    result[order] = _reduceat_softmax(x.take(order, 0), ids.take(order))
    return result


def numpy(case, x, options):
    if "segment_ids" in options:
        function = _reduceat_softmax if case.option.startswith("sorted") else _sort_and_reduceat_softmax
        return functools.partial(function, x, options["segment_ids"])
    return lambda: np.logaddexp.reduce(x + options["bias"], case.axis)


def softmaxx_on_tensors(case, x, options):
    import softmaxx

    return _tensor_job(getattr(softmaxx, case.function), case, x, options)


def _tensor_job(function, case, x, options):
    import torch

    x = as_tensor(x)
    job = functools.partial(function, x, case.axis)
    if case.backward:
        upstream, x = torch.randn_like(job()), x.requires_grad_()
        return lambda: torch.autograd.grad(job(), x, upstream)
    if "factors" in options:
        job.before = functools.partial(torch.matmul, *map(as_tensor, options["factors"]), out=x)
    return job


def pytorch(case, x, options):
    import torch

    if case.backward or "factors" in options:
        return _tensor_job(getattr(torch, case.function), case, x, options)
    x, options = as_tensor(x), {name: as_tensor(each) for name, each in options.items()}
    if "grad_output" in options:  # the kernel that autograd calls
        backward = getattr(torch, f"_{case.function.removesuffix('_grad')}_backward_data")
        return functools.partial(backward, options["grad_output"], x, case.axis, x.dtype)
    function = getattr(torch, case.function)
    if options.keys() <= {"out"}:
        return functools.partial(function, x, case.axis, **options)
    return lambda: function(_logits(x, torch.where, **options), case.axis)


def jax(case, x, options):
    import jax

    jax.config.update("jax_enable_x64", case.dtype == "float64")
    function = getattr(jax.nn, case.function)
    jitted = jax.jit(lambda x, options: function(_logits(x, jax.numpy.where, **options), case.axis))
    x, options = jax.device_put((x, options))
    if not options:
        plain = jax.jit(lambda x: function(x, case.axis))
        return lambda: plain(x).block_until_ready()
    return lambda: jitted(x, options).block_until_ready()


def onnx_runtime(case, x, options):
    import onnxruntime
    from onnx import helper

    from softmaxx import get_num_threads

    if case.dtype == "bfloat16":
        return None  # it has no CPU kernel for this type
    feeds = {"x": x} | {name: np.asarray(each, bool if name == "where" else x.dtype) for name, each in options.items()}
    element = helper.np_dtype_to_tensor_dtype(x.dtype)
    nodes, constants, last = (
        [],
        [helper.make_tensor("dropped", element, [], [-np.inf])] if "where" in options else [],
        "x",
    )
    for name, operator in ("bias", "Add"), ("temperature", "Div"), ("where", "Where"):
        if name in options:
            nodes.append(
                helper.make_node(operator, [name, last, "dropped"] if name == "where" else [last, name], [operator])
            )
            last = operator
    if case.function == "logsumexp":
        nodes.append(helper.make_node("ReduceLogSumExp", [last], ["y"], axes=[case.axis], keepdims=0))
    else:
        nodes.append(
            helper.make_node("Softmax" if case.function == "softmax" else "LogSoftmax", [last], ["y"], axis=case.axis)
        )
    inputs = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(each.dtype), each.shape)
        for name, each in feeds.items()
    ]
    graph = helper.make_graph(nodes, "case", inputs, [helper.make_tensor_value_info("y", element, None)], constants)
    model = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads, settings.log_severity_level = get_num_threads(), 3
    session = onnxruntime.InferenceSession(model.SerializeToString(), settings)
    return lambda: session.run(None, feeds)[0]


def floor(case, x, options):
    """Copying the same bytes, or reading them for a reduction, on the same threads."""
    tensor = as_tensor(x)
    if case.family == "vocabulary":
        return None
    if case.function in ("logsumexp", "sample", "token_stats") or ("other" in options and not case.backward):
        return tensor.sum
    return x.copy if x.nbytes < 1 << 18 else lambda: as_tensor(np.empty_like(x)).copy_(tensor)


PEERS = {
    "softmaxx": softmaxx,
    "softmaxx, tensors": softmaxx_on_tensors,
    "usual": usual,
    "NumPy": numpy,
    "SciPy": scipy,
    "PyTorch": pytorch,
    "JAX": jax,
    "ONNX Runtime": onnx_runtime,
    "floor": floor,
}
FAMILIES = {
    "attention": attention.PEERS,
    "serving": serving_peers.PEERS,
    "relatives": relative_peers.PEERS,
    "sweep": sweep.PEERS,
    "kinds": kind_peers.PEERS,
    "decoding": decoding_peers.PEERS,
    "activations": activation_peers.PEERS,
    "vocabulary": vocabulary_peers.PEERS,
}


def job(name, case, x, options):
    """If the function has an attribute `before`, that runs ahead of each call, off the clock.

    If it has `steps`, one call counts as so many.
    """
    family = FAMILIES.get(case.family) or (loss_peers.PEERS if "other" in options else PEERS)
    return (family.get(name) or PEERS[name])(case, x, options)
