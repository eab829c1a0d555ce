// The threads that share a row: up to a warp in a power of two, or else the whole block.
//
// Every thread of a warp takes part in every exchange. So where one team needs another
// pass, its neighbours in the warp go along, and a team without a row walks an empty one.
#pragma once
#include "vectors.cuh"

constexpr unsigned ALL_LANES = 0xffffffff;
constexpr int MOST_WARPS = 16;  // In a team.

template <class T> INLINE T from_partner(T value, int distance) {
    auto words = bit_cast<Words<T>>(value);
#pragma unroll
    for (unsigned& word : words.at) word = __shfl_xor_sync(ALL_LANES, word, distance);
    return bit_cast<T>(words);
}

class Team {
    // Exchanges between warps alternate between two boards, so each needs only one barrier.
    static constexpr int SLOT = BOARD_BYTES / (2 * MOST_WARPS);
    int board = 0;

    template <class S> INLINE static S among_lanes(S sum, int lanes) {
#pragma unroll(sizeof(S) <= 16 ? 5 : 1)
        for (int distance = 1; distance < WARP; distance *= 2) {
            if (distance >= lanes) break;
            sum.add(from_partner(sum, distance));
        }
        return sum;
    }

  public:
    const int size, member;
    const int number;  // Among the block's teams.

    INLINE explicit Team(const Job& job)
        : size(job.team), member(threadIdx.x & ((1 << job.team_bits) - 1)),
          number(threadIdx.x >> job.team_bits) {}

    // The total over the team. Every member gets the same bits.
    template <class S> INLINE S total(S sum) {
        static_assert(sizeof(S) <= SLOT);
        sum = among_lanes(sum, min(size, WARP));
        if (size <= WARP) return sum;
        const int warps = size / WARP, lane = threadIdx.x % WARP;
        const int lanes = 1 << (32 - __clz(warps - 1)), source = lane & (lanes - 1);
        board ^= MOST_WARPS * SLOT;
        if (lane == 0) shared<S>(board + threadIdx.x / WARP * sizeof(S)) = sum;
        __syncthreads();
        return among_lanes(source < warps ? shared<S>(board + source * sizeof(S)) : S(), lanes);
    }

    INLINE bool any(bool holds) const {
        if (size > WARP) return __syncthreads_or(holds);
        const unsigned members = ALL_LANES >> (WARP - size) << (threadIdx.x % WARP - member);
        return __ballot_sync(ALL_LANES, holds) & members;
    }

    // Whether this team or a neighbour needs something, on which each team's members agree.
    INLINE static bool wanted(bool needed) { return __any_sync(ALL_LANES, needed); }
};
