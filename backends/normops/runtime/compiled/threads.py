"""Shares a job's items among threads: our own helpers, or the OpenMP team that torch has.

Numba's threading layers abort on concurrent calls or after a fork. These threads hold no Python
state, and do neither.
"""

from __future__ import annotations

import sys

from normops.runtime.compiled.memory import (
    INT,
    WORD,
    c_function,
    call_address,
    exchange,
    fetch_add,
    launch_at,
    mailbox_at,
    pause,
    peek,
    poke,
    stack_maker,
)
from normops.runtime.compiled.primitives import inline, routine
from normops.runtime.records import LINE, MAILBOX
from normops.runtime.threads import MAX_THREADS

_MAILBOX_BYTES = MAILBOX.itemsize

# A mailbox holds one of these, or the address of a job, with _RUNNING added once it is taken.
_IDLE, _RUNNING, _ASLEEP = 0, 1, 2
_SPINS = 8000

_cursor_space = stack_maker(MAX_THREADS * LINE)
_sleep, _wake = c_function("PyThread_acquire_lock"), c_function("PyThread_release_lock")
_LINUX, _MASK_BYTES = sys.platform == "linux", 128
_current_cpu, _mask_space = c_function("sched_getcpu"), stack_maker(_MASK_BYTES)
_get_affinity, _set_affinity = c_function("sched_getaffinity"), c_function("sched_setaffinity")


@inline
def share_out(address: int, task: int, items: int) -> None:
    """Call `task(job, first, last, slot)` until all the items are done."""
    job = launch_at(address)
    if job.threads == 1 or items == 1:
        call_address(task, address, 0, items, 0)
    else:
        job.task, job.task_items = task, items
        _in_parallel(address)


@routine
def _in_parallel(address: int) -> None:
    job = launch_at(address)
    job.cursors = _cursor_space()
    for share in range(job.threads):
        poke(job.cursors + share * LINE, share * job.task_items // job.threads)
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
    job = launch_at(address)
    chunk = job.chunk if job.chunk else job.task_items
    for turn in range(job.threads):
        share = (number + turn) % job.threads
        cursor, stop = job.cursors + share * LINE, (share + 1) * job.task_items // job.threads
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
    _take_shares(address, call_address(launch_at(address).thread_number) & INT)


def serve(mailbox: int) -> None:
    """The life of a helper thread: spin for a moment after each job, then sleep."""
    spins = 0
    while mailbox:
        state = peek(mailbox)
        if state != _IDLE:
            if exchange(mailbox, state, state + _RUNNING):
                _step_aside(launch_at(state).cpu)
                _take_shares(state, mailbox_at(mailbox).number)
                poke(mailbox, _IDLE)
            spins = 0
        elif spins < _SPINS:
            pause()
            spins += 1
        elif exchange(mailbox, _IDLE, _ASLEEP):
            _sleep(mailbox_at(mailbox).lock, 1)
            spins = 0
