"""A first call may meet other threads, a fork or a signal at any point."""

import os
import signal

import pytest

from kernel_support import python

pytestmark = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")


@pytest.fixture(scope="module", autouse=True)
def _warm_cache():
    assert python("print(right())") == "True"


def test_plans_made_at_the_same_moment_outlive_each_other():
    code = """
        normops.layer_norm(x.astype("f8"))  # From now on, plans are kept.
        together = threading.Barrier(4)
        def meet(frame, event, _):
            if event == "call" and frame.f_code.co_name == "_neutral":
                together.wait(60)
        inputs = [x[: 2 + i] for i in range(4)]
        threading.setprofile(meet)
        for thread in [start(normops.layer_norm, a) for a in inputs]:
            thread.join()
        litter = [numpy.full(256, 7, "f4") for _ in range(2000)]
        print([round(float(normops.layer_norm(a)[0, 0]), 2) for a in inputs])
    """
    assert python(code) == "[-1.73, -1.73, -1.73, -1.73]"


def test_a_launcher_owns_what_its_job_points_to():
    code = """
        import gc, weakref
        from normops import dispatch
        from normops.kernels.numba import launcher
        make, made = launcher._neutral, []
        def watched(dtype):
            made.append(weakref.ref(neutral := make(dtype)))
            return neutral
        launcher._neutral = watched
        print(right() and right(), made[-1]() is None)
        dispatch.plans._plans.clear()
        gc.collect()
        print(made[-1]() is None)
    """
    assert python(code) == "True False\nTrue"


def test_racing_threads_get_one_backend():
    code = """
        together, got = threading.Barrier(2), []
        class Slow(normops.Backend):
            plan = None
            def __init__(self):
                together.wait(60)
        normops.register("slow", Slow)
        for thread in [start(lambda: got.append(normops.registry.get("slow"))) for _ in "ab"]:
            thread.join()
        print(got[0] is got[1])
    """
    assert python(code) == "True"


def test_a_call_while_another_thread_imports_torch():
    assert python("sys.modules['torch'] = type(sys)('torch'); print(right())") == "True"


@pytest.mark.parametrize(
    ("module", "work"),
    [
        ("normops.kernels.numba", "right"),
        ("llvmlite.binding", "right"),
        ("numpy.ma", "lambda: right(x.astype('f4').view(numpy.recarray))"),
        ("ml_dtypes", "lambda: normops.arrays.DTYPES['bfloat16'].itemsize == 2"),
        ("importlib.metadata", "normops.registry.names"),
    ],
)
def test_a_fork_during_an_import(module, work):
    code = f"""
        work, inside = {work}, threading.Event()
        on_import({module!r}, lambda: (inside.set(), time.sleep(0.3)))
        start(work)
        print(inside.wait(60), in_child(work))
    """
    assert python(code) == "True True"


def test_a_fork_waits_for_every_import_of_a_first_call():
    pytest.importorskip("torch")
    code = """
        import torch
        from normops.runtime import forks
        def hook(event, arguments):
            if event == "import" and not forks._busy:
                print(arguments[0])
        sys.addaudithook(hook)
        normops.layer_norm(x * 1e-44, [1] * 1000, eps=1e30, backend="numpy")
        normops.layer_norm(x * 1e-44, eps=1e30)
        print(right(torch.from_numpy(x)))
    """
    assert python(code) == "True"


def test_a_fork_during_our_compile(tmp_path):
    code = """
        inside = threading.Event()
        on_import("normops.runtime.compiled.compiler", inside.set)
        start(right)
        print(inside.wait(60), in_child())
    """
    assert python(code, NORMOPS_CACHE_DIR=tmp_path) == "True True"


COMPILES = """
        def compiles():
            from normops.runtime import loader
            module = "normops.kernels.numba.source.gather"
            return loader.load(module, 4, lambda *_: True)["gather"] != 0
"""


@pytest.mark.parametrize("module", ["numba.core.types", "numba.cpython.listobj"])
def test_a_fork_while_the_program_uses_numba_itself(module, tmp_path):
    code = f"""{COMPILES}
        def own_use():
            import numba
            numba.njit(lambda a: a + 1)(1)
        inside = threading.Event()
        on_import({module!r}, lambda: (inside.set(), time.sleep(0.3)))
        start(own_use)
        print(inside.wait(60), in_child(compiles))
    """
    assert python(code, NORMOPS_CACHE_DIR=tmp_path) == "True True"


