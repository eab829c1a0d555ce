// The forward kernel, for every operation and dtype.
#include "codes.cuh"
#include "statistics.cuh"

// For one element, whose quick result was not finite.
OUT_OF_LINE Real gate_carefully(Real xhat, Real gamma, Real gate) {
    return Real(Wide(xhat) * Wide(gamma) * careful_silu(gate));
}
OUT_OF_LINE Real modulate_carefully(Real xhat, Real gamma, Real beta, Real factor,
                                                       Real shift) {
    return Real(fma(fma(Wide(xhat), Wide(gamma), Wide(beta)), Wide(factor), Wide(shift)));
}

// `values`, with each that is not finite computed again.
template <class Values, class F> INLINE Values repaired(Values values, F again) {
    if (!rarely(values.any([](Real value, int) { return !isfinite(value); }))) return values;
    return Values::of([&](int j) { return isfinite(values.at[j]) ? values.at[j] : again(j); });
}

template <class N, int LENGTH, class Values = Vector<N, LENGTH>>
INLINE Values gate_result(Vector<N, LENGTH> xhat, Values gamma, Values gate) {
    const Values y = xhat * gamma;
    if constexpr (QUICK<N>) {
        return repaired(Values::of([&](int j) { return quickly_gated(y.at[j], gate.at[j]); }),
                        [&](int j) { return gate_carefully(xhat.at[j], gamma.at[j], gate.at[j]); });
    } else {
        return gated_input(y, gate);
    }
}

template <class N, int LENGTH, class Values = Vector<N, LENGTH>>
INLINE Values modulate(Vector<N, LENGTH> xhat, Values gamma, Values beta, Values scale, Values shift) {
    const Values factor = scale + Values(N(1)), y = fma(fma(xhat, gamma, beta), factor, shift);
    if constexpr (QUICK<N>) {
        return repaired(y, [&](int j) {
            return modulate_carefully(xhat.at[j], gamma.at[j], beta.at[j], factor.at[j], shift.at[j]);
        });
    } else {
        return y;
    }
}

// Writes q and the row's scale. False if the quick arithmetic has no room for them.
template <class Walk, class Later, class Plain, class Keep>
INLINE bool quantize(const Job& job, Team& team, const Walk& walk, const Row& row, bool in_range,
                     Later& gamma, Plain plain, Keep keep_sum) {
    using N = typename Walk::Number;
    using T = Either<QUICK<N>, Real, double>;
    const auto given = row.input<float>(STATIC_SCALE);
    float scale = given.present && walk.width ? read<float>(given.start) : 1;
    T top = 1;
    if (!given.present) {
        Peak<T> peak;
        const auto add = [&](auto at) {
            const auto values = at.unpadded(plain(at));
#pragma unroll
            for (const N value : values.at) peak.add(T(value));
        };
        walk.each(add, gamma);
        gamma.rewind();
        top = team.total(peak).value();
        scale = float(top / T(LARGEST_CODE));
    }
    const bool usual = top == 0 || (0x1p-64f <= fabs(scale) && fabs(scale) <= 0x1p64f);
    if (QUICK<N> && !(in_range && usual)) return false;
    if (!given.present && team.member == 0 && walk.width)
        write(job.outputs[ROW_SCALES] + row.number * sizeof(float), scale);
    const N factor = N(scale == 0 && !given.present ? 0 : 1 / T(scale));
    const auto write_codes = [&](auto at) {
        const auto ratio = plain(at) * factor;
        store_codes(job, row, at, [&](int j) { return encode(T(ratio.at[j])); });
        keep_sum(at);
    };
    walk.each_own(write_codes, gamma);
    return true;
}

template <class Walk>
INLINE bool normalise(const Job& job, Team& team, const Walk& walk, const Row& row) {
    constexpr bool MODULATED = STEP == Step::modulation;
    const auto residual = only_if(STEP == Step::none || QUANTIZES, row.input<Stream>(RESIDUAL));
    auto x = walk.keep_as_stream(row.input<Element>(X));
    auto gamma = walk.later(parameter(job, GAMMA), 1);
    auto beta = walk.later(only_if(STEP == Step::none || MODULATED, parameter(job, BETA)), 0);
    auto gate = walk.later(only_if(STEP == Step::gate, row.input<Element>(GATE)), 0);
    auto scale = walk.later(only_if(MODULATED, row.input<Parameter>(SCALE)), 0);
    auto shift = walk.later(only_if(MODULATED, row.input<Parameter>(SHIFT)), 0);
    if (STEP == Step::gate_first) x.gate(row.input<Element>(GATE));
    if (residual.present) x.add(residual);

    NoGradient none;
    const auto measured = measure(job, team, walk, x, none);
    if (walk.only_gathers()) return true;
    const auto keep_sum = [&](auto at) {
        if (residual.present) row.store<Stream>(SUM, at, x(at));
    };
    if constexpr (QUANTIZES) {
        const auto plain = [&](auto at) {
            return measured.standardise(x(at)) * with_offset(job, gamma(at));
        };
        return quantize(job, team, walk, row, measured.in_range, gamma, plain, keep_sum);
    } else {
        if (!measured.in_range) return false;
        const auto write_y = [&](auto at) {
            const auto values = x(at);
            const auto xhat = measured.standardise(values), weights = with_offset(job, gamma(at));
            if constexpr (STEP == Step::gate)
                row.store<Element>(Y, at, gate_result(xhat, weights, gate(at)));
            else if constexpr (MODULATED)
                row.store<Element>(Y, at, modulate(xhat, weights, beta(at), scale(at), shift(at)));
            else
                row.store<Element>(Y, at, fma(xhat, weights, beta(at)));
            if (residual.present) row.store<Stream>(SUM, at, values);
        };
        walk.each_own(write_y, gamma, beta, gate, scale, shift);
        return true;
    }
}

extern "C" __global__ void __launch_bounds__(THREADS, 1) normops_forward(const Job job) {
    Team team(job);
    on_row(job, team, first_row(job),
           [&](const auto& walk, const Row& row) { return normalise(job, team, walk, row); });
}
