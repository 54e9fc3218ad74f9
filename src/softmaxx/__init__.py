"""Fast, accurate softmax, log-softmax and logsumexp."""

from softmaxx.ops.distributions import is_distribution
from softmaxx.ops.running import get_num_threads, set_num_threads
from softmaxx.ops.softmax import log_softmax, logsumexp, softmax, softmax_and_logsumexp

__version__ = "0.1.0"
__all__ = [
    "get_num_threads",
    "is_distribution",
    "log_softmax",
    "logsumexp",
    "set_num_threads",
    "softmax",
    "softmax_and_logsumexp",
]
