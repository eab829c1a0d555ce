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

template <class N> struct Fields {
    Either<sizeof(N) == 4, unsigned, Index> at[sizeof(Standardiser<N>) / (sizeof(N) == 4 ? 4 : 8)];
};

// A row that is out of the quick range has a quick gain of NaN, and careful statistics too.
template <class N> INLINE void save(const Job& job, Index row, Standardiser<N> standardise) {
    char* address = statistics_of<N>(job, row);
#pragma unroll
    for (const auto field : bit_cast<Fields<N>>(standardise).at) {
        write(address, field);
        address += sizeof(field);
    }
}

template <class N> INLINE Standardiser<N> saved(const Job& job, Index row) {
    if constexpr (!QUICK<N>) {
        const auto quick = saved<Real>(job, row);
        if (isfinite(quick.gain)) return {N(quick.shift), N(quick.gain), N(quick.bias)};
    }
    const char* address = statistics_of<N>(job, row);
    Fields<N> fields;
#pragma unroll
    for (auto& field : fields.at) {
        field = read<Either<sizeof(N) == 4, unsigned, Index>>(address);
        address += sizeof(field);
    }
    return bit_cast<Standardiser<N>>(fields);
}
