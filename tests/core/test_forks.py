"""A child can use fusedmm, whatever another thread was doing when it was forked."""

import threading

import pytest
from support import linux_only, printed_by

from fusedmm._core.caching import cached_property

IN_A_CHILD = """
import io, os, queue, signal, sys, threading, time, numpy as np, scipy.sparse as sp, fusedmm as fm
A = sp.csr_array(sum(np.eye(600, k=k) for k in range(-20, 21)))

def product():
    assert (fm.plan(A) @ np.ones(600) == A.sum(axis=1)).all()

def status_in_a_child(work):
    if child := os.fork():
        return os.waitpid(child, 0)[1]
    signal.alarm(30)  # ends a child that hangs
    work()
    os._exit(0)
"""

AT_EACH_FEATURE = """
product()  # which loads the kernels
pauses, statuses = queue.Queue(), set()

def pause(frame, event, argument):
    if event == "call" and frame.f_globals["__name__"] == "fusedmm._planning.features":
        pauses.put(resume := threading.Event())
        resume.wait()

def first_product():
    sys.setprofile(pause)
    product()
    pauses.put(None)

threading.Thread(target=first_product, daemon=True).start()
while not any(statuses) and (resume := pauses.get()):
    statuses.add(status_in_a_child(product))
    resume.set()
print(statuses)
"""

AT_THE_FIRST_IMPORT = """
is_importing, is_forking = threading.Event(), threading.Event()
os.register_at_fork(before=is_forking.set)

class SlowFinder:
    def find_spec(self, name, path, target=None):
        if not is_importing.is_set():
            is_importing.set()
            is_forking.wait()
            time.sleep(0.1)  # so that a fork that does not wait goes first

import tempfile
find_folder = tempfile._get_default_tempdir  # which runs under a lock
tempfile._get_default_tempdir = lambda: (time.sleep(0.3), find_folder())[1]

sys.meta_path.insert(0, SlowFinder())
threading.Thread(target=work).start()
assert is_importing.wait(60)
print(status_in_a_child(work))
"""


@linux_only
def test_a_fork_while_another_thread_is_in_a_plans_first_product():
    assert printed_by(IN_A_CHILD + AT_EACH_FEATURE) == "{0}"


@linux_only
@pytest.mark.parametrize(
    "call",
    [
        "product()",
        "fm.spgemm(A, A, progress=True)",
        "fm.read_graph(io.StringIO('a b'))",
        "fm.layout(A[:9, :9], epochs=1)",
    ],
)
def test_a_fork_while_another_thread_loads_a_module_on_first_use(call):
    assert printed_by(f"{IN_A_CHILD}\ndef work(): {call}\n{AT_THE_FIRST_IMPORT}") == "0"


def test_threads_compute_a_cached_property_at_once_and_get_one_value():
    both_inside, values = threading.Barrier(2, timeout=60), []

    class Lazy:
        @cached_property
        def value(self):
            both_inside.wait()
            return object()

    lazy = Lazy()
    other = threading.Thread(target=lambda: values.append(lazy.value))
    other.start()
    own = lazy.value
    other.join()
    assert values == [own] == [lazy.value]
