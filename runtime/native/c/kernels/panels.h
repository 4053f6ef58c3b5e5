/* Weights in the order that tiles read them: for each word of the patch, PANEL columns. */

/* Fills `to` [depth][PANEL] from a strided matrix of words. Columns past `width` become 0. */
static void gather_panel(char *to, const char *from, int64_t width, int64_t depth,
                         int64_t column_stride, int64_t depth_stride) {
    int64_t k = 0;
    if (width == PANEL && column_stride == 4)
        for (; k < depth; k++) memcpy(to + k * PANEL_BYTES, from + k * depth_stride, PANEL_BYTES);
    else if (width == PANEL && depth_stride == 4 && depth >= LANES)
        for (; k < depth; k += LANES) {
            k = smaller(k, depth - LANES); /* the last square overlaps the one before */
            EACH_VECTOR {
                Words square[LANES];
    UNROLLED for (int i = 0; i < LANES; i++)
                    square[i] = load_words(from + (v * LANES + i) * column_stride + 4 * k);
                transpose(square);
                UNROLLED for (int i = 0; i < LANES; i++)
                    store_words(to + (k + i) * PANEL_BYTES + v * sizeof(Words), square[i]);
            }
        }
    for (; k < depth; k++) {
        memset(to + k * PANEL_BYTES, 0, PANEL_BYTES);
        for (int64_t column = 0; column < width; column++)
            memcpy(to + k * PANEL_BYTES + 4 * column, from + column * column_stride + k * depth_stride, 4);
    }
}

/* The same for 8-bit codes, which stay narrow: [depth / 2][PANEL][2]. */
static void gather_code_panel(char *restrict to, const char *restrict from, int64_t width,
                              int64_t depth, int64_t column_stride, int64_t depth_stride) {
    for (int64_t k = 0; k < depth; k += 2, to += 2 * PANEL) {
        const char *first = from + k * depth_stride;
        const char *second = k + 1 < depth ? first + depth_stride : first; /* meets only zeros */
        if (width == PANEL && column_stride == 1)
            for (int column = 0; column < PANEL; column++)
                to[2 * column] = first[column], to[2 * column + 1] = second[column];
        else
            for (int column = 0; column < PANEL; column++) {
                to[2 * column] = column < width ? first[column * column_stride] : 0;
                to[2 * column + 1] = column < width ? second[column * column_stride] : 0;
            }
    }
}

/* Pack: (weights [sets, filters, channels, taps], packed [sets, panels, taps, depth, PANEL]).
 * A set is a group of a convolution or one matrix of a stack. Codes have an even depth. */

static void pack_task(const void *job, int64_t task, Worker *worker) {
    const Tensor *w = job, *packed = w + 1;
    int64_t set = task / packed->shape[1], first = task % packed->shape[1] * PANEL;
    int64_t tap_bytes = packed->shape[3] * PANEL * w->itemsize;
    for (int64_t tap = 0; tap < w->shape[3]; tap++)
        (w->itemsize == 1 ? gather_code_panel : gather_panel)(
            packed->data + (task * w->shape[3] + tap) * tap_bytes,
            w->data + set * w->strides[0] + first * w->strides[1] + tap * w->strides[3],
            smaller(PANEL, w->shape[1] - first), w->shape[2], w->strides[1], w->strides[2]);
}

static Status pack(const Tensor *operands, int threads) {
    const Tensor *w = operands, *packed = w + 1;
    REQUIRE(packed->itemsize == w->itemsize && (w->itemsize == 1 || w->itemsize == 4));
    REQUIRE(packed->shape[0] == w->shape[0] && packed->shape[1] == divide_up(w->shape[1], PANEL));
    REQUIRE(packed->shape[2] == w->shape[3] && packed->shape[4] == PANEL);
    REQUIRE(packed->shape[3] == round_up(w->shape[2], w->itemsize == 1 ? 2 : 1));
    return run_tasks(pack_task, operands, packed->shape[0] * packed->shape[1],
                     (double)element_count(w), 0, threads);
}

static const Kernel pack_kernel = {"pack", pack, {{ANY, 4, 0}, {ANY, 5, CONTIGUOUS | WRITTEN}}};

/* Widens a packed panel and subtracts its zero points, once for all the tiles that read it. */
INLINE void center_panel(char *to, const char *from, int64_t words, const float *zero_points,
                         bool is_signed) {
    Halves offsets[VECTORS];
    EACH_VECTOR offsets[v] = (Halves)(((Words)round_to_ints(load(zero_points + v * LANES)) & 0xffff) * 0x10001);
    for (int64_t k = 0; k < words; k++, from += 2 * PANEL, to += PANEL_BYTES)
        EACH_VECTOR store_words(to + v * sizeof(Words),
                                (Words)(load_bytes_as_halves(from + v * 2 * LANES, is_signed) - offsets[v]));
}
