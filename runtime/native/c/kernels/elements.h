/* Reads each type of elements into 32-bit lanes, and writes it from those. */

INLINE int64_t size_of(Elements elements) {
    return elements == WORDS ? 4 : elements < UINT8S ? 2 : 1;
}

INLINE Floats load_elements(const char *from, Elements elements) {
    switch (elements) {
    case HALF_FLOATS: return load_floats(from, AS_FLOAT16);
    case BRAIN_FLOATS: return load_floats(from, AS_BFLOAT16);
    case UINT16S: return to_floats((Ints)load_shorts(from));
    case INT16S: return to_floats((Ints)(load_shorts(from) << 16) >> 16);
    case UINT8S: return to_floats(load_bytes(from, false));
    case INT8S: return to_floats(load_bytes(from, true));
    default: return load(from);
    }
}

/* A strided matrix. */
typedef struct {
    char *data;
    int64_t row_stride, stride;
} Matrix;

INLINE void read_rows_of(float *to, int64_t pitch, Matrix x, int64_t rows, int64_t width,
                         Elements elements) {
    int64_t size = size_of(elements), whole = x.stride == size ? width - width % LANES : 0;
    for (int64_t row = 0; row < rows; row++, to += pitch) {
        const char *from = x.data + row * x.row_stride;
        int64_t i = 0;
        for (; i < whole; i += LANES) store(to + i, load_elements(from + i * size, elements));
        if (i == width) continue;
        if (whole) { /* the last vector overlaps the one before */
            store(to + width - LANES, load_elements(from + (width - LANES) * size, elements));
            continue;
        }
        char some[4 * LANES] = {0};
        if (x.stride == 0) {
            memcpy(some, from, (size_t)size);
            Floats one = load_elements(some, elements), all = (Floats)splat_word(&one);
            for (; i < width; i += LANES) store(to + i, all);
        }
        for (; i < width; i += LANES) {
            copy_run(some, size, from + i * x.stride, x.stride, smaller(LANES, width - i), size);
            store(to + i, load_elements(some, elements));
        }
    }
}

/* The rows go `pitch` floats apart. It may write up to LANES - 1 floats beyond each. */
static void read_rows(float *to, int64_t pitch, Matrix x, int64_t rows, int64_t width,
                      Elements elements) {
    if (pitch == width && x.row_stride == width * x.stride) width *= rows, rows = 1;
#define AS_READER(name) \
    case name: read_rows_of(to, pitch, x, rows, width, name); break;
    switch (elements) {
        ELEMENTS(AS_READER)
    default: break;
    }
}

INLINE void read_floats(float *to, const char *from, int64_t stride, int64_t count) {
    read_rows_of(to, 0, (Matrix){(char *)from, 0, stride}, 1, count, WORDS);
}

/* `x` has been rounded to the type. */
INLINE Ints bits_of_halves(Floats x, bool is_bfloat16) {
    Floats size = magnitude(x);
    Words bits = (Words)x >> 16;
    if (!is_bfloat16) {
        Words normal = ((Words)size >> 13) - (112 << 10);
        Words tiny = (Words)(size + 0.5f) - (Words)splat(0.5f); /* in units of 2^-24 */
        Words finite = (Words)choose(size < 0x1p-14f, (Floats)tiny, (Floats)normal);
        bits = (bits & 0x8000) |
               (Words)choose(size <= 65504, (Floats)finite, (Floats)(0x7c00 + (Words){0}));
    }
    return (Ints)(bits | ((Words)(x != x) & (is_bfloat16 ? 0x40 : 0x200)));
}

/* Writes groups of PANEL numbers that fit a type of 8 or 16 bits, `step` bytes apart. */
static void narrow(char *to, int64_t step, const float *from, int64_t groups, Elements elements) {
    for (int64_t group = 0; group < groups; group++, to += step, from += PANEL) UNROLLED
        for (int i = 0; i < PANEL; i += 2 * LANES) {
            Floats a = load(from + i), b = load(from + i + LANES);
            if (elements >= UINT8S) store_low_bytes(to + i, round_to_ints(a), round_to_ints(b));
            else if (elements >= UINT16S)
                store_low_shorts(to + 2 * i, round_to_ints(a), round_to_ints(b));
            else
                store_low_shorts(to + 2 * i, bits_of_halves(a, elements == BRAIN_FLOATS),
                                 bits_of_halves(b, elements == BRAIN_FLOATS));
        }
}
