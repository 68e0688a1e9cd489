"""The runtime without Spark: tasks in the calling thread, and in child processes."""

import os
import shutil
import signal
import subprocess
import sys
import textwrap
import threading
import time
import warnings

import numpy as np
import psutil
import pytest

import sparktrain as st
from sparktrain.kernels import library
from sparktrain.runtime.local.runtime import LocalRuntime
from sparktrain.runtime.ranks import RankJob


def on_ranks(work, workers=2, runtime=None, **options):
    runtime = runtime or LocalRuntime()
    job = RankJob(
        runtime=runtime, workers=workers, description="a test", work=work, linked=True, **options
    )
    return job.run()


@pytest.fixture(autouse=True)
def leaves_no_child():
    before = set(psutil.Process().children())
    yield
    assert set(psutil.Process().children()) <= before


def test_one_task_runs_in_the_calling_thread_and_no_watchdog_ends_it():
    def work(task, group):
        time.sleep(0.1)
        return threading.current_thread(), library.active()

    runtime = LocalRuntime(
        {"spark.sparktrain.timeout": "10ms", "spark.sparktrain.kernels": "false"}
    )
    kernels = library.active()
    assert on_ranks(work, 1, runtime, must_advance=True) == [(threading.current_thread(), None)]
    assert library.active() is kernels
    with pytest.raises(ZeroDivisionError):
        runtime.map([()], lambda task: 1 / 0, "dividing")


def test_a_second_thread_trains_in_a_process_of_its_own():
    def in_a_thread(task, group):
        thread = threading.Thread(target=lambda: pids.extend(on_ranks(lambda *_: os.getpid(), 1)))
        thread.start()
        thread.join(60)

    pids = []
    on_ranks(in_a_thread, 1)
    assert len(set(pids) - {os.getpid()}) == 1


def test_ranks_may_outnumber_the_cores_and_hash_alike_and_their_warnings_come_once(monkeypatch):
    def work(task, group):
        warnings.warn("from a rank", stacklevel=1)
        return group.rank, group.all_reduce(np.ones(1)).item(), hash("word")

    monkeypatch.delenv("PYTHONHASHSEED", raising=False)
    with pytest.warns(UserWarning, match="from a rank") as seen:
        results = on_ranks(work, 3)
    assert results == [(rank, 3, results[0][2]) for rank in range(3)]
    assert len(seen) == 1


@pytest.mark.parametrize(
    ("end", "how"),
    [
        (lambda: os.kill(os.getpid(), signal.SIGKILL), "by signal 9"),
        (lambda: os._exit(0), "code 0"),
    ],
)
def test_a_child_that_ends_with_no_report_is_a_lost_worker(end, how):
    with pytest.raises(st.ClusterError, match=f"Lost a worker: the process of rank 1 .* {how}"):
        on_ranks(lambda task, group: group.rank and end())


def test_a_child_refuses_a_breakpoint_with_the_way_out(monkeypatch):
    monkeypatch.delenv("PYTHONBREAKPOINT", raising=False)
    with pytest.raises(st.ConfigurationError, match=r"breakpoint\(\) can't stop .*workers=1"):
        on_ranks(lambda task, group: breakpoint())


