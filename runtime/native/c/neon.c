/* The kernels for 64-bit Arm. */
#include "sets.h"

#if BUILDS_NEON
#include <arm_neon.h>

#define HAS_DOT_PRODUCT 0
#include "arm.h"
#include "kernels/all.h"

const InstructionSet neon_set = {"neon", all_kernels};
#endif
