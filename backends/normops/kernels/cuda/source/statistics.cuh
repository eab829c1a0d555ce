// The mean and variance of a row, accurate on any input.
//
// A row is measured as u = x - shift, in one pass. That is accurate if the mean of u is small
// beside its spread. Most rows are so with no shift; the others are measured again with one.
#pragma once
#include "rows.cuh"

constexpr int ATTEMPTS = 4;
// Beyond this width a float cannot count the columns, and plain sums drift.
constexpr Index WIDEST_QUICK = sizeof(Real) == 8 ? 1LL << 53 : 1 << 24;

// x to xhat. The gain is rstd.
template <class N> struct Standardiser {
    N shift, gain, bias;

    template <class Values> INLINE Values operator()(Values x) const {
        return fma(x - Values(shift), Values(gain), Values(bias));
    }
};

template <class N> struct Measured {
    Standardiser<N> standardise;
    bool in_range;
};

// The statistics have the precision that results of type T need.
template <class T, class Walk, class Kept>
INLINE auto measure(const Job& job, Team& team, const Walk& walk, const Kept& x) {
    using N = typename Walk::Number;
    const N count = N(job.width), per_element = N(job.per_element), eps = N(job.eps);
    Sums<Sum<N, T>> moments;
    N shift = N(0), sum, mean, mean_square;
#pragma unroll 1
    for (int attempt = 1;; ++attempt) {
        moments = {};
        walk.each([&](auto at) {
            const auto u = at.unpadded(x(at) - shift);
            if (job.centred()) moments.first.add(u.total());
            moments.second.add(u.dot(u));
        });
        moments = team.total(moments);
        sum = moments.first.value();
        mean = sum * per_element;
        mean_square = moments.second.value() * per_element;
        if (!job.centred()) break;
        // If the shift cannot move, u is a few units in its last place, and little cancels.
        bool off_centre = N(5) * mean * mean > mean_square && shift + mean != shift;
        if constexpr (QUICK<N>) off_centre &= mean_square <= ROOM;
        if (attempt == ATTEMPTS || !team.wanted(off_centre)) break;
        if (off_centre) shift = shift + mean;
    }
    auto squares = moments.second;
    squares.add(fma(-sum, mean, count * eps));
    const N gain = inverse_rms(squares, count, per_element);

    bool in_range = true;
    if constexpr (QUICK<N>) {
        // A flat row has xhat = 0 exactly. In any other, u and xhat must be far from underflow.
        bool faint = mean_square * ROOM < fmax(N(1), eps);
        if (team.wanted(faint)) {
            bool varies = false;
            walk.each([&](auto at) {
                varies |= at.unpadded(x(at) - shift).any([](N u, int) { return u != 0; });
            });
            faint &= team.any(varies);
        }
        const N total = mean_square + eps;
        in_range = !faint && 1 / ROOM <= total && total <= ROOM && job.width <= WIDEST_QUICK;
    }
    return Measured<N>{{shift, gain, -mean * gain}, in_range};
}
