// A thread's few values of a row: arithmetic on them, and their packed form in each dtype.
#pragma once
#include "numbers.cuh"

template <class N, int LENGTH> struct Vector {
    N at[LENGTH];

    template <class F> INLINE static Vector of(F element) {
        Vector made;
#pragma unroll
        for (int j = 0; j < LENGTH; ++j) made.at[j] = element(j);
        return made;
    }
    Vector() = default;
    INLINE Vector(N value) : Vector(of([&](int) { return value; })) {}

    INLINE friend Vector operator+(Vector a, Vector b) {
        return of([&](int j) { return a.at[j] + b.at[j]; });
    }
    INLINE friend Vector operator-(Vector a, Vector b) {
        return of([&](int j) { return a.at[j] - b.at[j]; });
    }
    INLINE friend Vector operator*(Vector a, Vector b) {
        return of([&](int j) { return a.at[j] * b.at[j]; });
    }
    INLINE friend Vector fma(Vector a, Vector b, Vector c) {
        return of([&](int j) { return fma(a.at[j], b.at[j], c.at[j]); });
    }

    template <class F> INLINE bool any(F holds) const {
        bool found = false;
#pragma unroll
        for (int j = 0; j < LENGTH; ++j) found |= holds(at[j], j);
        return found;
    }

    // Sums are balanced trees, with chains of products at the leaves. For 16-bit data, which has
    // bits to spare, one chain takes the whole vector.
    template <int FROM = 0, int COUNT = LENGTH> INLINE N total() const {
        if constexpr (COUNT == 1) return at[FROM];
        else return total<FROM, COUNT / 2>() + total<FROM + COUNT / 2, COUNT / 2>();
    }
    template <int FROM = 0, int COUNT = LENGTH> INLINE N dot(Vector b) const {
        if constexpr (COUNT == 1) return at[FROM] * b.at[FROM];
        else if constexpr (COUNT == 2 || SIZE<Stream> == 2)
            return fma(at[FROM + COUNT - 1], b.at[FROM + COUNT - 1], dot<FROM, COUNT - 1>(b));
        else return dot<FROM, COUNT / 2>(b) + dot<FROM + COUNT / 2, COUNT / 2>(b);
    }
};

template <class To, class From> INLINE To bit_cast(From from) {
    static_assert(sizeof(To) == sizeof(From));
    To to;
    memcpy(&to, &from, sizeof(To));
    return to;
}

// A value in the scratch, of any size that is made of 32-bit words.
template <class T> struct Words {
    unsigned at[sizeof(T) / 4];
};

template <class T> INLINE void write_words(char* address, T value) {
    const auto words = bit_cast<Words<T>>(value);
#pragma unroll
    for (int i = 0; i < sizeof(T) / 4; ++i) write(address + 4 * i, words.at[i]);
}

template <class T> INLINE T read_words(const char* address) {
    Words<T> words;
#pragma unroll
    for (int i = 0; i < sizeof(T) / 4; ++i) words.at[i] = read<unsigned>(address + 4 * i);
    return bit_cast<T>(words);
}

// Two 16-bit values in a word, the first in its low half.
INLINE float unpack_half(float16, unsigned word, int half) {
    return from_float16(word >> 16 * half);
}
INLINE float unpack_half(bfloat16, unsigned word, int half) {
    return bit_cast<float>(half ? word & 0xffff0000 : word << 16);
}
INLINE unsigned pack_halves(float16, float low, float high) { return to_float16_pair(low, high); }
INLINE unsigned pack_halves(bfloat16, float low, float high) {
#if __CUDA_ARCH__ >= 800
    return to_bfloat16_pair(low, high);
#else
    const auto rounded = [](float value) {
        const unsigned bits = bit_cast<unsigned>(value);
        return value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    };
    return rounded(low) | rounded(high) << 16;
#endif
}

INLINE uint4 ones(float16) { return {0x3c003c00, 0x3c003c00, 0x3c003c00, 0x3c003c00}; }
INLINE uint4 ones(bfloat16) { return {0x3f803f80, 0x3f803f80, 0x3f803f80, 0x3f803f80}; }
INLINE uint4 ones(float32) { return {0x3f800000, 0x3f800000, 0x3f800000, 0x3f800000}; }
INLINE uint4 ones(float64) { return {0, 0x3ff00000, 0, 0x3ff00000}; }

// The narrowest arithmetic that holds a T.
template <class T> using Holder = Either<SIZE<T> == 8, double, float>;

template <class T> INLINE Holder<T> read_scalar(const char* address) {
    if constexpr (SIZE<T> == 2) return unpack_half(T(), read<unsigned short>(address), 0);
    else return read<T>(address);
}

template <class T, class N> INLINE void write_scalar(char* address, N value) {
    if constexpr (SIZE<T> == 2) write<unsigned short>(address, pack_halves(T(), float(value), 0));
    else write(address, T(value));
}

template <class T> INLINE Holder<T> round_to(Holder<T> value) {
    if constexpr (SIZE<T> == 2) return unpack_half(T(), pack_halves(T(), value, 0), 0);
    else return value;
}

// VECTOR values of type T as they lie in memory. Moving one takes 128-bit accesses.
template <class T> struct Packed {
    static constexpr int PARTS = SIZE<T> / SIZE<Element>;
    unsigned words[4 * PARTS];

    template <class F> INLINE static Packed from(F part_at) {
        Packed packed;
#pragma unroll
        for (int i = 0; i < PARTS; ++i) {
            const uint4 part = part_at(i * VECTOR_BYTES);
            packed.words[4 * i] = part.x, packed.words[4 * i + 1] = part.y;
            packed.words[4 * i + 2] = part.z, packed.words[4 * i + 3] = part.w;
        }
        return packed;
    }
    INLINE static Packed load(const char* address) {
        return from([&](int offset) { return read<uint4>(address + offset); });
    }

    template <class F> INLINE void to(F put) const {
#pragma unroll
        for (int i = 0; i < 4 * PARTS; i += 4)
            put(4 * i, uint4{words[i], words[i + 1], words[i + 2], words[i + 3]});
    }
    INLINE void store(char* address) const {
        to([&](int offset, uint4 part) { write(address + offset, part); });
    }

    template <class N> INLINE static Packed of(Vector<N, VECTOR> values) {
        Packed packed;
#pragma unroll
        for (int i = 0; i < 4 * PARTS; ++i) {
            if constexpr (SIZE<T> == 2) {
                packed.words[i] = pack_halves(T(), values.at[2 * i], values.at[2 * i + 1]);
            } else if constexpr (SIZE<T> == 4) {
                packed.words[i] = bit_cast<unsigned>(float(values.at[i]));
            } else {
                packed.words[i] = bit_cast<Index>(values.at[i / 2]) >> 32 * (i % 2);
            }
        }
        return packed;
    }

    template <class N> INLINE Vector<N, VECTOR> values() const {
        return Vector<N, VECTOR>::of([&](int j) -> N {
            if constexpr (SIZE<T> == 2) return unpack_half(T(), afresh(words[j / 2]), j % 2);
            else if constexpr (SIZE<T> == 4) return bit_cast<float>(words[j]);
            else return __hiloint2double(words[2 * j + 1], words[2 * j]);
        });
    }
};
