"""The kernels, a folder a family. Each module has `exports(variant)`, which names the functions to compile."""

import importlib

from softmaxx.core import attention, kernels
from softmaxx.cpu.compiler.control import Exports
from softmaxx.cpu.tiling.variants import MatrixVariant, Variant

# By name, so that a first call imports only what it compiles.
_MODULES: dict[type[kernels.Kernel], str] = {
    kernels.Softmax: "softmax.forward",
    kernels.SoftmaxGrad: "softmax.gradients",
    kernels.TemperatureGrad: "softmax.temperature",
    kernels.WeightedLogsumexp: "softmax.weighted",
    kernels.Deviation: "softmax.deviation",
    kernels.CrossEntropy: "losses.cross_entropy",
    kernels.Entropy: "losses.entropy",
    kernels.Divergence: "losses.divergence",
    kernels.Sampling: "decoding.sampling",
    kernels.TokenStats: "decoding.token_stats",
    kernels.TokenStatsGrad: "decoding.token_stats_grad",
    kernels.MinP: "decoding.min_p",
    kernels.Maxout: "activations.maxout",
    kernels.Elementwise: "activations.elementwise",
    kernels.ElementwiseSum: "activations.elementwise",
    kernels.Entmax: "activations.entmax",
    kernels.GatherDot: "output_layers.gather",
    kernels.GatherSum: "output_layers.gather",
    kernels.ScatterAdd: "output_layers.scatter",
    kernels.AliasSample: "output_layers.alias_sampling",
    kernels.TreeSample: "output_layers.tree_search",
    kernels.TreeTopK: "output_layers.tree_search",
    kernels.SquaredDistances: "output_layers.distances",
    attention.Attention: "attention.forward",
    attention.FewQueries: "attention.few_queries",
    attention.AttentionGrad: "attention.backward",
    attention.BiasGrad: "attention.bias_gradient",
}


def exports(variant: Variant | MatrixVariant) -> Exports:
    assert type(variant.kernel) in _MODULES, f"add {type(variant.kernel).__name__} to _MODULES in {__file__}"
    return importlib.import_module(f"{__name__}.{_MODULES[type(variant.kernel)]}").exports(variant)
