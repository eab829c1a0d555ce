"""Spreads a run over the machines of a Dask cluster. It connects out, and opens no port."""

from __future__ import annotations

import contextlib
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from operator import attrgetter
from typing import Any

from normbench import machine
from normbench.checking.checker import CheckPlan
from normbench.errors import UsageError
from normbench.hosts.host import Host, Inventory, Setup, Task
from normbench.records.results import Checks
from normbench.timing.measurement import Measurement
from normbench.workers.backend_file import sources, split

_POLL_SECONDS = 0.1
_MOST_LOSSES = 3


@dataclass(frozen=True)
class _Seat:
    """The Dask worker that acts for a machine, and a future that keeps its Host alive."""

    address: str
    host: Any


class Cluster:
    """Like one `Host`, but for all the machines of a cluster."""

    def __init__(self, setup: Setup, address: str) -> None:
        try:
            import distributed
        except ImportError:
            raise UsageError("--cluster needs Dask: pip install 'normbench[cluster]'") from None
        if not address.strip():  # Dask would start a cluster of its own, with open ports.
            raise UsageError("--cluster needs a scheduler's address, such as tcp://127.0.0.1:8786")
        self.inventories: list[Inventory] = []
        self._setup, self._seats = replace(setup, files=_files_to_send(setup)), dict[str, _Seat]()
        try:
            self._client: Any = distributed.Client(address, set_as_default=False)
        except (OSError, ValueError, TypeError, RuntimeError) as error:
            raise UsageError(f"cannot connect to a Dask scheduler at {address}: {error}") from None
        try:
            self._names = self._wait_for(lambda name: True)
            names = sorted(set(self._names.values()))
            for name in names:
                self._seat(name)
            for name in names:
                (own,) = self._spread(attrgetter("inventories"), [()], lambda item: {name})  # noqa: B023
                self.inventories += own
        except BaseException:
            self.close()
            raise

    def _wait_for(self, wanted: Callable[[str], bool]) -> dict[str, str]:
        """Each Dask worker's machine, once a wanted machine has a worker."""
        deadline = time.monotonic() + self._setup.settings.timeout
        while time.monotonic() < deadline:
            replies = self._client.run(machine.host_name, on_error="return")
            for reply in replies.values():
                if isinstance(reply, ImportError):
                    raise UsageError(f"a Dask worker lacks normbench: {reply}")
            names = {address: name for address, name in replies.items() if isinstance(name, str)}
            if any(map(wanted, names.values())):
                return names
            time.sleep(5 * _POLL_SECONDS)
        raise UsageError(
            "no Dask worker is left on a machine that the run began on; start one, then --resume"
            if self.inventories
            else "the cluster has no worker; start one"
        )

    def _submit(self, address: str, function: Callable[..., Any], *arguments: Any) -> Any:
        return self._client.submit(function, *arguments, workers=[address], pure=False)

    def _seat(self, name: str) -> _Seat:
        if name not in self._seats:
            address = next(address for address, found in self._names.items() if found == name)
            setup = self._client.scatter([self._setup], workers=[address], direct=False, hash=False)
            self._seats[name] = _Seat(address, self._submit(address, Host, *setup))
        return self._seats[name]

    def _spread(self, *work: Any) -> Iterator[Any]:
        try:
            yield from self._deal(*work)
        except OSError as error:
            raise UsageError(f"lost the Dask scheduler ({error}); --resume does the rest") from None

    def _deal(
        self,
        method: Callable[..., Any],
        items: Sequence[tuple[Any, ...]],
        hosts_for: Callable[[tuple[Any, ...]], set[str]],
    ) -> Iterator[Any]:
        """Call `method` of a Host on each item, one at a time on each machine."""
        waiting, losses = deque(range(len(items))), Counter[int]()
        busy: dict[str, tuple[int, Any]] = {}
        while waiting or busy:
            for name in set(self._names.values()) - set(busy):
                index = next((i for i in waiting if name in hosts_for(items[i])), None)
                if index is not None:
                    waiting.remove(index)
                    seat = self._seat(name)
                    busy[name] = index, self._submit(seat.address, method, seat.host, *items[index])
            if not busy:
                self._names = self._wait_for(hosts_for(items[waiting[0]]).__contains__)
                continue
            time.sleep(_POLL_SECONDS)
            alive = set(self._client.nthreads())
            for name, (index, future) in list(busy.items()):
                gone = self._seats[name].address not in alive
                if future.status == "finished" and not gone:
                    with contextlib.suppress(TimeoutError):  # Its worker may be dying right now.
                        yield future.result(timeout=10)
                        del busy[name]
                elif gone:
                    del busy[name], self._seats[name]
                    waiting.appendleft(index)
                    losses[index] += 1
                    if losses[index] == _MOST_LOSSES:
                        raise UsageError(f"{_MOST_LOSSES} Dask workers were lost on one case")
                elif future.status == "error":
                    raise UsageError(f"on {name}: {future.exception()!r}")
            if alive != set(self._names):
                self._seats = {
                    n: seat for n, seat in self._seats.items() if n in busy or seat.address in alive
                }
                self._names = self._wait_for(lambda name: True)

    def _having(self, devices: set[str]) -> set[str]:
        """The machines that have these devices; if none has, any can report that."""
        able = {
            inventory.name for inventory in self.inventories if all(map(inventory.has, devices))
        }
        return able or {inventory.name for inventory in self.inventories}

    def check(
        self, plan: CheckPlan, advance: Callable[[str], None]
    ) -> tuple[Checks, dict[str, bytes]]:
        hosts = self._having({subject[0] for subject in plan.subjects})
        (found,) = self._spread(Host.check, [(plan,)], lambda item: hosts)
        return found  # type: ignore[no-any-return]

    def measure(self, tasks: Sequence[Task]) -> Iterator[Measurement]:
        items = [(task,) for task in tasks]
        return self._spread(
            Host.measure_one, items, lambda item: self._having({item[0].workload.device})
        )

    def close(self) -> None:
        self._seats.clear()
        self._client.close()


def _files_to_send(setup: Setup) -> dict[str, dict[str, bytes]]:
    earlier = [old.spec for old in setup.earlier.values()]
    specs = *setup.settings.backends, *setup.settings.baseline, *earlier
    return {spec: sources(p[0]) for spec in specs if (p := split(spec)) and p[0].is_file()}
