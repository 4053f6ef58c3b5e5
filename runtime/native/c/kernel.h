/* What a kernel is. Nothing here or in the kernels knows Python, so that the same code also runs
 * under sanitizers and emulators. */
#ifndef QUANTIR_KERNEL_H
#define QUANTIR_KERNEL_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#if __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "the kernels assume little-endian lanes"
#endif

enum { MAX_RANK = 8, MAX_OPERANDS = 40, ANY = -1, CACHE_LINE = 64 };

/* A strided array. The caller vouches that every index within `shape` is readable memory. */
typedef struct {
    char *data; /* NULL for an absent operand */
    int64_t itemsize, rank, writable;
    int64_t shape[MAX_RANK], strides[MAX_RANK];
} Tensor;

/* NULL on success, UNSUITED for valid operands that numpy should take, or what is wrong. */
typedef const char *Status;
extern const char UNSUITED[];
#define REQUIRE(condition)                                              \
    do {                                                                \
        if (!(condition)) return "operands fail the check " #condition; \
    } while (0)

enum { OPTIONAL = 1, WRITTEN = 2, CONTIGUOUS = 4 };
typedef struct {
    int itemsize, rank, flags;
} Operand;

typedef struct {
    const char *name;
    Status (*run)(const Tensor *operands, int threads);
    Operand operands[MAX_OPERANDS]; /* checked before `run`; an itemsize of 0 ends the list */
} Kernel;

typedef struct InstructionSet {
    const char *name;
    const Kernel *const *kernels;      /* ends with NULL */
    const struct InstructionSet *base; /* has the other kernels, or is NULL */
} InstructionSet;

/* Those that this processor runs, the fastest first. NULL past the last one. */
const InstructionSet *instruction_set(int index);
const Kernel *find_kernel(const InstructionSet *set, const char *name);
/* `operands` has MAX_OPERANDS entries, and those not given are absent. */
Status run_kernel(const Kernel *kernel, const Tensor *operands, int threads);

static inline int64_t smaller(int64_t a, int64_t b) { return a < b ? a : b; }
static inline int64_t larger(int64_t a, int64_t b) { return a > b ? a : b; }
static inline int64_t divide_up(int64_t a, int64_t b) { return (a + b - 1) / b; }
static inline int64_t round_up(int64_t a, int64_t b) { return divide_up(a, b) * b; }

static inline int64_t element_count(const Tensor *t) {
    int64_t count = 1;
    for (int axis = 0; axis < t->rank; axis++) count *= t->shape[axis];
    return count;
}

static inline bool is_contiguous(const Tensor *t) {
    int64_t stride = t->itemsize;
    for (int axis = (int)t->rank - 1; axis >= 0; stride *= t->shape[axis--])
        if (t->shape[axis] != 1 && t->strides[axis] != stride) return false;
    return true;
}

/* Gives `t` the axes of `like` as numpy's broadcasting would, or returns false. */
static inline bool broadcast_like(Tensor *t, const Tensor *like) {
    if (t->rank > like->rank) return false;
    for (int64_t axis = like->rank - 1, own = t->rank - 1; axis >= 0; axis--, own--) {
        bool repeated = own < 0 || t->shape[own] == 1;
        if (!repeated && t->shape[own] != like->shape[axis]) return false;
        t->strides[axis] = repeated ? 0 : t->strides[own];
        t->shape[axis] = like->shape[axis];
    }
    t->rank = like->rank;
    return true;
}

#endif
