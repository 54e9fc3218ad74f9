"""Time from starting Python to a first result."""

import os
import statistics
import subprocess
import sys
import tempfile
import time

OURS = "import numpy as np, softmaxx; softmaxx.softmax(np.ones((256, 1000), np.float32))"
PYTORCH = "import torch; torch.softmax(torch.ones(256, 1000), -1)"


def _seconds(source, cache):
    start = time.perf_counter()
    subprocess.run([sys.executable, "-c", source], env=os.environ | {"SOFTMAXX_CACHE_DIR": cache}, check=True)
    return time.perf_counter() - start


def table():
    rounds = []
    for _ in range(5):
        with tempfile.TemporaryDirectory() as cache:
            rounds.append([_seconds(source, cache) for source in (OURS, OURS, PYTORCH)])
    cold, warm, pytorch = map(statistics.median, zip(*rounds, strict=True))
    head = "| softmaxx, empty cache | softmaxx, warm cache | PyTorch |\n| --- | --- | --- |"
    return f"{head}\n| {cold:.2f} s | {warm:.2f} s | {pytorch:.2f} s |"
