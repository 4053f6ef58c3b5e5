/* The kernels for x86-64 with AVX-512 and its VNNI. */
#include "sets.h"

#if BUILDS_AVX512_VNNI
#include <immintrin.h>
#include <math.h>
#include <string.h>

#ifdef __clang__
#pragma clang attribute push(                                                               \
    __attribute__((target("avx2,fma,f16c,avx512f,avx512vl,avx512bw,avx512dq,avx512vnni"))), \
    apply_to = function)
#else
#pragma GCC target("avx2,fma,f16c,avx512f,avx512vl,avx512bw,avx512dq,avx512vnni")
#endif

#define HAS_VNNI 1
#include "x86_512.h"
#include "kernels/all.h"

const InstructionSet avx512_vnni_set = {"avx512_vnni", all_kernels};

#ifdef __clang__
#pragma clang attribute pop
#endif
#endif
