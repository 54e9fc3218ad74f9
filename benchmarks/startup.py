"""Time from starting Python to a first result."""

import os
import statistics
import subprocess
import sys
import tempfile
import time

OURS = "import numpy as np, softmaxx as f; x = np.ones((256, 1000), np.float32); y = np.zeros(256, int); "
PYTORCH = "import torch as f; x = f.ones(256, 1000); y = f.zeros(256, dtype=int); "
THREE = "f.softmax(x, -1); f.log_softmax(x, -1); f.logsumexp(x, -1); "
SCRIPTS = {
    "one softmax": (OURS + "f.softmax(x, -1)", PYTORCH + "f.softmax(x, -1)"),
    "four functions": (OURS + THREE + "f.cross_entropy(x, y)", PYTORCH + THREE + "f.nn.functional.cross_entropy(x, y)"),
}


def _seconds(source, cache):
    start = time.perf_counter()
    subprocess.run([sys.executable, "-c", source], env=os.environ | {"SOFTMAXX_CACHE_DIR": cache}, check=True)
    return time.perf_counter() - start


def _row(name, ours, pytorch):
    rounds = []
    for _ in range(5):
        with tempfile.TemporaryDirectory() as cache:
            rounds.append([_seconds(source, cache) for source in (ours, ours, pytorch)])
    return f"| {name} |" + "".join(f" {statistics.median(each):.2f} s |" for each in zip(*rounds, strict=True))


def table():
    head = "| script | softmaxx, empty cache | softmaxx, warm cache | PyTorch |\n| --- | --- | --- | --- |"
    return "\n".join([head, *(_row(name, *sources) for name, sources in SCRIPTS.items())])
