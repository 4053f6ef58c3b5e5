/* The innermost loops. A tile is up to ROWS pixels by one panel of PANEL output channels.
 *
 * Both operands come in 32-bit words: one float, two centered codes of 16 bits, or four codes of 8.
 * The 8-bit dot product is the fastest. Where it can saturate, it gets only weights for which that
 * is impossible: see `survey` in panels.h. */

enum { PREFETCH_BYTES = 6144 }; /* how far ahead of a stream of weights to ask for them */

_Static_assert(ROWS <= 8, "DEFINE_TILE has a case for each number of rows");

#define EACH_ROW UNROLLED for (int row = 0; row < rows; row++)
#define EACH_SUM EACH_ROW EACH_VECTOR

typedef Words Row[VECTORS]; /* a pixel's sums */
typedef Row Sums[ROWS];

/* A pixel's patch is read where it lies, as `runs` stretches of `words` words. No copy is made. */
typedef struct Patch {
    const int32_t *offsets; /* of each run from the pixel, in bytes */
    int64_t runs, words;
    const char *panel;        /* the weights */
    const struct Patch *then; /* more terms of the same sums, or NULL */
    int64_t ahead;            /* how far beyond each weight to ask for those that come later */
} Patch;

/* `pixels` holds each row's offset in `slab`. */
typedef void (*Tile)(int rows, const char *slab, const int32_t *pixels, const Patch *patch,
                     Sums result);

/* A tile of very few rows waits on its own sums, so the last two tiles share what is left. */
INLINE int rows_of_tile(int64_t left) {
    return (int)(left <= ROWS ? left : smaller(ROWS, (left + 1) / 2));
}

/* Defines a `Tile` from an inline function, compiled once for each number of rows. Inlined, it
 * would share its registers with the caller. */
#ifdef ROLLED
#define WITH_ROWS(count, body, variant) \
    if (count == 8) body(rows, slab, pixels, patch, result, variant)
#else
#define WITH_ROWS(count, body, variant) \
    if (count <= ROWS && rows == count) \
    body(count <= ROWS ? count : 1, slab, pixels, patch, result, variant)
#endif
#define DEFINE_TILE(name, body, variant)                                                          \
    static __attribute__((noinline)) void name(int rows, const char *slab, const int32_t *pixels, \
                                               const Patch *patch, Sums result) {                 \
        WITH_ROWS(8, body, variant);                                                              \
        else WITH_ROWS(7, body, variant); else WITH_ROWS(6, body, variant);                       \
        else WITH_ROWS(5, body, variant); else WITH_ROWS(4, body, variant);                       \
        else WITH_ROWS(3, body, variant); else WITH_ROWS(2, body, variant);                       \
        else body(1, slab, pixels, patch, result, variant); }

/* Asks for as much as a panel has for one word. */
INLINE void prefetch_words(const char *base, int64_t offset) {
    UNROLLED for (int line = 0; line < PANEL_BYTES; line += CACHE_LINE)
        prefetch(base, offset + line);
}

/* With FEW_FILTERS the words are four bytes too, and only half of the panel is in use. */
typedef enum { ONE_FLOAT, TWO_HALVES, FOUR_BYTES, FEW_FILTERS } Word;

INLINE void add_products(Words sums[VECTORS], Words x, const Words weights[VECTORS], Word word) {
    EACH_VECTOR
        if (word != FEW_FILTERS || v < VECTORS / 2)
            sums[v] = word == TWO_HALVES ? dot_halves(sums[v], x, weights[v])
                                         : dot_with_splat(sums[v], x, weights[v], true);
}

INLINE void dot_products(int rows, const char *slab, const int32_t *pixels, const Patch *patch,
                         Sums result, Word word) {
    Sums sums;
    Floats reals[ROWS][VECTORS]; /* only one of the two is used, and stays in registers */
    EACH_SUM sums[row][v] = (Words){0}, reals[row][v] = splat(0);
    const char *from[ROWS];
    EACH_ROW from[row] = slab + pixels[row];
    do {
        const char *panel = patch->panel;
        int64_t ahead = patch->ahead;
        const int32_t *run = patch->offsets, *last_run = run + patch->runs;
        do {
            int64_t at = *run, end = at + 4 * patch->words;
            do {
                Words weights[VECTORS];
                EACH_VECTOR weights[v] = load_words(panel + v * sizeof(Words));
                EACH_ROW {
                    Words x = splat_word(from[row] + at);
                    if (word != ONE_FLOAT) add_products(sums[row], x, weights, word);
                    else EACH_VECTOR
                            reals[row][v] =
                                multiply_add((Floats)x, (Floats)weights[v], reals[row][v]);
                }
                if (!DOT_SATURATES || word == ONE_FLOAT) /* the others have no cycle to spare */
                    prefetch_words(panel, ahead);
                panel += PANEL_BYTES;
            } while ((at += 4) < end);
        } while (++run < last_run);
    } while (DOT_SATURATES && word >= FOUR_BYTES && (patch = patch->then));
    EACH_SUM result[row][v] = word == ONE_FLOAT ? (Words)reals[row][v] : sums[row][v];
}

DEFINE_TILE(float_tile, dot_products, ONE_FLOAT)
DEFINE_TILE(halves_tile, dot_products, TWO_HALVES)
DEFINE_TILE(bytes_tile, dot_products, FOUR_BYTES)
DEFINE_TILE(few_filters_tile, dot_products, FEW_FILTERS)

/* Sums of 16-bit codes outgrow 32 bits, so they are taken in pieces that cannot. Each pixel has two
 * rows of the result: the sum of its pieces' upper halves, and of their lower ones. */
