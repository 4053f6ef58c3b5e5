/* The code of avx_vnni.c in the encoding of AVX-512 VNNI, for processors that have only that. */
#include "sets.h"

#if BUILDS_AVX512_VNNI_256
#include <immintrin.h>
#include <math.h>
#include <string.h>

#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx2,fma,f16c"))), apply_to = function)
#else
#pragma GCC target("avx2,fma,f16c")
#endif

#define ROWS 6
#define VNNI_PREFIX ""
#undef EMULATE_VNNI
#include "x86.h"
#include "kernels/products.h"

const InstructionSet avx512_vnni_256_set = {"avx512_vnni_256", product_kernels, &avx2_set};

#ifdef __clang__
#pragma clang attribute pop
#endif
#endif
