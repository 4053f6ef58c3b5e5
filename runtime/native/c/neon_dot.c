/* The product kernels for 64-bit Arm with the dot product extension. */
#include "sets.h"

#if BUILDS_NEON_DOT
#include <arm_neon.h>
#include <math.h>
#include <string.h>

#ifdef __clang__
#pragma clang attribute push(__attribute__((target("dotprod"))), apply_to = function)
#elif !defined(__ARM_FEATURE_DOTPROD)
#pragma GCC target("arch=armv8.2-a+dotprod")
#endif

#define HAS_DOT_PRODUCT 1
#include "arm.h"
#include "kernels/products.h"

const InstructionSet neon_dot_set = {"neon_dot", product_kernels, &neon_set};

#ifdef __clang__
#pragma clang attribute pop
#endif
#endif
