import importlib.util
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from reference import logits

import softmaxx as smx
from softmaxx.cpu.runtime import threads

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs fork and CPU affinity")


@pytest.mark.parametrize(
    ("count", "error"), [(0, ValueError), (10**6, ValueError), (2.0, TypeError), (True, TypeError)]
)
def test_a_bad_count_changes_nothing(count, error):
    before = smx.get_num_threads()
    with pytest.raises(error, match="n is"):
        smx.set_num_threads(count)
    assert smx.get_num_threads() == before


@linux_only
@pytest.mark.parametrize(
    ("setup", "variable"), [("", "1,4"), ("os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])", "junk")]
)
def test_the_default_count(run_python, setup, variable):
    assert (
        run_python(f"import os\n{setup}\nimport softmaxx\nprint(softmaxx.get_num_threads())", OMP_NUM_THREADS=variable)
        == "1"
    )


@pytest.mark.parametrize(
    ("files", "quota"),
    [
        ({"cpu.max": "150000 100000"}, 1.5),
        ({"cpu.max": "max 100000"}, np.inf),
        ({"jobs/cpu.max": "300000 100000", "jobs/ours/cpu.max": "max 100000"}, 3),
        ({"cpu/cpu.cfs_quota_us": "50000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 0.5),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, np.inf),
    ],
)
def test_container_quotas(tmp_path, files, quota):
    tree = {f"sys/fs/cgroup/{name}": text for name, text in files.items()} | {"proc/self/cgroup": "0::/jobs/ours\n"}
    for name, text in tree.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert threads.cpu_quota(tmp_path) == quota


def test_calls_from_many_python_threads(restore_threads):
    smx.set_num_threads(3)
    inputs = [logits(shape, seed=seed) for seed, shape in enumerate([(64, 1000), (200_000,), (9000, 10), (5,)] * 2)]
    expected = [smx.softmax(x) for x in inputs]

    def check(index):
        for _ in range(100):
            assert_array_equal(smx.softmax(inputs[index]), expected[index])

    with ThreadPoolExecutor(len(inputs)) as pool:
        list(pool.map(check, range(len(inputs))))


@linux_only
def test_idle_workers_sleep(run_python):
    states = run_python("""
        import os, pathlib, time, numpy as np, softmaxx as smx
        smx.logsumexp(np.zeros((2, 1000), np.float32), 1)
        others = set(os.listdir("/proc/self/task"))
        smx.set_num_threads(3)
        smx.logsumexp(np.zeros((300, 1000), np.float32), 1)
        time.sleep(1)
        for worker in set(os.listdir("/proc/self/task")) - others:
            print(pathlib.Path(f"/proc/self/task/{worker}/stat").read_text().split()[2])
    """)
    assert states.split() == ["S", "S"]


@linux_only
def test_interrupts_do_not_harm_the_pool(run_python):
    output = run_python("""
        import os, signal, numpy as np, softmaxx as smx
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        smx.set_num_threads(4)
        x = np.ones((300, 1000), np.float32)
        expected = smx.softmax(x)
        for delay in range(1, 300, 3):
            if not os.fork():  # stops the workers, so the next call starts them
                os._exit(0)
            os.wait()
            try:
                signal.setitimer(signal.ITIMER_REAL, delay * 1e-6)
                while True:
                    smx.softmax(x)
            except KeyboardInterrupt:
                assert (smx.softmax(x) == expected).all()
        print("done")
    """)
    assert output == "done"


def test_the_callers_subnormals_survive():
    smx.softmax(logits(10))
    assert np.float32(1e-30) * np.float32(1e-10) > 0


@linux_only
@pytest.mark.parametrize("method", ["fork", "spawn"])
@pytest.mark.parametrize("parent_runs", ["", "ours();", "theirs();", "ours(); theirs();", "theirs(); ours();"])
def test_child_processes(run_python, method, parent_runs):
    if "theirs" in parent_runs:
        pytest.importorskip("torch")
    output = run_python(f"""
        import multiprocessing, numpy as np

        def ours():
            import softmaxx as smx
            smx.set_num_threads(2)
            return round(float(smx.softmax(np.ones((300, 1000), np.float32)).sum()))

        def theirs():
            import torch
            torch.softmax(torch.ones(300, 1000), -1)

        if __name__ == "__main__":
            {parent_runs}
            multiprocessing.set_start_method("{method}")
            with multiprocessing.Pool(1) as pool:
                print(pool.apply(ours), ours())
    """)
    assert output == "300 300"


@linux_only
def test_forks_while_another_thread_compiles_and_computes(run_python, tmp_path):
    output = run_python(
        """
        import os, threading, time, numpy as np, softmaxx as smx
        smx.set_num_threads(2)
        x, done = np.ones((300, 1000), np.float32), threading.Event()

        def busy():
            while not done.is_set():
                smx.softmax(x)

        thread = threading.Thread(target=busy)
        thread.start()
        for _ in range(20):
            time.sleep(0.02)
            if not (child := os.fork()):
                os._exit(0 if smx.is_distribution(smx.softmax(x)) else 1)
            print(os.waitpid(child, 0)[1], flush=True)
        done.set()
        """,
        SOFTMAXX_CACHE_DIR=str(tmp_path / "cache"),
    )
    assert output.split() == ["0"] * 20


def test_the_users_torch_and_environment_are_untouched(run_python, tmp_path):
    pytest.importorskip("torch")
    output = run_python(
        """
        import os, numpy as np, torch
        torch.set_num_threads(1)
        environment = dict(os.environ)
        import softmaxx as smx
        smx.softmax(np.ones((300, 1000), np.float32))
        print(torch.get_num_threads(), environment == os.environ)
        """,
        SOFTMAXX_CACHE_DIR=str(tmp_path / "cache"),
    )
    assert output == "1 True"


@pytest.mark.skipif(not importlib.util.find_spec("numba"), reason="needs Numba")
def test_numba_can_use_the_same_llvm(run_python, tmp_path):
    output = run_python(
        """
        import numba, numpy as np, softmaxx as smx
        smx.softmax([0.0])
        print(numba.njit(lambda x: np.exp(x).sum())(np.zeros(3)), smx.logsumexp([0.0]))
        """,
        SOFTMAXX_CACHE_DIR=str(tmp_path / "cache"),
    )
    assert output == "3.0 0.0"
