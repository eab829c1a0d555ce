// What the backward kernel leaves in the scratch for the columns kernel.
#pragma once
#include "statistics.cuh"

// The quick path sums its products with xhat * ROOM, so that no term of dgamma underflows.
// One that overflows shows in the total, which is then made again carefully.
template <class N> INLINE Standardiser<N> lift(Standardiser<N> by) {
    if constexpr (QUICK<N>) return {by.shift, by.gain * ROOM, by.bias * ROOM};
    else return by;
}

template <class N> INLINE N lower(N total) { return QUICK<N> ? total * N(1 / ROOM) : total; }

// `which` is 0 for dgamma and 1 for dbeta.
INLINE char* partial_sum(const Job& job, Index share, int which, Index column) {
    return job.scratch +
           ((share * (1 + job.centred()) + which) * job.width + column) * sizeof(Real);
}

template <class N> INLINE char* statistics_of(const Job& job, Index row) {
    return job.scratch + (QUICK<N> ? job.quick_offset : job.careful_offset) +
           row * sizeof(Standardiser<N>);
}

// A row that is out of the quick range has a quick gain of NaN, and careful statistics too.
template <class N> INLINE void save(const Job& job, Index row, Standardiser<N> standardise) {
    write_words(statistics_of<N>(job, row), standardise);
}

template <class N> INLINE Standardiser<N> saved(const Job& job, Index row) {
    if constexpr (!QUICK<N>) {
        const auto quick = saved<Real>(job, row);
        if (isfinite(quick.gain)) return {N(quick.shift), N(quick.gain), N(quick.bias)};
    }
    return read_words<Standardiser<N>>(statistics_of<N>(job, row));
}
