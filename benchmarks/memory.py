"""The peak memory that a call takes beyond its inputs. Linux only."""

import concurrent.futures
import multiprocessing
import re
from pathlib import Path

from benchmarks import peers, report
from benchmarks.cases import ATTENTION_MEMORY_CASES, LINEAR_CASES, MEMORY_CASES

LIBRARIES = ("softmaxx", "softmaxx, tensors", "PyTorch")


def megabytes(field):
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024 / 1e6


def _extra_peak(name, case):
    small = case._replace(shape=(1024 if case.family else 16, case.shape[1]))
    if case.family == "attention":
        small = case._replace(shape=(*case.shape[:3], 300, 300, case.shape[5]))
    peers.job(name, small, *small.inputs())()  # starts threads and loads code, with no result large enough to keep
    job = peers.job(name, case, *case.inputs())
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = megabytes("VmRSS")
    job()
    return megabytes("VmHWM") - before


def _in_new_process(name, case):
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_extra_peak, name, case).result()


def table(cases=MEMORY_CASES, libraries=LIBRARIES):
    rows = []
    for case in cases:
        _in_new_process("softmaxx", case)  # fills the kernel cache, so that the compiler's memory does not count
        label = case.label if case.family else f"{case.function}, {case.label}"
        rows.append([label, *(f"{_in_new_process(name, case):.0f}" for name in libraries)])
    return report.markdown(["case", *libraries], rows)


def linear_table():
    return table(LINEAR_CASES[:2], (*LIBRARIES, "PyTorch, chunked"))


def attention_table():
    rows = []
    for case in ATTENTION_MEMORY_CASES:
        _in_new_process(LIBRARIES[1], case)
        query, options = case.inputs()
        results = query.nbytes + case.backward * (query.nbytes + 2 * options["key"].nbytes)
        peaks = (f"{_in_new_process(name, case):.0f}" for name in LIBRARIES[1:])
        rows.append([case.label, f"{results / 1e6:.0f}", *peaks])
    return report.markdown(["case", "the results", *LIBRARIES[1:]], rows)
