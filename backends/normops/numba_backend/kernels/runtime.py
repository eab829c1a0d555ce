"""From a Python call to the threads that do the work.

Numba's own threading layers abort on concurrent calls or after a fork, and its calls take
microseconds to unbox. This entry is a built-in function, and its threads hold no Python state.
"""

from __future__ import annotations

import sys
from collections.abc import Callable

from numba.core import types

from normops.numba_backend.job import ARRAY, FEW_ROWS, JOB, LINE, MAILBOX
from normops.numba_backend.kernels.arrays import ask, bytes_of, fingerprint, new_tensor
from normops.numba_backend.kernels.machine import (
    INT,
    OBJECT_BYTES,
    WORD,
    Job,
    c_function,
    call_address,
    copy_bytes,
    exchange,
    fetch_add,
    job_at,
    job_space,
    mailbox_at,
    pause,
    peek,
    poke,
    stack_maker,
)
from normops.numba_backend.kernels.primitives import inline, routine
from normops.threads import MAX_THREADS

_JOB_BYTES, _ARRAY_BYTES, _MAILBOX_BYTES = JOB.itemsize, ARRAY.itemsize, MAILBOX.itemsize

# A mailbox holds one of these, or the address of a job, with _RUNNING added once it is taken.
_IDLE, _RUNNING, _ASLEEP = 0, 1, 2
_SPINS = 8000
_LOW_ADDRESSES = 1 << 40

_cursor_space, _saved_space = stack_maker(MAX_THREADS * LINE), stack_maker(FEW_ROWS * LINE)
_as_integer, _as_address = c_function("PyLong_AsSsize_t"), c_function("PyLong_AsVoidPtr")
_as_float = c_function("PyFloat_AsDouble", types.float64)
_from_integer = c_function("PyLong_FromSsize_t")
_release_gil, _take_gil = c_function("PyEval_SaveThread"), c_function("PyEval_RestoreThread")
_sleep, _wake = c_function("PyThread_acquire_lock"), c_function("PyThread_release_lock")
_LINUX, _MASK_BYTES = sys.platform == "linux", 128
_current_cpu, _mask_space = c_function("sched_getcpu"), stack_maker(_MASK_BYTES)
_get_affinity, _set_affinity = c_function("sched_getaffinity"), c_function("sched_setaffinity")


def exports(variant: None) -> list[Callable[..., object]]:
    return [entry, serve, member, fingerprint, new_tensor]


def entry(template: int, arguments: int, count: int) -> int:
    """The built-in `(threads, parallel, eps, *arrays)`. Returns whether rows were deferred."""
    address = job_space()
    copy_bytes(address, bytes_of(template), _JOB_BYTES)
    job = job_at(address)
    job.threads, job.parallel = _as_integer(peek(arguments)), _as_address(peek(arguments + WORD))
    job.eps = _as_float(peek(arguments + 2 * WORD))
    job.streaming = job.threads <= job.streaming_threads
    for index in range(count - 3):
        argument = arguments + (3 + index) * WORD
        if peek(argument) != job.none:
            data = _data_of(job, argument)
            if data < 0:
                return 0
            poke(address + index * _ARRAY_BYTES, data)
    job.scratch.address = (job.scratch.address + LINE - 1) & -LINE
    thread_state = _release_gil() if job.release else 0
    job.saved = _saved_space()
    _run(address, job.work, job.rows)
    if job.work_strips:
        _run(address, job.work_strips, job.strips)
    if job.finish:
        call_address(job.finish, address)
    if job.release:
        _take_gil(thread_state)
    return _from_integer(job.deferred)  # type: ignore[no-any-return]


@inline
def _data_of(job: Job, argument: int) -> int:
    """The address of an array's first element; or -1, with an exception set."""
    array = peek(argument)
    if peek(array + OBJECT_BYTES - WORD) == job.ndarray:
        return peek(array + OBJECT_BYTES)  # type: ignore[no-any-return]
    return ask(job.data_ptr, argument)


@inline
def _run(address: int, task: int, items: int) -> None:
    job = job_at(address)
    if job.threads == 1 or items == 1:
        call_address(task, address, 0, items, 0)
    else:
        job.task, job.items = task, items
        _in_parallel(address)


@routine
def _in_parallel(address: int) -> None:
    job = job_at(address)
    job.cursors = _cursor_space()
    for share in range(job.threads):
        poke(job.cursors + share * LINE, share * job.items // job.threads)
    if job.parallel:
        call_address(job.parallel, job.member, address, job.threads, 0)
        return
    job.cpu = _current_cpu() & INT if _LINUX else 0
    for number in range(1, job.threads):  # A helper that is busy with another call is left out.
        mailbox = job.team + number * _MAILBOX_BYTES
        if not exchange(mailbox, _IDLE, address) and exchange(mailbox, _ASLEEP, address):
            _wake(mailbox_at(mailbox).lock)
    _take_shares(address, 0)
    for number in range(1, job.threads):  # One that has not started yet is not waited for.
        mailbox = job.team + number * _MAILBOX_BYTES
        if not exchange(mailbox, address, _IDLE):
            while peek(mailbox) == address + _RUNNING:
                pause()


@routine
def _take_shares(address: int, number: int) -> None:
    """Work through this thread's share of the items, then whatever is left of the others'."""
    job = job_at(address)
    chunk = job.chunk if job.chunk else job.items
    for turn in range(job.threads):
        share = (number + turn) % job.threads
        cursor, stop = job.cursors + share * LINE, (share + 1) * job.items // job.threads
        slot = number if job.chunk else share
        while peek(cursor) < stop:
            first = fetch_add(cursor, chunk)
            if first < stop:
                call_address(job.task, address, first, min(stop, first + chunk), slot)


@inline
def _step_aside(cpu: int) -> None:
    """Leave the caller's core. Linux often wakes a helper there, though others are idle."""
    if _LINUX and _current_cpu() & INT == cpu and cpu < 8 * _MASK_BYTES:
        mask = _mask_space()
        if _get_affinity(0, _MASK_BYTES, mask) & INT == 0:
            word = mask + (cpu >> 6) * WORD
            allowed = peek(word)
            poke(word, allowed & ~(1 << (cpu & 63)))
            _set_affinity(0, _MASK_BYTES, mask)
            poke(word, allowed)
            _set_affinity(0, _MASK_BYTES, mask)


def member(address: int) -> None:
    """What each thread of an OpenMP team runs."""
    _take_shares(address, call_address(job_at(address).thread_number) & INT)


def serve(mailbox: int) -> None:
    """The life of a helper thread: spin for a moment after each job, then sleep."""
    spins = 0
    while mailbox:
        state = peek(mailbox)
        if state != _IDLE:
            if exchange(mailbox, state, state + _RUNNING):
                _step_aside(job_at(state).cpu)
                _take_shares(state, mailbox_at(mailbox).number)
                poke(mailbox, _IDLE)
            spins = 0
        elif spins < _SPINS:
            pause()
            spins += 1
        elif exchange(mailbox, _IDLE, _ASLEEP):
            _sleep(mailbox_at(mailbox).lock, 1)
            spins = 0
