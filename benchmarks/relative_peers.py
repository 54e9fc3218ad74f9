"""Activations and softmax's relatives, beside eager and compiled peers. The entries are called as in peers.py."""

import functools
import timeit

import numpy as np

from tests.reference import as_tensor, logits

_TORCH_NAMES = {
    "hard_sigmoid": "hardsigmoid",
    "hard_silu": "hardswish",
    "binary_cross_entropy": "binary_cross_entropy_with_logits",
}
_JAX_NAMES = {"softsign": "soft_sign"}


def _arrays(case, x):
    """The arguments, and how many of them get gradients."""
    if case.function == "binary_cross_entropy":
        return [x, (logits(x.shape, seed=1) > 0).astype(x.dtype)], 1
    if case.function == "cross_entropy":
        return [x, np.arange(len(x)) % x.shape[1]], 1
    return ([x, logits(x.shape, x.dtype, seed=1)], 2) if case.function.endswith("glu") else ([x], 1)


def _ours(case, suffix=""):
    import softmaxx

    name = case.function + suffix
    return getattr(softmaxx, name, None) or getattr(softmaxx.activations, name)


def softmaxx(case, x, options):
    arrays, value = _arrays(case, x)[0], functools.partial(_ours(case), **options)
    if not case.backward:
        return functools.partial(value, *arrays)
    if case.function == "binary_cross_entropy":
        return functools.partial(_ours(case, "_and_grad"), *arrays)
    grad, upstream = functools.partial(_ours(case, "_grad"), **options), logits(x.shape, x.dtype, seed=2)
    if case.function in ("sparsemax", "entmax15"):
        return lambda: grad(value(x), upstream)
    return lambda: (value(*arrays), grad(*arrays, upstream))


def _torch_job(function, case, x, kind=None):
    import torch

    arrays, learned = _arrays(case, x)
    tensors = [as_tensor(each).as_subclass(kind) if kind else as_tensor(each) for each in arrays]
    job = functools.partial(function, *tensors)
    if not case.backward:
        return job
    inputs = [each.requires_grad_() for each in tensors[:learned]]
    upstream = torch.randn_like(job())
    return lambda: torch.autograd.grad(job(), inputs, upstream)


def softmaxx_on_tensors(case, x, options):
    return _torch_job(functools.partial(_ours(case), **options), case, x)


def formula(case, x, options):
    """A tensor subclass gets the formula, as a device without kernels does."""
    import torch

    return _torch_job(functools.partial(_ours(case), **options), case, x, type("Portable", (torch.Tensor,), {}))


def _torch_function(case, options):
    import torch
    from torch.nn import functional

    others = {
        "swiglu": lambda gate, x: functional.silu(gate) * x,
        "geglu": lambda gate, x: functional.gelu(gate, **options) * x,
        "softmax": lambda x: x.softmax(-1),
        "log_softmax": lambda x: x.log_softmax(-1),
        "logsumexp": lambda x: torch.logsumexp(x, -1),
    }
    name = _TORCH_NAMES.get(case.function, case.function)
    return others.get(name) or functools.partial(getattr(functional, name), **options)


def pytorch(case, x, options):
    return _torch_job(_torch_function(case, options), case, x)


def pytorch_compiled(case, x, options):
    import torch

    torch.compiler.reset()
    function = _torch_function(case, options)
    return _torch_job(torch.compile(lambda *arrays: function(*arrays), dynamic=False), case, x)


def jax(case, x, options):
    import jax

    gelu, key = functools.partial(jax.nn.gelu, approximate=bool(options)), jax.random.key(0)
    others = {
        "gelu": gelu,
        "geglu": lambda gate, x: gelu(gate) * x,
        "swiglu": lambda gate, x: jax.nn.silu(gate) * x,
        "binary_cross_entropy": lambda x, target: (jax.nn.softplus(x) - x * target).mean(),
        "gumbel_softmax": lambda x: jax.nn.softmax(x + jax.random.gumbel(key, x.shape, x.dtype)),
    }
    function = others.get(case.function) or getattr(jax.nn, _JAX_NAMES.get(case.function, case.function))
    arrays, learned = _arrays(case, x)
    arrays = jax.device_put(arrays)
    if not case.backward:
        jitted = jax.jit(function)
        return lambda: jitted(*arrays).block_until_ready()

    # Two programs, since a layer's upstream gradient exists only after its result has been used.
    forward, upstream = jax.jit(function), jax.numpy.ones_like(function(*arrays))
    backward = jax.jit(lambda upstream, *arrays: jax.vjp(function, *arrays)[1](upstream)[:learned])
    return lambda: jax.block_until_ready((forward(*arrays), backward(upstream, *arrays)))


def entmax_package(case, x, options):
    """With a whole sort or a partial one, whichever is faster."""
    import entmax

    jobs = [_torch_job(functools.partial(getattr(entmax, case.function), k=k), case, x) for k in (None, 16, 128)]
    return min(jobs, key=lambda job: min(timeit.repeat(job, number=1, repeat=2)))


def floor(case, x, options):
    """Copies of the same bytes: each array that must be read or written counts as half a copy."""
    import torch

    inputs, learned = _arrays(case, x)
    is_loss = case.function.endswith("entropy")
    arrays = len(inputs) + (not is_loss) + case.backward * (len(inputs) + (not is_loss) + learned)
    source = as_tensor(x)
    job = functools.partial(torch.clone, source)
    job.steps = 2 / arrays
    return job


PEERS = {
    "softmaxx": softmaxx,
    "softmaxx, tensors": softmaxx_on_tensors,
    "softmaxx, formula": formula,
    "PyTorch": pytorch,
    "PyTorch, compiled": pytorch_compiled,
    "JAX": jax,
    "entmax": entmax_package,
    "floor": floor,
}
