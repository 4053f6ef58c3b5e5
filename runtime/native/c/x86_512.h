/* The vector operations for x86-64 with AVX-512, and with its VNNI if HAS_VNNI is 1. */
#define LANES 16
#define ROWS 8
#define PANEL 32
#define DOT_SATURATES (!HAS_VNNI)
#define DOT_IS_SIGNED 0
#define HAS_MASKS
#include "vectors.h"

INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
INLINE Floats fused_multiply_add(Floats a, Floats b, Floats c) { return multiply_add(a, b, c); }
INLINE Floats at_least(Floats x, Floats low) { return _mm512_max_ps(x, low); }
INLINE Floats at_most(Floats x, Floats high) { return _mm512_min_ps(x, high); }
INLINE Floats round_even(Floats x) { return _mm512_roundscale_ps(x, _MM_FROUND_NINT); }
INLINE Ints round_to_ints(Floats x) { return (Ints)_mm512_cvtps_epi32(x); }
INLINE Floats square_root(Floats x) { return _mm512_sqrt_ps(x); }
INLINE bool any(Ints mask) { return _mm512_movepi32_mask((__m512i)mask); }
INLINE Longs even_products(Words a, Words b) {
    return (Longs)_mm512_mul_epi32((__m512i)a, (__m512i)b);
}

#if HAS_VNNI
INLINE Words dot_bytes(Words sums, Words a, Words b) {
    __asm__ volatile("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
    return sums;
}

INLINE Words dot_halves(Words sums, Words a, Words b) {
    __asm__ volatile("vpdpwssd %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
    return sums;
}
#else
INLINE Words dot_halves(Words sums, Words a, Words b) {
    return sums + (Words)_mm512_madd_epi16((__m512i)a, (__m512i)b);
}
#endif

INLINE Halves byte_products(Words a, Words b) {
    return (Halves)_mm512_maddubs_epi16((__m512i)a, (__m512i)b);
}

INLINE Words add_halves_of_lanes(Halves v) {
    return (Words)_mm512_madd_epi16((__m512i)v, _mm512_set1_epi16(1));
}

INLINE Words accumulate(Words sums, Words v) { return sums + v; }
INLINE Words accumulate_halves(Words sums, Halves v) { return (Words)((Halves)sums + v); }

INLINE Words shuffle_bytes(Words bytes, Words order) {
    return (Words)_mm512_shuffle_epi8((__m512i)bytes, (__m512i)order);
}

INLINE Floats pick(Floats table, Words lanes) {
    return _mm512_permutexvar_ps((__m512i)lanes, table);
}
INLINE Floats pick_of_16(const float *table, Words indices) { return pick(load(table), indices); }

INLINE Words load_shorts(const char *from) {
    return (Words)_mm512_cvtepu16_epi32(_mm256_loadu_si256((const void *)from));
}

INLINE Floats load_float16s(const char *from) {
    return _mm512_cvtph_ps(_mm256_loadu_si256((const void *)from));
}

INLINE Floats round_to_float16(Floats x) {
    return _mm512_cvtph_ps(_mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
}

INLINE Ints load_bytes(const char *from, bool is_signed) {
    __m128i bytes = _mm_loadu_si128((const void *)from);
    return (Ints)(is_signed ? _mm512_cvtepi8_epi32(bytes) : _mm512_cvtepu8_epi32(bytes));
}

INLINE Halves load_bytes_as_halves(const char *from, bool is_signed) {
    __m256i bytes = _mm256_loadu_si256((const void *)from);
    return (Halves)(is_signed ? _mm512_cvtepi8_epi16(bytes) : _mm512_cvtepu8_epi16(bytes));
}

INLINE void store_low_bytes(char *to, Ints first, Ints second) {
    _mm_storeu_si128((void *)to, _mm512_cvtepi32_epi8((__m512i)first));
    _mm_storeu_si128((void *)(to + LANES), _mm512_cvtepi32_epi8((__m512i)second));
}

INLINE void store_low_shorts(char *to, Ints first, Ints second) {
    _mm256_storeu_si256((void *)to, _mm512_cvtepi32_epi16((__m512i)first));
    _mm256_storeu_si256((void *)(to + 2 * LANES), _mm512_cvtepi32_epi16((__m512i)second));
}

INLINE __mmask16 first_lanes(int64_t count) {
    return (__mmask16)((1u << larger(smaller(count, LANES), 0)) - 1);
}

INLINE Floats load_part(const void *from, int64_t count, float filler) {
    return _mm512_mask_loadu_ps(splat(filler), first_lanes(count), from);
}

INLINE void store_part(void *to, int64_t count, Floats v) {
    _mm512_mask_storeu_ps(to, first_lanes(count), v);
}

/* Four perfect shuffles. */
INLINE void transpose(Words rows[LANES]) {
    const Words low = {0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23};
    UNROLLED for (int pass = 0; pass < 4; pass++) {
        Words mixed[LANES];
        UNROLLED for (int i = 0; i < LANES; i++)
            mixed[i] =
                (Words)_mm512_permutex2var_epi32((__m512i)rows[i / 2], (__m512i)(low + i % 2 * 8u),
                                                 (__m512i)rows[i / 2 + LANES / 2]);
        UNROLLED for (int i = 0; i < LANES; i++)
            rows[i] = mixed[i];
    }
}
