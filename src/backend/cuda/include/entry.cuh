// All that differs between a GPU and the host.
//
// A kernel is a struct of arguments, laid out as its Rust twin, whose `run` is the work of one thread.
// Threads share nothing within a launch, so running them one by one, in any order, is exact.
#pragma once

#include <math.h>
#include <stdint.h>
#include <string.h>

typedef uint8_t u8;
typedef uint16_t u16;
typedef uint32_t u32;
typedef uint64_t u64;

enum Kind : u32 { F32, BF16, F16, F64 };

struct Grid {
    u64 threads;
    Kind kind;  // Of the activations.
    u32 lanes;  // Neighbouring elements that a thread takes at once: 1 or 4.
};

#ifdef __CUDACC__

#define FN __device__ __forceinline__
#define UNROLL _Pragma("unroll")
#define EXPECT(condition)

// Without this, taking the arguments' address may copy them into each thread's local memory.
#if __CUDA_ARCH__ >= 700
#define IN_PLACE __grid_constant__
#else
#define IN_PLACE
#endif

#define ENTRY(Kernel, dispatch)                                                            \
    extern "C" __global__ void run##Kernel(const Grid grid, const IN_PLACE Kernel kernel) { \
        u64 thread = (u64)blockIdx.x * blockDim.x + threadIdx.x;                           \
        if (thread < grid.threads) dispatch(kernel, grid, thread);                         \
    }

FN float from_f16(u16 bits) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
}

FN u16 to_f16(float value) {
    u16 bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
    return bits;
}

#else

#define FN inline
#define UNROLL
#define EXPECT(condition) \
    if (!(condition)) throw "an access is out of bounds or misaligned"

// Returns what went wrong, or null. Odd threads run backwards and even ones forwards, so that a
// thread that relies on another gives a wrong result.
#define ENTRY(Kernel, dispatch)                                                           \
    extern "C" const char *run##Kernel(Grid grid, const Kernel *kernel, u64 size) {       \
        if (size != sizeof(Kernel)) return "its Rust twin has another size";              \
        try {                                                                             \
            for (u64 pair = grid.threads / 2; pair--;) dispatch(*kernel, grid, 2 * pair + 1); \
            for (u64 even = 0; even < grid.threads; even += 2) dispatch(*kernel, grid, even); \
        } catch (const char *fault) {                                                     \
            return fault;                                                                 \
        }                                                                                 \
        return nullptr;                                                                   \
    }

FN float from_f16(u16 bits) {
    int exponent = bits >> 10 & 31, fraction = bits & 1023;
    float size = exponent == 31 ? (fraction ? NAN : INFINITY)
               : exponent == 0  ? ldexpf(fraction, -24)
                                : ldexpf(fraction + 1024, exponent - 25);
    return bits >> 15 ? -size : size;
}

FN u16 to_f16(float value) {
    u16 sign = signbit(value) ? 0x8000 : 0;
    float size = fabsf(value);
    if (!(size < 65520.0f)) return sign | (size == size ? 0x7c00 : 0x7fff);
    int exponent = ilogbf(fmaxf(size, 0x1p-14f));
    // The leading one, and a fraction that rounds up to the next power of two, carry into the exponent.
    return sign | (((exponent + 14) << 10) + (int)nearbyintf(ldexpf(size, 10 - exponent)));
}

#endif
