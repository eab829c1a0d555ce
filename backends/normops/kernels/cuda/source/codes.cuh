// Quantization: a row's scale, and the nearest int8 or float8_e4m3fn to each value over it.
#pragma once
#include "walks.cuh"

constexpr int LARGEST_CODE = STEP == Step::int8 ? 127 : 448;

// The largest of some magnitudes. As bits, NaN is larger than infinity.
template <class T> struct Peak {
    Bits<T> bits = 0;

    INLINE void add(Peak other) { bits = max(bits, other.bits); }
    INLINE void add(T value) { add(Peak{bit_cast<Bits<T>>(value) << 1 >> 1}); }
    INLINE T value() const { return bit_cast<T>(bits); }
};

// In the low byte. Values saturate. In int8, NaN becomes zero.
template <class T> INLINE unsigned encode(T value) {
    constexpr int FRACTION = FRACTION_BITS<T>, BIAS = sizeof(T) == 4 ? 127 : 1023;
    if (STEP == Step::int8) {
        const T rounded = fmax(fmin(value, T(127)), T(-128)) + ROUNDER<T>;
        return value != value ? 0 : bit_cast<Bits<T>>(rounded);
    }
    // A code is eight times the number of its power of two, plus its count of steps, each an
    // eighth of that power. Adding a number whose last place is one step leaves that count.
    const T size = fmin(fabs(value), T(448));
    const Bits<T> exponent = bit_cast<Bits<T>>(fmax(size, T(0x1p-6))) >> FRACTION;
    const T large = bit_cast<T>((exponent + FRACTION - 3) << FRACTION);
    const unsigned code = bit_cast<Bits<T>>(size + large) + 8 * (exponent - (BIAS - 6));
    return value != value ? 0x7f : code | (bit_cast<Bits<T>>(value) >> (8 * sizeof(T) - 8) & 0x80);
}

template <class F> INLINE void store_codes(const Job& job, const Row& row, Whole at, F code) {
    using Word = Either<VECTOR == 8, unsigned long long, Either<VECTOR == 4, unsigned, unsigned short>>;
    Word word = 0;
#pragma unroll
    for (int j = 0; j < VECTOR; ++j) word |= Word(code(j) & 0xff) << 8 * j;
    write(at.in<1>(job.outputs[Y] + row.number * job.width), word);
}

template <class N, int LENGTH, class F>
INLINE void store_codes(const Job& job, const Row& row, Ragged<N, LENGTH> at, F code) {
    char* first = job.outputs[Y] + row.number * job.width + at.column;
#pragma unroll
    for (int j = 0; j < LENGTH; ++j)
        if (j < at.count) write<unsigned char>(first + j * at.pitch, code(j));
}
