"""Fast, accurate softmax, and what is built on it. The PyTorch modules are in `softmaxx.nn`."""

from softmaxx import activations, pickling
from softmaxx.backends.numpy.sparse import SparseRows
from softmaxx.ops.attention.functions import AttentionGradients, attention, attention_grad
from softmaxx.ops.decoding.generation import LogitsFilter, generate
from softmaxx.ops.decoding.sampling import filter_logits, sample
from softmaxx.ops.decoding.speculative import verify_draft
from softmaxx.ops.decoding.token_stats import TokenStats, token_stats
from softmaxx.ops.layers import LayerGradients
from softmaxx.ops.losses.binary import binary_cross_entropy, binary_cross_entropy_and_grad
from softmaxx.ops.losses.calibration import fit_temperature
from softmaxx.ops.losses.cross_entropy import cross_entropy, cross_entropy_and_grad
from softmaxx.ops.losses.information import (
    distillation_loss,
    distillation_loss_and_grad,
    entropy_from_logits,
    entropy_from_logits_and_grad,
    kl_from_logits,
    kl_from_logits_and_grad,
)
from softmaxx.ops.output_layers.hierarchical import HierarchicalSoftmax
from softmaxx.ops.output_layers.linear_cross_entropy import linear_cross_entropy, linear_cross_entropy_and_grad
from softmaxx.ops.output_layers.noise import NoiseDistribution
from softmaxx.ops.output_layers.noise_losses import (
    nce_loss,
    nce_loss_and_grad,
    negative_sampling_loss,
    negative_sampling_loss_and_grad,
    sampled_softmax_loss,
    sampled_softmax_loss_and_grad,
)
from softmaxx.ops.output_layers.sgd import sgd_step
from softmaxx.ops.softmax.entmax import entmax15, entmax15_grad, sparsemax, sparsemax_grad
from softmaxx.ops.softmax.forward import log_softmax, softmax, softmax_and_logsumexp
from softmaxx.ops.softmax.gradients import log_softmax_grad, softmax_grad
from softmaxx.ops.softmax.gumbel import gumbel_softmax, gumbel_softmax_grad
from softmaxx.ops.softmax.is_distribution import is_distribution
from softmaxx.ops.softmax.logsumexp import logsumexp
from softmaxx.ops.softmax.segments import segment_log_softmax, segment_logsumexp, segment_softmax
from softmaxx.ops.threading import get_num_threads, set_num_threads

__version__ = "0.3.0"
__all__ = [
    "AttentionGradients",
    "HierarchicalSoftmax",
    "LayerGradients",
    "LogitsFilter",
    "NoiseDistribution",
    "SparseRows",
    "TokenStats",
    "activations",
    "attention",
    "attention_grad",
    "binary_cross_entropy",
    "binary_cross_entropy_and_grad",
    "cross_entropy",
    "cross_entropy_and_grad",
    "distillation_loss",
    "distillation_loss_and_grad",
    "entmax15",
    "entmax15_grad",
    "entropy_from_logits",
    "entropy_from_logits_and_grad",
    "filter_logits",
    "fit_temperature",
    "generate",
    "get_num_threads",
    "gumbel_softmax",
    "gumbel_softmax_grad",
    "is_distribution",
    "kl_from_logits",
    "kl_from_logits_and_grad",
    "linear_cross_entropy",
    "linear_cross_entropy_and_grad",
    "log_softmax",
    "log_softmax_grad",
    "logsumexp",
    "nce_loss",
    "nce_loss_and_grad",
    "negative_sampling_loss",
    "negative_sampling_loss_and_grad",
    "sample",
    "sampled_softmax_loss",
    "sampled_softmax_loss_and_grad",
    "segment_log_softmax",
    "segment_logsumexp",
    "segment_softmax",
    "set_num_threads",
    "sgd_step",
    "softmax",
    "softmax_and_logsumexp",
    "softmax_grad",
    "sparsemax",
    "sparsemax_grad",
    "token_stats",
    "verify_draft",
]
pickling.store_under_public_names(globals())
