import array
import ctypes
import decimal
import fractions
import mmap
import sys
import tracemalloc

import numpy as np
import pytest
import scipy.special
from numpy.lib.stride_tricks import as_strided
from numpy.testing import assert_allclose, assert_array_equal
from reference import FLOATS, logits

import softmaxx as smx

EXPECTED = scipy.special.softmax([1.0, 2.0, 3.0])


@pytest.mark.parametrize(
    "x",
    [
        [1, 2, 3],
        (1.0, 2.0, 3.0),
        range(1, 4),
        array.array("d", [1, 2, 3]),
        memoryview(bytes([1, 2, 3])),
        [fractions.Fraction(1), decimal.Decimal(2), 3],
        np.array([1, 2, 3], object),
        *(np.array([1, 2, 3], code) for code in ("i1", "u2", ">i4", "u8", ">f8")),
    ],
)
def test_containers_and_integers_give_float64(x):
    result = smx.softmax(x)
    assert type(result) is np.ndarray
    assert result.dtype == np.float64
    assert_allclose(result, EXPECTED, rtol=1e-15)


def test_booleans_and_scalars():
    assert_array_equal(smx.softmax([True, False]), smx.softmax([1, 0]))
    assert (smx.softmax(3.0), smx.log_softmax(np.float32(3)), smx.logsumexp(10**30)) == (1, 0, 1e30)
    assert isinstance(smx.logsumexp(np.float32([1, 2])), np.float32)


def test_memory_maps_and_unaligned_data(tmp_path):
    x = logits((9, 100))
    mapped = np.memmap(tmp_path / "logits", np.float32, "w+", offset=1, shape=x.shape)
    mapped[:] = x
    assert type(smx.softmax(mapped)) is np.ndarray
    assert smx.softmax(mapped, out=mapped) is mapped
    assert_array_equal(mapped, smx.softmax(x))


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_swapped_bytes(dtype):
    x = logits(70, dtype)
    swapped = x.view(f"u{dtype.itemsize}").byteswap().view(dtype.newbyteorder())
    assert_array_equal(smx.softmax(swapped), smx.softmax(x))
    smx.softmax(swapped, out=swapped)
    assert swapped.tobytes() == smx.softmax(x).view(f"u{dtype.itemsize}").byteswap().tobytes()


def test_dtype_rounds_once_at_the_end():
    x = logits(100)
    assert_array_equal(smx.softmax(x, dtype=np.float64), smx.softmax(x.astype(np.float64)))
    wide = logits(100, np.float64, offset=1e6)
    assert_array_equal(smx.softmax(wide, dtype="float32"), smx.softmax(wide).astype(np.float32))


def test_the_result_keeps_the_memory_order():
    assert smx.softmax(np.asfortranarray(logits((4, 5)))).flags.f_contiguous
    assert smx.softmax(np.broadcast_to(logits(5), (4, 5))).flags.c_contiguous


def test_masked_arrays_keep_their_mask():
    x = np.ma.masked_invalid([[0, np.nan, 0], [np.inf, np.inf, np.inf]])
    for result in smx.softmax(x), smx.softmax(list(x)), smx.softmax(x, out=x.copy()):
        assert_array_equal(result.mask, x.mask)
        assert_array_equal(result.data, [[0.5, 0, 0.5], [0, 0, 0]])
        assert not np.shares_memory(result.mask, x.mask)
    assert_array_equal(smx.softmax([[x[0]]]).mask, [[x.mask[0]]])
    assert smx.softmax(x, bias=np.ma.array([[0], [0]], mask=[[1], [0]])).mask.all()
    assert smx.softmax(np.ma.zeros((2, 3)), bias=np.ma.array([[0], [0]], mask=[[1], [0]])).count(1).tolist() == [0, 3]
    assert smx.softmax(np.ma.masked).mask
    assert smx.logsumexp(x, 1).tolist() == [np.log(2), -np.inf]
    assert_array_equal(smx.softmax([0, 0, 0], bias=x[0]), [0.5, 0, 0.5])


