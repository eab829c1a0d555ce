// silu(gate) = gate / (1 + exp(-gate)): quickly for ordinary values, and carefully for any.
#pragma once
#include "vectors.cuh"

constexpr Real LOW_GATE = -64;  // Down to here, exp(-gate) is far from overflow.
constexpr double LOWEST_GATE = sizeof(Real) == 8 ? -4000 : -400;  // A lower one counts as this.

template <class T> using Bits = Either<sizeof(T) == 4, unsigned, unsigned long long>;
template <class T> constexpr int FRACTION_BITS = sizeof(T) == 4 ? 23 : 52;
// Adding this rounds to an integer, and leaves that in the low bits.
template <class T> constexpr T ROUNDER = T(3ULL << (FRACTION_BITS<T> - 1));

template <class T> struct Exponential {
    T fraction;
    int exponent;
};

template <int FROM, int DEGREE, class T> INLINE T taylor(T rest, double coefficient) {
    if constexpr (FROM == DEGREE) return T(coefficient);
    else return fma(taylor<FROM + 1, DEGREE>(rest, coefficient / (FROM + 1)), rest, T(coefficient));
}

// exp(power), as precise as a result of that many bytes needs.
template <int BYTES, class T> INLINE Exponential<T> exponential(T power) {
    // ln 2 in two parts. The first has so few bits that its product with n is exact.
    constexpr double HIGH = sizeof(T) == 4 ? 0.693359375 : 0.6931471803691238;
    constexpr double LOW = sizeof(T) == 4 ? -2.1219444005469057e-4 : 1.9082149292705877e-10;
    const T rounded = fma(power, T(1 / (HIGH + LOW)), ROUNDER<T>), n = rounded - ROUNDER<T>;
    const T rest =
        BYTES == 2 ? fma(n, T(-HIGH - LOW), power) : fma(n, T(-LOW), fma(n, T(-HIGH), power));
    constexpr int DEGREE = BYTES == 2 ? 4 : BYTES == 4 ? 7 : 13;
    return {taylor<0, DEGREE>(rest, 1), short(bit_cast<Bits<T>>(rounded))};
}

INLINE double with_exponent(double fraction, int exponent, double) { return ldexp(fraction, exponent); }
INLINE Ranged with_exponent(double fraction, int exponent, Ranged) { return {fraction, exponent}; }

OUT_OF_LINE Wide careful_silu(double gate) {
    const auto odds = exponential<8>(-fmin(fmax(gate, LOWEST_GATE), 200.0));
    const int apart = max(odds.exponent - 100, 0);  // Beside 2^100, the 1 no longer counts.
    const double sigmoid = 1 / (1 + ldexp(odds.fraction, odds.exponent - apart));
    // silu(-inf) is -inf * 0.
    return Wide(gate < 0 ? fma(0.0, gate, gate) : gate) * with_exponent(sigmoid, -apart, Wide());
}

// value * silu(gate), or NaN where the gate is low or the product overflows.
INLINE Real quickly_gated(Real value, Real gate) {
    const Real product = value * gate;
    const auto odds = exponential<SIZE<Element>>(fmax(-gate, LOW_GATE));
    const auto shifted = Bits<Real>(odds.exponent) << FRACTION_BITS<Real>;
    const Real total = 1 + bit_cast<Real>(bit_cast<Bits<Real>>(odds.fraction) + shifted);
    return fma(product, Real(0), gate) >= LOW_GATE ? product / total : Real(bit_cast<float>(0x7fffffff));
}

// x * silu(gate). NaN in a quick value sends its row to the careful path.
template <class N, int LENGTH>
INLINE Vector<N, LENGTH> gated_input(Vector<N, LENGTH> x, Vector<N, LENGTH> gate) {
    return Vector<N, LENGTH>::of([&](int j) -> N {
        if constexpr (QUICK<N>) {
            const N gated = quickly_gated(x.at[j], gate.at[j]);
            const bool underflowed = gated == 0 && x.at[j] != 0 && gate.at[j] != 0;
            return underflowed ? N(bit_cast<float>(0x7fffffff)) : gated;
        } else {
            return x.at[j] * careful_silu(double(gate.at[j]));
        }
    });
}
