"""The rules that CONTRIBUTING.md sets, and the docs' code and links."""

import re
from pathlib import Path

import numpy as np

import softmaxx
from softmaxx import activations, nn
from softmaxx.ops.activations import pointwise as definitions

ROOT = Path(__file__).parents[1]
FLOORS = ["files", "interrupts", "core", "cpu", "gpu", "frameworks", "ops", "activations", "generation", "nn", "cli"]


def code_in(page):
    return re.search(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)[1]


def test_imports_point_down():
    for path in (source := ROOT / "src" / "softmaxx").rglob("*.py"):
        own = path.relative_to(source).parts[0].removesuffix(".py")
        imported = set(re.findall(r"^ *from softmaxx(?:\.| import )(\w+)", path.read_text(), re.MULTILINE))
        assert own not in FLOORS or imported <= set(FLOORS[: FLOORS.index(own) + 1]), path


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
            assert not anchor or anchor in [each.lower().replace(" ", "-") for each in headings], (page, anchor)


def test_the_readme_runs():
    exec(code_in("README.md"), names := {})
    assert names["token"] in (0, 1)


def test_the_activation_in_contributing_works():
    exec(code_in("CONTRIBUTING.md"), names := dict(vars(definitions)))
    x = np.array([-np.inf, -1, 0, 3])
    assert names["softsign"](x).tolist() == [-1, -0.5, 0, 0.75]
    assert names["softsign_grad"](x).tolist() == [0, 0.25, 1, 1 / 16]
