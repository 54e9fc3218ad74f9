"""Plot each activation with its derivative. The argument is the picture's path."""

import sys

import numpy as np
from matplotlib.figure import Figure

from softmaxx import activations as act

x = np.linspace(-4, 4, 801)
column, ones, weight, center = x[:, None], np.ones((len(x), 1)), [[0.5]], [[0.0]]
slopes = np.array([-0.5, 0.0, 2.0])
pieces = column * slopes + [-0.5, 0.0, -3.0]
names = "step", "relu", "abs", "sigmoid", "log_sigmoid", "tanh", "hard_tanh", "softplus"
names += "gelu", "silu", "mish", "elu", "selu", "softsign", "hard_sigmoid", "hard_silu"
curves = {
    "linear, weight 0.5": (act.linear(column, weight), act.linear_grad(column, ones, weight).hidden),
    **{name: (getattr(act, name)(x), getattr(act, f"{name}_grad")(x)) for name in names},
    "leaky_relu, slope 0.1": (act.leaky_relu(x, 0.1), act.leaky_relu_grad(x, 1.0, 0.1)),
    "maxout of three lines": (act.maxout(pieces, 3), act.maxout_grad(pieces, 1.0, 3) @ slopes),
    "rbf, centre 0": (act.rbf(column, center), act.rbf_grad(column, ones, center)[0]),
    "stochastic_binary\n(mean of 30 draws)": (
        act.stochastic_binary(np.tile(x, (30, 1)), 0).mean(0),
        act.stochastic_binary_grad(x),
    ),
}

figure = Figure(figsize=(14, 7), layout="constrained")
for axes, (title, (value, derivative)) in zip(figure.subplots(3, 7).flat, curves.items(), strict=True):
    axes.plot(x, value, label="value")
    axes.plot(x, derivative, "--", label="derivative")
    axes.set_title(title)
    axes.grid(alpha=0.3)
figure.axes[0].legend()
figure.savefig(sys.argv[1] if len(sys.argv) > 1 else "activations.png", dpi=80)
