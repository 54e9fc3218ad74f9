"""The classic activations. NAME_grad(x, grad_output, ...) gives each one's gradients without autograd."""

from softmaxx import pickling
from softmaxx.ops.activations.linear import linear, linear_grad
from softmaxx.ops.activations.maxout import maxout, maxout_grad
from softmaxx.ops.activations.pointwise import (
    abs,
    abs_grad,
    hard_tanh,
    hard_tanh_grad,
    log_sigmoid,
    log_sigmoid_grad,
    relu,
    relu_grad,
    sigmoid,
    sigmoid_grad,
    softplus,
    softplus_grad,
    step,
    step_grad,
    stochastic_binary,
    stochastic_binary_grad,
    tanh,
    tanh_grad,
)
from softmaxx.ops.activations.rbf import rbf, rbf_grad

__all__ = [
    "abs",
    "abs_grad",
    "hard_tanh",
    "hard_tanh_grad",
    "linear",
    "linear_grad",
    "log_sigmoid",
    "log_sigmoid_grad",
    "maxout",
    "maxout_grad",
    "rbf",
    "rbf_grad",
    "relu",
    "relu_grad",
    "sigmoid",
    "sigmoid_grad",
    "softplus",
    "softplus_grad",
    "step",
    "step_grad",
    "stochastic_binary",
    "stochastic_binary_grad",
    "tanh",
    "tanh_grad",
]
pickling.store_under_public_names(globals())
