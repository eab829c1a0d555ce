"""The GPU timing logic, on a stand-in device with NumPy's memory and lists for graphs."""

import numpy as np
import pytest

import normops
from normbench.cases.corpus import Case
from normbench.cases.workloads import Workload
from normbench.checking.trial import judge_outcomes
from normbench.workers import devices
from normbench.workers.copy_limit import CopyLimit
from normbench.workers.messages import Outcome
from normbench.workers.timer import Method, Timer
from normops.arrays import frameworks

CACHE = 40_000


class StandIn(devices.Gpu):
    """Each launch takes 100 us, and work on a side stream ends only when it is waited for."""

    def __init__(self):
        self.clock, self.capturing, self.pending = 0.0, None, []

    def launch(self, work, side=False):
        if side:
            self.pending.append(work)
        elif self.capturing is not None:
            self.capturing.append(work)
        else:
            self.clock += 0.1
            work()

    def wait(self):
        while self.pending:
            self.launch(self.pending.pop())

    def event(self):
        device = self

        class Event:
            def record(self):
                self.time = device.clock

            def synchronize(self):
                pass

        return Event()

    def milliseconds(self, start, end):
        return end.time - start.time

    def capture(self, run):
        self.capturing = graph = []
        returned = run()
        self.capturing = None
        return lambda: [self.launch(work) for work in graph], returned

    def peak_bytes(self, run):
        return None

    def record(self):
        return {}


def timed(monkeypatch, mode, side):
    device, addresses = StandIn(), []
    monkeypatch.setattr(devices, "get", lambda *names: device)

    def kernel(x, gamma, beta, eps):
        y = np.empty_like(x)

        def work():
            addresses.append(x.ctypes.data)
            normops.layer_norm(x, gamma, beta, eps, out=y, backend="numpy")

        device.launch(work, side)
        return y

    workload = Workload(
        1, "cuda", mode, "layer_norm", "forward", "contiguous", "normal", "float32", (8, 256), 1e-5
    )
    calls = workload.calls(0, None)
    watch = Timer(
        normops.backend()(kernel), frameworks.get("numpy"), calls, Method("cuda", mode, 0, CACHE)
    )
    watch.first()
    seconds = [watch.round().seconds for _ in range(3)]
    outcomes = {when: Outcome(results) for when, results in watch.close().suspects.items()}
    trials = judge_outcomes(Case("timed", "", tuple(calls)), outcomes)[0]
    return seconds, addresses, {trial.status for trial in trials.values()}


@pytest.mark.parametrize(("mode", "side"), [("events", False), ("events", True), ("graph", False)])
def test_all_work_is_timed_on_inputs_that_rotate_past_the_cache(monkeypatch, mode, side):
    seconds, addresses, statuses = timed(monkeypatch, mode, side)
    assert seconds == pytest.approx([1e-4] * 3)
    assert len(set(addresses)) * (8 + 2) * 256 * 4 >= 2.9 * CACHE
    assert statuses <= {"ok"}


def test_work_that_a_graph_misses_is_wrong(monkeypatch):
    assert timed(monkeypatch, "graph", side=True)[2] == {"wrong"}


@pytest.mark.parametrize(("milliseconds", "sign"), [((1, 2), 1), ((2, 1), -1)])
def test_the_limit_is_the_faster_way_to_copy_into_one_target(monkeypatch, milliseconds, sign):
    """The kernel negates, which shows which way was chosen."""
    device, costs = StandIn(), iter(milliseconds)

    def capture(run):
        cost = next(costs)
        return lambda: setattr(device, "clock", device.clock + cost), run()

    monkeypatch.setattr(device, "capture", capture)
    monkeypatch.setattr(devices, "get", lambda *names: device)
    limit, (x, other), targets = (
        CopyLimit(),
        np.float32([[[1] * 8], [[2] * 8]]),
        np.zeros((2, 1, 8), "f4"),
    )
    first = targets[0]
    copies = [
        limit.on_a_gpu(frameworks.get("numpy"), *pair) for pair in [(x, first), (other, targets[1])]
    ]
    copies[1]()
    assert (first[0, 1], targets[1].any()) == (2 * sign, False)
