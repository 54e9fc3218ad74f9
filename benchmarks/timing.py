"""Times each library in its own process, in alternating rounds."""

import contextlib
import multiprocessing
import os
import signal
import statistics
import time
import timeit
import warnings
from typing import NamedTuple

import numpy as np

from benchmarks import peers
from tests import reference

ROUNDS = 7
SECONDS_PER_ROUND = 0.02
CHECKED_ROWS = 256


class Measurement(NamedTuple):
    seconds: float
    ulp: float | None


def _loss_error(case, x, options, loss):
    if case.function != "cross_entropy":
        return None
    settings = {"axis": options.get("axis", -1), "label_smoothing": options.get("label_smoothing", 0.0)}
    parts = np.array_split(np.arange(len(x)), -(-x.size // 10_000_000))  # bounds the reference's memory
    losses = [reference.cross_entropy(x[part], options["other"][part], **settings).ravel() for part in parts]
    return reference.ulp_error(np.float32(float(loss)), np.concatenate(losses).mean())


def _seconds(job, calls):
    if not hasattr(job, "before"):
        return timeit.timeit(job, number=calls) / calls / getattr(job, "steps", 1)
    return statistics.fmean(timeit.repeat(job, job.before, number=1, repeat=min(calls, 20)))


def _error(case, x, options, result):
    """The worst error in ULP, over the first rows of a large batch."""
    if (
        case.backward
        or case.family in ("attention", "serving", "relatives")
        or options.keys() & {"grad_output", "factors"}
    ):
        return None  # gradients cancel, so they have no bound in ULP
    definition = next((row[2] for row in reference.CURVES if row[:2] == (case.function, {})), None)
    if case.family and (options or not definition or case.family != "activations"):
        return None
    if "other" in options:
        return _loss_error(case, x, options, result)
    result = np.asarray(result.double() if hasattr(result, "double") else result).astype(x.dtype)
    if definition:
        return reference.ulp_error(result.ravel()[: 10**6], definition(reference.widen(x.ravel()[: 10**6])))
    if "segment_ids" in options:
        return reference.ulp_error(result, reference.by_segment(case.function, x, options["segment_ids"]))
    if x.ndim == 2 and case.axis == -1 and not options:
        x, result = x[:CHECKED_ROWS], result[:CHECKED_ROWS]
    x = np.where(options.get("where", True), x + options.get("bias", x.dtype.type(0)), x.dtype.type(-np.inf))
    exact = getattr(reference, case.function)(x, case.axis, options.get("temperature", 1.0))
    scale = np.maximum(abs(exact), abs(reference.widen(x).max(case.axis))) if case.function == "logsumexp" else None
    return reference.ulp_error(result, exact, scale)


def _serve(name, environment, connection):
    os.environ.update(environment)
    warnings.simplefilter("ignore")
    while case := connection.recv():
        x, options = case.inputs()
        job = peers.job(name, case, x, options)
        connection.send(job is not None)
        if job is None:
            continue
        job()
        calls = max(1, int(SECONDS_PER_ROUND / min(timeit.repeat(job, number=1, repeat=2))))
        connection.send(None)
        while connection.recv():
            _seconds(job, -(-calls // 4))  # wakes its threads and warms the caches
            connection.send(_seconds(job, calls))
        connection.send(None if name in ("floor", "usual") else _error(case, x, options, job()))


class Contestant:
    """A library's process. It is frozen between turns, so that its spinning threads slow no one else."""

    def __init__(self, name, environment):
        context = multiprocessing.get_context("spawn")
        self.connection, far_end = context.Pipe()
        self.process = context.Process(target=_serve, args=(name, dict(environment), far_end), daemon=True)
        self.process.start()
        far_end.close()

    @contextlib.contextmanager
    def turn(self):
        os.kill(self.process.pid, signal.SIGCONT)
        yield self.connection
        os.kill(self.process.pid, signal.SIGSTOP)
        time.sleep(0.001)

    def ask(self, question):
        with self.turn() as connection:
            connection.send(question)
            return connection.recv()

    def enter(self, case):
        with self.turn() as connection:
            connection.send(case)
            return connection.recv() and connection.recv() is None

    def close(self):
        self.process.kill()
        self.process.join()


def measure(suite, progress):
    """For each case, each library's median time and worst error."""
    with contextlib.ExitStack() as stack:
        names = (*suite.ours, *suite.peers, "floor")
        everyone = {
            name: stack.enter_context(contextlib.closing(Contestant(name, suite.environment))) for name in names
        }
        results = {}
        for case in suite.cases:
            progress.set_postfix_str(f"{case.function} {case.dtype} {case.label}")
            entered = {name: contestant for name, contestant in everyone.items() if contestant.enter(case)}
            rounds = [{name: contestant.ask(True) for name, contestant in entered.items()} for _ in range(ROUNDS)]
            results[case] = {
                name: Measurement(statistics.median(each[name] for each in rounds), contestant.ask(False))
                for name, contestant in entered.items()
            }
            progress.update()
        return results
