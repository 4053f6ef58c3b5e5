/* Vector types, and the operations that an instruction set provides. Its file first describes it:
 *
 *   LANES          32-bit lanes in a vector
 *   ROWS, PANEL    the pixels and the filters of a tile, whose sums must fit in the registers
 *   DOT_SATURATES  whether `dot_bytes` adds each two products in 16 bits
 *   DOT_IS_SIGNED  whether it takes its first bytes as signed numbers, like its second
 *
 * Then it includes this, defines what is declared here, and includes the kernels. */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "interface.h"
#include "pool.h"

#define INLINE static inline __attribute__((always_inline))
#ifdef ROLLED /* a sanitized build compiles much faster so */
#define UNROLLED
#elif defined(__clang__) /* given a count, it unrolls before inlining has told it the bounds */
#define UNROLLED _Pragma("clang loop unroll(full)")
#else
#define UNROLLED _Pragma("GCC unroll 16")
#endif

typedef float Floats __attribute__((vector_size(LANES * 4)));
typedef int32_t Ints __attribute__((vector_size(LANES * 4)));
typedef uint32_t Words __attribute__((vector_size(LANES * 4))); /* for sums that may wrap */
typedef uint16_t Halves __attribute__((vector_size(LANES * 4)));
typedef uint64_t Longs __attribute__((vector_size(LANES * 4)));

enum { PANEL_BYTES = 4 * PANEL, VECTORS = PANEL / LANES };
_Static_assert(PANEL % (2 * LANES) == 0, "codes are stored from two vectors at a time");
#define EACH_VECTOR UNROLLED for (int v = 0; v < VECTORS; v++)

INLINE Floats multiply_add(Floats a, Floats b, Floats c);       /* fused where that is fast */
INLINE Floats fused_multiply_add(Floats a, Floats b, Floats c); /* always one rounding */
INLINE Floats at_least(Floats x, Floats low);                   /* NaN gives `low` */
INLINE Floats at_most(Floats x, Floats high);                   /* NaN gives `high` */
INLINE Floats round_even(Floats x);
INLINE Ints round_to_ints(Floats x); /* for magnitudes below 2^22 */
INLINE Floats square_root(Floats x);
INLINE bool any(Ints mask);
INLINE Longs even_products(Words a, Words b); /* of the even lanes, as signed numbers */

/* The dot products. They add to each lane the products of its four bytes, or of its two signed
 * halves. Sums wrap. */
INLINE Words dot_bytes(Words sums, Words a, Words b);
INLINE Words dot_halves(Words sums, Words a, Words b);

/* The steps of a dot product that saturates. Kernels that know their numbers to be small widen
 * less often. The first adds the products of each half's two bytes, unsigned in `a` and signed in
 * `b`. The caller has made sure that the sum fits in 16 bits. */
INLINE Halves byte_products(Words a, Words b);
INLINE Words add_halves_of_lanes(Halves v); /* as signed numbers */
INLINE Words accumulate(Words sums, Words v);
INLINE Words accumulate_halves(Words sums, Halves v);

#if DOT_SATURATES
INLINE Words dot_bytes(Words sums, Words a, Words b) {
    return accumulate(sums, add_halves_of_lanes(byte_products(a, b)));
}
#endif

/* `dot_bytes`, given that `a` or else `b` has one word in all its lanes. */
#if DOT_TAKES_A_LANE
INLINE Words dot_with_splat(Words sums, Words a, Words b, bool is_a);
#else
INLINE Words dot_with_splat(Words sums, Words a, Words b, bool is_a) {
    return dot_bytes(sums, a, b);
}
#endif

INLINE Words shuffle_bytes(Words bytes, Words order); /* within each 16 bytes */
INLINE Floats pick(Floats table, Words lanes);
INLINE Floats pick_of_16(const float *table, Words indices); /* by their low four bits */
INLINE Words load_shorts(const char *from);                  /* LANES unsigned ones */
INLINE Floats load_float16s(const char *from);
INLINE Floats round_to_float16(Floats x);
INLINE Ints load_bytes(const char *from, bool is_signed);             /* LANES of them */
INLINE Halves load_bytes_as_halves(const char *from, bool is_signed); /* 2 * LANES */
INLINE void store_low_bytes(char *to, Ints first, Ints second);
INLINE void store_low_shorts(char *to, Ints first, Ints second);
INLINE void transpose(Words rows[LANES]);

INLINE Words load_words(const void *from) {
    Words v;
    memcpy(&v, from, sizeof v);
    return v;
}
INLINE Floats load(const void *from) { return (Floats)load_words(from); }
INLINE void store_words(void *to, Words v) { memcpy(to, &v, sizeof v); }
INLINE void store(void *to, Floats v) { store_words(to, (Words)v); }
INLINE Floats splat(float x) { return x - (Floats){0}; }
INLINE Words splat_word(const void *from) {
    uint32_t x;
    memcpy(&x, from, 4);
    return x + (Words){0};
}
INLINE Words lane_numbers(void) {
    Words numbers = {0};
    UNROLLED for (int lane = 0; lane < LANES; lane++)
        numbers[lane] = (uint32_t)lane;
    return numbers;
}
INLINE Floats to_floats(Ints v) { return __builtin_convertvector(v, Floats); }
INLINE Floats magnitude(Floats x) { return (Floats)((Ints)x & INT32_MAX); }

