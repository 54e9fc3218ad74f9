"""What is timed: suites of cases, and their inputs."""

import functools
from pathlib import Path
from typing import NamedTuple

import ml_dtypes  # noqa: F401 (gives NumPy the name "bfloat16")
import numpy as np

from benchmarks import attention, serving_peers, sweep
from tests.reference import log_softmax, logits, softmax


class Case(NamedTuple):
    function: str
    shape: tuple
    axis: int = -1
    data: str = ""  # a key of DATA
    option: str = ""  # a key of OPTIONS
    dtype: str = "float32"
    backward: bool = False
    note: str = ""
    family: str = ""  # a key of peers.FAMILIES

    @property
    def label(self):
        axis = f"axis {self.axis}" if self.axis != -1 else ""
        notes = [self.option * (self.option not in ("labels", "teacher")), self.note, "with backward" * self.backward]
        name = self.function * (self.family in ("activations", "relatives", "vocabulary", "kinds", "sweep"))
        return ", ".join(filter(None, [name, " x ".join(map(str, self.shape)), axis, self.data, *notes]))

    def inputs(self):
        if self.family == "attention":
            return attention.inputs(self)
        x = DATA[self.data](self.shape, np.dtype(self.dtype))
        return x, OPTIONS[self.option](x)


@functools.cache
def _model_logits_file():
    import platformdirs

    path = platformdirs.user_cache_path("softmaxx-benchmarks", ensure_exists=True) / "distilgpt2.npy"
    if not path.exists():
        from examples.next_token import model_logits

        np.save(path, model_logits((Path(__file__).parents[1] / "LICENSE").read_text() * 2)[0][:256])
    return path


