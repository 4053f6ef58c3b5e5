/* Chooses the instruction set at run time, and makes the checks that all kernels share. */
#include <string.h>

#include "sets.h"

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

const char UNSUITED[] = "unsuited";

static bool always(void) { return true; }

#if BUILDS_AVX2
static bool has_avx2(void) {
    unsigned a, b, c, d;
    __builtin_cpu_init();
    return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
           __get_cpuid(1, &a, &b, &c, &d) && c & bit_F16C;
}
#endif

#if BUILDS_AVX_VNNI
static bool has_avx_vnni(void) {
#ifdef EMULATE_VNNI
    return has_avx2();
#else
    unsigned a, b, c, d; /* only the newest compilers have a name for this feature */
    return has_avx2() && __get_cpuid_count(7, 1, &a, &b, &c, &d) && a & 1 << 4;
#endif
}
#endif

#if BUILDS_AVX512 || BUILDS_AVX512_VNNI
static bool has_avx512(void) {
    return has_avx2() && __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512bw") &&
           __builtin_cpu_supports("avx512dq");
}
#endif

#if BUILDS_AVX512_VNNI
static bool has_avx512_vnni(void) { return has_avx512() && __builtin_cpu_supports("avx512vnni"); }
#endif

#if BUILDS_NEON_DOT
static bool has_neon_dot(void) {
#if defined(__ARM_FEATURE_DOTPROD) /* the compiler's baseline has it, as on Apple's processors */
    return true;
#elif defined(HWCAP_ASIMDDP)
    return getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
#else
    return false;
#endif
}
#endif

static const struct {
    const InstructionSet *set;
    bool (*runs_here)(void);
} candidates[] = {
#if BUILDS_AVX512_VNNI
    {&avx512_vnni_set, has_avx512_vnni},
#endif
#if BUILDS_AVX512_VNNI_256
    {&avx512_vnni_256_set, has_avx512_vnni},
#endif
#if BUILDS_AVX_VNNI
    {&avx_vnni_set, has_avx_vnni},
#endif
#if BUILDS_AVX512
    {&avx512_set, has_avx512},
#endif
#if BUILDS_AVX2
    {&avx2_set, has_avx2},
#endif
#if BUILDS_NEON_DOT
    {&neon_dot_set, has_neon_dot},
#endif
#if BUILDS_NEON
    {&neon_set, always},
#endif
    {&portable_set, always},
};

enum { CANDIDATES = sizeof candidates / sizeof *candidates };
static const InstructionSet *usable[CANDIDATES];

/* Once, since asking the processor is slow in a virtual machine. */
__attribute__((constructor)) static void ask_processor(void) {
    for (int index = 0, count = 0; index < CANDIDATES; index++)
        if (candidates[index].runs_here()) usable[count++] = candidates[index].set;
}

const InstructionSet *instruction_set(int index) {
    return index < CANDIDATES ? usable[index] : NULL;
}

const Kernel *find_kernel(const InstructionSet *set, const char *name) {
    for (const Kernel *const *kernel = set->kernels; *kernel; kernel++)
        if (strcmp((*kernel)->name, name) == 0) return *kernel;
    return set->base ? find_kernel(set->base, name) : NULL;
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
