import io
import itertools
import pickle
import signal
import subprocess
import sys
import tracemalloc

import ml_dtypes
import numpy as np
import pytest
import reference

from softmaxx.cli import main, streaming


@pytest.mark.parametrize(
    ("words", "printed"),
    [
        ("1000 1001 1002", "0.090030573 0.24472847 0.66524096"),
        ("-1002 -1.001e3 -1000", "0.090030573 0.24472847 0.66524096"),
        ("-inf --log 0 -20", "-inf -2.0611536e-09 -20"),
        ("1,2,3", "0.090030573 0.24472847 0.66524096"),
        ("-3,-2,-1.e0", "0.090030573 0.24472847 0.66524096"),
        ("[-3, -2, -1]", "0.090030573 0.24472847 0.66524096"),
        ("-0,5 0,5 1,5 --comma decimal", "0.090030573 0.24472847 0.66524096"),
        ("0 2 4 --temperature 2", "0.090030573 0.24472847 0.66524096"),
    ],
)
def test_probabilities(words, printed, capsys):
    main(words.split())
    assert capsys.readouterr().out == printed + "\n"


def test_info(capsys):
    main(["info"])
    names = {line.split(":")[0] for line in capsys.readouterr().out.splitlines()}
    assert names >= {"softmaxx", "instruction set", "threads", "llvmlite"}


@pytest.fixture
def refusal(capsys):
    """Runs a command that must fail, and returns its one line."""

    def run(*words):
        with pytest.raises(SystemExit, match="2"):
            main([*map(str, words)])
        printed = capsys.readouterr()
        (line,) = printed.err.splitlines()
        assert not printed.out
        return line

    return run


@pytest.fixture
def pipe(monkeypatch):
    return lambda data: monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data)))


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("1 two", "two"),
        ("1 --temperature -1", "above 0"),
        ("missing.npy", "not a file"),
        ("1 2 --dtype bfloat16", "goes with one .npy file"),
        ("[[1,2],[3]] --axis 0", "differ in length"),
    ],
)
def test_bad_input(words, message, refusal):
    assert message in refusal(*words.split())


@pytest.mark.parametrize(
    ("data", "words", "printed"),
    [
        (b"1 2 3\n", "", "0.090030573 0.24472847 0.66524096\n"),
        (b"\xef\xbb\xbf7,7\r\n\r\n0,0,0,0\r\n", "-", "0.5 0.5\n0.25 0.25 0.25 0.25\n"),
        (b"1\n2\n3\n", "--axis 0", "0.090030573\n0.24472847\n0.66524096\n"),
        (b"1\n2\n", "--axis -1", "1\n1\n"),
    ],
)
def test_a_pipe(data, words, printed, pipe, capsys):
    pipe(data)
    main(words.split())
    assert capsys.readouterr().out == printed


@pytest.mark.parametrize(
    ("data", "message"), [(b"", "no numbers"), (b"1\n2\n", "--axis 0"), (b"\x93NUMPY", "by its path")]
)
def test_a_bad_pipe(data, message, pipe, refusal):
    pipe(data)
    assert message in refusal()


def test_a_terminal_is_not_waited_for(monkeypatch, capsys):
    monkeypatch.setattr(sys.stdin, "isatty", lambda: True)
    with pytest.raises(SystemExit, match="2"):
        main([])
    assert "required" in capsys.readouterr().err


def test_a_closed_pipe_ends_it_quietly():
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-m", "softmaxx"], **pipes) as process:
        process.stdout.close()
        assert process.communicate(b"1 2 3")[1] == b""
    assert process.returncode == -signal.SIGPIPE


def test_numbers_into_a_file(tmp_path):
    main(["[[1, 2], [3, 5]]", "-o", str(tmp_path / "p.npy")])
    np.testing.assert_allclose(np.load(tmp_path / "p.npy"), reference.softmax(np.array([[1.0, 2], [3, 5]]), -1, 1))


@pytest.mark.parametrize("shape", [(), (5,), (2, 3, 4)])
@pytest.mark.parametrize(("order", "dtype"), [("C", "f2"), ("F", ">i2")])
def test_a_small_file_is_printed(tmp_path, capsys, shape, order, dtype):
    np.save(path := tmp_path / "x.npy", x := np.asarray(reference.logits(shape), dtype, order))
    main([str(path), "--axis", "0"])
    expected = reference.softmax(np.atleast_1d(x), 0, 1)
    printed = np.loadtxt(io.StringIO(capsys.readouterr().out), ndmin=2)
    np.testing.assert_allclose(printed, expected.reshape(-1, expected.shape[-1]), rtol=1e-7)


def test_a_large_file_is_not_printed(tmp_path, refusal):
    np.save(path := tmp_path / "x.npy", np.ones(10_001))
    assert "add -o" in refusal(path)


def test_a_table_is_told_how(tmp_path, refusal):
    (path := tmp_path / "table.csv").write_text("1,2\n")
    line = refusal(path)
    assert "no .npy file" in line and line.endswith(f"softmaxx < {path}")
    assert refusal(path, "-o", path) == line


def test_bfloat16(tmp_path, small_blocks, refusal, capsys):
    np.save(path := tmp_path / "x.npy", np.array([1, 2, 3], ml_dtypes.bfloat16))
    assert "add --dtype bfloat16" in refusal(path)
    main([str(path), "--dtype", "bfloat16"])
    assert capsys.readouterr().out == "0.090030573 0.24472847 0.66524096\n"
    np.save(path, x := reference.logits((100,)).astype(ml_dtypes.bfloat16))
    main([str(path), "--dtype", "bfloat16", "-o", str(path)])
    result = np.load(path).view(ml_dtypes.bfloat16).astype(float)
    np.testing.assert_allclose(result, reference.softmax(x.astype(float), -1, 1), rtol=2**-7)
    np.save(path, np.ones(3, "f2"))
    assert "holds float16" in refusal(path, "--dtype", "bfloat16")


