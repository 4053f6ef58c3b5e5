/* The product kernels for x86-64 with AVX-512 VNNI, on its 32 registers of 256 bits. */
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

#define ROWS 8
#define VNNI_PREFIX ""
#define HAS_AVX512
#undef EMULATE_VNNI
#include "x86.h"
#include "kernels/products.h"

const InstructionSet avx512_vnni_set = {"avx512_vnni", product_kernels, &avx2_set};

#ifdef __clang__
#pragma clang attribute pop
#endif
#endif
