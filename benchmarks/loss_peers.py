"""The losses as each library's users would write them. The entries are called as those of peers.py are."""

import functools

from tests.reference import as_tensor


def _learning(torch, loss, *inputs):
    inputs = [each.requires_grad_() for each in inputs]
    return lambda: torch.autograd.grad(loss(*inputs), inputs)


def _learning_temperature(torch, loss_of, x, other):
    if isinstance(loss_of, functools.partial):  # ours takes it as an argument
        return _learning(torch, lambda x, t: loss_of(x, other, temperature=t), x, torch.tensor(0.7))
    return _learning(torch, lambda x, t: loss_of(x / t, other), x, torch.tensor(0.7))


def _compiled(torch, loss_of, x, other):
    torch.compiler.reset()
    return _learning(torch, functools.partial(torch.compile(lambda x, other: loss_of(x, other)), other=other), x)


WAYS = {  # other ways to a gradient, by a case's note
    "torch.compile": _compiled,
    "torch.func.grad": lambda torch, loss_of, *inputs: functools.partial(torch.func.grad(loss_of), *inputs),
    "vmap of grad": lambda torch, loss_of, *inputs: functools.partial(torch.vmap(torch.func.grad(loss_of)), *inputs),
    "learned temperature": _learning_temperature,
    "learned target": _learning,
}


def _torch_job(loss_of, case, x, options):
    """`loss_of(logits, other)`, with the gradient if the case asks for it."""
    import torch

    x, other = as_tensor(x), as_tensor(options["other"])
    if not case.backward:
        return functools.partial(loss_of, x, other)
    if case.note in WAYS:
        return WAYS[case.note](torch, loss_of, x, other)
    x.requires_grad_()

    def step():
        loss = loss_of(x, other)
        return loss.detach(), torch.autograd.grad(loss, x)

    return step


def _settings(options):
    return {name: value for name, value in options.items() if name != "other"}


def softmaxx(case, x, options):
    import softmaxx

    if case.function == "fit_temperature":
        return functools.partial(softmaxx.fit_temperature, x, options["other"])
    function = getattr(softmaxx, case.function + "_and_grad" * case.backward)
    arguments = (x,) if case.function == "entropy_from_logits" else (x, options["other"])
    return functools.partial(function, *arguments, **_settings(options))


def softmaxx_on_tensors(case, x, options):
    import softmaxx

    if case.function == "entropy_from_logits":
        return _torch_job(lambda x, _: softmaxx.entropy_from_logits(x).sum(), case, x, options)
    return _torch_job(functools.partial(getattr(softmaxx, case.function), **_settings(options)), case, x, options)


def _torch_loss(case, options):
    from torch.nn import functional

    def cross_entropy(x, target):
        return functional.cross_entropy(x, target, label_smoothing=smoothing)

    def distillation_loss(student, teacher):
        logs = functional.log_softmax(student / temperature, -1), functional.log_softmax(teacher / temperature, -1)
        return functional.kl_div(*logs, reduction="batchmean", log_target=True) * temperature**2

    def entropy_from_logits(x, _):
        logs = functional.log_softmax(x, -1)
        return -(logs.exp() * logs).sum()

    smoothing, temperature = options.get("label_smoothing", 0.0), options.get("temperature", 1.0)
    return {each.__name__: each for each in (cross_entropy, distillation_loss, entropy_from_logits)}[case.function]


def pytorch(case, x, options):
    return _torch_job(_torch_loss(case, options), case, x, options)


def pytorch_compiled(case, x, options):
    import torch

    torch.compiler.reset()
    return _torch_job(torch.compile(_torch_loss(case, options), dynamic=False), case, x, options)


def jax(case, x, options):
    import jax
    import jax.numpy as jnp

    axis, smoothing = options.get("axis", -1), options.get("label_smoothing", 0.0)

    def loss(x, target):
        x = x.astype(jnp.promote_types(x.dtype, jnp.float32))
        if target.ndim == x.ndim:
            return -(target * jax.nn.log_softmax(x, axis)).sum(axis).mean()
        aimed = jnp.take_along_axis(x, jnp.expand_dims(target, axis), axis).squeeze(axis)
        aimed = (1 - smoothing) * aimed + smoothing * x.mean(axis) if smoothing else aimed
        return (jax.nn.logsumexp(x, axis) - aimed).mean()

    jitted, inputs = jax.jit(jax.value_and_grad(loss) if case.backward else loss), jax.device_put((x, options["other"]))
    return lambda: jax.block_until_ready(jitted(*inputs)) if case.backward else jitted(*inputs).block_until_ready()


def scikit_learn(case, x, options):
    from sklearn.calibration import _TemperatureScaling  # what CalibratedClassifierCV(method="temperature") fits

    return lambda: _TemperatureScaling().fit(x, options["other"])


PEERS = {
    "softmaxx": softmaxx,
    "softmaxx, tensors": softmaxx_on_tensors,
    "PyTorch": pytorch,
    "PyTorch, compiled": pytorch_compiled,
    "JAX": jax,
    "scikit-learn": scikit_learn,
}
