"""Worker processes that die, fail or are interrupted, under each way of starting them."""

import multiprocessing
import threading
import time
from contextlib import closing
from pathlib import Path

import pytest
import torch

from common.cli import BadInput
from common.workers import in_workers
from data import clips


@pytest.fixture(
    params=[
        pytest.param(method, marks=[] if method == "fork" else pytest.mark.slow)
        for method in multiprocessing.get_all_start_methods()
    ]
)
def start_method(request):
    before = multiprocessing.get_start_method()
    multiprocessing.set_start_method(request.param, force=True)
    yield
    multiprocessing.set_start_method(before, force=True)


def test_results_come_in_order(start_method):
    with closing(in_workers(bytes, range(9), count=2)) as results:
        assert [len(result) for result in results] == list(range(9))


def test_a_death_in_the_middle_of_a_message_is_one_line(start_method):
    with closing(in_workers(bytes, [1, 10**7, 10**7], count=1)) as results:
        next(results)
        time.sleep(0.5)  # the worker fills the pipe, and waits with the rest
        [worker] = multiprocessing.active_children()
        worker.kill()
        with pytest.raises(BadInput, match=r"a worker died \(exit code -9\)"):
            next(results)


def test_a_death_while_we_wait_is_one_line():
    with closing(in_workers(time.sleep, [99], count=1)) as results:
        threading.Timer(0.5, lambda: multiprocessing.active_children()[0].kill()).start()
        with pytest.raises(BadInput, match="a worker died"):
            next(results)


def test_a_death_does_not_interrupt_other_work():
    with closing(in_workers(bytes, range(99), count=1)) as results:
        next(results)
        [worker] = multiprocessing.active_children()
        worker.kill()
        time.sleep(0.3)  # torch's own handler would raise in here
        with pytest.raises(BadInput, match="a worker died"):
            list(results)


def test_a_workers_own_error_is_not_taken_for_its_death():
    workers = in_workers(Path.read_bytes, [Path("missing")], count=1)
    with closing(workers), pytest.raises(FileNotFoundError, match="missing"):
        next(workers)


def test_ctrl_c_while_they_start_leaves_none_behind():
    def keys():
        raise KeyboardInterrupt
        yield

    try:
        next(in_workers(bytes, keys(), count=2))
    except KeyboardInterrupt:  # look now, before torch's own clean-up can run
        left = multiprocessing.active_children()
    assert left == []


def test_a_full_dev_shm_is_one_line(monkeypatch):
    def full(tensor):
        raise RuntimeError("unable to allocate shared memory: No space left on device")

    monkeypatch.setattr(torch.Tensor, "share_memory_", full)
    monkeypatch.setattr(clips, "get_worker_info", lambda: True)
    toy = clips.Toy(clips.Shape(group=2, frames=4, resolution=10, fps=1), limit=None)
    with pytest.raises(BadInput, match="enlarge /dev/shm"):
        clips.micro_batch(toy, ((0, 0, 0), slice(0, 2)))