INLINE Floats load_floats(const char *from, Storage storage) {
    return storage == AS_FLOAT16    ? load_float16s(from)
           : storage == AS_BFLOAT16 ? (Floats)(load_shorts(from) << 16)
                                    : load(from);
}

INLINE Floats choose(Ints mask, Floats a, Floats b) {
    return (Floats)((mask & (Ints)a) | (~mask & (Ints)b));
}

INLINE Floats round_to_bfloat16(Floats x) {
    Words bits = (Words)x;
    return choose(x != x, x, (Floats)((bits + 0x7fff + (bits >> 16 & 1)) & 0xffff0000));
}

/* As in numpy, a NaN on either side gives NaN. */
INLINE Floats maximum(Floats a, Floats b) { return (Floats)((Ints)at_least(a, b) | (a != a)); }
INLINE Floats minimum(Floats a, Floats b) { return (Floats)((Ints)at_most(a, b) | (a != a)); }

INLINE int byte_at(const char *from, bool is_signed) {
    return is_signed ? (int)(int8_t)*from : (int)(uint8_t)*from;
}

/* For a few bytes, calling memcpy costs more than moving them. */
INLINE void copy_bytes(char *to, const char *from, int64_t count) {
#define FROM_BOTH_ENDS(n) memcpy(to, from, n), memcpy(to + (count - n), from + (count - n), n)
    __asm__("" : "+r"(to), "+r"(from)); /* or GCC warns of paths that a small array never takes */
    if (count > 64) memcpy(to, from, (size_t)count);
    else if (count >= 32) FROM_BOTH_ENDS(32);
    else if (count >= 16) FROM_BOTH_ENDS(16);
    else if (count >= 8) FROM_BOTH_ENDS(8);
    else if (count >= 4) FROM_BOTH_ENDS(4);
    else if (count >= 2) FROM_BOTH_ENDS(2);
    else if (count) *to = *from;
}

INLINE void copy_run(char *to, int64_t to_stride, const char *from, int64_t from_stride,
                     int64_t count, int64_t itemsize) {
    if (to_stride == itemsize && from_stride == itemsize) copy_bytes(to, from, count * itemsize);
    else if (itemsize == 4)
        for (int64_t i = 0; i < count; i++) memcpy(to + i * to_stride, from + i * from_stride, 4);
    else if (itemsize == 1)
        for (int64_t i = 0; i < count; i++) to[i * to_stride] = from[i * from_stride];
    else
        for (int64_t i = 0; i < count; i++)
            copy_bytes(to + i * to_stride, from + i * from_stride, itemsize);
}

/* Fewer than LANES floats, perhaps none. An instruction set that HAS_MASKS defines these. */
INLINE Floats load_part(const void *from, int64_t count, float filler);
INLINE void store_part(void *to, int64_t count, Floats v);

#ifndef HAS_MASKS
INLINE Floats load_part(const void *from, int64_t count, float filler) {
    Floats v = splat(filler);
    for (int lane = 0; lane < count; lane++)
        v[lane] = ((Floats)splat_word((const char *)from + 4 * lane))[0];
    return v;
}

INLINE void store_part(void *to, int64_t count, Floats v) {
    for (int lane = 0; lane < count; lane++) ((float *)to)[lane] = v[lane];
}
#endif

/* The first `count` floats, if there are fewer than LANES, with `filler` after them. */
INLINE Floats load_some(const void *from, int64_t count, float filler) {
    return count >= LANES ? load(from) : load_part(from, count, filler);
}

INLINE void store_some(float *to, int64_t count, Floats v) {
    if (count >= LANES) store(to, v);
    else store_part(to, count, v);
}

INLINE float sum_of_lanes(Floats v) {
    UNROLLED for (uint32_t width = LANES / 2; width; width /= 2)
        v += pick(v, lane_numbers() ^ width);
    return v[0];
}

/* No lane may be NaN. */
INLINE float largest_lane(Floats v) {
    UNROLLED for (uint32_t width = LANES / 2; width; width /= 2)
        v = at_least(pick(v, lane_numbers() ^ width), v);
    return v[0];
}

/* Lane i of the result is the sum of vector i's lanes. It overwrites the vectors. */
INLINE Floats sums_of_vectors(Floats v[LANES]) {
    UNROLLED for (uint32_t width = LANES / 2; width; width /= 2) {
        Ints upper = (lane_numbers() & width) != 0;
        UNROLLED for (uint32_t i = 0; i < width; i++)
            v[i] = choose(upper, v[i + width], v[i]) +
                   pick(choose(upper, v[i], v[i + width]), lane_numbers() ^ width);
    }
    return v[0];
}

/* Asks early for memory that will be read. Any address may be asked for. */
INLINE void prefetch(const void *base, int64_t offset) {
    __builtin_prefetch((const void *)((uintptr_t)base + (uintptr_t)offset), 0, 2);
}
