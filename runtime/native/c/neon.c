/* The kernels for 64-bit Arm. */
#if defined(__aarch64__)
#include <arm_neon.h>

#define LANES 4
#include "vectors.h"

INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
INLINE Floats fused_multiply_add(Floats a, Floats b, Floats c) { return multiply_add(a, b, c); }
INLINE Floats at_least(Floats x, Floats low) { return choose(x > low, x, low); }
INLINE Floats at_most(Floats x, Floats high) { return choose(x < high, x, high); }
INLINE Floats round_even(Floats x) { return vrndnq_f32(x); }
INLINE Ints round_to_ints(Floats x) { return vcvtnq_s32_f32(x); }
INLINE Floats square_root(Floats x) { return vsqrtq_f32(x); }
INLINE Floats four_then_rest(Floats a, Floats b) { return a; }
INLINE bool any(Ints mask) { return vmaxvq_u32((Words)mask); }

INLINE Words pair_products(Words a, Words b) {
    int16x8_t left = (int16x8_t)a, right = (int16x8_t)b;
    int32x4_t low = vmull_s16(vget_low_s16(left), vget_low_s16(right));
    return (Words)vpaddq_s32(low, vmull_high_s16(left, right));
}

INLINE Halves byte_products(Words a, Words b) {
    int16x8_t low = vshrq_n_s16(vshlq_n_s16((int16x8_t)b, 8), 8),
              high = vshrq_n_s16((int16x8_t)b, 8);
    return ((Halves)a & 255) * (Halves)low + ((Halves)a >> 8) * (Halves)high;
}

INLINE Words add_halves_of_lanes(Halves v) { return (Words)vpaddlq_s16((int16x8_t)v); }
INLINE Words accumulate(Words sums, Words v) { return sums + v; }
INLINE Halves accumulate_halves(Halves sums, Halves v) { return sums + v; }

INLINE Words evens_then_odds(Words bytes) {
    uint8x16_t order = {0, 2, 4, 6, 1, 3, 5, 7, 8, 10, 12, 14, 9, 11, 13, 15};
    return (Words)vqtbl1q_u8((uint8x16_t)bytes, order);
}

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

INLINE void transpose(Words rows[LANES]) {
    uint32x4x4_t columns = vld4q_u32((const uint32_t *)rows);
    for (int i = 0; i < LANES; i++) rows[i] = columns.val[i];
}

#include "kernels/all.h"

const InstructionSet neon_set = {"neon", all_kernels};
#endif