def _left_padded(shape, dtype):
    x = logits(shape, dtype)
    x[np.arange(shape[1]) < np.random.default_rng(1).integers(1, shape[1] // 2, (shape[0], 1))] = -np.inf
    return x


DATA = {
    "": logits,
    "GPT-2 logits": lambda shape, dtype: np.load(_model_logits_file())[-shape[0] :].astype(dtype),
    "real": lambda shape, dtype: np.resize(np.load(_model_logits_file())[64:], shape).astype(dtype),
    "vectors": lambda shape, dtype: logits(shape, dtype, spread=0.02),
    "flat": lambda shape, dtype: logits(shape, dtype, spread=0.1),
    "all ties": lambda shape, dtype: np.zeros(shape, dtype),
    "halving": lambda shape, dtype: np.resize(-(0.5 ** np.arange(120)), shape).astype(dtype),
    "Fortran order": lambda shape, dtype: np.asfortranarray(logits(shape, dtype)),
    "sliced": lambda shape, dtype: logits((shape[0], shape[1] + 24), dtype)[:, 3:-21],
    "every other column": lambda shape, dtype: logits((shape[0], 2 * shape[1]), dtype)[:, ::2],
    "probabilities": lambda shape, dtype: softmax(logits(shape)).astype(dtype),
    "log-probabilities": lambda shape, dtype: log_softmax(logits(shape)).astype(dtype),
    "left-padded": _left_padded,
    "rising": lambda shape, dtype: np.sort(logits(shape, dtype, spread=30)),
    "widely spread": lambda shape, dtype: logits(shape, dtype, spread=50),
}


def _groups(x, mean_size, ordered):
    ids = np.random.default_rng(1).integers(len(x) // mean_size, size=len(x))
    return {"segment_ids": np.sort(ids) if ordered else ids}


def _labels(x, axis=-1):
    """Drawn from the softmax of twice the logits, as a model that is right more often than it thinks would get."""
    rng = np.random.default_rng(2)
    if x.size > 20_000_000:
        return rng.integers(x.shape[axis], size=len(x))
    return (2 * x.astype(np.float32) + rng.gumbel(size=x.shape)).argmax(axis)


def _rows(x, count):
    return logits((count, x.shape[1]), x.dtype, spread=1, seed=1)


OPTIONS = {
    **{f"{count} pieces": lambda x, count=count: {"pieces": count} for count in (2, 5)},
    **{
        f"{count} rows": lambda x, count=count: {"hidden": _rows(x, count), "target": np.arange(count)}
        for count in (333, 1024)
    },
    "300 units": lambda x: {"weight": _rows(x, 300), "bias": logits(300, x.dtype)},
    "100 centres": lambda x: {"centers": _rows(x, 100), "gamma": 0.1 / x.shape[1]},
    "beta 0.3": lambda x: {"beta": 0.3},
    "penalties": serving_peers.penalties,
    "penalties, bias and bitmask": functools.partial(serving_peers.penalties, has_masks=True),
    "no filter": serving_peers.draft,
    "top-k and top-p": functools.partial(serving_peers.draft, **serving_peers.PLAIN),
    "min-p": lambda x: {"min_p": 0.1},
    **{f"best {count}": lambda x, count=count: {"top_k": count} for count in (2, 5, 8)},
    "tanh": lambda x: {"approximate": "tanh"},
    "last axis": lambda x: {"axis": -1},
    "top-p": lambda x: {"top_p": 0.9},
    "top-k with top-p": lambda x: {"top_k": 50, "top_p": 0.9},
    "target": lambda x: {"target": np.arange(len(x))},
    "top 5": lambda x: {"target": np.arange(len(x)), "top_k": 5},
    "labels": lambda x: {"other": _labels(x)},
    "classes on axis 1": lambda x: {"other": _labels(x, 1), "axis": 1},
    "smoothing": lambda x: {"other": _labels(x), "label_smoothing": 0.1},
    "probabilities": lambda x: {"other": softmax(logits(x.shape, seed=1)).astype(x.dtype)},
    "teacher": lambda x: {"other": logits(x.shape, x.dtype, seed=1), "temperature": 2.0},
    "after a matmul": lambda x: {
        "factors": (logits((*x.shape[:-1], 64), spread=0.6), logits((64, x.shape[-1]), spread=0.6))
    },
    "": lambda x: {},
    "approx": lambda x: {"approx": True},
    "out": lambda x: {"out": np.empty_like(x)},
    "backward": lambda x: {"grad_output": logits(x.shape, x.dtype, seed=1)},
    "temperature": lambda x: {"temperature": 0.7},
    "causal mask": lambda x: {"where": np.tri(*x.shape[-2:], dtype=bool)},
    "padding mask": lambda x: {"where": np.arange(x.shape[-1]) < x.shape[-1] - 7 * np.arange(len(x))[:, None, None]},
    "bias": lambda x: {"bias": logits(x.shape[1:], x.dtype, seed=1)},
    "HMM step": lambda x: {"bias": logits(len(x), x.dtype, seed=1)[:, None]},
    **{
        f"{'sorted' if ordered else 'shuffled'} groups of {size}": functools.partial(
            _groups, mean_size=size, ordered=ordered
        )
        for size in (5, 30, 1000)
        for ordered in (True, False)
    },
}

LAYOUTS = [
    ((10,),),
    ((1000,),),
    ((1, 128256),),
    ((100000, 10),),
    ((256, 1000),),
    ((12, 128, 128),),
    ((12, 512, 512),),
    ((64, 50257),),
    ((1024, 50257),),
    ((16000000,),),
    ((8, 21, 128, 128), 1),
    ((4096, 1024), 0),
    ((1, 50257), -1, "GPT-2 logits"),
    ((256, 50257), -1, "GPT-2 logits"),
    ((500000, 2),),
    ((333333, 3),),
    ((125000, 8),),
    ((47619, 21),),
    ((30303, 33),),
    ((5003, 77),),
    ((197, 1531),),
    ((1000, 1000), -1, "Fortran order"),
    ((1000, 1000), -1, "sliced"),
    ((1000, 1000), -1, "every other column"),
]
FEWER_LAYOUTS = [LAYOUTS[i] for i in (1, 2, 3, 4, 5, 6, 7, 10, 11, 15, 18, 20)]
ODD_SHAPES = [(7, 13), (300, 777), (37, 30011), (60001, 12)]
ATTENTION = [(12, 128, 128), (12, 512, 512)]


class Suite(NamedTuple):
    cases: list
    environment: tuple = ()
    peers: tuple = ("SciPy", "PyTorch", "JAX", "ONNX Runtime")
    ours: tuple = ("softmaxx",)


def _cases(function, layouts, dtype="float32"):
    return [Case(function, *layout, dtype=dtype) for layout in layouts]


LOSS_SHAPES = [(32, 10), (100, 1000), (10000, 10), (256, 1000), (4096, 100), (4096, 1000), (64, 50257), (2048, 128256)]
TENSOR_SHAPES = [(10,), (32, 10), (1000,), (100, 1000), (1, 128256), (12, 128, 128), (10000, 10), (64, 50257)]
BOTH_INTERFACES, TENSORS = ("softmaxx", "softmaxx, tensors"), ("softmaxx, tensors",)
MEMORY_CASES = [
    Case("cross_entropy", (2048, 128256), option="labels"),
    Case("cross_entropy", (2048, 128256), option="labels", backward=True),
    Case("distillation_loss", (512, 50257), option="teacher", backward=True),
]


def _cross_entropy_suite(backward):
    case = functools.partial(Case, "cross_entropy", backward=backward)
    cases = [
        *(case(shape, option="labels") for shape in LOSS_SHAPES),
        case((256, 50257), data="GPT-2 logits", option="labels"),
        case((333, 30011), option="labels", dtype="bfloat16", note="bfloat16"),
        case((8, 21, 128, 128), option="classes on axis 1"),
        *(case(shape, option=name) for name in ("smoothing", "probabilities") for shape in ((777, 1000), (37, 30011))),
    ]
    return Suite(cases, peers=("PyTorch", "PyTorch, compiled", "JAX"), ours=BOTH_INTERFACES)


DECODING_SHAPES = [(1, 1000), (64, 1000), (1, 50257), (16, 50257), (1, 128256), (5, 151936), (1, 256000), (64, 256000)]


def _decoding_suite(function, option, peer, shapes=DECODING_SHAPES):
    cases = [
        Case(function, shape, data=data, option=option, family="decoding")
        for data in ("real", "flat")
        for shape in shapes
    ]
    return Suite(cases, peers=(peer,), ours=BOTH_INTERFACES)


def _activation_suite(cases):
    cases = [case._replace(family="activations") for case in cases]
    return Suite(cases, peers=("PyTorch", "NumPy", "SciPy"), ours=BOTH_INTERFACES)


ACTIVATION_SHAPES = [(10000,), (333, 301), (1001, 1999), (4001, 4999)]
CURVES = ["sigmoid", "tanh", "log_sigmoid", "softplus", "stochastic_binary"]
LINEAR_CASES = [
    Case("linear_cross_entropy", shape, data="vectors", option=rows, backward=backward, family="vocabulary")
    for shape, rows, backward in [
        ((50257, 768), "1024 rows", True),
        ((50257, 768), "1024 rows", False),
        ((30011, 96), "333 rows", True),
        ((1000, 64), "333 rows", True),
    ]
]

THREE = ("softmax", "log_softmax", "logsumexp")
kind = functools.partial(Case, family="kinds")

SWEPT = [  # shape, data, dtype
    ((101, 103), "", "float32"),
    ((90001, 7), "", "float32"),
    ((23, 40009), "", "float32"),
    ((701, 911), "Fortran order", "float64"),
    ((1201, 523), "sliced", "bfloat16"),
]


def _sweep(backward):
    names = [name for name, entry in sweep.ENTRIES.items() if (entry.learned if backward else "learned" not in name)]
    return [
        Case(name, shape, data=data, dtype=dtype, backward=backward, note=dtype, family="sweep")
        for name in names
        for shape, data, dtype in SWEPT
    ]


def _attention_suite(*groups):
    """Each group is the fields that its cases share, and their shapes and options."""
    cases = [
        Case("attention", shape[:6], option=", ".join(shape[6:]), family="attention", **fields)
        for fields, shapes in groups
        for shape in shapes
    ]
    return Suite(cases, peers=("PyTorch", "JAX", "ONNX Runtime"), ours=BOTH_INTERFACES)


ENCODERS = [
    (32, 12, 12, 64, 64, 64),
    (8, 12, 12, 128, 128, 64),
    (4, 12, 12, 197, 197, 64),
    (4, 12, 12, 512, 512, 32),
    (1, 6, 6, 1500, 1500, 64),
    (1, 2, 2, 8192, 8192, 64),
    (2, 16, 16, 333, 77, 80),
]
MASKED = [
    (8, 12, 12, 131, 131, 64, "causal"),
    (1, 12, 12, 1024, 1024, 64, "causal"),
    (1, 8, 2, 2048, 2048, 128, "causal"),
    (1, 14, 2, 48, 3001, 64, "causal"),
    (8, 12, 12, 450, 450, 32, "padded"),
    (4, 12, 12, 700, 700, 64, "causal", "padded"),
    (1, 4, 1, 4099, 4099, 128, "causal", "window"),
    (4, 8, 8, 512, 512, 64, "bias"),
]
DECODING = [
    (1, 12, 12, 1, 128, 64),
    (1, 12, 12, 1, 1000, 64),
    (16, 12, 12, 1, 1000, 64),
    (1, 32, 8, 1, 4096, 128),
    (1, 14, 2, 1, 8191, 64),
    (4, 32, 8, 1, 8192, 128),
]
TRAINING = [
    (8, 12, 12, 128, 128, 64),
    (1, 12, 12, 1024, 1024, 64, "causal"),
    (1, 8, 2, 2048, 2048, 128, "causal"),
    (4, 12, 12, 450, 450, 32, "padded", "dropout"),
    (2, 12, 12, 901, 901, 64, "causal", "dropout"),
]
BFLOAT16 = {"dtype": "bfloat16", "note": "bfloat16"}
ATTENTION_MEMORY_CASES = _attention_suite(
    ({}, [(1, 4, 4, 16384, 16384, 64, "causal")]),
    ({"backward": True}, [(1, 4, 4, 4096, 4096, 64, "causal", "dropout")]),
    (BFLOAT16 | {"backward": True}, [(1, 4, 4, 16384, 16384, 64, "causal")]),
).cases
serving, relative = functools.partial(Case, family="serving"), functools.partial(Case, family="relatives")
RECTIFIERS = ["gelu", "silu", "mish", "elu", "selu", "leaky_relu", "softsign", "hard_sigmoid", "hard_silu"]


def _relatives_suite(backward):
    """Each function at one size in the cache and one beyond the second level."""
    kinds = [(name, "") for name in (*RECTIFIERS, "swiglu", "geglu", "binary_cross_entropy")] + [("gelu", "tanh")]
    kinds += [] if backward else [("gumbel_softmax", "")]
    cases = [
        relative(name, shape, option=option, backward=backward)
        for name, option in kinds
        for shape in ((333, 301), (1001, 1999))
    ]
    cases += [
        relative(name, (777, 1001), dtype="bfloat16", note="bfloat16", backward=backward) for name in ("gelu", "swiglu")
    ]
    return Suite(cases, peers=("PyTorch", "PyTorch, compiled", "JAX"), ours=BOTH_INTERFACES)


SUITES = {
    "serving": Suite(
        [
            serving("sample", shape, data="real", option=option)
            for option in ("penalties", "penalties, bias and bitmask")
            for shape in ((1, 50257), (32, 50257), (1, 151936), (32, 151936))
        ],
        peers=("llama.cpp",),
        ours=BOTH_INTERFACES,
    ),
    "min-p": Suite(
        [
            serving(function, shape, data=data, option="min-p", note=function)
            for function in ("filter_logits", "sample")
            for shape, data in (
                ((1, 50257), "real"),
                ((23, 40009), ""),
                ((90001, 7), ""),
                ((701, 911), "Fortran order"),
            )
        ],
        peers=("PyTorch",),
        ours=BOTH_INTERFACES,
    ),
    "verify_draft": Suite(
        [
            serving("verify_draft", shape, data="real", option=option)
            for option in ("no filter", "top-k and top-p")
            for shape in ((1, 5, 50257), (16, 5, 50257), (4, 5, 151936))
        ],
        peers=("PyTorch",),
        ours=BOTH_INTERFACES,
    ),
    "routing": Suite(
        [
            serving("token_stats", shape, option=f"best {count}", backward=True)
            for shape, count in (((4096, 64), 8), ((4099, 8), 2), ((2050, 256), 8), ((256, 50257), 5))
        ],
        peers=("PyTorch",),
        ours=TENSORS,
    ),
    "rectifiers": _relatives_suite(backward=False),
    "rectifiers-backward": _relatives_suite(backward=True),
    "entmax": Suite(
        [
            relative(name, shape, backward=backward)
            for name in ("sparsemax", "entmax15")
            for shape, backward in (
                ((10007, 10), False),
                ((1536, 128), False),
                ((33, 30011), False),
                ((1536, 128), True),
            )
        ],
        peers=("entmax",),
        ours=BOTH_INTERFACES,
    ),
    "formulas": Suite(
        [
            relative("logsumexp", (1001, 1999), option="last axis"),
            *(
                relative(name, (1001, 1999))
                for name in ("softmax", "log_softmax", "cross_entropy", "binary_cross_entropy")
            ),
            *(relative(name, (1001, 1999)) for name in ("relu", "sigmoid", "tanh", "softplus", *RECTIFIERS)),
        ],
        peers=("PyTorch",),
        ours=("softmaxx, formula",),
    ),
    "attention": _attention_suite(
        ({}, ENCODERS + MASKED + DECODING),
        (BFLOAT16, [ENCODERS[2], ENCODERS[4], MASKED[2], DECODING[2], DECODING[5]]),
        ({"backward": True}, TRAINING),
        (BFLOAT16 | {"backward": True}, [TRAINING[1], TRAINING[3]]),
    ),
    "sweep": Suite(_sweep(backward=False), peers=("PyTorch", "JAX"), ours=BOTH_INTERFACES),
    "sweep-backward": Suite(_sweep(backward=True), peers=("PyTorch",), ours=TENSORS),
    "sweep-containers": Suite(
        [
            Case(name, shape, dtype="float64", note=note, family="sweep")
            for note in sweep.CONTAINERS
            for name in ("softmax", "logsumexp of all", "log_sigmoid")
            for shape in ((2, 5), (101, 103), (30011, 7))
        ],
        peers=("SciPy",),
    ),
    "labelled": Suite(
        [
            kind(name, shape, note=note)
            for note in ("pandas", "xarray")
            for name in ("softmax", "logsumexp")
            for shape in ((301, 33), (1_000_003, 7), (257, 50021))
        ],
        peers=("bare array",),
    ),
    "jax": Suite(
        [
            *(kind("softmax", shape, note=note) for note in ("eager", "jit") for shape in [*ODD_SHAPES, (301, 33)]),
            *(kind(name, (300, 777), note="jit") for name in ("log_softmax", "logsumexp", "tanh")),
            kind("softmax", (21, 128, 128), 0, note="jit"),
            kind("softmax", (60001, 12), note="jit of vmap"),
            *(
                kind(name, shape, option="labels" * (name == "cross_entropy"), note="jit", backward=True)
                for name in (*THREE, "cross_entropy", "tanh")
                for shape in ODD_SHAPES[1:3]
            ),
        ],
        peers=("JAX",),
    ),
    "dask": Suite(
        [
            kind(name, (4000, 20000), axis, note=note)
            for name in THREE
            for axis, note in ((-1, "Dask, whole rows"), (-1, "Dask, cut rows"), (0, "Dask, cut rows"))
        ],
        peers=("Dask",),
    ),
    "curves": _activation_suite(Case(name, shape) for name in CURVES for shape in ACTIVATION_SHAPES),
    "piecewise": _activation_suite(
        Case(name, shape) for name in ("step", "relu", "abs", "hard_tanh") for shape in ACTIVATION_SHAPES
    ),
    "other-activations": _activation_suite(
        [
            *(
                Case(name, shape, backward=True)
                for name in ("relu", "sigmoid", "tanh")
                for shape in ACTIVATION_SHAPES[:3]
            ),
            *(Case("sigmoid", (777, 1001), dtype=dtype, note=dtype) for dtype in ("float64", "bfloat16")),
            *(Case("tanh", (777, 1001), data=data) for data in ("Fortran order", "every other column")),
            Case("softplus", (777, 1001), option="beta 0.3"),
            *(Case("maxout", (rows, 1000), option=f"{count} pieces") for rows in (10, 777) for count in (2, 5)),
            *(Case("linear", shape, option="300 units") for shape in ((50, 200), (777, 1001))),
            *(Case("rbf", shape, option="100 centres") for shape in ((100, 100), (5001, 3), (777, 784))),
        ]
    ),
    "linear_cross_entropy": Suite(LINEAR_CASES, peers=("PyTorch", "PyTorch, chunked"), ours=BOTH_INTERFACES),
    "skip-gram": Suite(
        [
            Case(name, shape, data="vectors", family="vocabulary")
            for name in ("negative_sampling_loss", "nce_loss", "sampled_softmax_loss", "hierarchical")
            for shape in ((100_000, 100), (1_000_000, 100), (100_000, 300))
        ],
        peers=("PyTorch", "gensim"),
        ours=BOTH_INTERFACES,
    ),
    "top-p": _decoding_suite("sample", "top-p", "transformers"),
    "top-k": _decoding_suite("sample", "top-k with top-p", "PyTorch"),
    "filter_logits": _decoding_suite("filter_logits", "top-p", "transformers", [(1, 32003), (7, 100277)]),
    "token_stats": _decoding_suite("token_stats", "top 5", "PyTorch"),
    "awkward-sampling": Suite(
        [
            Case("sample", (1, length), data=data, option=option, family="decoding")
            for option in ("top-p", "top-k with top-p")
            for data in ("all ties", "rising", "halving")
            for length in (25600, 256000)
        ],
        peers=("usual",),
    ),
    "cross_entropy": _cross_entropy_suite(backward=False),
    "cross_entropy-backward": _cross_entropy_suite(backward=True),
    "other-gradients": Suite(
        [
            case
            for shape in ((333, 3001), (129, 50021))
            for case in (
                *(
                    Case("cross_entropy", shape, option="labels", backward=True, note=note)
                    for note in ("torch.compile", "torch.func.grad", "vmap of grad", "learned temperature")
                ),
                Case("cross_entropy", shape, option="probabilities", backward=True, note="learned target"),
                Case("token_stats", shape, option="target", backward=True, note="token_stats", family="decoding"),
            )
        ],
        peers=("PyTorch",),
        ours=TENSORS,
    ),
    "distillation": Suite(
        [Case("distillation_loss", shape, option="teacher", backward=True) for shape in LOSS_SHAPES],
        peers=("PyTorch",),
        ours=BOTH_INTERFACES,
    ),
    "entropy": Suite(
        [
            Case("entropy_from_logits", shape, option="labels", backward=each)
            for each in (False, True)
            for shape in ODD_SHAPES
        ],
        peers=("PyTorch",),
        ours=BOTH_INTERFACES,
    ),
    "fit_temperature": Suite(
        [Case("fit_temperature", shape, option="labels") for shape in ((500, 10), (50000, 10), (10000, 1000))],
        peers=("scikit-learn",),
    ),
    "tensors": Suite(
        [
            *(Case("softmax", shape) for shape in [*TENSOR_SHAPES, (1024, 50257)]),
            *(Case("softmax", shape, option="after a matmul") for shape in TENSOR_SHAPES[3:]),
        ],
        peers=("PyTorch",),
        ours=TENSORS,
    ),
    "autograd": Suite(
        [
            Case(function, shape, backward=True, note=function)
            for function in ("softmax", "log_softmax", "logsumexp")
            for shape in ODD_SHAPES
        ],
        peers=("PyTorch",),
        ours=TENSORS,
    ),
    "softmax": Suite(_cases("softmax", LAYOUTS)),
    "log_softmax": Suite(_cases("log_softmax", LAYOUTS)),
    "logsumexp": Suite(_cases("logsumexp", FEWER_LAYOUTS)),
    "hmm": Suite(
        [Case("logsumexp", (16, 16), 0, option="HMM step", dtype="float64")], peers=("NumPy", "SciPy", "PyTorch")
    ),
    **{
        f"{function}-{dtype}": Suite(_cases(function, FEWER_LAYOUTS, dtype))
        for dtype in ("float64", "float16", "bfloat16")
        for function in ("softmax", "log_softmax")
    },
    **{
        f"{function}-avx2": Suite(
            _cases(function, FEWER_LAYOUTS), (("SOFTMAXX_ISA", "avx2"), ("ATEN_CPU_CAPABILITY", "avx2")), ("PyTorch",)
        )
        for function in ("softmax", "log_softmax")
    },
    "options": Suite(
        [
            Case("softmax", shape, option=option)
            for option in ("temperature", "causal mask", "padding mask", "bias")
            for shape in ATTENTION
        ]
    ),
    "awkward-rows": Suite(
        [
            Case("softmax", shape, data=data)
            for data in ("left-padded", "rising", "widely spread")
            for shape in ((256, 1000), (64, 50257), (1, 128256))
        ],
        peers=("usual",),
    ),
    "gradients": Suite(
        [
            Case(function, shape, data=data, option="backward")
            for function, data in (("softmax_grad", "probabilities"), ("log_softmax_grad", "log-probabilities"))
            for shape in ODD_SHAPES
        ],
        peers=("PyTorch",),
    ),
    "out": Suite([Case("softmax", shape, option="out") for shape in ODD_SHAPES], peers=("PyTorch",)),
    "segments": Suite(
        [
            *(Case("segment_softmax", (1_000_000,), option=option) for option in OPTIONS if "groups" in option),
            Case("segment_softmax", (10_000,), option="sorted groups of 30"),
            Case("segment_softmax", (200_000, 8), option="sorted groups of 30"),
            Case("segment_softmax", (30_000, 64), option="sorted groups of 30"),
            Case("segment_softmax", (200_000, 8), option="shuffled groups of 5"),
        ],
        peers=("NumPy",),
    ),
    "approx": Suite(
        [
            Case("softmax", shape, option="approx")
            for shape in ((16, 1000), (1, 20000), (64, 1000), (4, 128, 128), (256, 1000), (12, 128, 128))
        ],
        peers=("usual",),
    ),
}
