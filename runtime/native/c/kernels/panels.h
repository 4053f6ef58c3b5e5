/* Weights in the order that tiles read them: for each word of the patch, PANEL columns. */

/* Turns up to LANES columns of up to LANES neighbouring words into rows of a panel. */
INLINE void gather_square(char *to, const char *from, int64_t width, int64_t depth,
                          int64_t column_stride) {
    Words square[LANES];
    UNROLLED for (int i = 0; i < LANES; i++)
        square[i] = i < width ? (Words)load_some(from + i * column_stride, depth, 0) : (Words){0};
    transpose(square);
    UNROLLED for (int i = 0; i < LANES; i++)
        if (i < depth) store_words(to + i * PANEL_BYTES, square[i]);
}

/* Fills `to` [depth][PANEL] from a strided matrix of words. Columns past `width` become 0. */
static void gather_panel(char *to, const char *from, int64_t width, int64_t depth,
                         int64_t column_stride, int64_t depth_stride) {
    if (column_stride == 4)
        for (int64_t k = 0; k < depth; k++) EACH_VECTOR
                store(to + k * PANEL_BYTES + v * sizeof(Words),
                      load_some(from + k * depth_stride + 4 * v * LANES, width - v * LANES, 0));
    else if (depth_stride == 4)
        for (int64_t next = 0; next < depth; next += LANES)
            for (int64_t column = 0; column < PANEL; column += LANES) {
                /* The last square overlaps the one before. */
                int64_t k = larger(smaller(next, depth - LANES), 0);
                char *square = to + k * PANEL_BYTES + 4 * column;
                const char *corner = from + column * column_stride + 4 * k;
                if (column + LANES <= width && depth >= LANES)
                    gather_square(square, corner, LANES, LANES, column_stride);
                else gather_square(square, corner, width - column, depth, column_stride);
            }
    else
        for (int64_t k = 0; k < depth; k++) {
            memset(to + k * PANEL_BYTES, 0, PANEL_BYTES);
            for (int64_t column = 0; column < width; column++)
                memcpy(to + k * PANEL_BYTES + 4 * column,
                       from + column * column_stride + k * depth_stride, 4);
        }
}

/* The same for 8-bit codes, `per_word` of them together: [depth / per_word][PANEL][per_word]. */
INLINE void gather_code_panel(char *restrict to, const char *restrict from, int64_t width,
                              int64_t depth, int64_t column_stride, int64_t depth_stride,
                              int per_word) {
    if (per_word == 4 && depth_stride == 1 && depth % 4 == 0) {
        gather_panel(to, from, width, depth / 4, column_stride, 4);
        return;
    }
    for (int64_t k = 0; k < depth; k += per_word, to += per_word * PANEL) {
        const char *row = from + k * depth_stride;
        if (width == PANEL && k + per_word <= depth && column_stride == 1)
            for (int column = 0; column < PANEL; column++)
                for (int i = 0; i < per_word; i++)
                    to[per_word * column + i] = row[column + i * depth_stride];
        else
            for (int column = 0; column < PANEL; column++)
                for (int i = 0; i < per_word; i++)
                    to[per_word * column + i] = column < width && k + i < depth
                                                    ? row[column * column_stride + i * depth_stride]
                                                    : 0;
    }
}

/* The same for floats of 16 bits: [depth][PANEL]. */
static void gather_short_panel(char *restrict to, const char *restrict from, int64_t width,
                               int64_t depth, int64_t column_stride, int64_t depth_stride) {
    if (width < PANEL) memset(to, 0, (size_t)(depth * 2 * PANEL));
    for (int64_t k = 0; k < depth; k++, to += 2 * PANEL, from += depth_stride)
        if (width == PANEL && column_stride == 2) memcpy(to, from, 2 * PANEL);
        else
            for (int64_t column = 0; column < width; column++)
                memcpy(to + 2 * column, from + column * column_stride, 2);
}

/* Pack: (weights [sets, filters, channels, taps], packed [sets, panels, taps, words, PANEL, per
 * word]). A set is a group of a convolution, or one matrix of a stack. */

