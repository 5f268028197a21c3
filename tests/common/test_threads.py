import multiprocessing
import threading

import pytest

from fedtier.common.hardware import CPU
from fedtier.common.threads import each, one_core, one_thread_per_operation


@pytest.fixture(autouse=True)
def no_gpu(monkeypatch):
    monkeypatch.setattr("fedtier.common.threads.processor", lambda: CPU)


def threads_used():
    return set(each(lambda _: threading.current_thread(), range(8)))


def test_work_keeps_to_the_calling_thread_only_inside_one_core():
    with one_thread_per_operation():
        with one_core():
            assert threads_used() == {threading.current_thread()}
        assert threading.current_thread() not in threads_used()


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
