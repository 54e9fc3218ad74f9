"""The activations as each library's users would write them. The entries are called as those of peers.py are."""

import functools

import numpy as np

from tests.reference import as_tensor


def _torch_job(function, case, x, options):
    import torch

    x, options = as_tensor(x), {name: as_tensor(each) for name, each in options.items()}
    job = functools.partial(function, x, **options)
    if not case.backward:
        return job
    upstream, x = torch.randn_like(job()), x.requires_grad_()
    return lambda: torch.autograd.grad(job(), x, upstream)


def softmaxx(case, x, options):
    from softmaxx import activations

    job = functools.partial(getattr(activations, case.function), x, **options)
    if not case.backward:
        return job
    grad = functools.partial(getattr(activations, f"{case.function}_grad"), x, job(), **options)
    return lambda: (job(), grad())


def softmaxx_on_tensors(case, x, options):
    from softmaxx import activations

    return _torch_job(getattr(activations, case.function), case, x, options)


def pytorch(case, x, options):
    import torch
    from torch.nn import functional

    functions = {
        "step": lambda x: (x >= 0).to(x.dtype),
        "relu": torch.relu,
        "abs": torch.abs,
        "hard_tanh": functional.hardtanh,
        "sigmoid": torch.sigmoid,
        "tanh": torch.tanh,
        "log_sigmoid": functional.logsigmoid,
        "softplus": functional.softplus,
        "stochastic_binary": lambda x: torch.rand_like(x).lt_(x.sigmoid()),
        "maxout": lambda x, pieces: functools.reduce(torch.maximum, x.unflatten(-1, (-1, pieces)).unbind(-1)),
        "linear": functional.linear,
        "rbf": lambda x, centers, gamma: torch.cdist(x, centers).square().mul_(-gamma).exp_(),
    }
    return _torch_job(functions[case.function], case, x, options)


def _rbf(x, centers, gamma):
    exponents = x @ (2 * gamma * centers).T
    exponents -= gamma * np.einsum("ij,ij->i", x, x)[:, None]
    exponents -= gamma * np.einsum("ij,ij->i", centers, centers)
    return np.exp(exponents, out=exponents)


def numpy(case, x, options):
    rng = np.random.default_rng()
    functions = {
        "step": lambda x: (x >= 0).astype(x.dtype),
        "relu": lambda x: np.maximum(x, 0),
        "abs": np.abs,
        "hard_tanh": lambda x: x.clip(-1, 1),
        "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
        "tanh": np.tanh,
        "log_sigmoid": lambda x: np.minimum(x, 0) - np.log1p(np.exp(-abs(x))),
        "softplus": lambda x, beta=1: np.log1p(np.exp(x)) if beta == 1 else np.log1p(np.exp(beta * x)) / beta,
        "stochastic_binary": lambda x: (rng.random(x.shape, x.dtype) * (1 + np.exp(-x)) < 1).astype(x.dtype),
        "maxout": lambda x, pieces: functools.reduce(np.maximum, (x[..., i::pieces] for i in range(pieces))),
        "linear": lambda x, weight, bias: np.add(product := x @ weight.T, bias, out=product),
        "rbf": _rbf,
    }
    return None if case.backward or x.itemsize == 2 else functools.partial(functions[case.function], x, **options)


def scipy(case, x, options):
    import scipy.special

    name = {"sigmoid": "expit", "log_sigmoid": "log_expit", "softplus": "softplus"}.get(case.function)
    is_plain = name and not (options or case.backward or x.itemsize == 2)
    return functools.partial(getattr(scipy.special, name), x) if is_plain else None


PEERS = {
    "softmaxx": softmaxx,
    "softmaxx, tensors": softmaxx_on_tensors,
    "PyTorch": pytorch,
    "NumPy": numpy,
    "SciPy": scipy,
}