static void pack_task(const void *job, int64_t task, Worker *worker) {
    const Tensor *w = job, *packed = w + 1;
    int64_t set = task / packed->shape[1], first = task % packed->shape[1] * PANEL;
    int64_t width = smaller(PANEL, w->shape[1] - first), per_word = packed->shape[5];
    int64_t tap_bytes = packed->shape[3] * PANEL * per_word * w->itemsize;
    for (int64_t tap = 0; tap < w->shape[3]; tap++) {
        char *to = packed->data + (task * w->shape[3] + tap) * tap_bytes;
        const char *from =
            w->data + set * w->strides[0] + first * w->strides[1] + tap * w->strides[3];
        if (w->itemsize == 2)
            gather_short_panel(to, from, width, w->shape[2], w->strides[1], w->strides[2]);
        else if (per_word == 1)
            gather_panel(to, from, width, w->shape[2], w->strides[1], w->strides[2]);
        else if (per_word == 2)
            gather_code_panel(to, from, width, w->shape[2], w->strides[1], w->strides[2], 2);
        else gather_code_panel(to, from, width, w->shape[2], w->strides[1], w->strides[2], 4);
    }
}

static Status pack(const Tensor *operands, int threads) {
    const Tensor *w = operands, *packed = w + 1;
    int64_t per_word = packed->shape[5];
    REQUIRE(per_word == 1 || per_word == 2 || per_word == 4);
    REQUIRE(packed->itemsize == w->itemsize);
    REQUIRE(per_word == 1 ? w->itemsize == 4 || w->itemsize == 2 : w->itemsize == 1);
    REQUIRE(packed->shape[0] == w->shape[0] && packed->shape[1] == divide_up(w->shape[1], PANEL));
    REQUIRE(packed->shape[2] == w->shape[3] && packed->shape[4] == PANEL);
    REQUIRE(packed->shape[3] == divide_up(w->shape[2], per_word));
    return run_tasks(pack_task, operands, packed->shape[0] * packed->shape[1],
                     (double)element_count(w), 0, threads);
}

static const Kernel pack_kernel = {"pack", pack, {{ANY, 4, 0}, {ANY, 6, CONTIGUOUS | WRITTEN}}};

/* Survey: (signed bytes packed as [panels, words, PANEL * 4], risky [panels, words / span], sums
 * [panels, PANEL]). Products with unsigned bytes stay within 16 bits if the positive weights among
 * them add up to at most 128, and the negative ones likewise. A span of words is risky if that
 * fails for any half of a lane. */

static void survey_task(const void *job, int64_t panel, Worker *worker) {
    typedef int8_t Bytes __attribute__((vector_size(sizeof(Words))));
    const Tensor *operands = job;
    int64_t spans = operands[1].shape[1], span = operands[0].shape[1] / spans;
    const Words ones = 0x01010101 + (Words){0};
    Words sums[VECTORS] = {{0}};
    for (int64_t index = panel * spans; index < (panel + 1) * spans; index++) {
        Words risky = {0};
        EACH_VECTOR {
            Halves total = {0}, positive = {0};
            for (int64_t word = index * span; word < (index + 1) * span; word++) {
                Bytes weights =
                    (Bytes)load_words(operands[0].data + word * PANEL_BYTES + v * sizeof(Words));
                total += byte_products(ones, (Words)weights);
                positive += byte_products(ones, (Words)(weights & (weights > 0)));
            }
            risky |= (Words)((positive > 128) | (positive - total > 128));
            sums[v] += add_halves_of_lanes(total);
        }
        operands[1].data[index] = any((Ints)(risky != 0));
    }
    memcpy(operands[2].data + panel * PANEL_BYTES, sums, PANEL_BYTES);
}

static Status survey(const Tensor *operands, int threads) {
    int64_t panels = operands[0].shape[0], words = operands[0].shape[1];
    REQUIRE(operands[0].shape[2] == PANEL_BYTES && operands[1].shape[0] == panels);
    REQUIRE(operands[1].shape[1] == words || 2 * operands[1].shape[1] == words);
    REQUIRE(element_count(&operands[2]) == panels * PANEL);
    return run_tasks(survey_task, operands, panels, (double)(4 * panels * words), 0, threads);
}

static const Kernel survey_kernel = {
    "survey",
    survey,
    {{1, 3, CONTIGUOUS}, {1, 2, CONTIGUOUS | WRITTEN}, {4, 2, CONTIGUOUS | WRITTEN}}};
