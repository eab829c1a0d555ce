"""Where hosts are: here, or on a Dask cluster."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence

from normbench.checking import Syllabus
from normbench.host import Host, Job, Survey, Task
from normbench.records import Checks
from normbench.timing.measurement import Measurement


class Venue(ABC):
    surveys: list[Survey]

    @abstractmethod
    def check(
        self, syllabus: Syllabus, advance: Callable[[str], None]
    ) -> tuple[Checks, dict[str, bytes], dict[str, str]]:
        """`Host.check`, on one host."""

    @abstractmethod
    def measure(self, tasks: Sequence[Task]) -> Iterator[Measurement]:
        """`Host.measure` for each task, as each is done."""

    @abstractmethod
    def close(self) -> None: ...


class Local(Venue):
    def __init__(self, job: Job) -> None:
        self.host = Host(job)
        self.surveys = [self.host.surveyed()]

    def check(
        self, syllabus: Syllabus, advance: Callable[[str], None]
    ) -> tuple[Checks, dict[str, bytes], dict[str, str]]:
        return self.host.check(syllabus, advance)

    def measure(self, tasks: Sequence[Task]) -> Iterator[Measurement]:
        return map(self.host.measure, tasks)

    def close(self) -> None:
        self.host.close()