def test_a_fork_by_the_holder_of_numbas_lock_does_not_wait_for_its_waiters(tmp_path):
    code = f"""{COMPILES}
        from numba.core import event
        from numba.core.compiler_lock import global_compiler_lock
        normops.runtime.forks.MAX_WAIT_SECONDS = 1000
        waiting = threading.Event()
        class Listener(event.Listener):
            on_start = on_end = lambda self, _: waiting.set()
        with global_compiler_lock:
            event.register("numba:compiler_lock", Listener())
            thread = start(compiles)
            print(waiting.wait(60), in_child(compiles))
        thread.join()
    """
    assert python(code, NORMOPS_CACHE_DIR=tmp_path) == "True True"


def test_a_fork_goes_ahead_if_llvms_lock_is_never_released():
    code = """
        from llvmlite.binding import ffi
        normops.runtime.forks.MAX_WAIT_SECONDS = 0.1
        inside = threading.Event()
        def hold():
            with ffi.lib._lock:
                inside.set()
                threading.Event().wait()
        start(hold)
        print(inside.wait(60), in_child(), flush=True)
        os._exit(0)
    """
    assert python(code) == "True True"


def test_forks_while_calls_are_running():
    code = """
        normops.set_num_threads(3)
        def keep_calling():
            while not done:
                normops.layer_norm(x)
        done = not right()
        threads = [start(keep_calling) for _ in "ab"]
        print([in_child() for _ in range(5)])
        done = True
        [thread.join() for thread in threads]
    """
    assert python(code) == str([True] * 5)


@pytest.mark.parametrize(
    "module", ["llvmlite.binding.targets", "numba.core.types", "numba.cpython.listobj"]
)
def test_ctrl_c_in_a_first_call_leaves_it_usable(module, tmp_path):
    code = f"""{COMPILES}
        on_import({module!r}, lambda: signal.raise_signal(signal.SIGINT))
        signal.signal(signal.SIGINT, signal.default_int_handler)
        try:
            normops.runtime.import_module("normops.kernels.numba.calls")
            compiles()
        except KeyboardInterrupt:
            print("interrupted")
        print(compiles(), signal.getsignal(signal.SIGINT) is signal.default_int_handler)
    """
    assert python(code, NORMOPS_CACHE_DIR=tmp_path) == "interrupted\nTrue True"


def test_a_signal_handler_that_forks_in_a_first_call():
    code = """
        signal.signal(signal.SIGUSR1, lambda *_: print(in_child()))
        on_import("llvmlite.binding", lambda: signal.raise_signal(signal.SIGUSR1))
        print(right())
    """
    assert python(code) == "True\nTrue"


def test_a_child_of_another_thread_hears_signals():
    code = """
        heard = []
        signal.signal(signal.SIGUSR1, lambda number, _: heard.append(number))
        def hears():
            signal.raise_signal(signal.SIGUSR1)
            return heard
        with normops.runtime.postpone_signals():
            start(lambda: print(in_child(hears))).join()
            print(hears())
        print(heard)
    """
    assert python(code) == f"True\n[]\n[{signal.SIGUSR1:d}]"


@pytest.mark.parametrize("outcome", ["return -1", "real(*arguments); raise KeyboardInterrupt"])
def test_no_mailbox_gets_two_helpers_and_none_needs_one(outcome):
    code = f"""
        from normops.runtime import team
        find, mailboxes = team.python_function, []
        def faulty(name, *signature):
            real = find(name, *signature)
            def start_thread(*arguments):
                mailboxes.append(arguments[1])
                if len(mailboxes) == 2:
                    {outcome}
                return real(*arguments)
            return start_thread if name == "PyThread_start_new_thread" else real
        team.python_function = faulty
        normops.set_num_threads(4)
        try:
            right()
        except KeyboardInterrupt:
            pass
        print(right(), len(mailboxes), len(set(mailboxes)))
    """
    assert python(code) == "True 3 3"
