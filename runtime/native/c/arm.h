/* The vector operations for 64-bit Arm, with its dot product if HAS_DOT_PRODUCT is 1. */
#define LANES 4
#define ROWS 5 /* GCC loads all the rows' words at once, and six would spill */
#define PANEL 16
#define DOT_SATURATES (!HAS_DOT_PRODUCT)
#define DOT_IS_SIGNED HAS_DOT_PRODUCT
#define DOT_TAKES_A_LANE HAS_DOT_PRODUCT
#include "vectors.h"

INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
INLINE Floats fused_multiply_add(Floats a, Floats b, Floats c) { return multiply_add(a, b, c); }
INLINE Floats at_least(Floats x, Floats low) { return choose(x > low, x, low); }
INLINE Floats at_most(Floats x, Floats high) { return choose(x < high, x, high); }
INLINE Floats round_even(Floats x) { return vrndnq_f32(x); }
INLINE Ints round_to_ints(Floats x) { return vcvtnq_s32_f32(x); }
INLINE Floats square_root(Floats x) { return vsqrtq_f32(x); }
INLINE bool any(Ints mask) { return vmaxvq_u32((Words)mask); }
INLINE Longs even_products(Words a, Words b) {
    return (Longs)vmull_s32(vmovn_s64((int64x2_t)a), vmovn_s64((int64x2_t)b));
}

INLINE Words dot_halves(Words sums, Words a, Words b) {
    int16x8_t left = (int16x8_t)a, right = (int16x8_t)b;
    int32x4_t low = vmull_s16(vget_low_s16(left), vget_low_s16(right));
    return sums + (Words)vpaddq_s32(low, vmull_high_s16(left, right));
}

#if HAS_DOT_PRODUCT
INLINE Words dot_bytes(Words sums, Words a, Words b) {
    __asm__("sdot %0.4s, %1.16b, %2.16b" : "+w"(sums) : "w"(a), "w"(b));
    return sums;
}

INLINE Words dot_with_splat(Words sums, Words a, Words b, bool is_a) {
    float word = ((Floats)(is_a ? a : b))[0];
    __asm__("sdot %0.4s, %1.16b, %2.4b[0]" : "+w"(sums) : "w"(is_a ? b : a), "w"(word));
    return sums;
}
#endif

INLINE Halves byte_products(Words a, Words b) {
    int16x8_t low = vshrq_n_s16(vshlq_n_s16((int16x8_t)b, 8), 8),
              high = vshrq_n_s16((int16x8_t)b, 8);
    return ((Halves)a & 255) * (Halves)low + ((Halves)a >> 8) * (Halves)high;
}

INLINE Words add_halves_of_lanes(Halves v) { return (Words)vpaddlq_s16((int16x8_t)v); }
INLINE Words accumulate(Words sums, Words v) { return sums + v; }
INLINE Words accumulate_halves(Words sums, Halves v) { return (Words)((Halves)sums + v); }

INLINE Words shuffle_bytes(Words bytes, Words order) {
    return (Words)vqtbl1q_u8((uint8x16_t)bytes, (uint8x16_t)order);
}

INLINE Words bytes_of_lanes(Words lanes) { return lanes * 0x04040404 + 0x03020100; }

INLINE Floats pick(Floats table, Words lanes) {
    return (Floats)shuffle_bytes((Words)table, bytes_of_lanes(lanes));
}

INLINE Floats pick_of_16(const float *table, Words indices) {
    uint8x16x4_t entries = vld1q_u8_x4((const uint8_t *)table);
    return (Floats)vqtbl4q_u8(entries, (uint8x16_t)bytes_of_lanes(indices & 15));
}

INLINE uint16x4_t four_shorts(const char *from) {
    return (uint16x4_t)vld1_u8((const uint8_t *)from);
}

INLINE Words load_shorts(const char *from) { return vmovl_u16(four_shorts(from)); }
INLINE Floats load_float16s(const char *from) {
    return vcvt_f32_f16(vreinterpret_f16_u16(four_shorts(from)));
}
INLINE Floats round_to_float16(Floats x) { return vcvt_f32_f16(vcvt_f16_f32(x)); }

INLINE Halves widen(uint8x8_t bytes, bool is_signed) {
    return is_signed ? (Halves)vmovl_s8((int8x8_t)bytes) : (Halves)vmovl_u8(bytes);
}

INLINE Ints load_bytes(const char *from, bool is_signed) {
    uint8x8_t bytes = vget_low_u8((uint8x16_t)splat_word(from));
    return vmovl_s16(vget_low_s16((int16x8_t)widen(bytes, is_signed)));
}

INLINE Halves load_bytes_as_halves(const char *from, bool is_signed) {
    return widen(vld1_u8((const uint8_t *)from), is_signed);
}

INLINE void store_low_bytes(char *to, Ints first, Ints second) {
    vst1_s8((int8_t *)to, vmovn_s16(vmovn_high_s32(vmovn_s32(first), second)));
}

INLINE void store_low_shorts(char *to, Ints first, Ints second) {
    store_words(to, (Words)vmovn_high_s32(vmovn_s32(first), second));
}

INLINE void transpose(Words rows[LANES]) {
    uint32x4x4_t columns = vld4q_u32((const uint32_t *)rows);
    for (int i = 0; i < LANES; i++) rows[i] = columns.val[i];
}
