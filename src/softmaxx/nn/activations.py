"""The activations as modules."""

from typing import Any

import torch
from torch import Tensor

from softmaxx import activations


@torch.fx.wrap  # one node to torch.fx
def _activate(name: str, input: Tensor, *settings: Any, inplace: bool = False) -> Tensor:
    function = getattr(activations, name)
    if not inplace:
        return function(input, *settings)
    if input.requires_grad and torch.is_grad_enabled():
        return input.copy_(function(input.clone(), *settings))
    return function(input, *settings, out=input)


class Linear(torch.nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        return _activate("linear", input, self.weight, self.bias)


class ReLU(torch.nn.ReLU):
    def forward(self, input: Tensor) -> Tensor:
        return _activate("relu", input, inplace=self.inplace)


class Hardtanh(torch.nn.Hardtanh):
    def forward(self, input: Tensor) -> Tensor:
        return _activate("hard_tanh", input, self.min_val, self.max_val, inplace=self.inplace)


class Sigmoid(torch.nn.Sigmoid):
    def forward(self, input: Tensor) -> Tensor:
        return _activate("sigmoid", input)


class LogSigmoid(torch.nn.LogSigmoid):
    def forward(self, input: Tensor) -> Tensor:
        return _activate("log_sigmoid", input)


class Tanh(torch.nn.Tanh):
    def forward(self, input: Tensor) -> Tensor:
        return _activate("tanh", input)


class Softplus(torch.nn.Softplus):
    """`threshold` has no effect: the result is right without it."""

    def forward(self, input: Tensor) -> Tensor:
        return _activate("softplus", input, self.beta)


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
        self, in_features: int, out_features: int, gamma: Any = 1.0, device: Any = None, dtype: Any = None
    ) -> None:
        super().__init__()
        self.centers = torch.nn.Parameter(torch.empty(out_features, in_features, device=device, dtype=dtype))
        self.gamma = torch.nn.Buffer(gamma) if type(gamma) is Tensor else gamma
        self.reset_parameters()

    def reset_parameters(self) -> None:
        torch.nn.init.normal_(self.centers)

    def forward(self, input: Tensor) -> Tensor:
        return _activate("rbf", input, self.centers, self.gamma)
