import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from backends import BACKENDS

import softmaxx
from softmaxx.cpu.compiler import isa, jit
from softmaxx.cpu.records import Operand, Variant

SCRIPT = """
import sys, softmaxx as smx
print(smx.softmax([0.0, 0.0]), "numba" in sys.modules)
"""


def test_a_warm_start_needs_no_compiler_and_a_damaged_cache_heals(run_python, tmp_path):
    cache = tmp_path / "cache"
    assert run_python(SCRIPT, SOFTMAXX_CACHE_DIR=str(cache)) == "[0.5 0.5] True"
    first, second = cache.iterdir()
    good = first.read_bytes()
    flipped = good[:200] + bytes([good[200] ^ 1]) + good[201:]
    for damaged in b"", good[: len(good) // 2], flipped, second.read_bytes():
        first.write_bytes(damaged)
        assert run_python(SCRIPT, SOFTMAXX_CACHE_DIR=str(cache)) == "[0.5 0.5] True"
    assert run_python(SCRIPT, SOFTMAXX_CACHE_DIR=str(cache)) == "[0.5 0.5] False"


def test_with_nowhere_to_write(run_python, tmp_path):
    (tmp_path / "file").touch()
    assert run_python(SCRIPT, SOFTMAXX_CACHE_DIR=str(tmp_path / "file" / "cache")) == "[0.5 0.5] True"


def test_processes_compile_at_once(run_python, tmp_path):
    environment = os.environ | {"SOFTMAXX_CACHE_DIR": str(tmp_path / "cache")}
    processes = [
        subprocess.Popen([sys.executable, "-c", SCRIPT], env=environment, stdout=subprocess.PIPE) for _ in range(4)
    ]
    assert all(process.communicate()[0].startswith(b"[0.5 0.5]") for process in processes)
    assert run_python(SCRIPT, **environment) == "[0.5 0.5] False"


def test_the_users_numba_settings_do_not_matter(run_python, tmp_path):
    settings = {"NUMBA_DISABLE_JIT": "1", "NUMBA_DEBUGINFO": "1", "NUMBA_BOUNDSCHECK": "1", "NUMBA_OPT": "0"}
    assert run_python(SCRIPT, SOFTMAXX_CACHE_DIR=str(tmp_path / "cache"), **settings) == "[0.5 0.5] True"


def test_an_interrupted_first_call_can_be_repeated(run_python, tmp_path):
    script = """
        import signal, sys, softmaxx as smx

        class Interrupter:  # presses Ctrl-C at every import, the worst time for it
            def find_spec(self, *details):
                signal.raise_signal(signal.SIGINT)

        sys.meta_path.insert(0, Interrupter())
        try:
            smx.softmax([0.0, 0.0])
        except KeyboardInterrupt:
            del sys.meta_path[0]
            print(smx.softmax([0.0, 0.0]))
    """
    assert run_python(script, SOFTMAXX_CACHE_DIR=str(tmp_path / "cache")) == "[0.5 0.5]"


def test_an_upgrade_of_any_file_gets_new_kernels(run_python, tmp_path):
    shutil.copytree(Path(softmaxx.__file__).parent, package := tmp_path / "softmaxx")
    script, cache = "import softmaxx; print(softmaxx.activations.abs(-2.0))", str(tmp_path / "cache")
    assert run_python(script, SOFTMAXX_CACHE_DIR=cache) == "2.0"
    curves = package / "ops" / "curves.py"
    curves.write_text(curves.read_text().replace("value = self.curve(", "value = 3 * self.curve("))
    assert run_python(script, SOFTMAXX_CACHE_DIR=cache) == "6.0"


OTHER_TESTS = [
    "test_activations.py::test_accuracy",
    "test_sampled.py::test_a_matrix_of_any_type_and_strides",
    "test_hierarchical.py::test_sampling",
    "test_sampling.py::test_kept_sets",
    "test_sampling.py::test_draws_invert_the_cumulative_sum",
    "test_cross_entropy.py::test_special_rows",
    "test_cross_entropy.py::test_accuracy_at_any_temperature",
    "test_information.py::test_close_rows_keep_their_divergence",
]


@pytest.mark.parametrize("name", ["avx2", "baseline"])
def test_lesser_instruction_sets(name):
    if name == isa.current().name or (name == "avx2" and isa.current().name != "avx512"):
        pytest.skip("this processor has no such lesser instruction set")
    files = [
        Path(__file__).with_name(f"test_{topic}.py")
        for topic in ("accuracy", "special_rows", "weights", "inputs", "stress")
    ]
    files += [f"{Path(__file__).parent}/{test}" for test in OTHER_TESTS]
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-x",
        "-n0",
        "-p",
        "no:cacheprovider",
        *files,
        "-k",
        " and ".join(f"not {name}" for name in BACKENDS if name != "numpy"),
    ]
    done = subprocess.run(command, env=os.environ | {"SOFTMAXX_ISA": name}, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout


NEON = isa.InstructionSet("neon", 16, True, "aarch64-unknown-linux-gnu", "generic", "+neon")
ELF_MACHINE_AARCH64 = 183


@pytest.mark.parametrize(
    ("program", "options", "dtype", "direction"),
    [
        ("runtime", None, None, None),
        ("softmax", None, "<f4", "along"),
        ("softmax", "log", "<f8", "across"),
        ("softmax", None, "<f2", "packed"),
    ],
)
def test_neon_compiles(program, options, dtype, direction):
    operands = tuple(Operand(name, dtype, "adjacent", False) for name in ("x", "out"))
    variant = Variant(
        options,
        "<f8" if dtype == "<f8" else "<f4",
        direction,
        True,
        operands,
        "streamed" if direction == "along" else "cached",
        2,
    )
    code = jit.compile_program(program, variant, NEON)
    assert code[:4] == b"\x7fELF"
    assert code[18] == ELF_MACHINE_AARCH64
