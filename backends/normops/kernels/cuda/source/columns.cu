// dgamma and dbeta: sums down the columns in a fixed order, so with the same bits on every run.
//
// A block takes a tile of columns, and its threads take turns down them. It either gathers one
// share of the rows into partial sums, or adds up the shares.
#include "scratch.cuh"

constexpr int IN_FLIGHT = 8;

template <class N> using Column = Sums<Sum<N, Real>, 2>;  // dgamma and dbeta.

// A thread's turn, and how many there are.
INLINE int turn(const Job& job) { return threadIdx.x / job.tile; }
INLINE int turns(const Job& job) { return blockDim.x / job.tile; }

// The total over all turns, which only the first of them gets.
template <class S> INLINE S over_turns(const Job& job, S sum) {
#pragma unroll 1
    for (int distance = job.tile; distance < WARP; distance *= 2)
        sum.add(from_partner(sum, distance));
    shared<S>(threadIdx.x * sizeof(S)) = sum;
    __syncthreads();
    if (threadIdx.x < WARP) {
#pragma unroll(sizeof(S) <= 16 ? 4 : 1)
        for (int i = threadIdx.x + WARP; i < blockDim.x; i += WARP)
            sum.add(shared<S>(i * sizeof(S)));
    }
    return sum;
}

// Adds up terms(load(i)) for i from `first` below `stop`. A group's loads precede its additions.
template <class N, int GROUPED, class Load, class Terms>
INLINE Column<N> sum_down(Index first, Index stop, Index step, Load load, Terms terms) {
    Column<N> sums{};
#pragma unroll 1
    for (; first < stop; first += GROUPED * step) {
        decltype(load(first)) loaded[GROUPED] = {};
#pragma unroll
        for (int i = 0; i < GROUPED; ++i)
            if (first + i * step < stop) loaded[i] = load(first + i * step);
#pragma unroll
        for (int i = 0; i < GROUPED; ++i) {
            const Vector<N, 2> both = terms(loaded[i]);
            sums.at[0].add(both.at[0]), sums.at[1].add(both.at[1]);
        }
    }
    return sums;
}

template <class N>
INLINE Column<N> sum_rows(const Job& job, Index column, Index share, Index shares) {
    struct Loaded {
        N dy, x;
        Standardiser<N> by;
    };
    const Ragged<N, 1> at{column, 1, 1};
    const auto load = [&](Index number) {
        const Row row(job, number);
        return Loaded{row.input<Element>(DY)(at).total(), row.input<Stream>(X)(at).total(),
                      saved<N>(job, number)};
    };
    const auto terms = [](Loaded own) {
        const N xhat = lift(own.by)(Vector<N, 1>(own.x)).total();
        return Vector<N, 2>::of([&](int which) { return which ? own.dy : own.dy * xhat; });
    };
    const Index first = share * turns(job) + turn(job), rows = column < job.width ? job.rows : 0;
    constexpr int GROUPED = QUICK<N> ? IN_FLIGHT / 2 : 1;
    return over_turns(job, sum_down<N, GROUPED>(first, rows, shares * turns(job), load, terms));
}

INLINE Column<Real> sum_shares(const Job& job, Index column) {
    // Without a dbeta, dgamma is read in its place. A branch would hold up the loads after it.
    const auto load = [&](Index share) {
        return Vector<Real, 2>::of([&](int which) {
            return read<Real>(partial_sum(job, share, which & job.centred(), column));
        });
    };
    const Index shares = column < job.width ? job.shares : 0;
    const auto itself = [](Vector<Real, 2> both) { return both; };
    return over_turns(job, sum_down<Real, IN_FLIGHT>(turn(job), shares, turns(job), load, itself));
}

template <class N> INLINE void store(const Job& job, Index column, N dgamma, N dbeta) {
    write_scalar<Parameter>(job.outputs[DGAMMA] + column * SIZE<Parameter>, dgamma);
    if (job.centred())
        write_scalar<Parameter>(job.outputs[DBETA] + column * SIZE<Parameter>, dbeta);
}

extern "C" __global__ void __launch_bounds__(THREADS, 1) normops_columns(const Job job) {
    const unsigned shares = job.gathering ? job.shares : 1, share = blockIdx.x % shares;
    const Index column = Index(blockIdx.x / shares) * job.tile + threadIdx.x % job.tile;
    const bool writes = turn(job) == 0 && column < job.width;
    if (job.gathering) {
        const auto sums = sum_rows<Real>(job, column, share, shares);
        if (writes) write(partial_sum(job, share, 0, column), sums.at[0].value());
        if (writes && job.centred()) write(partial_sum(job, share, 1, column), sums.at[1].value());
        return;
    }
    const auto sums = sum_shares(job, column);
    const Real dgamma = lower(sums.at[0].value()), dbeta = sums.at[1].value();
    const bool failed = writes && !(isfinite(dgamma) && isfinite(dbeta));
    if (writes && !failed) store(job, column, dgamma, dbeta);
    if (__syncthreads_or(failed)) {
        const auto wide = sum_rows<Wide>(job, column, 0, 1);
        if (failed) store(job, column, wide.at[0].value(), wide.at[1].value());
    }
}
