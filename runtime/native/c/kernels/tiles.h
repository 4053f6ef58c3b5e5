/* The innermost loops. A tile is up to ROWS pixels by one panel of PANEL output channels.
 *
 * Both operands come in 32-bit words: a float, or two centered codes of 16 bits. Multiplying those
 * cannot saturate, which is the point: the faster 8-bit instruction can. */

enum { ROWS = 6, PANEL = 16, PANEL_BYTES = 4 * PANEL, VECTORS = PANEL / LANES };

#define EACH_ROW UNROLLED for (int row = 0; row < rows; row++)
#define EACH_VECTOR UNROLLED for (int v = 0; v < VECTORS; v++)
#define EACH_SUM EACH_ROW EACH_VECTOR

typedef Words Sums[ROWS][VECTORS];

/* A pixel's patch is read where it lies, as `runs` stretches of `words` words. No copy is made. */
typedef struct {
    const int32_t *offsets; /* of each run from the pixel, in bytes */
    int64_t runs, words;
} Patch;

/* `pixels` holds each row's offset in `slab`. */
typedef void (*Tile)(int rows, const char *slab, const int32_t *pixels, const Patch *patch,
                     const char *panel, Sums result);

/* Defines a `Tile` from an inline function, compiled once for each number of rows. */
#define DEFINE_TILE(name, body, ...)                                                        \
    static void name(int rows, const char *slab, const int32_t *pixels, const Patch *patch, \
                     const char *panel, Sums result) {                                      \
        switch (rows) {                                                                     \
        case 1: body(1, slab, pixels, patch, panel, result, __VA_ARGS__); break;            \
        case 2: body(2, slab, pixels, patch, panel, result, __VA_ARGS__); break;            \
        case 3: body(3, slab, pixels, patch, panel, result, __VA_ARGS__); break;            \
        case 4: body(4, slab, pixels, patch, panel, result, __VA_ARGS__); break;            \
        case 5: body(5, slab, pixels, patch, panel, result, __VA_ARGS__); break;            \
        default: body(6, slab, pixels, patch, panel, result, __VA_ARGS__);                  \
        }                                                                                   \
    }

INLINE void dot_products(int rows, const char *slab, const int32_t *pixels, const Patch *patch,
                         const char *panel, Sums result, bool integers) {
    Sums sums;
    EACH_SUM sums[row][v] = (Words){0};
    int64_t run = 0, bytes = 4 * patch->words;
    do {
        const char *from[ROWS];
        EACH_ROW from[row] = slab + pixels[row] + patch->offsets[run];
        int64_t at = 0;
        do {
            Words weights[VECTORS];
            EACH_VECTOR weights[v] = load_words(panel + v * sizeof(Words));
            EACH_ROW {
                Words x = splat_word(from[row] + at);
                EACH_VECTOR
                    sums[row][v] = integers ? add_pair_products(sums[row][v], x, weights[v])
                                            : (Words)multiply_add((Floats)x, (Floats)weights[v],
                                                                  (Floats)sums[row][v]);
            }
            panel += PANEL_BYTES;
        } while ((at += 4) < bytes);
    } while (++run < patch->runs);
    EACH_SUM result[row][v] = sums[row][v];
}

DEFINE_TILE(integer_tile, dot_products, true)
DEFINE_TILE(float_tile, dot_products, false)

typedef enum { WEIGH_TAPS, ADD_TAPS, LARGEST_TAP } Combination;

/* Depthwise convolution and pooling. The slab has PANEL floats per pixel, and a run is one tap. */
INLINE void per_channel(int rows, const char *slab, const int32_t *pixels, const Patch *patch,
                        const char *panel, Sums result, Combination combination) {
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
                weight = load(panel + tap * PANEL_BYTES + v * sizeof(Words));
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