@pytest.mark.parametrize("view", [lambda a: a[1:], lambda a: a[:-1][::-1], lambda a: a[:-1].T])
def test_out_may_overlap_an_input(view):
    memory = logits((201, 200))
    expected = smx.softmax(memory[:-1])
    assert_array_equal(smx.softmax(memory[:-1], out=view(memory)), expected)
    x = logits((200, 200))
    expected = smx.softmax(x, bias=x[0])
    assert_array_equal(smx.softmax(x, bias=x[0], out=x), expected)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"x": [1j]}, TypeError, "x has dtype complex128"),
        ({"x": ["1"]}, TypeError, "x has dtype <U1"),
        ({"x": [1, None]}, TypeError, "x holds None"),
        ({"x": {1, 2}}, TypeError, "x holds"),
        ({"x": [[1], [1, 2]]}, ValueError, "ragged"),
        ({"x": [10**400]}, ValueError, "beyond float64"),
        ({"axis": 2**70}, np.exceptions.AxisError, "out of bounds"),
        ({"x": np.ma.masked_all((2, 3)), "bias": np.ma.masked_all(2)}, ValueError, "bias has shape"),
        ({"axis": 2}, np.exceptions.AxisError, "axis 2"),
        ({"axis": (0, -2)}, ValueError, "repeated"),
        ({"axis": 1.0}, TypeError, "axis is 1.0"),
        ({"axis": True}, TypeError, "axis is True"),
        *(({"temperature": bad}, ValueError, "temperature holds") for bad in (0, -1.0, np.inf, np.nan, [1, 0])),
        ({"temperature": "hot"}, TypeError, "temperature has dtype"),
        ({"temperature": [1, 2, 3]}, ValueError, r"temperature has shape \(3,\)"),
        ({"temperature": [1]}, ValueError, r"temperature has shape \(1,\)"),
        ({"where": [1, 0, 1]}, TypeError, "where has dtype int"),
        ({"where": [True, False]}, ValueError, "where has shape"),
        ({"bias": np.zeros((4, 2, 3))}, ValueError, "bias has shape"),
        ({"dtype": int}, TypeError, "dtype is"),
        ({"dtype": "nonsense"}, TypeError, "dtype is"),
        ({"out": [0]}, TypeError, "out is a list"),
        ({"out": np.zeros(6)}, ValueError, "out has shape"),
        ({"out": np.zeros((2, 3), int)}, TypeError, "out has dtype"),
        ({"out": np.broadcast_to(0.0, (2, 3))}, ValueError, "read-only"),
        ({"out": as_strided(np.zeros(6), (2, 3), (8, 8))}, ValueError, "share memory"),
    ],
)
def test_bad_arguments_raise_before_any_write(options, error, message):
    x = np.full((2, 3), 7.0)
    with pytest.raises(error, match=message):
        smx.softmax(**{"x": x, "out": x, **options})
    assert (x == 7).all()


@pytest.mark.parametrize(
    ("shape", "axis"), [((4_000_000,), 0), ((2000, 2000), 0), ((400_000, 10), 1), ((200, 100, 200), (0, 2))]
)
def test_in_place_allocates_nothing_of_the_inputs_size(shape, axis):
    x = logits(shape)
    options = {"out": x, "bias": np.zeros(shape[-1], np.float32)}
    smx.softmax(x, axis, **options)
    tracemalloc.start()
    smx.softmax(x, axis, **options)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 100_000


@pytest.mark.skipif(sys.platform == "win32", reason="needs mprotect")
@pytest.mark.parametrize("dtype", FLOATS[:3], ids=str)
def test_nothing_beyond_the_array_is_touched(dtype):
    size = 16 * mmap.PAGESIZE
    pages = np.frombuffer(mmap.mmap(-1, size + 2 * mmap.PAGESIZE), np.uint8)
    for guard in pages[: mmap.PAGESIZE], pages[-mmap.PAGESIZE :]:
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(guard.ctypes.data), mmap.PAGESIZE, 0) == 0
    usable = pages[mmap.PAGESIZE : -mmap.PAGESIZE].view(dtype)
    for shape in (1, 1), (5, 3), (19, 33), (3, 131), (131, 3):
        count = np.prod(shape)
        for x in usable[:count].reshape(shape), usable[-count:].reshape(shape):
            for axis in 0, 1:
                x[:] = logits(shape, dtype)
                assert smx.is_distribution(smx.softmax(x, axis, out=x), axis)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_is_distribution(dtype):
    p = smx.softmax(logits((3, 5000), dtype))
    assert smx.is_distribution(p) is True
    assert not smx.is_distribution(p, axis=0)
    assert not smx.is_distribution(p * dtype.type(1.05))
    assert smx.is_distribution(p * dtype.type(1.05), atol=0.1)
    for bad in [1.5, -0.5], [np.nan, 1], [np.inf, 0], []:
        assert not smx.is_distribution(np.array(bad, dtype))


def test_a_large_result_lives_as_long_as_any_view_of_it():
    x = np.zeros((9, 1 << 20), np.float32)
    view = smx.softmax(x)[3:].T[5]
    for _ in range(3):
        assert (smx.log_softmax(x) < 0).all()
    assert (view == 2.0**-20).all()


def test_zeros_are_no_distribution_at_any_length():
    assert not smx.is_distribution(np.broadcast_to(np.float16(0), 2**25))
