// Runs a grid on the CPU, one block at a time and each thread as a fiber.
//
// Blocks, warps and lanes run in a seeded random order, and a warp runs as far ahead of the
// others as the barriers let it. Shared memory starts as NaN. Every access is checked.
#include "runtime.h"

#include <setjmp.h>
#include <ucontext.h>

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <numeric>
#include <random>
#include <vector>

Coordinate threadIdx, blockIdx, blockDim, gridDim;

namespace emulator {

// An array that the kernel may use. `written` has a flag for each byte, or is null for an input.
struct Region {
    const char *start, *end;
    char* written;
    size_t bytes_read;
};

namespace {

constexpr unsigned WARP = 32, MOST_THREADS = 1024;
constexpr size_t STACK_BYTES = 64 << 10;

struct Fiber {
    jmp_buf resume;
    Wait waiting;
    unsigned given, taken;
    int distance;
    char stack[STACK_BYTES];
};

Fiber fibers[MOST_THREADS];
jmp_buf scheduler, abandon;
void (*entry)(const void*);
const void* argument;
const char* failure;
Region *regions, *regions_end;
size_t shared_bytes;
alignas(16) char shared_memory[256 << 10];
std::minstd_rand random;

void fiber_main() {
    for (;;) {
        wait(FINISHED, 0);
        entry(argument);
    }
}

// setcontext starts a fiber. Switches use _longjmp, which makes no system call.
void start(unsigned thread) {
    ucontext_t context;
    getcontext(&context);
    context.uc_stack = {fibers[thread].stack, 0, STACK_BYTES};
    makecontext(&context, fiber_main, 0);
    threadIdx.x = thread;
    if (!_setjmp(scheduler)) setcontext(&context);
}

__attribute__((noinline)) void resume(unsigned thread) {
    threadIdx.x = thread;
    if (!_setjmp(scheduler)) _longjmp(fibers[thread].resume, 1);
}

// Runs a warp up to a barrier, or to its end.
Wait run_warp(unsigned first) {
    Fiber* lanes = fibers + first;
    for (;;) {
        const unsigned step = random() | 1, origin = random();
        for (unsigned i = 0; i < WARP; ++i) resume(first + (origin + i * step) % WARP);
        const Wait kind = lanes->waiting;
        unsigned votes = 0;
        for (unsigned i = 0; i < WARP; ++i) {
            if (lanes[i].waiting != kind || lanes[i].distance != lanes->distance)
                fail("the lanes of a warp wait for different things");
            votes |= (lanes[i].given != 0) << i;
        }
        if (kind == BARRIER || kind == FINISHED) return kind;
        for (unsigned i = 0; i < WARP; ++i)
            lanes[i].taken = kind == BALLOT ? votes : lanes[(i ^ lanes->distance) % WARP].given;
    }
}

void run_block() {
    static std::vector<unsigned> warps;
    warps.resize(blockDim.x / WARP);
    std::iota(warps.begin(), warps.end(), 0);
    std::memset(shared_memory, 0xff, shared_bytes);
    for (;;) {
        std::shuffle(warps.begin(), warps.end(), random);
        size_t finished = 0;
        for (unsigned warp : warps) finished += run_warp(warp * WARP) == FINISHED;
        if (finished == warps.size()) return;
        if (finished) fail("a barrier that part of the block never reaches");
        unsigned any = 0;
        for (unsigned i = 0; i < blockDim.x; ++i) any |= fibers[i].given;
        for (unsigned i = 0; i < blockDim.x; ++i) fibers[i].taken = any;
    }
}

}  // namespace

void fail(const char* message) {
    failure = message;
    _longjmp(abandon, 1);
}

unsigned wait(Wait kind, unsigned value, int distance) {
    Fiber* const self = fibers + threadIdx.x;
    self->waiting = kind, self->given = value, self->distance = distance;
    if (!_setjmp(self->resume)) _longjmp(scheduler, 1);
    return fibers[threadIdx.x].taken;
}

void check(const char* address, size_t size, size_t alignment, Access access) {
    if (reinterpret_cast<uintptr_t>(address) % alignment) fail("a misaligned access");
    if (regions == regions_end) return;
    for (Region* region = regions; region != regions_end; ++region) {
        if (address < region->start || address + size > region->end) continue;
        if (access == READ) region->bytes_read += size;
        if (!region->written) {
            if (access == WRITE) fail("a write to an input");
            return;
        }
        char* flags = region->written + (address - region->start);
        if (access == WRITE && std::memchr(flags, 1, size))
            fail("a second write to the same place");
        if (access == READ && std::memchr(flags, 0, size)) fail("a read of memory never written");
        if (access == WRITE) std::memset(flags, 1, size);
        return;
    }
    fail("an access out of bounds");
}

char* shared(int offset, size_t size, size_t alignment) {
    if (offset < 0 || offset + size > shared_bytes) fail("shared memory out of bounds");
    if (offset % alignment) fail("misaligned shared memory");
    return shared_memory + offset;
}

// Runs the blocks from `first_block` on. Returns what went wrong, or null.
extern "C" const char* launch(void (*kernel)(const void*), const void* job, unsigned first_block,
                              unsigned blocks, unsigned threads, size_t shared_size,
                              Region* allowed, size_t count, unsigned seed) {
    static unsigned started = 0;
    static std::vector<unsigned> order;
    if (threads % WARP || threads > MOST_THREADS) return "a block size that no launch may have";
    entry = kernel, argument = job, shared_bytes = shared_size;
    gridDim.x = blocks, blockDim.x = threads;
    regions = allowed, regions_end = allowed + count;
    random.seed(seed);
    order.resize(blocks - first_block);
    std::iota(order.begin(), order.end(), first_block);
    std::shuffle(order.begin(), order.end(), random);
    while (started < threads) start(started++);
    if (_setjmp(abandon)) {
        started = 0;
        return failure;
    }
    for (unsigned block : order) {
        blockIdx.x = block;
        run_block();
    }
    return nullptr;
}

}  // namespace emulator
