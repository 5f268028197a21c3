import platform
import subprocess
import sys

import pytest

STEPS = """
import resource, threading
from fedtier.common.runtime.heap import keeping_freed_memory

def steps():
    for _ in range(3):
        before = resource.getrusage(resource.RUSAGE_THREAD).ru_minflt
        [b"x" * size for size in [20 << 20] * 5]
    print(resource.getrusage(resource.RUSAGE_THREAD).ru_minflt - before)

with keeping_freed_memory():
    (thread := threading.Thread(target=steps)).start()
    thread.join()
    kept = int(open("/proc/self/statm").read().split()[1])
print((kept - int(open("/proc/self/statm").read().split()[1])) * resource.getpagesize())
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="other C libraries are left alone")
def test_a_thread_fetches_no_new_pages_for_its_next_step_and_gives_them_back_at_the_end():
    faults, returned = map(int, subprocess.check_output([sys.executable, "-c", STEPS]).split())
    assert faults < 20 and returned > 50 << 20
