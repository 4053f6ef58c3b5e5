/* A convolution of 3 by 3 by Winograd's F(2x2, 3x3), in integers: 16 products for a square of four
 * pixels in place of 36. They have 16 bits, so this pays where the 8-bit dot product is slow.
 *
 * The weights' transform leaves out its halves, and so gives exactly four times each sum. It is
 * done anew for each block, which costs a tenth of the products and saves 3.5 times the weights'
 * memory. */

enum { POINTS = 16 };

INLINE int64_t squares_across(const Product *job) { return divide_up(job->is.outputs[1], 2); }

INLINE int64_t most_squares(const Product *job) {
    return divide_up(job->lines, 2) * squares_across(job);
}

/* From one point's inputs to the next. The extra line keeps them out of one set of the cache. */
INLINE int64_t point_bytes(const Product *job) {
    return round_up(most_squares(job) * job->pixel_bytes, CACHE_LINE) + CACHE_LINE;
}

/* The spare memory holds the transformed input, and then the sums and four points of the weights.
 */
static int64_t winograd_bytes(const Product *job) {
    return POINTS * (point_bytes(job) + most_squares(job) * PANEL_BYTES) +
           job->pixel_bytes * PANEL_BYTES;
}

INLINE void transform_four(Halves *x, int step) {
    Halves a = x[0], b = x[step], c = x[2 * step], d = x[3 * step];
    x[0] = a - c, x[step] = b + c, x[2 * step] = c - b, x[3 * step] = b - d;
}

static void transform_input(const Product *job, const Block *block, int64_t lines) {
    int64_t bytes = job->pixel_bytes, line_bytes = job->slab_steps[0], apart = point_bytes(job);
    char *to = block->spare;
    for (int64_t line = 0; line < lines; line += 2)
        for (int64_t column = 0; column < job->is.outputs[1]; column += 2)
            for (int64_t at = 0; at < bytes; at += sizeof(Words), to += sizeof(Words)) {
                const char *from = block->slab + line * line_bytes + column * bytes + at;
                Halves x[POINTS];
                UNROLLED for (int i = 0; i < POINTS; i++)
                    x[i] = (Halves)load_words(from + i / 4 * line_bytes + i % 4 * bytes);
                UNROLLED for (int i = 0; i < 4; i++)
                    transform_four(x + i, 4);
                UNROLLED for (int i = 0; i < 4; i++)
                    transform_four(x + 4 * i, 1);
                UNROLLED for (int i = 0; i < POINTS; i++)
                    store_words(to + i * apart, (Words)x[i]);
            }
}

INLINE Halves weight_at(int point, Halves a, Halves b, Halves c) {
    return point == 0 ? a : point == 1 ? a + c + b : point == 2 ? a + c - b : c;
}

/* The four points of one row, each as a panel. */
INLINE void transform_weights(char *to, const char *from, int64_t words, const Halves *offsets,
                              int row, bool is_signed) {
    for (int64_t k = 0; k < words; k++) EACH_VECTOR {
            Halves columns[3], offset = weight_at(row, offsets[v], offsets[v], offsets[v]);
            UNROLLED for (int j = 0; j < 3; j++) {
                Halves taps[3];
                UNROLLED for (int i = 0; i < 3; i++)
                    taps[i] = load_bytes_as_halves(
                        from + 2 * (((3 * i + j) * words + k) * PANEL + v * LANES), is_signed);
                columns[j] = weight_at(row, taps[0], taps[1], taps[2]) - offset;
            }
            UNROLLED for (int j = 0; j < 4; j++)
                store_words(to + (j * words + k) * PANEL_BYTES + v * sizeof(Words),
                            (Words)weight_at(j, columns[0], columns[1], columns[2]));
        }
}

static void multiply_points(const Product *job, const Block *block, Panel panel, int64_t squares,
                            Row *sums) {
    int64_t words = job->pixel_bytes / 4;
    char *weights = (char *)(sums + POINTS * most_squares(job));
    const char *stored = stored_panel(job, panel);
    Halves offsets[VECTORS];
    load_offsets(job, panel, offsets);
    int32_t pixels[ROWS], start = 0;
    for (int row = 0; row < ROWS; row++) pixels[row] = (int32_t)(row * job->pixel_bytes);
    for (int point = 0; point < POINTS; point++) {
#define TRANSFORM(row)                                                                     \
    if (point == 4 * row)                                                                  \
    job->is.signed_weights ? transform_weights(weights, stored, words, offsets, row, true) \
                           : transform_weights(weights, stored, words, offsets, row, false)
        TRANSFORM(0);
        TRANSFORM(1);
        TRANSFORM(2);
        TRANSFORM(3);
        Patch patch = {&start, 1, words, weights + point % 4 * words * PANEL_BYTES};
        const char *from = block->spare + point * point_bytes(job);
        for (int64_t square = 0, rows; square < squares; square += rows) {
            rows = rows_of_tile(squares - square);
            halves_tile((int)rows, from + square * job->pixel_bytes, pixels, &patch,
                        sums + point * squares + square);
        }
    }
}

INLINE Words combine_four(int which, const Words x[4]) {
    return which ? x[1] - x[2] - 2 * x[3] : x[1] + x[2] + 2 * x[0];
}

/* `sums` has each point's rows `apart`. It gives both lines of `count` squares. */
static void transform_sums(const Row *sums, int64_t apart, int64_t count, Row lines[2][MOST_ROWS]) {
    for (int64_t square = 0; square < count; square++) EACH_VECTOR {
            Words halfway[2][4];
            UNROLLED for (int i = 0; i < 4; i++) {
                Words x[4];
                UNROLLED for (int j = 0; j < 4; j++)
                    x[j] = sums[(4 * i + j) * apart + square][v];
                halfway[0][i] = combine_four(0, x), halfway[1][i] = combine_four(1, x);
            }
            UNROLLED for (int i = 0; i < 4; i++)
                lines[i / 2][2 * square + i % 2][v] =
                    (Words)((Ints)combine_four(i / 2, halfway[i % 2]) >> 2);
        }
}

/* One panel of a block that begins at the output's `pixel`. */
static void winograd(const Product *job, const Block *block, Panel panel, const Epilogue *epilogue,
                     int64_t pixel, Worker *worker) {
    int64_t width = job->line_pixels, lines = block->count / width, across = squares_across(job);
    int64_t squares = divide_up(lines, 2) * across;
    Row *sums = (Row *)(block->spare + POINTS * point_bytes(job)), results[2][MOST_ROWS];
    multiply_points(job, block, panel, squares, sums);
    for (int64_t line = 0; line < lines; line += 2)
        for (int64_t column = 0; column < width; column += MOST_ROWS) {
            int64_t count = smaller(MOST_ROWS, width - column);
            transform_sums(sums + line / 2 * across + column / 2, squares, divide_up(count, 2),
                           results);
            for (int64_t i = 0; i < smaller(2, lines - line); i++)
                finish(job, epilogue, pixel + (line + i) * width + column, (int)count, results[i],
                       worker);
        }
}
