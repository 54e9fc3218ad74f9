"""softmax, log_softmax, logsumexp and their gradients. The losses build on the same sums."""
