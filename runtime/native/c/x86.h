/* The 256-bit vector operations for x86-64 with AVX2, FMA and F16C, and with either kind of VNNI.
 * VNNI_PREFIX, if there is one, chooses the encoding of its two instructions. */
#define LANES 8
#define PANEL 16
#define DOT_IS_SIGNED 0
#ifdef VNNI_PREFIX
#define DOT_SATURATES 0
#else
#define DOT_SATURATES 1
#endif
#include "vectors.h"

INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
INLINE Floats fused_multiply_add(Floats a, Floats b, Floats c) { return multiply_add(a, b, c); }
INLINE Floats at_least(Floats x, Floats low) { return _mm256_max_ps(x, low); }
INLINE Floats at_most(Floats x, Floats high) { return _mm256_min_ps(x, high); }
INLINE Floats round_even(Floats x) { return _mm256_round_ps(x, _MM_FROUND_NINT); }
INLINE Ints round_to_ints(Floats x) { return (Ints)_mm256_cvtps_epi32(x); }
INLINE Floats square_root(Floats x) { return _mm256_sqrt_ps(x); }
INLINE bool any(Ints mask) { return _mm256_movemask_ps((Floats)mask); }
INLINE Longs even_products(Words a, Words b) {
    return (Longs)_mm256_mul_epi32((__m256i)a, (__m256i)b);
}

/* A tile needs all 16 registers. Given intrinsics, compilers reorder its steps and spill. */

INLINE Words pair_products(Words a, Words b) {
    __asm__ volatile("vpmaddwd %2, %1, %0" : "=x"(a) : "x"(a), "x"(b));
    return a;
}

INLINE Halves byte_products(Words a, Words b) {
    __asm__ volatile("vpmaddubsw %2, %1, %0" : "=x"(a) : "x"(a), "x"(b));
    return (Halves)a;
}

INLINE Words add_halves_of_lanes(Halves v) {
    static const Halves ones = {1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1};
    __asm__ volatile("vpmaddwd %1, %0, %0" : "+x"(v) : "m"(ones));
    return (Words)v;
}

INLINE Words accumulate(Words sums, Words v) {
    __asm__ volatile("vpaddd %1, %0, %0" : "+x"(sums) : "x"(v));
    return sums;
}

INLINE Words accumulate_halves(Words sums, Halves v) {
    __asm__ volatile("vpaddw %1, %0, %0" : "+x"(sums) : "x"(v));
    return sums;
}

#if !defined(VNNI_PREFIX) || defined(EMULATE_VNNI)
INLINE Words dot_halves(Words sums, Words a, Words b) {
    return accumulate(sums, pair_products(a, b));
}
#else
INLINE Words dot_halves(Words sums, Words a, Words b) {
    __asm__ volatile(VNNI_PREFIX "vpdpwssd %2, %1, %0" : "+x"(sums) : "x"(a), "x"(b));
    return sums;
}

INLINE Words dot_bytes(Words sums, Words a, Words b) {
    __asm__ volatile(VNNI_PREFIX "vpdpbusd %2, %1, %0" : "+x"(sums) : "x"(a), "x"(b));
    return sums;
}
#endif

#if defined(VNNI_PREFIX) && defined(EMULATE_VNNI) /* so that tests run it on any AVX2 processor */
INLINE Words dot_bytes(Words sums, Words a, Words b) {
    sums = dot_halves(sums, a & 0x00ff00ff, (Words)_mm256_srai_epi16((__m256i)((Halves)b << 8), 8));
    return dot_halves(sums, a >> 8 & 0x00ff00ff, (Words)_mm256_srai_epi16((__m256i)b, 8));
}
#endif

INLINE Words shuffle_bytes(Words bytes, Words order) {
    return (Words)_mm256_shuffle_epi8((__m256i)bytes, (__m256i)order);
}

INLINE Floats pick(Floats table, Words lanes) {
    return _mm256_permutevar8x32_ps(table, (__m256i)lanes);
}

INLINE Floats pick_of_16(const float *table, Words indices) {
    return _mm256_blendv_ps(pick(load(table), indices), pick(load(table + 8), indices),
                            (Floats)(indices << 28));
}

INLINE Words load_shorts(const char *from) {
    return (Words)_mm256_cvtepu16_epi32(_mm_loadu_si128((const void *)from));
}

INLINE Floats load_float16s(const char *from) {
    return _mm256_cvtph_ps(_mm_loadu_si128((const void *)from));
}

INLINE Floats round_to_float16(Floats x) {
    return _mm256_cvtph_ps(_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
}

INLINE Ints load_bytes(const char *from, bool is_signed) {
    __m128i bytes = _mm_loadl_epi64((const void *)from);
    return (Ints)(is_signed ? _mm256_cvtepi8_epi32(bytes) : _mm256_cvtepu8_epi32(bytes));
}

INLINE Halves load_bytes_as_halves(const char *from, bool is_signed) {
    __m128i bytes = _mm_loadu_si128((const void *)from);
    return (Halves)(is_signed ? _mm256_cvtepi8_epi16(bytes) : _mm256_cvtepu8_epi16(bytes));
}

INLINE void store_low_bytes(char *to, Ints first, Ints second) {
    __m256i halves = _mm256_packs_epi32((__m256i)first, (__m256i)second);
    halves &= _mm256_set1_epi16(255);
    __m128i bytes =
        _mm_packus_epi16(_mm256_castsi256_si128(halves), _mm256_extracti128_si256(halves, 1));
    _mm_storeu_si128((void *)to, _mm_shuffle_epi32(bytes, _MM_SHUFFLE(3, 1, 2, 0)));
}

INLINE void store_low_shorts(char *to, Ints first, Ints second) {
    __m256i shorts = _mm256_packus_epi32((__m256i)(first & 0xffff), (__m256i)(second & 0xffff));
    _mm256_storeu_si256((void *)to, _mm256_permute4x64_epi64(shorts, _MM_SHUFFLE(3, 1, 2, 0)));
}

INLINE void transpose(Words rows[LANES]) {
    __m256i pairs[LANES], quads[LANES];
    UNROLLED for (int i = 0; i < LANES; i += 2) {
        pairs[i] = _mm256_unpacklo_epi32((__m256i)rows[i], (__m256i)rows[i + 1]);
        pairs[i + 1] = _mm256_unpackhi_epi32((__m256i)rows[i], (__m256i)rows[i + 1]);
    }
    UNROLLED for (int i = 0; i < LANES; i += 2) {
        int from = i / 4 * 4 + i % 4 / 2;
        quads[i] = _mm256_unpacklo_epi64(pairs[from], pairs[from + 2]);
        quads[i + 1] = _mm256_unpackhi_epi64(pairs[from], pairs[from + 2]);
    }
    UNROLLED for (int i = 0; i < 4; i++) {
        rows[i] = (Words)_mm256_permute2x128_si256(quads[i], quads[i + 4], 0x20);
        rows[i + 4] = (Words)_mm256_permute2x128_si256(quads[i], quads[i + 4], 0x31);
    }
}
