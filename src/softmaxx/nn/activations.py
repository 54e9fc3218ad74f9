"""The activations as modules."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from softmaxx import activations
from softmaxx.core.types import ArrayLike
from softmaxx.nn.drop_in import Device, is_supported

# Ours would be no faster or more accurate, and quantisation and fusion know only PyTorch's own classes.
Linear, ReLU, Hardtanh = torch.nn.Linear, torch.nn.ReLU, torch.nn.Hardtanh


@torch.fx.wrap  # each of these is one node to torch.fx
def _activate(name: str, input: Tensor, *settings: object) -> Tensor:
    return getattr(activations, name)(input, *settings)


@torch.fx.wrap
def _sigmoid(input: Tensor) -> Tensor:
    return activations.sigmoid(input) if is_supported(input) else torch.sigmoid(input)


@torch.fx.wrap
def _log_sigmoid(input: Tensor) -> Tensor:
    return activations.log_sigmoid(input) if is_supported(input) else functional.logsigmoid(input)


@torch.fx.wrap
def _tanh(input: Tensor) -> Tensor:
    return activations.tanh(input) if is_supported(input) else torch.tanh(input)


@torch.fx.wrap
def _softplus(input: Tensor, beta: float, threshold: float) -> Tensor:
    """From PyTorch's default of 20 up, the threshold only guards against overflow. Below, it changes the curve."""
    if is_supported(input) and 0 < beta < math.inf and threshold >= 20:
        return activations.softplus(input, beta)
    return functional.softplus(input, beta, threshold)


_TORCH_NAMES = {"hard_sigmoid": "hardsigmoid", "hard_silu": "hardswish"}


@torch.fx.wrap
def _drop_in(name: str, input: Tensor, inplace: bool = False, **settings: object) -> Tensor:
    """Our activation of that name, or PyTorch's for a tensor that ours does not take."""
    if not is_supported(input):
        result = getattr(functional, _TORCH_NAMES.get(name, name))(input, **settings)
    elif inplace and not input.requires_grad:
        return getattr(activations, name)(input, **settings, out=input)
    else:  # the backward pass reads the input, so that must survive
        result = getattr(activations, name)(input.clone() if inplace else input, **settings)
    return input.copy_(result) if inplace else result


class Sigmoid(torch.nn.Sigmoid):
    def forward(self, input: Tensor) -> Tensor:
        return torch.sigmoid(input) if torch.jit.is_scripting() else _sigmoid(input)


class LogSigmoid(torch.nn.LogSigmoid):
    def forward(self, input: Tensor) -> Tensor:
        return functional.logsigmoid(input) if torch.jit.is_scripting() else _log_sigmoid(input)


class Tanh(torch.nn.Tanh):
    def forward(self, input: Tensor) -> Tensor:
        return torch.tanh(input) if torch.jit.is_scripting() else _tanh(input)


class Softplus(torch.nn.Softplus):
    def forward(self, input: Tensor) -> Tensor:
        if torch.jit.is_scripting():
            return functional.softplus(input, self.beta, self.threshold)
        return _softplus(input, self.beta, self.threshold)


class GELU(torch.nn.GELU):
    def forward(self, input: Tensor) -> Tensor:
        if torch.jit.is_scripting():
            return functional.gelu(input, approximate=self.approximate)
        return _drop_in("gelu", input, approximate=self.approximate)


class SiLU(torch.nn.SiLU):
    def forward(self, input: Tensor) -> Tensor:
        if torch.jit.is_scripting():
            return functional.silu(input, self.inplace)
        return _drop_in("silu", input, self.inplace)


class Mish(torch.nn.Mish):
    def forward(self, input: Tensor) -> Tensor:
        if torch.jit.is_scripting():
            return functional.mish(input, self.inplace)
        return _drop_in("mish", input, self.inplace)


class ELU(torch.nn.ELU):
    def forward(self, input: Tensor) -> Tensor:
        if torch.jit.is_scripting():
            return functional.elu(input, self.alpha, self.inplace)
        return _drop_in("elu", input, self.inplace, alpha=self.alpha)


class SELU(torch.nn.SELU):
    def forward(self, input: Tensor) -> Tensor:
        if torch.jit.is_scripting():
            return functional.selu(input, self.inplace)
        return _drop_in("selu", input, self.inplace)


class LeakyReLU(torch.nn.LeakyReLU):
    def forward(self, input: Tensor) -> Tensor:
        if torch.jit.is_scripting():
            return functional.leaky_relu(input, self.negative_slope, self.inplace)
        return _drop_in("leaky_relu", input, self.inplace, negative_slope=self.negative_slope)


class Softsign(torch.nn.Softsign):
    def forward(self, input: Tensor) -> Tensor:
        if torch.jit.is_scripting():
            return functional.softsign(input)
        return _drop_in("softsign", input)


class Hardsigmoid(torch.nn.Hardsigmoid):
    def forward(self, input: Tensor) -> Tensor:
        if torch.jit.is_scripting():
            return functional.hardsigmoid(input, self.inplace)
        return _drop_in("hard_sigmoid", input, self.inplace)


class Hardswish(torch.nn.Hardswish):
    def forward(self, input: Tensor) -> Tensor:
        if torch.jit.is_scripting():
            return functional.hardswish(input, self.inplace)
        return _drop_in("hard_silu", input, self.inplace)


class Abs(torch.nn.Module):
    def forward(self, input: Tensor) -> Tensor:
        return _activate("abs", input)


class Step(torch.nn.Module):
    def __init__(self, threshold: float = 0.0) -> None:
        super().__init__()
        self.threshold = threshold

    def forward(self, input: Tensor) -> Tensor:
        return _activate("step", input, self.threshold)


class StochasticBinary(torch.nn.Module):
    """Like dropout, it draws only in training. In evaluation it gives its mean, sigmoid(input)."""

    def forward(self, input: Tensor) -> Tensor:
        return _activate("stochastic_binary" if self.training else "sigmoid", input)


class Maxout(torch.nn.Module):
    def __init__(self, pieces: int, dim: int = -1) -> None:
        super().__init__()
        self.pieces, self.dim = pieces, dim

    def forward(self, input: Tensor) -> Tensor:
        return _activate("maxout", input, self.pieces, self.dim)


class RBF(torch.nn.Module):
    """Radial basis units with learned `centers`, which start as standard normal draws."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        gamma: ArrayLike = 1.0,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.centers = torch.nn.Parameter(torch.empty(out_features, in_features, device=device, dtype=dtype))
        self.gamma = torch.nn.Buffer(gamma) if type(gamma) is Tensor else gamma
        self.reset_parameters()

    def reset_parameters(self) -> None:
        torch.nn.init.normal_(self.centers)

    def forward(self, input: Tensor) -> Tensor:
        return _activate("rbf", input, self.centers, self.gamma)
