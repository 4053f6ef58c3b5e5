/* The kernels for any processor. This file also spells out what each vector operation means. */
#define LANES 4
#define ROWS 6
#define PANEL 16
#define DOT_SATURATES 1
#define DOT_IS_SIGNED 0
#include "vectors.h"

#define EACH_LANE for (int lane = 0; lane < LANES; lane++)

typedef int16_t SignedHalves __attribute__((vector_size(LANES * 4)));

INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return a * b + c; }

/* Some C libraries round twice. A double that is rounded to odd rounds as the exact sum does. */
static float rounded_sum(double product, double addend) {
    union {
        double sum;
        int64_t bits;
    } total = {product + addend};
    double part = total.sum - product, lost = (product - (total.sum - part)) + (addend - part);
    if ((lost > 0 || lost < 0) && total.bits % 2 == 0)
        total.bits += (lost > 0) == (total.sum > 0) ? 1 : -1;
    return (float)total.sum;
}

INLINE Floats fused_multiply_add(Floats a, Floats b, Floats c) {
    EACH_LANE c[lane] = rounded_sum((double)a[lane] * b[lane], c[lane]);
    return c;
}

INLINE Floats at_least(Floats x, Floats low) { return choose(x > low, x, low); }
INLINE Floats at_most(Floats x, Floats high) { return choose(x < high, x, high); }

INLINE Floats round_even(Floats x) {
    Floats rounded = (magnitude(x) + 0x1p23f) - 0x1p23f; /* the sum has no bits for a fraction */
    return choose(magnitude(x) < 0x1p23f, (Floats)((Ints)rounded | ((Ints)x & INT32_MIN)), x);
}

INLINE Ints round_to_ints(Floats x) {
    return (Ints)((Words)(x + 0x1.8p23f) - (Words)splat(0x1.8p23f));
}

INLINE Floats square_root(Floats x) {
    EACH_LANE x[lane] = sqrtf(x[lane]);
    return x;
}

INLINE bool any(Ints mask) { return mask[0] | mask[1] | mask[2] | mask[3]; }

INLINE Longs even_products(Words a, Words b) {
    Longs v = {0};
    for (int i = 0; i < LANES / 2; i++)
        v[i] = (uint64_t)((int64_t)((Ints)a)[2 * i] * ((Ints)b)[2 * i]);
    return v;
}

INLINE Words low_halves(Words v) { return (Words)((Ints)(v << 16) >> 16); }
INLINE Words high_halves(Words v) { return (Words)((Ints)v >> 16); }

INLINE Words dot_halves(Words sums, Words a, Words b) {
    return sums + low_halves(a) * low_halves(b) + high_halves(a) * high_halves(b);
}

INLINE Halves byte_products(Words a, Words b) {
    Halves low = ((Halves)a & 255) * (Halves)((SignedHalves)((Halves)b << 8) >> 8);
    return low + ((Halves)a >> 8) * (Halves)((SignedHalves)b >> 8);
}

INLINE Words add_halves_of_lanes(Halves v) { return low_halves((Words)v) + high_halves((Words)v); }
INLINE Words accumulate(Words sums, Words v) { return sums + v; }
INLINE Words accumulate_halves(Words sums, Halves v) { return (Words)((Halves)sums + v); }

INLINE Words shuffle_bytes(Words bytes, Words order) {
    char from[sizeof bytes], to[sizeof bytes];
    store_words(from, bytes);
    store_words(to, order);
    for (size_t i = 0; i < sizeof bytes; i++) to[i] = from[(int)to[i]];
    return load_words(to);
}

INLINE Floats pick(Floats table, Words lanes) {
    Floats v = {0};
    EACH_LANE v[lane] = table[lanes[lane]];
    return v;
}

INLINE Floats pick_of_16(const float *table, Words indices) {
    Floats v = {0};
    EACH_LANE v[lane] = table[indices[lane] & 15];
    return v;
}

INLINE Words load_shorts(const char *from) {
    uint16_t shorts[LANES];
    memcpy(shorts, from, sizeof shorts);
    return (Words){shorts[0], shorts[1], shorts[2], shorts[3]};
}

INLINE Floats load_float16s(const char *from) {
    Words bits = load_shorts(from), size = bits & 0x7fff;
    Words normal = ((size << 13) + (112 << 23)) | ((Words)(size >= 0x7c00) & 0x7f800000);
    Floats x = choose(size < 0x400, to_floats((Ints)size) * 0x1p-24f, (Floats)normal);
    return (Floats)((Words)x | (bits & 0x8000) << 16);
}

INLINE Floats round_to_float16(Floats x) {
    /* In a sum with 2^13 times its leading bit, a number keeps only the bits of a float16. */
    Floats size = at_most(magnitude(x), splat(0x1p16f));
    Floats lift = (Floats)((Words)at_least(size, splat(0x1p-14f)) & 0x7f800000) * 0x1p13f;
    size = (size + lift) - lift;
    size = choose(size < 0x1p16f, size, splat(INFINITY));
    return choose(x != x, x, (Floats)((Ints)size | ((Ints)x & INT32_MIN)));
}

INLINE Ints load_bytes(const char *from, bool is_signed) {
    Ints v = {0};
    EACH_LANE v[lane] = byte_at(from + lane, is_signed);
    return v;
}

INLINE Halves load_bytes_as_halves(const char *from, bool is_signed) {
    Halves v = {0};
    for (int half = 0; half < 2 * LANES; half++)
        v[half] = (uint16_t)byte_at(from + half, is_signed);
    return v;
}

INLINE void store_low_bytes(char *to, Ints first, Ints second) {
    EACH_LANE {
        to[lane] = (char)first[lane];
        to[LANES + lane] = (char)second[lane];
    }
}

INLINE void store_low_shorts(char *to, Ints first, Ints second) {
    Halves v = {0};
    EACH_LANE v[lane] = (uint16_t)first[lane], v[LANES + lane] = (uint16_t)second[lane];
    store_words(to, (Words)v);
}

INLINE void transpose(Words rows[LANES]) {
    Words original[LANES];
    memcpy(original, rows, sizeof original);
    for (int row = 0; row < LANES; row++) EACH_LANE rows[row][lane] = original[lane][row];
}

#include "kernels/all.h"

const InstructionSet portable_set = {"portable", all_kernels};
