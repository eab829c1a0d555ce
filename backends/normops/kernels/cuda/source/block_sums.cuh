// A block's share of dgamma and dbeta, gathered while its rows are in registers.
//
// Each thread sums its columns plainly over a few rows, and then adds those sums to totals in
// shared memory. The rounding error of that addition starts the next plain sum.
#pragma once
#include "scratch.cuh"

constexpr int RECENT_ROWS = 8;

template <int SLOTS, int COUNT> class BlockSums {
    using Values = Whole::Values;

    const Job& job;
    const Team& team;
    Values recent[COUNT][SLOTS];
    int rows = 0;

    INLINE int offset(int team_number, int which, int column) const {
        return BOARD_BYTES +
               ((team_number * COUNT + which) * int(job.width) + column) * sizeof(Real);
    }

    // Replaces each of the thread's totals with update(recent sums, totals).
    template <class F> INLINE void each(F update) {
        Resident<SLOTS>(job, team, job.width).each([&](Whole at) {
#pragma unroll
            for (int which = 0; which < COUNT; ++which) {
                const int start = offset(team.number, which, at.column());
                const auto old =
                    Packed<Real>::from([&](int part) { return shared<uint4>(start + part); });
                const Values totals = update(recent[which][at.slot], old.template values<Real>());
                Packed<Real>::of(totals).to(
                    [&](int part, uint4 words) { shared<uint4>(start + part) = words; });
            }
        });
    }

    INLINE void flush() {
        each([](Values& sums, Values totals) {
            const Values larger = totals + sums;
            sums = sums - (larger - totals);
            return larger;
        });
        rows = 0;
    }

  public:
    INLINE BlockSums(const Job& job, const Team& team) : job(job), team(team), recent{} {
        each([](Values, Values) { return Values(0); });
    }

    INLINE void next_row() {
        if (rows == RECENT_ROWS) flush();
        ++rows;
    }

    INLINE void add(Whole at, Values dy, Values lifted_xhat) {
        recent[0][at.slot] = fma(dy, lifted_xhat, recent[0][at.slot]);
        if constexpr (COUNT == 2) recent[1][at.slot] = recent[1][at.slot] + dy;
    }

    // Adds up the block's teams.
    INLINE void finish() {
        each([](Values sums, Values totals) { return totals + sums; });
        __syncthreads();
        for (int i = threadIdx.x; i < COUNT * job.width; i += blockDim.x) {
            CompensatedSum<Real> sum;
#pragma unroll 1
            for (int number = 0; number < job.teams; ++number)
                sum.add(shared<Real>(offset(number, 0, i)));
            write(partial_sum(job, blockIdx.x, 0, i), sum.value());
        }
    }
};

// Rows that are streamed leave their columns to the columns kernel.
template <> struct BlockSums<0, 0> {
    INLINE BlockSums(const Job&, const Team&) {}
    INLINE void finish() {}
};
