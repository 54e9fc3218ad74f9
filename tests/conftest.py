import gc
import importlib.metadata
import os
import signal
import subprocess
import sys
import textwrap

import pytest
import torch
from backends import BACKENDS
from hypothesis import HealthCheck, settings

import softmaxx

os.environ["DASK_SCHEDULER"] = "synchronous"
# The tests' programs are tiny, so compiling them is most of the time. Turn off only machine-code optimisation.
os.environ["XLA_FLAGS"] = "--xla_backend_optimization_level=0"
if any(each.version.startswith("0.10.") for each in importlib.metadata.distributions(name="jaxlib")):
    os.environ["XLA_FLAGS"] += " --xla_cpu_use_fusion_emitters=false"  # later releases abort on this flag
os.environ["TORCHINDUCTOR_VEC_ISA_OK"] = "0"
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores Ctrl-C, and so would its children
gc.set_threshold(100_000)  # with the frameworks loaded, each full collection takes a long time
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it on import

settings.register_profile(
    "quick", max_examples=60, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")


def _backend(request):
    if request.param == "gpu" and not torch.cuda.is_available():
        request.getfixturevalue("interpreted")
    return BACKENDS[request.param]


@pytest.fixture
def interpreted(monkeypatch):
    import interpreter

    with interpreter.as_a_gpu(monkeypatch):
        yield


@pytest.fixture(params=BACKENDS)
def smx(request):
    """The library by each of its ways to a result."""
    return _backend(request)


@pytest.fixture(params=[name for name in BACKENDS if name in ("numpy", "gpu")])
def kernels(request):
    """Each set of kernels, which is what the accuracy bounds hold for."""
    return _backend(request)


@pytest.fixture(params=[name for name in BACKENDS if name in ("tensors", "formula", "gpu")])
def place(request):
    """A function that sends a tensor one way to a result."""
    return _backend(request).place


@pytest.fixture
def restore_threads():
    before = softmaxx.get_num_threads()
    yield
    softmaxx.set_num_threads(before)


@pytest.fixture
def run_python(tmp_path):
    """Run a script in a fresh interpreter, with warnings as errors, and return what it printed."""

    def run(source, **environment):
        script = tmp_path / "script.py"
        script.write_text(textwrap.dedent(source))
        command = [sys.executable, "-W", "error::RuntimeWarning", script]
        done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True, timeout=100)
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    return run


@pytest.fixture(scope="session")
def model():
    """A tiny random language model."""
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    sizes = {"vocab_size": 30, "n_positions": 16, "n_embd": 8, "n_layer": 1, "n_head": 1}
    config = transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=29, pad_token_id=0)
    return transformers.GPT2LMHeadModel(config).eval()
