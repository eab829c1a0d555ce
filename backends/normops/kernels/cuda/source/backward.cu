// The backward kernel, for every operation and dtype.
//
// With g = dy * (offset + gamma):  dx = (g - mean(g) - xhat * mean(g * xhat)) * rstd + dresidual.
#include "block_sums.cuh"

INLINE Index rows_per_round(const Job& job) { return Index(gridDim.x) / parts(job) * job.teams; }

// g, for the passes that need it.
template <class Kept, class Later> struct Gradient {
    static constexpr bool EXISTS = true;
    const Job& job;
    const Kept& dy;
    Later& gamma;

    template <class Place> INLINE auto weights(Place at) const { return with_offset(job, gamma(at)); }
    template <class Place> INLINE auto operator()(Place at) const { return dy(at) * weights(at); }
    template <class Walk, class F> INLINE void along(const Walk& walk, F visit) {
        walk.each(visit, gamma);
        gamma.rewind();
    }
};

// Whether g is in the quick range, given the size of its two means.
template <class Walk, class G>
INLINE bool in_range(const Team& team, const Walk& walk, G& g, Real size) {
    bool faint = size < 1 / ROOM;
    if (team.wanted(faint)) {
        // The terms may only have cancelled, or be exactly zero.
        bool nonzero = false, strong = false;
        g.along(walk, [&](auto at) {
            const auto weights = g.weights(at), terms = g.dy(at);
            nonzero |= terms.any([&](Real term, int j) { return term != 0 && weights.at[j] != 0; });
            strong |= (terms * weights).any([](Real each, int) { return fabs(each) >= 1 / ROOM; });
        });
        faint &= team.any(nonzero) & !team.any(strong);
    }
    return !faint && size <= ROOM;
}

// A block has few rows in flight, so it asks for the next ones while it works on these.
template <class T> INLINE void prefetch_next(const Job& job, const Team& team, Input which, Line<T> line) {
    constexpr int FETCHED = 64, EACH = VECTORS * VECTOR * SIZE<T>;
    const char* next = line.start + rows_per_round(job) * job.strides[which].row;
#pragma unroll
    for (int part = 0; part < EACH; part += FETCHED) {
        const unsigned offset = team.member * EACH + part;
        if (line.present && offset < unsigned(job.width) * SIZE<T>) prefetch(next + offset);
    }
}

template <class Walk, class Later, class Columns>
INLINE bool differentiate(const Job& job, Team& team, const Walk& walk, const Row& row,
                          Later& gamma, Columns& columns) {
    using N = typename Walk::Number;
    const auto x_line = row.input<Stream>(X), dresidual_line = only_if(FUSED, row.input<Stream>(DRESIDUAL));
    const auto dy_line = row.input<Element>(DY);
    const auto x = walk.keep(x_line);
    const auto dy = walk.keep(dy_line);
    auto dresidual = walk.later(dresidual_line, 0);
    if constexpr (RESIDENT<Walk>) {
        if (job.run >= job.rows && row.number + rows_per_round(job) < job.rows) {
            prefetch_next(job, team, X, x_line);
            prefetch_next(job, team, DY, dy_line);
            prefetch_next(job, team, DRESIDUAL, dresidual_line);
        }
        columns.next_row();
    }

    Gradient<decltype(dy), decltype(gamma)> g{job, dy, gamma};
    const auto measured = measure(job, team, walk, x, g);
    if (walk.only_gathers()) return true;
    auto standardise = measured.standardise;
    // NaN tells the columns kernel to take its careful path too.
    if (!measured.in_range) standardise.gain = N(bit_cast<float>(0x7fffffff));
    if (team.member == 0 && walk.width && part(job) == 0) save(job, row.number, standardise);
    bool sound = true;
    if constexpr (QUICK<N>) {
        const Real size = fabs(measured.g_mean) + fabs(measured.slope);
        sound = in_range(team, walk, g, size) && measured.in_range;
    }
    if (!RESIDENT<Walk> && !sound) return false;

    // 16-bit results have bits to spare, so there the lifted xhat serves dx as well.
    constexpr bool NARROW = SIZE<Stream> == 2;
    const N slope = NARROW ? lower(measured.slope) : measured.slope;
    const auto write_dx = [&](Standardiser<N> by) {
        const auto lifted = lift(by);
        const auto visit = [&](auto at) {
            using Values = typename decltype(at)::Values;
            const Values upstream = dy(at), weights = g.weights(at), values = x(at);
            const Values lifted_xhat = lifted(values), xhat = NARROW ? lifted_xhat : by(values);
            if constexpr (RESIDENT<Walk>) columns.add(at, upstream, lifted_xhat);
            const Values centred = NARROW ? fma(upstream, weights, -measured.g_mean)
                                          : upstream * weights - measured.g_mean;
            const Values dx = fma(fma(xhat, -slope, centred), by.gain, dresidual(at));
            if (sound) row.store<Stream>(DX, at, dx);
        };
        walk.each_own(visit, gamma, dresidual);
    };
    // With a shift that is known to be zero, the compiler drops the subtraction.
    if (!(RESIDENT<Walk> && NARROW) || team.wanted(standardise.shift != N(0))) write_dx(standardise);
    else write_dx({N(0), standardise.gain, standardise.bias});
    gamma.rewind();
    return sound;
}

extern "C" __global__ void __launch_bounds__(THREADS, 1) normops_backward(const Job job) {
    Team team(job);
    BlockSums<VECTORS, SUMS> columns(job, team);
    const Quick any_row{job, team, job.width};
    auto gamma = any_row.later(parameter(job, GAMMA), 1);  // It stays for all of the block's rows.
    for (Index first = first_row(job); first < job.rows; first += rows_per_round(job)) {
        on_row(job, team, first, [&](auto walk, const Row& row) {
            if constexpr (QUICK<typename decltype(walk)::Number>) {
                return differentiate(job, team, walk, row, gamma, columns);
            } else {
                auto own = walk.later(parameter(job, GAMMA), 1);
                differentiate(job, team, walk, row, own, columns);
                gamma.fetch(0);  // So its registers are free for the careful path.
                return true;
            }
        });
    }
    columns.finish();
}
