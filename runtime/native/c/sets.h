/* The instruction sets, and which of them this compiler can build. */
#include "kernel.h"

#ifdef __clang__
#define COMPILER_IS_RECENT (__clang_major__ >= 13)
#else
#define COMPILER_IS_RECENT (__GNUC__ >= 11)
#endif

#if defined(__x86_64__)
#define BUILDS_AVX2 1
#ifndef BUILDS_AVX_VNNI /* setup.py may leave these three out */
#define BUILDS_AVX_VNNI COMPILER_IS_RECENT
#endif
#ifndef BUILDS_AVX512
#define BUILDS_AVX512 COMPILER_IS_RECENT
#endif
#ifndef BUILDS_AVX512_VNNI
#define BUILDS_AVX512_VNNI COMPILER_IS_RECENT
#endif
#ifdef FOR_TESTS /* it is never the fastest, but lets such a processor run avx_vnni's code */
#define BUILDS_AVX512_VNNI_256 COMPILER_IS_RECENT
#endif
#elif defined(__aarch64__)
#define BUILDS_NEON 1
#define BUILDS_NEON_DOT COMPILER_IS_RECENT
#endif

extern const InstructionSet portable_set, avx2_set, avx_vnni_set, avx512_vnni_256_set, avx512_set,
    avx512_vnni_set, neon_set, neon_dot_set;
