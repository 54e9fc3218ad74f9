"""Fast, accurate softmax, log-softmax and logsumexp."""

from softmaxx.ops.distributions import is_distribution
from softmaxx.ops.gradients import log_softmax_grad, softmax_grad
from softmaxx.ops.running import get_num_threads, set_num_threads
from softmaxx.ops.segments import segment_log_softmax, segment_logsumexp, segment_softmax
from softmaxx.ops.softmax import log_softmax, logsumexp, softmax, softmax_and_logsumexp

__version__ = "0.1.0"
__all__ = [
    "get_num_threads",
    "is_distribution",
    "log_softmax",
    "log_softmax_grad",
    "logsumexp",
    "segment_log_softmax",
    "segment_logsumexp",
    "segment_softmax",
    "set_num_threads",
    "softmax",
    "softmax_and_logsumexp",
    "softmax_grad",
]
