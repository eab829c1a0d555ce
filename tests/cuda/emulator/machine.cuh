// Stands in for the kernels' machine.cuh, and for what NVRTC declares by itself.
#pragma once
#include "runtime.h"

#define INLINE inline
#define OUT_OF_LINE static
#define __device__
#define __global__
#define __launch_bounds__(...)
#define memcpy __builtin_memcpy

struct alignas(16) uint4 {
    unsigned x, y, z, w;
};

template <class T> T read(const char* address) {
    emulator::check(address, sizeof(T), sizeof(T), emulator::READ);
    return *reinterpret_cast<const T*>(address);
}
inline uint4 read_once(const char* address) { return read<uint4>(address); }
inline uint4 read_now(const char* address) { return read<uint4>(address); }
inline void prefetch(const char* address) { emulator::check(address, 1, 1, emulator::PREFETCH); }

template <class T> void write(char* address, T value) {
    emulator::check(address, sizeof(T), sizeof(T), emulator::WRITE);
    *reinterpret_cast<T*>(address) = value;
}

template <class T> T& shared(int offset) {
    return *reinterpret_cast<T*>(emulator::shared(offset, sizeof(T), alignof(T)));
}

template <class T> T afresh(T value) { return value; }

inline float from_float16(unsigned short bits) { return __builtin_bit_cast(_Float16, bits); }
inline unsigned to_float16_pair(float low, float high) {
    const auto bits = [](float value) -> unsigned {
        return __builtin_bit_cast(unsigned short, _Float16(value));
    };
    return bits(low) | bits(high) << 16;
}

inline void whole_warp(unsigned mask) {
    if (mask != 0xffffffff) emulator::fail("an exchange among part of a warp");
}
inline unsigned __shfl_xor_sync(unsigned mask, unsigned value, int distance) {
    whole_warp(mask);
    return emulator::wait(emulator::SHUFFLE, value, distance);
}
inline unsigned __ballot_sync(unsigned mask, bool holds) {
    whole_warp(mask);
    return emulator::wait(emulator::BALLOT, holds);
}
inline bool __any_sync(unsigned mask, bool holds) { return __ballot_sync(mask, holds); }
inline bool __syncthreads_or(bool holds) { return emulator::wait(emulator::BARRIER, holds); }
inline void __syncthreads() { __syncthreads_or(false); }

inline int __clz(int value) { return value ? __builtin_clz(value) : 32; }
inline double __hiloint2double(unsigned high, unsigned low) {
    return __builtin_bit_cast(double, (unsigned long long)high << 32 | low);
}

template <class T> T min(T a, T b) { return b < a ? b : a; }
template <class T> T max(T a, T b) { return a < b ? b : a; }

inline float fma(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
inline double fma(double a, double b, double c) { return __builtin_fma(a, b, c); }
inline float fmax(float a, float b) { return __builtin_fmaxf(a, b); }
inline double fmax(double a, double b) { return __builtin_fmax(a, b); }
inline float fmin(float a, float b) { return __builtin_fminf(a, b); }
inline double fmin(double a, double b) { return __builtin_fmin(a, b); }
inline float fabs(float a) { return __builtin_fabsf(a); }
inline double fabs(double a) { return __builtin_fabs(a); }
inline bool isfinite(float a) { return __builtin_isfinite(a); }
inline bool isfinite(double a) { return __builtin_isfinite(a); }
inline double frexp(double a, int* exponent) { return __builtin_frexp(a, exponent); }
inline double ldexp(double a, int exponent) { return __builtin_ldexp(a, exponent); }

// A GPU's rsqrtf may be two units in the last place off, and its rsqrt one. These are as poor.
inline float rsqrtf(float a) {
    const double error = __builtin_bit_cast(unsigned, a) & 1 ? 0x1.8p-24 : -0x1.8p-24;
    return (1 + error) / __builtin_sqrt(a);
}
inline double rsqrt(double a) { return 1 / __builtin_sqrt(a); }
