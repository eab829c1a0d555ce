// What an emulated kernel asks of the runtime.
#pragma once
#include <cstddef>

struct Coordinate {
    unsigned x;
};
extern Coordinate threadIdx, blockIdx, blockDim, gridDim;

namespace emulator {

enum Wait { SHUFFLE, BALLOT, BARRIER, FINISHED };
enum Access { READ, WRITE, PREFETCH };

// Suspends the thread until its warp, or for a barrier its block, has arrived.
unsigned wait(Wait kind, unsigned value, int distance = 0);
void check(const char* address, size_t size, size_t alignment, Access access);
char* shared(int offset, size_t size, size_t alignment);
[[noreturn]] void fail(const char* message);

}  // namespace emulator