enum { WIDE_WORDS = 128 };

static void wide_tile(int rows, const char *slab, const int32_t *pixels, const Patch *patch,
                      Sums result) {
    int64_t runs = larger(WIDE_WORDS / patch->words, 1);
    memset(result, 0, 2 * (size_t)rows * sizeof(Row));
    for (int64_t run = 0; run < patch->runs; run += runs)
        for (int64_t word = 0; word < patch->words; word += WIDE_WORDS) {
            Patch piece = {patch->offsets + run, smaller(runs, patch->runs - run),
                           smaller(WIDE_WORDS, patch->words - word),
                           patch->panel + (run * patch->words + word) * PANEL_BYTES};
            Sums sums;
            halves_tile(rows, slab + 4 * word, pixels, &piece, sums);
            for (int row = 0; row < rows; row++) EACH_VECTOR {
                    result[2 * row][v] += (Words)((Ints)sums[row][v] >> 16);
                    result[2 * row + 1][v] += sums[row][v] & 0xffff;
                }
        }
}

/* The slab has a word for each channel, whose upper half is 0. So few taps fit in 32 bits. */
static void wide_depthwise_tile(int rows, const char *slab, const int32_t *pixels,
                                const Patch *patch, Sums result) {
    for (int row = 0; row < rows; row++) {
        Row sums = {{0}};
        for (int64_t tap = 0; tap < patch->runs; tap++) EACH_VECTOR {
                const char *from = slab + pixels[row] + patch->offsets[tap];
                sums[v] =
                    dot_halves(sums[v], load_words(from + v * sizeof(Words)),
                               load_words(patch->panel + tap * PANEL_BYTES + v * sizeof(Words)));
            }
        EACH_VECTOR {
            result[2 * row][v] = (Words)((Ints)sums[v] >> 16);
            result[2 * row + 1][v] = sums[v] & 0xffff;
        }
    }
}

/* Where the weights are smaller still, the products of two words are added before they are widened.
 * That takes more registers, so it goes three rows at a time. */
INLINE void add_paired_products(int rows, const char *slab, const int32_t *pixels,
                                const Patch *patch, Row *result) {
    Sums sums;
    const char *from[ROWS], *panel = patch->panel;
    EACH_SUM sums[row][v] = patch->then ? result[row][v] : (Words){0};
    EACH_ROW from[row] = slab + pixels[row];
    const int32_t *run = patch->offsets, *last_run = run + patch->runs;
    do {
        int64_t at = *run, end = at + 4 * patch->words;
        do {
            Words first[VECTORS], second[VECTORS];
            EACH_VECTOR first[v] = load_words(panel + v * sizeof(Words));
            EACH_VECTOR second[v] = load_words(panel + PANEL_BYTES + v * sizeof(Words));
            EACH_ROW {
                Halves products[VECTORS], more[VECTORS];
                EACH_VECTOR products[v] = byte_products(splat_word(from[row] + at), first[v]);
                EACH_VECTOR more[v] = byte_products(splat_word(from[row] + at + 4), second[v]);
                EACH_VECTOR products[v] = (Halves)accumulate_halves((Words)products[v], more[v]);
                EACH_VECTOR products[v] = (Halves)add_halves_of_lanes(products[v]);
                EACH_VECTOR sums[row][v] = accumulate(sums[row][v], (Words)products[v]);
            }
            panel += 2 * PANEL_BYTES;
        } while ((at += 8) < end);
    } while (++run < last_run);
    EACH_SUM result[row][v] = sums[row][v];
}

INLINE void paired_products(int rows, const char *slab, const int32_t *pixels, const Patch *patch,
                            Sums result, int unused) {
    int some = rows > 3 ? (rows + 1) / 2 : rows;
    if (patch->then) bytes_tile(rows, slab, pixels, patch->then, result);
    add_paired_products(some, slab, pixels, patch, result);
    if (some < rows) add_paired_products(rows - some, slab, pixels + some, patch, result + some);
}

DEFINE_TILE(paired_bytes_tile, paired_products, 0)

typedef enum { WEIGH_TAPS, ADD_TAPS, LARGEST_TAP } Combination;

/* Depthwise convolution and pooling. The slab has PANEL floats per pixel, and a run is one tap. */
INLINE void per_channel(int rows, const char *slab, const int32_t *pixels, const Patch *patch,
                        Sums result, Combination combination) {
    Floats sums[ROWS][VECTORS];
    const char *from[ROWS];
    EACH_SUM sums[row][v] = splat(combination == LARGEST_TAP ? -INFINITY : 0);
    EACH_ROW from[row] = slab + pixels[row];
    int64_t tap = 0;
    do {
        int64_t offset = patch->offsets[tap];
        EACH_VECTOR {
            Floats weight = {0};
            if (combination == WEIGH_TAPS)
                weight = load(patch->panel + tap * PANEL_BYTES + v * sizeof(Words));
            EACH_ROW {
                Floats x = load(from[row] + offset + v * sizeof(Words));
                sums[row][v] = combination == WEIGH_TAPS ? multiply_add(x, weight, sums[row][v])
                               : combination == ADD_TAPS ? sums[row][v] + x
                                                         : maximum(x, sums[row][v]);
            }
        }
    } while (++tap < patch->runs);
    EACH_SUM result[row][v] = (Words)sums[row][v];
}

DEFINE_TILE(depthwise_tile, per_channel, WEIGH_TAPS)
DEFINE_TILE(sum_pool_tile, per_channel, ADD_TAPS)
DEFINE_TILE(max_pool_tile, per_channel, LARGEST_TAP)
