/* Vector types of LANES lanes. An instruction set's file includes this, defines the operations
 * declared here, and then includes kernels/all.h. */
#include <math.h>
#include <string.h>

#include "kernel.h"
#include "pool.h"

#define INLINE static inline __attribute__((always_inline))
#ifndef UNROLLED /* a sanitized build compiles much faster without */
#define UNROLLED _Pragma("GCC unroll 16")
#endif

typedef float Floats __attribute__((vector_size(LANES * 4)));
typedef int32_t Ints __attribute__((vector_size(LANES * 4)));
typedef uint32_t Words __attribute__((vector_size(LANES * 4))); /* for sums that may wrap */
typedef uint16_t Halves __attribute__((vector_size(LANES * 4)));

INLINE Floats multiply_add(Floats a, Floats b, Floats c);       /* fused where that is fast */
INLINE Floats fused_multiply_add(Floats a, Floats b, Floats c); /* always one rounding */
INLINE Floats at_least(Floats x, Floats low);                   /* NaN gives `low` */
INLINE Floats at_most(Floats x, Floats high);                   /* NaN gives `high` */
INLINE Floats round_even(Floats x);
INLINE Ints round_to_ints(Floats x); /* for magnitudes below 2^22 */
INLINE Floats square_root(Floats x);
INLINE bool any(Ints mask);
INLINE Floats four_then_rest(Floats a,
                             Floats b); /* the first four lanes of `a`, any others of `b` */
/* The steps of the innermost loops. Integer sums wrap. */
INLINE Words pair_products(Words a, Words b); /* of each lane's two signed halves, added */
/* The same for each half's two bytes, unsigned in `a` and signed in `b`. The caller has made sure
 * that the sum fits in 16 bits. */
INLINE Halves byte_products(Words a, Words b);
INLINE Words add_halves_of_lanes(Halves v); /* as signed numbers */
INLINE Words accumulate(Words sums, Words v);
INLINE Halves accumulate_halves(Halves sums, Halves v);

INLINE Words evens_then_odds(Words bytes);                            /* within each eight bytes */
INLINE Ints load_bytes(const char *from, bool is_signed);             /* LANES of them */
INLINE Halves load_bytes_as_halves(const char *from, bool is_signed); /* 2 * LANES */
INLINE void store_low_bytes(char *to, Ints first, Ints second);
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
INLINE Floats to_floats(Ints v) { return __builtin_convertvector(v, Floats); }
INLINE Floats magnitude(Floats x) { return (Floats)((Ints)x & INT32_MAX); }

INLINE Floats choose(Ints mask, Floats a, Floats b) {
    return (Floats)((mask & (Ints)a) | (~mask & (Ints)b));
}

/* As in numpy, a NaN on either side gives NaN. */
INLINE Floats maximum(Floats a, Floats b) { return (Floats)((Ints)at_least(a, b) | (a != a)); }
INLINE Floats minimum(Floats a, Floats b) { return (Floats)((Ints)at_most(a, b) | (a != a)); }

INLINE int byte_at(const char *from, bool is_signed) {
    return is_signed ? (int)(int8_t)*from : (int)(uint8_t)*from;
}

/* The first `count` floats, if there are fewer than LANES, with `filler` after them. */
INLINE Floats load_some(const float *from, int64_t count, float filler) {
    if (count >= LANES) return load(from);
    Floats v = splat(filler);
    for (int lane = 0; lane < count; lane++) v[lane] = from[lane];
    return v;
}

INLINE void store_some(float *to, int64_t count, Floats v) {
    if (count >= LANES) store(to, v);
    else
        for (int lane = 0; lane < count; lane++) to[lane] = v[lane];
}

INLINE float sum_of_lanes(Floats v) {
    float lanes[LANES];
    store(lanes, v);
    UNROLLED for (int width = LANES / 2; width; width /= 2) UNROLLED
        for (int lane = 0; lane < width; lane++) lanes[lane] += lanes[lane + width];
    return lanes[0];
}

INLINE float largest_lane(Floats v) {
    float largest = v[0];
    UNROLLED for (int lane = 1; lane < LANES; lane++)
        largest = v[lane] > largest ? v[lane] : largest;
    return largest;
}