def test_a_second_array_is_not_dropped(tmp_path, refusal):
    with (path := tmp_path / "x.npy").open("wb") as file:
        np.save(file, np.ones(3))
        np.save(file, np.ones(4))
    before = path.read_bytes()
    for output in [], ["-o", path], ["-o", tmp_path / "out.npy"]:
        assert "another array" in refusal(path, *output)
    assert [*tmp_path.iterdir()] == [path] and path.read_bytes() == before


def test_no_other_format_is_named(tmp_path, refusal, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("x.npy", np.ones(2))
    (tmp_path / "link.npy").symlink_to("table.csv")
    for logits, name in itertools.product(["x.npy", "1,1"], ["out.csv", "out.npz", "out.npy.gz", "-", "link.npy"]):
        assert "only the .npy format" in refusal(logits, "-o", name)
    assert {path.name for path in tmp_path.iterdir()} == {"x.npy", "link.npy"}
    for name in "plain", "OUT.NPY":
        main(["x.npy", "-o", name])
        assert np.load(name).tolist() == [0.5, 0.5]


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(streaming, "BLOCK_ENTRIES", 60)
    monkeypatch.setattr(streaming, "SHORTEST_PART", 4)


@pytest.mark.parametrize("shape", [(200,), (31, 7), (3, 9, 40), (0, 3), ()])
@pytest.mark.parametrize(("order", "dtype"), [("C", "f4"), ("F", ">i2")])
def test_a_file_in_place(tmp_path, small_blocks, shape, order, dtype):
    x, path = np.asarray(reference.logits(shape, offset=1000), dtype, order), str(tmp_path / "x.npy")
    for axis, name in itertools.product(range(len(shape)) if x.size > 1 else [-1], ["softmax", "log_softmax"]):
        np.save(path, x)
        main([path, "-o", path, "--axis", str(axis), "--temperature", "0.7", *["--log"] * (name != "softmax")])
        expected = getattr(reference, name)(np.atleast_1d(x), axis, 0.7).reshape(shape)
        assert np.load(path).shape == shape
        assert not x.size or reference.ulp_error(np.load(path), expected) <= 16


def test_bad_files(tmp_path, capsys):
    np.save(path := tmp_path / "x.npy", np.ones(100))
    whole = path.read_bytes()
    for make, message in [
        (lambda: path.write_bytes(whole[:-1]), "is cut off"),
        (lambda: path.write_bytes(whole[:20]), "is cut off"),
        (lambda: path.write_bytes(whole + b"\n"), "after its array"),
        (lambda: path.write_bytes(whole.replace(b"}", b"(", 1)), "header"),
        (lambda: path.write_bytes(pickle.dumps([1.0] * 9)), "is no .npy file"),
        (lambda: np.save(path, np.array([{}])), "pickled"),
        (lambda: np.save(path, ["text"]), "has dtype"),
        (path.unlink, "not a file"),
    ]:
        make()
        with pytest.raises(SystemExit, match="2"):
            main([str(path), "-o", str(tmp_path / "out.npy")])
        (line,) = capsys.readouterr().err.splitlines()
        assert message in line and not (tmp_path / "out.npy").exists()


@pytest.mark.parametrize("fault", [KeyboardInterrupt(), OSError(28, "No space left on device")], ids=repr)
def test_a_fault_half_way_loses_nothing(tmp_path, small_blocks, monkeypatch, fault):
    np.save(path := tmp_path / "x.npy", np.ones((50, 10)))
    before, write = path.read_bytes(), streaming._Stored.write

    def fail_later(self, block, values):
        if block[0][0] > 20:
            raise fault
        write(self, block, values)

    monkeypatch.setattr(streaming._Stored, "write", fail_later)
    with pytest.raises(SystemExit):
        main([str(path), "-o", str(path)])
    assert [*tmp_path.iterdir()] == [path] and path.read_bytes() == before


def test_memory_does_not_grow_with_the_file(tmp_path, monkeypatch):
    monkeypatch.setattr(streaming, "BLOCK_ENTRIES", 1 << 16)
    np.save(path := str(tmp_path / "x.npy"), np.ones(1 << 22, "f4"))
    main([path, "-o", path])
    tracemalloc.start()
    main([path, "-o", path])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2 << 20
    assert (np.load(path) == 2.0**-22).all()


def test_after_a_warmup_nothing_compiles(run_python, tmp_path):
    cache = {"SOFTMAXX_CACHE_DIR": str(tmp_path / "cache")}
    run_python("from softmaxx.cli import main; main(['warmup', '--function', 'logsumexp'])", **cache)
    script = """
        import sys, numpy as np, softmaxx as smx
        for shape in (32, 10), (77,), (3, 50257), (300, 5000), (40, 3):
            smx.logsumexp(np.ones(shape, "f4"), -1)
        for numbers in [1, 2, 3], [0.5] * 7, [[1.0, 2.0]] * 9, [0.5] * 500:
            smx.logsumexp(numbers, -1)
        from softmaxx.cpu.compiler import ir
        print(hasattr(ir.emit, "isa"))  # set by the first compilation
    """
    assert run_python(script, **cache) == "False"
