/* Chooses the instruction set at run time, and makes the checks that all kernels share. */
#include <string.h>

#include "kernel.h"

const char UNSUITED[] = "unsuited";

extern const InstructionSet portable_set, avx2_set, neon_set;

const InstructionSet *instruction_set(int index) {
#if defined(__x86_64__)
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && index-- == 0)
        return &avx2_set;
#elif defined(__aarch64__)
    if (index-- == 0) return &neon_set;
#endif
    return index == 0 ? &portable_set : NULL;
}

const Kernel *find_kernel(const InstructionSet *set, const char *name) {
    for (const Kernel *const *kernel = set->kernels; *kernel; kernel++)
        if (strcmp((*kernel)->name, name) == 0) return *kernel;
    return NULL;
}

static Status check_operand(const Operand *expected, const Tensor *t) {
    if (!t->data) {
        REQUIRE(expected->itemsize == 0 || expected->flags & OPTIONAL);
        return NULL;
    }
    REQUIRE(expected->itemsize == t->itemsize || (expected->itemsize == ANY && t->itemsize > 0));
    REQUIRE(expected->rank == t->rank || expected->rank == ANY);
    REQUIRE(t->writable || !(expected->flags & WRITTEN));
    /* With no empty operand and no vast broadcast one, no size computed from them overflows. */
    double count = 1;
    uint64_t offsets = (uintptr_t)t->data;
    for (int axis = 0; axis < t->rank; axis++) {
        count *= (double)t->shape[axis];
        offsets |= (uint64_t)t->strides[axis];
    }
    if (count < 1 || count > 0x1p40 || offsets % (uint64_t)t->itemsize) return UNSUITED;
    REQUIRE(!(expected->flags & CONTIGUOUS) || is_contiguous(t));
    return NULL;
}

Status run_kernel(const Kernel *kernel, const Tensor *operands, int threads) {
    for (int index = 0; index < MAX_OPERANDS; index++) {
        Status status = check_operand(&kernel->operands[index], &operands[index]);
        if (status) return status;
    }
    return kernel->run(operands, threads);
}
