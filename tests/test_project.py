"""The rules that CONTRIBUTING.md sets, and the docs' code and links."""

import doctest
import pickle
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import softmaxx
from softmaxx import activations, nn
from softmaxx.ops.activations import pointwise

ROOT = Path(__file__).parents[1]
LAYERS = {  # in each package, a part may import only those before it
    "": "files interrupts core cpu gpu backends ops pickling activations nn huggingface cli",
    "cpu": "compiler runtime math tiling kernels",
    "cpu.kernels": "softmax losses decoding activations output_layers attention",
    "backends": "inputs groups base formulas integers vjp batching plans numpy torch dispatch jax dask labelled",
    "ops": "checks threading elementwise layer_labels layers softmax activations losses decoding output_layers "
    "attention",
}


def code_in(page, number=0):
    return re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)[number]


def imports_of(path):
    """Those at the top of the file, as they run on import."""
    for package, names in re.findall(r"^from softmaxx(\S*) import (\([^)]*\)|.*)", path.read_text(), re.MULTILINE):
        yield from (f"{package}.{name}".strip(".") for name in re.findall(r"\w+", names))


@pytest.mark.parametrize("package", LAYERS)
def test_imports_point_down(package):
    folder, order = ROOT.joinpath("src", "softmaxx", *package.split(".")), LAYERS[package].split()
    for path in set(folder.rglob("*.py")) - set(folder.glob("__*.py")):
        own = path.relative_to(folder).parts[0].removesuffix(".py")
        inside = [name.removeprefix(package).strip(".") for name in imports_of(path) if name.startswith(package)]
        allowed = set(order[: order.index(own) + 1]) - ({"cpu"} if own == "gpu" else set())
        assert {name.split(".")[0] for name in inside} <= allowed, path


PUBLIC = [getattr(module, name) for module in (softmaxx, activations) for name in module.__all__]
PUBLIC = [each for each in PUBLIC if callable(each) and not hasattr(each, "_fields")]


@pytest.mark.parametrize("public", PUBLIC, ids=lambda each: each.__name__)
def test_each_docstring_has_an_example_that_runs(public, request, restore_threads):
    names = {"smx": softmaxx, "act": activations, "np": np, "torch": torch}
    names |= {"model": request.getfixturevalue("model")} if public is softmaxx.generate else {}
    test = doctest.DocTestParser().get_doctest(public.__doc__, names, public.__name__, None, None)
    failed, attempted = doctest.DocTestRunner().run(test)
    assert attempted and not failed


def test_a_type_checker_knows_the_results(tmp_path):
    (script := tmp_path / "script.py").write_text("""
import numpy as np
from typing import Any, assert_type
from numpy.typing import NDArray
import softmaxx as smx

class Tensor:  # checking PyTorch's own stubs takes half a minute
    shape: tuple[int, ...]
    ndim: int

def use(array: NDArray[np.float32], tensor: Tensor) -> None:
    assert_type(smx.softmax(array, where=array > 0), NDArray[np.float32])
    assert_type(smx.cross_entropy(tensor, [0], reduction="sum"), Tensor)
    assert_type(smx.activations.tanh([1.0, 2.0]), NDArray[Any])
    assert_type(smx.logsumexp(tensor, return_sign=True), tuple[Tensor, Tensor])
    assert_type(smx.token_stats(tensor).entropy, Tensor)
    smx.cross_entropy(array, [0], reduction="average")
""")
    (settings := tmp_path / "mypy.ini").write_text(
        f"[mypy]\nmypy_path = {ROOT / 'src'}\nfollow_imports = silent\n"
        "[mypy-torch.*,jax.*,dask.*,pandas.*,xarray.*,llvmlite.*,triton.*,softmaxx.backends.*,softmaxx.cpu.*]\n"
        "follow_imports = skip\nfollow_imports_for_stubs = True\n"
    )
    command = [sys.executable, "-m", "mypy", "--config-file", settings, "--cache-dir", tmp_path, script]
    (error,) = re.findall("error: .*", subprocess.run(command, capture_output=True, text=True).stdout)
    assert "Literal['average']" in error


def test_pickles_hold_only_public_names():
    noise = softmaxx.NoiseDistribution([1, 2])
    stored = noise, softmaxx.HierarchicalSoftmax([1, 2], 2), nn.HierarchicalSoftmax([1, 2], 2), nn.NCELoss(2, noise, 1)
    stored += softmaxx.softmax, activations.relu, stored[1].loss_and_grad([[1.0, 2.0]], [0])
    assert set(re.findall(rb"softmaxx[.\w]*", pickle.dumps(stored, 2))) == {
        b"softmaxx",
        b"softmaxx.nn",
        b"softmaxx.activations",
    }


def test_the_reference_has_every_public_name():
    listed = set(re.findall(r"`(\w+)", (ROOT / "docs" / "reference.md").read_text()))
    names = {*softmaxx.__all__, *activations.__all__, *nn.__all__}
    assert {name for name in names - listed if re.sub("(_and)?_grad$", "", name) not in listed} == set()


def test_links_lead_somewhere():
    for page in *ROOT.glob("*.md"), *ROOT.glob("docs/*.md"):
        for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / name if name else page
            assert target.exists(), (page, name)
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else []
            assert not anchor or anchor in [
                re.sub(r"[^\w-]", "", each.lower().replace(" ", "-")) for each in headings
            ], (page, anchor)


def test_the_readme_runs():
    exec(code_in("README.md"), names := {})
    assert names["token"] in (0, 1)


def test_the_examples_in_contributing_work():
    exec(code_in("CONTRIBUTING.md"), names := dict(vars(pointwise)))
    x = np.array([-np.inf, -1, 0, 3])
    assert names["squared_relu"](x).tolist() == [0, 0, 0, 9]
    assert names["squared_relu_grad"](x).tolist() == [0, 0, 0, 6]

    exec(code_in("CONTRIBUTING.md", 1), names := {})
    exec(code_in("CONTRIBUTING.md", 2), names)
    assert names["squared_norm"]([[3, 4]]).tolist() == [25]
    assert names["squared_norm"](np.ma.array([3, 9, 4], mask=[0, 1, 0])) == 25
    assert names["gram"]([[3, 4]], [[1, 1], [0, 2]]).tolist() == [[7, 8]]
    x = torch.tensor([[3.0, 4.0]], dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(names["squared_norm"], x) and torch.autograd.gradcheck(
        names["gram"], (x, torch.ones_like(x, requires_grad=True))
    )
