/* The product kernels for x86-64 with AVX-VNNI. */
#include "sets.h"

#if BUILDS_AVX_VNNI
#include <immintrin.h>
#include <math.h>
#include <string.h>

#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx2,fma,f16c"))), apply_to = function)
#else
#pragma GCC target("avx2,fma,f16c")
#endif

#define ROWS 6
#define VNNI_PREFIX "%{vex%} "
#include "x86.h"
#include "kernels/products.h"

const InstructionSet avx_vnni_set = {"avx_vnni", product_kernels, &avx2_set};

#ifdef __clang__
#pragma clang attribute pop
#endif
#endif
