// Scalar arithmetic: a number of unlimited range, and sums that carry their rounding error.
#pragma once
#include "job.cuh"

// fraction * 2^exponent. It rounds as a double does, but neither overflows nor underflows.
struct Ranged {
    static constexpr int OF_ZERO = -(1 << 20);
    double fraction;
    Index exponent;

    Ranged() = default;
    INLINE Ranged(double value, int shift = 0) {
        int own = 0;
        fraction = isfinite(value) ? frexp(value, &own) : value;
        exponent = value == 0 ? OF_ZERO : own + shift;
    }
    INLINE explicit operator double() const { return ldexp(fraction, int(exponent)); }
    INLINE explicit operator float() const { return float(double(*this)); }
};

OUT_OF_LINE Ranged fma(Ranged a, Ranged b, Ranged c) {
    const int product = a.exponent + b.exponent, addend = c.exponent, top = max(product, addend);
    // Beside the larger term, 2^-200 is as good as anything smaller.
    const auto weight = [top](int exponent) {
        return __hiloint2double((1023 + max(exponent - top, -200)) << 20, 0);
    };
    return Ranged(fma(a.fraction * weight(product), b.fraction, c.fraction * weight(addend)), top);
}

INLINE Ranged operator-(Ranged a) {
    a.fraction = -a.fraction;
    return a;
}
INLINE Ranged operator+(Ranged a, Ranged b) { return fma(a, Ranged(1), b); }
INLINE Ranged operator-(Ranged a, Ranged b) { return a + -b; }
INLINE Ranged operator*(Ranged a, Ranged b) { return fma(a, b, Ranged(-0.0)); }
INLINE bool operator>(Ranged a, Ranged b) { return (a - b).fraction > 0; }
INLINE bool operator!=(Ranged a, Ranged b) { return (a - b).fraction != 0; }
INLINE bool isfinite(Ranged a) { return isfinite(a.fraction); }

// 1 / sqrt(a), within two units in the last place.
INLINE float rough_inverse_root(float a) { return rsqrtf(a); }
INLINE double rough_inverse_root(double a) { return rsqrt(a); }
INLINE Ranged rough_inverse_root(Ranged a) {
    return Ranged(rsqrt(a.exponent & 1 ? 2 * a.fraction : a.fraction), -int(a.exponent >> 1));
}

// The arithmetic of the careful path. No product of the operands leaves its range.
using Wide = Either<sizeof(Real) == 8 || STEP == Step::gate_first, Ranged, double>;

// The quick path takes squares and gradients between 1 / ROOM and ROOM. The rest of Real's
// range is then enough for their products and sums.
constexpr Real ROOM = Real(sizeof(Real) == 8 ? 0x1p512 : 0x1p64);

template <class N> constexpr bool QUICK = sizeof(N) == sizeof(Real);

// Whether N has bits to spare for results of type T. A thread that sums a whole row needs them all.
template <class N, class T> constexpr bool AMPLE = !ACROSS && SIZE<T> < (sizeof(N) == 4 ? 4 : 8);

template <class N> struct PlainSum {
    N high = N(0);

    INLINE void add(N term) { high = high + term; }
    INLINE void add(PlainSum other) { add(other.high); }
    INLINE N value() const { return high; }
};

template <class N> struct CompensatedSum {
    N high = N(0), low = N(0);

    INLINE void add(N term) {
        const N total = high + term, taken = total - high;
        low = low + ((high - (total - taken)) + (term - taken));
        high = total;
    }
    // a.add(b) and b.add(a) give the same bits.
    INLINE void add(CompensatedSum other) {
        low = low + other.low;
        add(other.high);
    }
    INLINE N value() const { return isfinite(high) ? high + low : high; }
};

// A sum in N that is good enough for results of type T.
template <class N, class T> using Sum = Either<AMPLE<N, T>, PlainSum<N>, CompensatedSum<N>>;

// Several sums that are gathered together.
template <class S, int COUNT> struct Sums {
    S at[COUNT];

    INLINE void add(const Sums& other) {
#pragma unroll
        for (int i = 0; i < COUNT; ++i) at[i].add(other.at[i]);
    }
};

// 1 / sqrt(squares / count).
template <class N> INLINE N inverse_rms(PlainSum<N> squares, N count, N per_element) {
    return rough_inverse_root(squares.value() * per_element);
}

// One Newton step, on a residual that is all but exact, leaves only the last rounding.
template <class N> INLINE N inverse_rms(CompensatedSum<N> squares, N count, N per_element) {
    const N guess = rough_inverse_root(squares.value() * per_element);
    const N product = squares.high * guess;
    const N lost = fma(squares.low, guess, fma(squares.high, guess, -product));
    const N residual = fma(-lost, guess, fma(-product, guess, count));
    return isfinite(residual) ? fma(residual * per_element, guess * N(0.5), guess) : guess;
}
