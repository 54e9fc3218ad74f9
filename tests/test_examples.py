import re
import subprocess
import sys
from pathlib import Path


def test_digits_trains_and_calibrates(tmp_path):
    printed = run("digits.py", plot := tmp_path / "plot.png")
    before, after = map(float, re.findall(r"test loss (\S+)", printed))
    assert "loss 2.3026" in printed
    assert after < before < 0.5
    assert plot.read_bytes().startswith(b"\x89PNG")


def run(name, *arguments):
    command = [sys.executable, Path(__file__).parents[1] / "examples" / name, *arguments]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def test_every_output_layer_learns_word_vectors(tmp_path):
    (tmp_path / "text").write_text(" ".join(f"word{i % 200}" for i in range(20_000)))
    guess, *losses = map(float, re.findall(r"loss (?:of )?(\d+\.\d+)", run("word_vectors.py", tmp_path / "text")))
    assert len(losses) == 5
    assert max(losses) < guess - 2


def test_log_space_agrees_with_scipy():
    first, second, third, fourth = re.findall(r"(\S+) in \S+ ms", run("log_space.py"))
    assert (first, third) == (second, fourth)


def test_the_choice_model_finds_the_truth():
    rows = re.findall(r"(?:minutes|price) +(\S+) +(\S+) +(\S+)", run("choice_model.py"))
    assert len(rows) == 2
    assert all(abs(float(truth) - float(found)) < 3 * float(error) for truth, found, error in rows)


def test_the_activations_are_plotted(tmp_path):
    run("plot_activations.py", plot := tmp_path / "plot.png")
    assert plot.read_bytes().startswith(b"\x89PNG")