def test_a_later_fit_removes_only_the_rows_of_a_process_that_was_killed(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    with LocalRuntime().scratch_folder() as live:
        (live / "rows").touch()
        killed = shutil.copytree(live, f"{live}2")  # like it, but nobody holds its lock
        with LocalRuntime().scratch_folder():
            assert (live / "rows").exists()
            assert not os.path.exists(killed)
    assert not list(tmp_path.iterdir())


def test_the_first_cause_is_raised_and_not_its_effect_on_a_peer():
    def work(task, group):
        if group.rank == 1:
            raise KeyError("missing")
        group.barrier()

    with pytest.raises(st.WorkerError, match=r"^KeyError: 'missing'\n  on rank 1") as caught:
        on_ranks(work)
    assert f"in work, {__file__} line" in str(caught.value)


def test_a_rank_that_is_stuck_is_named(monkeypatch):
    def work(task, group):
        while group.rank == 0:
            task.tick()
            time.sleep(0.05)
        time.sleep(3600)

    monkeypatch.setenv("SPARKTRAIN_SETTINGS", "timeout=2s")
    with pytest.raises(st.WorkerError, match=r"^Rank 1 .* was silent for 2 s, in work"):
        on_ranks(work, must_advance=True)


def test_a_misspelt_setting_is_refused(monkeypatch):
    monkeypatch.setenv("SPARKTRAIN_SETTINGS", "memory=2g timout=2s")
    with pytest.raises(st.ConfigurationError, match=r"Did you mean spark\.sparktrain\.timeout"):
        LocalRuntime()


SCRIPT = """
import os, sys, time
from sparktrain.runtime.local.runtime import LocalRuntime
from sparktrain.runtime.ranks import RankJob

class Sleeper:
    def __call__(self, task, group):
        os.write(1, f"{os.getpid()} {'pyspark' in sys.modules}\\n".encode())
        time.sleep(100)

RankJob(runtime=LocalRuntime(), workers=2, description="", work=Sleeper(), linked=True).run()
"""


@pytest.mark.slow
@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
def test_no_child_outlives_a_script_that_has_no_main_guard(tmp_path, ending):
    (script := tmp_path / "script.py").write_text(SCRIPT)
    with subprocess.Popen(
        [sys.executable, script],
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as parent:
        lines = [parent.stdout.readline().split() for _ in range(2)]
        parent.send_signal(ending)
        assert parent.communicate(timeout=30)[0] == b""  # the children hold the pipe too
    assert [has_pyspark for _, has_pyspark in lines] == [b"False"] * 2


FIT = """
import numpy as np, pyarrow as pa
import sparktrain as st
from sparktrain import nn, optim

def fit(network, workers):
    x = np.random.default_rng(0).normal(size=(40, 2))
    rows = pa.table({"features": list(x), "label": x.sum(axis=1)})
    ring = st.RingAllReduce(workers=workers)
    trainer = st.Trainer(
        network, loss=nn.MSELoss(), optimizer=optim.SGD(0.1), strategy=ring, dtype="float64"
    )
    return trainer.fit(rows, batch_size=20, verbose=False)
"""


def run_script(folder, code, typed=""):
    (script := folder / "script.py").write_text(FIT + textwrap.dedent(code))
    done = subprocess.run(
        [sys.executable, script], input=typed, capture_output=True, text=True, timeout=150
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_a_breakpoint_in_a_layer_stops_there(tmp_path):
    code = """
        class Stops(nn.Module):
            def forward(self, x):
                if self.training:
                    breakpoint()
                return x

            def backward(self, grad):
                return grad

        fit(nn.Sequential(nn.Linear(2, 1), Stops()), 1)
    """
    assert run_script(tmp_path, code, "p x.shape\nc\n" * 2).count("(20, 1)") == 2


@pytest.mark.slow
def test_a_module_that_fits_as_it_is_imported_starts_no_endless_processes(tmp_path):
    code = """
        import os

        class Own(nn.Linear):
            pass

        os.environ["DEPTH"] = os.environ.get("DEPTH", "") + "."
        assert len(os.environ["DEPTH"]) < 3
        fit(Own(2, 1), 2)
    """
    (tmp_path / "fits_at_once.py").write_text(FIT + textwrap.dedent(code))
    code = """
        try:
            import fits_at_once
        except st.ConfigurationError as error:
            print(error)
    """
    assert "move a fit at the top level" in run_script(tmp_path, code)


@pytest.mark.slow
def test_a_scripts_torch_module_trains_on_children_after_torch_was_used(tmp_path):
    pytest.importorskip("torch")
    code = """
        import torch

        class Doubled(torch.nn.Linear):
            def forward(self, x):
                return 2 * super().forward(x)

        network = Doubled(2, 1)
        torch.set_num_threads(3)
        (torch.ones(500, 500, requires_grad=True) @ torch.ones(500, 500)).sum().backward()
        before = torch.get_rng_state(), torch.get_num_threads()
        one, two = (fit(network, workers).weights for workers in (1, 2))
        assert torch.equal(before[0], torch.get_rng_state())
        assert before[1] == torch.get_num_threads()
        print(max(abs(one[name] - two[name]).max() for name in one))
    """
    assert float(run_script(tmp_path, code)) < 1e-10


@pytest.mark.skipif(not hasattr(os, "sched_getaffinity"), reason="needs Linux")
def test_a_lone_task_gets_every_core(monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS")
    (cpus,) = LocalRuntime().map([()], lambda task: task.resources.cpus, "counting cores")
    assert cpus == len(os.sched_getaffinity(0))
