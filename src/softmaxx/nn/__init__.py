"""PyTorch modules. Those named as in torch.nn take its arguments, so only the import has to change."""

from softmaxx import pickling
from softmaxx.nn import functional as functional
from softmaxx.nn.activations import (
    RBF,
    Abs,
    Hardtanh,
    Linear,
    LogSigmoid,
    Maxout,
    ReLU,
    Sigmoid,
    Softplus,
    Step,
    StochasticBinary,
    Tanh,
)
from softmaxx.nn.output_layers import (
    HierarchicalSoftmax,
    LinearCrossEntropyLoss,
    NCELoss,
    NegativeSamplingLoss,
    SampledSoftmaxLoss,
)
from softmaxx.nn.softmax import CrossEntropyLoss, DistillationLoss, LogSoftmax, Softmax

__all__ = [
    "RBF",
    "Abs",
    "CrossEntropyLoss",
    "DistillationLoss",
    "Hardtanh",
    "HierarchicalSoftmax",
    "Linear",
    "LinearCrossEntropyLoss",
    "LogSigmoid",
    "LogSoftmax",
    "Maxout",
    "NCELoss",
    "NegativeSamplingLoss",
    "ReLU",
    "SampledSoftmaxLoss",
    "Sigmoid",
    "Softmax",
    "Softplus",
    "Step",
    "StochasticBinary",
    "Tanh",
]
pickling.store_under_public_names(globals())
