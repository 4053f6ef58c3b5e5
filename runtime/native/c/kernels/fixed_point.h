/* Arithmetic in 32-bit fixed point, for programs and for a product's epilogue. */

/* The rows of a product's RESCALING operand. */
enum {
    RESCALE_INPUT_ZERO,
    RESCALE_LEFT,
    RESCALE_MULTIPLIER,
    RESCALE_NUDGE, /* 2^30 to round the product, or 0 to leave it to the shift */
    RESCALE_RIGHT,
    RESCALE_AWAY, /* 1 if the shift's ties go away from zero, and 0 if they go up */
    RESCALE_OUTPUT_ZERO,
    RESCALE_ROWS
};

INLINE Words lift(Words x, Words zero_point, Words left) { return (x - zero_point) << (left & 31); }

/* (x * multiplier + nudge) >> 31 */
INLINE Ints high_product(Words x, Words multiplier, Words nudge) {
    Longs even = even_products(x, multiplier) + ((Longs)nudge & UINT32_MAX);
    Longs odd = even_products((Words)((Longs)x >> 32), (Words)((Longs)multiplier >> 32));
    odd += (Longs)nudge >> 32;
    return (Ints)((even >> 31 & UINT32_MAX) | (odd << 1 & ~(uint64_t)UINT32_MAX));
}

INLINE Ints rounding_shift(Ints x, Ints right, Ints away) {
    Ints mask = (Ints)(((1 + (Words){0}) << (Words)(right & 31)) - 1);
    Ints half = (mask >> 1) + ((x < 0) & away & 1);
    return (Ints)((Words)(x >> (right & 31)) - (Words)((x & mask) > half));
}

/* The twin of the primitive `mul_high`. */
INLINE Ints high_part(Ints a, Ints b) {
    Words sizes[2] = {(Words)a, (Words)b}, most = (Words){0} + (1 << 30);
    UNROLLED for (int i = 0; i < 2; i++) {
        Words sign = (Words)((Ints)sizes[i] >> 31), size = (sizes[i] ^ sign) - sign;
        sizes[i] = (Words)choose(size < most, (Floats)size, (Floats)most);
    }
    Longs even = even_products(sizes[0], sizes[1]);
    Longs odd = even_products((Words)((Longs)sizes[0] >> 32), (Words)((Longs)sizes[1] >> 32));
    Ints sign = (a ^ b) >> 31;
    return ((Ints)(even >> 30 | odd >> 30 << 32) ^ sign) - sign;
}

/* By a positive divisor, towards zero. Doubles never round such a quotient up to a whole number. */
INLINE Ints quotient(Ints a, Ints b) {
    typedef double Doubles __attribute__((vector_size(LANES * 8)));
    b = (b & (b > 0)) - (b <= 0);
    return __builtin_convertvector(
        __builtin_convertvector(a, Doubles) / __builtin_convertvector(b, Doubles), Ints);
}
