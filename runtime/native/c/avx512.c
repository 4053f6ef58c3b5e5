/* The product kernels for x86-64 with AVX-512, but without its VNNI. */
#include "sets.h"

#if BUILDS_AVX512
#include <immintrin.h>
#include <math.h>
#include <string.h>

#ifdef __clang__
#pragma clang attribute push(                                                    \
    __attribute__((target("avx2,fma,f16c,avx512f,avx512vl,avx512bw,avx512dq"))), \
    apply_to = function)
#else
#pragma GCC target("avx2,fma,f16c,avx512f,avx512vl,avx512bw,avx512dq")
#endif

#define HAS_VNNI 0
#include "x86_512.h"
#include "kernels/products.h"

const InstructionSet avx512_set = {"avx512", product_kernels, &avx2_set};

#ifdef __clang__
#pragma clang attribute pop
#endif
#endif
