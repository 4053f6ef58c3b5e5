/* The kernels for x86-64 with AVX2. */
#include "sets.h"

#if BUILDS_AVX2
#include <immintrin.h>
#include <math.h>
#include <string.h>

#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx2,fma,f16c"))), apply_to = function)
#else
#pragma GCC target("avx2,fma,f16c")
#endif

#define ROWS 6
#include "x86.h"
#include "kernels/all.h"

const InstructionSet avx2_set = {"avx2", all_kernels};

#ifdef __clang__
#pragma clang attribute pop
#endif
#endif
