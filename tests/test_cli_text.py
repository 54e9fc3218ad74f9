"""Numbers as people type, paste and pipe them."""

import json

import numpy as np
import pytest
import torch

from softmaxx.cli.text import read


@pytest.mark.parametrize(
    "text",
    [
        "-1,2,3",
        "-1, 2, 3,",
        "-1,2,3e0 ",
        "-1.0,2, 3",
        "-1;2;3",
        "\t-1\t2\t3\t",
        "\t-1 2 3",
        "-1 2 3\t",
        '"-1","2","3"',
        "\ufeff\u22121\u00a02 +3\r\n\r\n",
        "(-1, 2, 3)",
        "{-1, 2, 3}",
        "['-1', '2', '3']",
        "[\n\t\t-1\n\t\t2\n\t\t3\n]",
        "np.array([-1, 2, 3], dtype=np.float32)",
        "Array([-1.,  2.,  3.], dtype=float32, weak_type=True)",
        "tensor([-1.,  2.,  3.], device='cuda:0', grad_fn=<AddBackward0>)",
        "tf.Tensor([-1.  2.  3.], shape=(3,), dtype=float32)",
        "[np.float32(-1.0), tensor(2., dtype=torch.float16), 3]",
    ],
)
def test_a_row(text):
    assert read(text).tolist() == [-1, 2, 3]


@pytest.mark.parametrize("shape", [(2,), (50,), (1, 2), (3, 2), (2, 3, 30)])
@pytest.mark.parametrize("dtype", ["i4", "f4"])
def test_printed_arrays(shape, dtype):
    x = (np.random.default_rng(0).integers(-4000, 4000, shape) / 4).astype(dtype)
    if dtype == "f4":
        x.flat[0] = -np.inf
    styles = {}, {"separators": (",", ":")}, {"indent": "\t"}
    texts = [str(x), repr(x), repr(list(x)), repr(torch.nn.Parameter(torch.tensor(x), dtype == "f4"))]
    for text in texts + [json.dumps(x.tolist(), **style) for style in styles]:
        assert read(text).tolist() == x.tolist(), text


@pytest.mark.parametrize(
    ("text", "comma", "expected"),
    [
        ("1,2", None, [1, 2]),
        ("100,200,300", None, [100, 200, 300]),
        ("1,2\r3.5,4.5", None, [[1, 2], [3.5, 4.5]]),
        ("1,2,3,\n,,,\n4,5,6,", None, [[1, 2, 3], [4, 5, 6]]),
        ("[1,2]\n[3,4]", None, [[1, 2], [3, 4]]),
        ("1,2\n3,4", "separator", [[1, 2], [3, 4]]),
        ("1,5;-2,25e1", "decimal", [1.5, -22.5]),
        ('1,2,"3,5"\n4,5,6', "decimal", [[1, 2, 3.5], [4, 5, 6]]),
        ('1,234,"5,678"', "thousands", [1, 234, 5678]),
        ("1,000.5, 2,000,000", "thousands", [1000.5, 2e6]),
    ],
)
def test_commas(text, comma, expected):
    assert read(text, comma).tolist() == expected


def test_rows_may_differ_in_length():
    assert read("1 2\n3 4 5") == read("[[1, 2], [3, 4, 5]]") == [[1, 2], [3, 4, 5]]


@pytest.mark.parametrize(
    ("message", "texts"),
    [
        ("--comma", ["1,5 2,5", "1,5;2", "[1,5, 2,5]", "1,000", "1,5\n2,5", '"1,5","2,5"', "1.234,5 2", "1,234.5 2"]),
        ("1,003.5 could be", ['1.5,2,"1,003.5"']),
        ("one number or two", ["1 000 2 000", "1\u202f234 5"]),
        ("mixed", ["1,2,3 4,5,6", "1 234;5", "[1 2; 3 4]"]),
        ("left out", [repr(np.zeros(2000)), "1, 2, \u2026, 9"]),
        ("missing", ["1,,3", ",1,2", "1\t\t3", "1,2,3\n4,5,", "\t0\t1\n0\t5\t6", "[1, 2"]),
        ("bracket", ["1 2]", "[1, 2)", "[1, [2, 3]]", "exp(1) 2", "(1.5) 2", "[1] 1 2 3"]),
        ("line 2: 'a' is not a number", ["1 2\na b"]),
        ("not a number", ["[1, null]", "1\u20133", "10\u00b2", "50% 20%", "[1.0 -- 3.0]"]),
        ("range", ["1e999 1"]),
        ("empty", ["[]", "[[1], []]"]),
    ],
)
def test_nothing_is_guessed(message, texts):
    for text in texts:
        with pytest.raises(ValueError, match=message):
            read(text)


@pytest.mark.parametrize(("text", "comma"), [("1.234 2,5", "decimal"), ("1,2,3", "decimal"), ("1,5 2", "thousands")])
def test_commas_that_are_not_as_stated(text, comma):
    with pytest.raises(ValueError, match="line 1"):
        read(text, comma)
