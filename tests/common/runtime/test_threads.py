import multiprocessing
import os
import threading

import pytest

from fedtier.common.runtime.hardware import CPU
from fedtier.common.runtime.threads import each, one_core, one_thread_per_operation


@pytest.fixture(autouse=True)
def no_gpu(monkeypatch):
    monkeypatch.setattr("fedtier.common.runtime.threads.processor", lambda: CPU)


def threads_used():
    return set(each(lambda _: threading.current_thread(), range(8)))


def test_work_keeps_to_the_calling_thread_inside_one_core():
    with one_thread_per_operation(), one_core():
        assert threads_used() == {threading.current_thread()}


def test_every_core_works_at_once_and_the_caller_is_one_of_them():
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    meeting = threading.Barrier(cores, timeout=30)

    def meet(number):
        meeting.wait()
        return number, threading.current_thread()

    with one_thread_per_operation():
        numbers, threads = zip(*each(meet, range(3 * cores)), strict=True)
    assert numbers == tuple(range(3 * cores))
    assert len(set(threads)) == cores and threading.current_thread() in threads


@pytest.mark.parametrize("failing", range(4))
def test_a_failure_on_any_thread_reaches_the_caller(failing):
    with one_thread_per_operation(), pytest.raises(ZeroDivisionError):
        each(lambda number: 1 / (number - failing), range(4))


def test_work_within_work_stays_on_its_thread():
    with one_thread_per_operation():
        assert each(lambda _: threads_used() == {threading.current_thread()}, range(4)) == [True] * 4


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_process_does_not_wait_for_its_parents_threads():
    with one_thread_per_operation():
        threads_used()
        child = multiprocessing.get_context("fork").Process(target=threads_used)
        child.start()
    child.join(30)
    status = child.exitcode
    child.kill()
    assert status == 0
