import itertools
import pickle
import tracemalloc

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
        ("0 2 4 --temperature 2", "0.090030573 0.24472847 0.66524096"),
    ],
)
def test_probabilities(words, printed, capsys):
    main(words.split())
    assert capsys.readouterr().out == printed + "\n"


def test_info(capsys):
    main(["info"])
    names = {line.split(":")[0] for line in capsys.readouterr().out.splitlines()}
    assert names >= {"softmaxx", "instruction set", "threads", "numba"}


@pytest.mark.parametrize(("words", "message"), [("", "required"), ("1 two", "two"), ("1 --temperature -1", "above 0")])
def test_bad_input(words, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(words.split())
    assert message in capsys.readouterr().err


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
        print("numba" in sys.modules)
    """
    assert run_python(script, **cache) == "False"
