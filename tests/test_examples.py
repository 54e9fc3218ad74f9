import re
import subprocess
import sys
from pathlib import Path


def test_digits_trains_and_calibrates(tmp_path):
    script, plot = Path(__file__).parents[1] / "examples" / "digits.py", tmp_path / "plot.png"
    printed = subprocess.run([sys.executable, script, plot], capture_output=True, text=True, check=True).stdout
    before, after = map(float, re.findall(r"test loss (\S+)", printed))
    assert "loss 2.3026" in printed
    assert after < before < 0.5
    assert plot.read_bytes().startswith(b"\x89PNG")
