import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from backends import BACKENDS

import softmaxx
from softmaxx.backends.dispatch import NUMPY
from softmaxx.core.iteration import Argument, arrange
from softmaxx.core.kernels import GatherDot, Kernel, MatrixKernel, Sampling, Softmax
from softmaxx.cpu.compiler import isa, jit
from softmaxx.cpu.runtime import cpython
from softmaxx.cpu.runtime.threads import ThreadConfig
from softmaxx.cpu.tiling import rows
from softmaxx.cpu.tiling.variants import KERNELS, MatrixVariant, Operand, Variant

# Prints a result, and whether it had to compile.
SCRIPT = """
import softmaxx as smx
from softmaxx.cpu.compiler import ir
print(smx.softmax([0.0, 0.0]), hasattr(ir.emit, "isa"))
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


def test_a_first_call_imports_little(run_python, tmp_path):
    script = """
        import sys, softmaxx as smx
        print("llvmlite" in sys.modules)
        smx.softmax([0.0, 0.0])
        print(sorted({"numba", "ml_dtypes", "softmaxx.cpu.kernels.losses"} & set(sys.modules)))
    """
    assert run_python(script, SOFTMAXX_CACHE_DIR=str(tmp_path / "cache")).split() == ["False", "[]"]


def test_the_layout_of_objects_is_checked():
    expected = cpython.EXPECTED_LAYOUT
    assert cpython.has_layout(expected)
    for field in expected._fields:
        for error in -8, 8, 1 << 40:
            assert not cpython.has_layout(expected._replace(**{field: getattr(expected, field) + error}))


@pytest.mark.parametrize(
    ("change", "launcher"),
    [
        ("", "builtin_function_or_method"),
        ("cpython.EXPECTED_LAYOUT = cpython.EXPECTED_LAYOUT._replace(array_data=24)", "function"),
        (
            "cpython.c_address = lambda dll, name, f=cpython.c_address: f(dll, name.replace('NewEx', 'Gone'))",
            "function",
        ),
    ],
)
def test_an_unknown_python_is_only_slower(run_python, change, launcher):
    printed = run_python(f"""
        import numpy as np
        from softmaxx.core import iteration, kernels
        from softmaxx.cpu.runtime import cpython, threads
        from softmaxx.cpu.tiling import rows
        {change}
        x, out = np.random.default_rng(0).normal(size=(2, 300, 1000))
        strides = dict(x=x.strides, temperature=(0, 0), out=out.strides)
        arguments = [iteration.Argument(name, x.dtype, each, name == "temperature") for name, each in strides.items()]
        layout = iteration.arrange(x.shape, [1], list(strides.values()), 0)
        launch = rows.bind(kernels.Softmax("probabilities"), x.dtype, layout, arguments, threads.ThreadConfig(3))
        launch(x, 2.0, out.ctypes.data)  # an array, a float and an address
        print(type(launch.func).__name__, threads.worker_count())
        np.testing.assert_allclose(out, np.exp(x / 2) / np.exp(x / 2).sum(1, keepdims=True))
    """)
    assert printed == f"{launcher} 2"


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
    cache = str(tmp_path / "cache")
    assert [run_python(SCRIPT, SOFTMAXX_CACHE_DIR=cache) for _ in range(2)] == ["[0.5 0.5] True", "[0.5 0.5] False"]
    with (package / "activations.py").open("a") as file:  # code outside cpu/ can be traced into a kernel too
        file.write("# changed\n")
    assert run_python(SCRIPT, SOFTMAXX_CACHE_DIR=cache) == "[0.5 0.5] True"


class SumOfSquares(Kernel):
    pass


class Gram(MatrixKernel):
    operands = "x", "others", "out"

    def cost(self, shapes):
        return 1 << 20


def use_kernel_in_docs(number, monkeypatch, tmp_path):
    page = (Path(__file__).parents[1] / "docs" / "kernels.md").read_text()
    exec(page.split("```python")[number].split("```")[0], names := {})
    monkeypatch.setattr(f"{KERNELS}.exports", names["exports"])
    monkeypatch.setenv("SOFTMAXX_CACHE_DIR", str(tmp_path))


def test_the_matrix_kernel_in_the_docs(monkeypatch, tmp_path):
    use_kernel_in_docs(2, monkeypatch, tmp_path)
    (x, others), out = np.random.default_rng(0).normal(size=(2, 9, 5)), np.empty((9, 9))
    NUMPY.run_in_place(Gram(), out, x=x, others=others)
    np.testing.assert_allclose(out, x @ others.T)


@pytest.mark.parametrize(("shape", "axis"), [((300, 7), 1), ((2, 50_000), 1), ((70, 33), 0)])
def test_the_row_kernel_in_the_docs(monkeypatch, tmp_path, shape, axis):
    use_kernel_in_docs(1, monkeypatch, tmp_path)
    x, squares = np.random.default_rng(0).normal(size=shape), np.empty(shape[1 - axis])
    arguments = [Argument("x", x.dtype, x.strides, False), Argument("squares", x.dtype, (8 * axis, 8 - 8 * axis), True)]
    layout = arrange(shape, [axis], [each.strides for each in arguments], SumOfSquares().longest_packed)
    rows.bind(SumOfSquares(), x.dtype, layout, arguments, ThreadConfig(2))(x, squares)
    np.testing.assert_allclose(squares, (x * x).sum(axis))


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
        for topic in ("accuracy", "special_rows", "weights", "inputs", "stress", "matrix_kernels")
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


def on_rows(kernel, dtype, direction, traffic="cached"):
    operands = (Operand("x", dtype, "adjacent"), Operand("out", dtype, "adjacent"))
    operands += (Operand("top_p", "<f8", "repeated", True), Operand("fault", "<f4", "repeated", True)) * (
        kernel == Sampling()
    )
    return Variant(kernel, "<f8" if dtype == "<f8" else "<f4", direction, True, operands, traffic, 2)


GATHERED = {"x": "<f4", "matrix": "bfloat16", "ids": "<i4", "scores": "<f4"}


@pytest.mark.parametrize(
    ("program", "variant"),
    [
        *((f"softmaxx.cpu.runtime.{name}", None) for name in ("launcher", "pool", "xla")),
        ("softmaxx.cpu.runtime.cpython", cpython.EXPECTED_LAYOUT),
        (KERNELS, on_rows(Softmax("probabilities"), "<f4", "along", "streamed")),
        (KERNELS, on_rows(Softmax("logs"), "<f8", "across")),
        (KERNELS, on_rows(Softmax("probabilities"), "<f2", "packed")),
        (KERNELS, on_rows(Sampling(), "<f4", "along")),
        (
            KERNELS,
            MatrixVariant(
                GatherDot(),
                "f4",
                tuple((Operand(*each, "adjacent"), i, 2) for i, each in enumerate(GATHERED.items())),
                7,
            ),
        ),
    ],
)
def test_neon_compiles(program, variant):
    code = jit.compile_program(program, variant, NEON)
    assert code[:4] == b"\x7fELF"
    assert code[18] == ELF_MACHINE_AARCH64


def test_attention_compiles_for_neon(monkeypatch):
    variants, load, x = set(), jit.load, np.ones((13, 5), np.float16)
    monkeypatch.setattr(jit, "load", lambda *key: variants.add(key) or load(*key))
    softmaxx.attention(x[:1], x, x), softmaxx.attention_grad(x, x, x, x)
    codes = [jit.compile_program(*key, NEON) for key in variants if key[0] == KERNELS]
    assert [code[18] for code in codes] == [ELF_MACHINE_AARCH64] * 3
