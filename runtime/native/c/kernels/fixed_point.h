/* The arithmetic of a fixed-point rescale, for its own kernel and for a product's epilogue. */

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

INLINE void rescale_run(const int32_t *restrict rows, int64_t period, int64_t count,
                        const char *restrict from, bool from_bytes, char *restrict to,
                        bool to_bytes) {
    const uint32_t *words = (const uint32_t *)rows;
    for (int64_t i = 0; i < count; i++) {
        int32_t x = from_bytes ? ((const int8_t *)from)[i] : ((const int32_t *)from)[i];
        uint32_t centered = (uint32_t)x - words[RESCALE_INPUT_ZERO * period + i];
        int32_t lifted = (int32_t)(centered << (words[RESCALE_LEFT * period + i] & 31));
        uint64_t product = (uint64_t)((int64_t)lifted * rows[RESCALE_MULTIPLIER * period + i]);
        int32_t high = (int32_t)((product + words[RESCALE_NUDGE * period + i]) >> 31);
        int32_t right = rows[RESCALE_RIGHT * period + i] & 31, mask = (int32_t)((1u << right) - 1);
        int32_t half = (mask >> 1) + ((high < 0) & rows[RESCALE_AWAY * period + i]);
        int32_t y = (int32_t)((uint32_t)(high >> right) + ((high & mask) > half));
        if (to_bytes) {
            y = (y < -256  ? -256
                 : y > 256 ? 256
                           : y) +
                (int8_t)rows[RESCALE_OUTPUT_ZERO * period + i];
            to[i] = (char)(y < -128 ? -128 : y > 127 ? 127 : y);
        } else ((int32_t *)to)[i] = y;
    }
}
