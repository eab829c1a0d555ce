// The backward kernel, for every operation and dtype.
//
// With g = dy * (offset + gamma):  dx = (g - mean(g) - xhat * mean(g * xhat)) * rstd + dresidual.
#include "block_sums.cuh"

template <class Walk> constexpr bool RESIDENT = false;
template <int SLOTS> constexpr bool RESIDENT<Resident<SLOTS>> = true;

INLINE Index rows_per_round(const Job& job) { return Index(gridDim.x) * job.teams; }

// Whether g is in the quick range, given the size of its two means.
template <class Walk, class Kept>
INLINE bool in_range(const Team& team, const Walk& walk, const Kept& dy, Scale scale, Real size) {
    bool faint = size < 1 / ROOM;
    if (team.wanted(faint)) {
        // The terms may only have cancelled, or be exactly zero.
        bool nonzero = false, strong = false;
        walk.each([&](auto at) {
            const auto weights = scale(at), terms = dy(at);
            nonzero |= terms.any([&](Real term, int j) { return term != 0 && weights.at[j] != 0; });
            strong |= (terms * weights).any([](Real g, int) { return fabs(g) >= 1 / ROOM; });
        });
        faint &= team.any(nonzero) & !team.any(strong);
    }
    return !faint && size <= ROOM;
}

// A block has few rows in flight, so it asks for the next ones while it works on these.
INLINE void prefetch_next(const Job& job, const Team& team, const Row& row) {
    constexpr int FETCHED = 64, EACH = VECTORS * VECTOR_BYTES;
    if (job.run < job.rows || row.number + rows_per_round(job) >= job.rows) return;
#pragma unroll
    for (int part = 0; part < EACH; part += FETCHED) {
        const int offset = team.member * EACH + part;
        const auto ask = [&](Input which, int byte) {
            const auto line = row.input<Element>(which);
            if (line.present)
                prefetch(line.start + rows_per_round(job) * job.strides[which].row + byte);
        };
        if (offset < int(job.width) * SIZE<Element>) ask(DY, offset);
        constexpr int WIDER = SIZE<Stream> / SIZE<Element>;
#pragma unroll
        for (int i = 0; i < WIDER; ++i) {
            const int byte = offset * WIDER + i * FETCHED;
            if (byte < int(job.width) * SIZE<Stream>) ask(X, byte), ask(DRESIDUAL, byte);
        }
    }
}

template <class Walk, class Columns>
INLINE bool differentiate(const Job& job, Team& team, const Walk& walk, const Row& row,
                          Columns& columns) {
    using N = typename Walk::Number;
    const Scale scale(job);
    const auto x = walk.keep(row.input<Stream>(X));
    const auto dy = walk.keep(row.input<Element>(DY));
    if constexpr (RESIDENT<Walk>) {
        prefetch_next(job, team, row);
        columns.next_row();
    }

    // dgamma is held to the precision of Real, whatever the dtype of x.
    const auto measured = measure<Real>(job, team, walk, x);
    auto standardise = measured.standardise;
    // NaN fails the row below, and tells the columns kernel to take its careful path too.
    if (!measured.in_range) standardise.gain = N(bit_cast<float>(0x7fffffff));
    if (team.member == 0 && walk.width) save(job, row.number, standardise);

    const auto lifted = lift(standardise);
    Sums<Sum<N, Stream>> sums;
    walk.each([&](auto at) {
        const auto xhat = at.unpadded(lifted(x(at))), upstream = dy(at);
        const auto g = upstream * scale(at);
        if (job.centred()) sums.first.add(g.total());
        sums.second.add(g.dot(xhat));
        if constexpr (RESIDENT<Walk>) columns.add(at, upstream, xhat);
    });
    sums = team.total(sums);
    const N g_mean = sums.first.value() * N(job.per_element);
    const N slope = lower(sums.second.value() * N(job.per_element));
    if constexpr (QUICK<N>) {
        if (!in_range(team, walk, dy, scale, fabs(g_mean) + fabs(slope))) return false;
    }

    const auto dresidual = row.input<Stream>(DRESIDUAL);
    walk.each([&](auto at) {
        const auto g = dy(at) * scale(at);
        const auto inner = fma(standardise(x(at)), -slope, g - g_mean);
        row.store<Stream>(DX, at, fma(inner, standardise.gain, dresidual.otherwise(0, at)));
    });
    return true;
}

extern "C" __global__ void __launch_bounds__(THREADS, 1) normops_backward(const Job job) {
    Team team(job);
    BlockSums<VECTORS, SUMS> columns(job, team);
    for (Index first = Index(blockIdx.x) * job.teams; first < job.rows;
         first += rows_per_round(job)) {
        on_row(job, team, first, [&](const auto& walk, const Row& row) {
            return differentiate(job, team, walk, row, columns);
        });
    }
    columns.finish();
}
