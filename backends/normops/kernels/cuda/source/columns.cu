// dgamma and dbeta: sums down the columns in a fixed order, so with the same bits on every run.
//
// A block takes a warp's width of columns, and its warps take turns down them. It either
// gathers one share of the rows into partial sums, or adds up the shares.
#include "scratch.cuh"

template <class N> using Column = Sums<Sum<N, Real>>;  // dgamma and dbeta.

// The total over the block's warps, which only the first of them gets.
template <class S> INLINE S among_warps(S sum) {
    shared<S>(threadIdx.x * sizeof(S)) = sum;
    __syncthreads();
    if (threadIdx.x < WARP) {
#pragma unroll 1
        for (int i = threadIdx.x + WARP; i < blockDim.x; i += WARP)
            sum.add(shared<S>(i * sizeof(S)));
    }
    return sum;
}

template <class N>
INLINE Column<N> sum_rows(const Job& job, Index column, Index share, Index shares) {
    Column<N> sums;
    const int warps = blockDim.x / WARP;
    const Ragged<N, 1> at{column, 1, column < job.width};
#pragma unroll(QUICK<N> ? 4 : 1)
    for (Index number = share * warps + threadIdx.x / WARP; number < job.rows;
         number += shares * warps) {
        const Row row(job, number);
        const N dy = row.input<Element>(DY)(at).total();
        const N xhat = lift(saved<N>(job, number))(row.input<Stream>(X)(at)).total();
        sums.first.add(dy * xhat);
        sums.second.add(dy);
    }
    return among_warps(sums);
}

INLINE Column<Real> sum_shares(const Job& job, Index column) {
    Column<Real> sums;
    const int warps = blockDim.x / WARP;
#pragma unroll 4
    for (Index share = threadIdx.x / WARP; share < job.shares && column < job.width;
         share += warps) {
        sums.first.add(read<Real>(partial_sum(job, share, 0, column)));
        if (job.centred()) sums.second.add(read<Real>(partial_sum(job, share, 1, column)));
    }
    return among_warps(sums);
}

template <class N> INLINE void store(const Job& job, Index column, N dgamma, N dbeta) {
    write_scalar<Parameter>(job.outputs[DGAMMA] + column * SIZE<Parameter>, dgamma);
    if (job.centred())
        write_scalar<Parameter>(job.outputs[DBETA] + column * SIZE<Parameter>, dbeta);
}

extern "C" __global__ void __launch_bounds__(THREADS, 1) normops_columns(const Job job) {
    const Index shares = job.gathering ? job.shares : 1, share = blockIdx.x % shares;
    const Index column = blockIdx.x / shares * WARP + threadIdx.x % WARP;
    const bool writes = threadIdx.x < WARP && column < job.width;
    if (job.gathering) {
        const auto sums = sum_rows<Real>(job, column, share, shares);
        if (writes) write(partial_sum(job, share, 0, column), sums.first.value());
        if (writes && job.centred()) write(partial_sum(job, share, 1, column), sums.second.value());
        return;
    }
    const auto sums = sum_shares(job, column);
    const Real dgamma = lower(sums.first.value()), dbeta = sums.second.value();
    const bool failed = writes && !(isfinite(dgamma) && isfinite(dbeta));
    if (writes && !failed) store(job, column, dgamma, dbeta);
    if (__syncthreads_or(failed)) {
        const auto wide = sum_rows<Wide>(job, column, 0, 1);
        if (failed) store(job, column, wide.first.value(), wide.second.value());
    }
}
