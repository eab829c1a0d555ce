// Memory access and 16-bit conversion: everything that is written in PTX or takes an address.
// The tests run the other files on the CPU by replacing this one.
#pragma once

#define INLINE __device__ __forceinline__
#define OUT_OF_LINE [[maybe_unused]] static __device__ __noinline__

template <class T> INLINE T read(const char* address) {
    return __ldg(reinterpret_cast<const T*>(address));
}

// For what is not read again. It leaves the first-level cache to gamma and beta.
INLINE uint4 read_once(const char* address) {
    uint4 words;
    asm volatile("ld.global.nc.L1::no_allocate.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
                 : "l"(address));
    return words;
}

// For what all rows share. Unlike `read`, the compiler cannot put it off until its first use.
INLINE uint4 read_now(const char* address) {
    uint4 words;
    asm volatile("ld.global.nc.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
                 : "l"(address));
    return words;
}

INLINE void prefetch(const char* address) {
    asm volatile("prefetch.global.L2 [%0];" : : "l"(address));
}

template <class T> INLINE void write(char* address, T value) {
    *reinterpret_cast<T*>(address) = value;
}

template <class T> INLINE T& shared(int offset) {
    extern __shared__ uint4 memory[];
    return *reinterpret_cast<T*>(reinterpret_cast<char*>(memory) + offset);
}

// The same value, but one that the compiler cannot trace. It then neither computes it again
// for each use, nor holds on to what it derived from it before.
INLINE unsigned afresh(unsigned word) {
    asm volatile("" : "+r"(word));
    return word;
}
INLINE long long afresh(long long number) {
    asm volatile("" : "+l"(number));
    return number;
}

INLINE float from_float16(unsigned short bits) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
}

INLINE unsigned to_float16_pair(float low, float high) {
    unsigned word;
#if __CUDA_ARCH__ >= 800
    asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(word) : "f"(low), "f"(high));
#else
    asm("{ .reg .f16 a, b; cvt.rn.f16.f32 a, %1; cvt.rn.f16.f32 b, %2; mov.b32 %0, {a, b}; }"
        : "=r"(word)
        : "f"(low), "f"(high));
#endif
    return word;
}

#if __CUDA_ARCH__ >= 800
INLINE unsigned to_bfloat16_pair(float low, float high) {
    unsigned word;
    asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(word) : "f"(low), "f"(high));
    return word;
}
#endif
