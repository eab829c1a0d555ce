// The mean and variance of a row, accurate on any input.
//
// A row is measured as u = x - shift, in one pass. That is accurate if the mean of u is small
// beside its spread. Most rows are so with no shift; the others are measured again with one.
#pragma once
#include "walks.cuh"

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
    N g_mean, slope;  // In a backward: the means of g and of g * xhat.
};

// Stands for g in a forward.
struct NoGradient {
    static constexpr bool EXISTS = false;

    template <class Walk, class F> INLINE void along(const Walk& walk, F visit) { walk.each(visit); }
};

// The statistics have the precision that the stream's dtype needs. One pass takes all the sums.
template <class Walk, class Kept, class Gradient>
INLINE auto measure(const Job& job, Team& team, const Walk& walk, const Kept& x, Gradient& g) {
    using N = typename Walk::Number;
    constexpr bool BACKWARD = Gradient::EXISTS;
    using Moments = Sums<Sum<N, Stream>, BACKWARD ? 4 : 2>;
    const N count = N(job.width), per_element = N(job.per_element), eps = N(job.eps);
    Moments moments;
    N shift = N(0), sum, mean, mean_square;
    const auto take = [&](bool first_try, auto shifted) {
        return walk.template total<Moments>(team, first_try, [&](const auto& part) {
            Moments own{};
            g.along(part, [&](auto at) {
                const auto u = at.unpadded(shifted(x(at)));
                if (job.centred()) own.at[0].add(u.total());
                own.at[1].add(u.dot(u));
                if constexpr (BACKWARD) {
                    const auto terms = g(at);
                    if (job.centred()) own.at[2].add(terms.total());
                    own.at[3].add(terms.dot(u));
                }
            });
            return own;
        });
    };
    const auto less_shift = [&](auto values) { return values - shift; };
    // For a row in registers, the first try is code of its own, without the subtraction.
    if constexpr (RESIDENT<Walk>) moments = take(true, [](auto values) { return values; });
#pragma unroll 1
    for (int attempt = 1;; ++attempt) {
        if (!RESIDENT<Walk>) moments = take(attempt == 1, less_shift);
        if (walk.only_gathers()) return Measured<N>{};
        sum = moments.at[0].value();
        mean = sum * per_element;
        mean_square = moments.at[1].value() * per_element;
        if (!job.centred()) break;
        // If the shift cannot move, u is a few units in its last place, and little cancels.
        bool off_centre = N(5) * mean * mean > mean_square && shift + mean != shift;
        if constexpr (QUICK<N>) off_centre &= mean_square <= ROOM;
        if (attempt == ATTEMPTS || !team.wanted(off_centre)) break;
        if (off_centre) shift = shift + mean;
        if (RESIDENT<Walk>) moments = take(false, less_shift);
    }
    auto squares = moments.at[1];
    squares.add(fma(-sum, mean, count * eps));
    N gain = inverse_rms(squares, count, per_element), g_mean = N(0), slope = N(0);
    if constexpr (BACKWARD) {
        // dgamma is held to the precision of Real, whatever the dtype of x.
        if constexpr (AMPLE<N, Stream>)
            gain = inverse_rms(CompensatedSum<N>{squares.value()}, count, per_element);
        g_mean = moments.at[2].value() * per_element;
        slope = fma(-mean, g_mean, moments.at[3].value() * per_element) * gain;
    }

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
    return Measured<N>{{shift, gain, -mean * gain}, in_range, g_mean, slope};
}
