/* What happens to a tile's sums on their way out, while they are still in the nearest cache. */

enum { MOST_ROWS = CHUNK / PANEL }; /* pixels that are finished at once */

/* One panel's parameters. */
typedef struct {
    Words integer_bias[VECTORS], weight_zero_points[VECTORS];
    Ints zero_points[VECTORS];
    Floats scale[VECTORS], bias[VECTORS], table[TABLE_ROWS][VECTORS];
    Words rescaling[RESCALE_ROWS][VECTORS];
    int64_t wide[WIDE_ROW_COUNT][PANEL];
    bool has_float_sums, has_scale, has_bias, rescales, from_codes, signed_residual, residual_first;
    int64_t first, width;
} Epilogue;

static void load_epilogue(const Product *job, Epilogue *e, int64_t first, int64_t width) {
    const Tensor *t = job->operands, *table = &t[REQUANTIZATION];
    memset(e->integer_bias, 0, sizeof e->integer_bias);
    if (t[INTEGER_BIAS].data) load_columns(e->integer_bias, &t[INTEGER_BIAS], 0, 0, first, width);
    if ((e->has_scale = t[SCALE].data)) load_columns(e->scale, &t[SCALE], 0, 0, first, width);
    Words factors[VECTORS];
    if (t[SCALE].data && t[SCALE_FACTOR].data) {
        load_columns(factors, &t[SCALE_FACTOR], 0, 0, first, width);
        EACH_VECTOR e->scale[v] *= (Floats)factors[v];
    }
    if (t[WEIGHT_SUMS].data) {
        load_columns(factors, &t[WEIGHT_SUMS], 0, 0, first, width);
        EACH_VECTOR e->integer_bias[v] -= factors[v] * (uint32_t)job->zero_point;
    }
    if (needs_patch_sums(job)) {
        load_columns(factors, &t[WEIGHT_ZERO_POINTS], 0, 0, first, width);
        EACH_VECTOR e->weight_zero_points[v] = (Words)round_to_ints((Floats)factors[v]);
    }
    if ((e->has_bias = t[BIAS].data)) load_columns(e->bias, &t[BIAS], 0, 0, first, width);
    for (int row = 0; table->data && row < table->shape[0]; row++)
        load_columns(e->table[row], table, 1, row * table->strides[0], first, width);
    if (table->data) /* the bounds apply before the zero point is added */
        EACH_VECTOR {
            e->table[LOW][v] -= e->table[ZERO_POINT][v];
            e->table[HIGH][v] -= e->table[ZERO_POINT][v];
            e->zero_points[v] = round_to_ints(e->table[ZERO_POINT][v]);
        }
    const Tensor *rescaling = &t[RESCALING];
    e->rescales = rescaling->data;
    for (int row = 0; e->rescales && row < RESCALE_ROWS; row++)
        load_columns(e->rescaling[row], rescaling, 1, row * rescaling->strides[0], first, width);
    for (int row = 0; has_wide_sums(job) && row < WIDE_ROW_COUNT; row++) {
        const int64_t *numbers = (const int64_t *)t[WIDE_RESCALING].data + row * job->is.filters;
        for (int i = 0; i < PANEL; i++) e->wide[row][i] = numbers[first + smaller(i, width - 1)];
    }
    e->from_codes = t[INPUT].itemsize == 1;
    e->has_float_sums = !has_integer_sums(job);
    e->signed_residual = job->is.signed_residual;
    e->residual_first = job->is.residual_first;
    e->first = first, e->width = width;
}

INLINE void subtract_zero_points(const Epilogue *e, int rows, const uint32_t *patch_sums,
                                 Row *sums) {
    for (int row = 0; row < rows; row++) EACH_VECTOR sums[row][v] -= e->weight_zero_points[v] * patch_sums[row];
}

/* Sums of codes taken in floats are exact whole numbers, and below 2^22. */
INLINE Ints integer_sums(const Epilogue *e, Words sums, int v, bool has_float_sums) {
    return (Ints)((has_float_sums ? (Words)round_to_ints((Floats)sums) : sums) +
                  e->integer_bias[v]);
}

INLINE void finish_codes(const Epilogue *restrict e, int rows, Row *restrict sums,
                         char *restrict to, int64_t row_bytes, const char *residual,
                         int64_t residual_bytes, bool has_float_sums) {
    /* In locals they stay in registers, although a store of bytes could overwrite anything. */
    Words biases[VECTORS];
    Floats multipliers[VECTORS], lows[VECTORS], highs[VECTORS];
    Ints zero_points[VECTORS];
    EACH_VECTOR {
        biases[v] = e->integer_bias[v], multipliers[v] = e->table[MULTIPLIER][v];
        lows[v] = e->table[LOW][v], highs[v] = e->table[HIGH][v],
        zero_points[v] = e->zero_points[v];
    }
    for (int row = 0; row < rows; row++) {
        Ints codes[VECTORS];
        EACH_VECTOR {
            Words sum = has_float_sums ? (Words)round_to_ints((Floats)sums[row][v]) : sums[row][v];
            Floats scaled = to_floats((Ints)(sum + biases[v])) * multipliers[v];
            codes[v] = round_to_ints(at_most(at_least(scaled, lows[v]), highs[v])) + zero_points[v];
            if (!residual) continue;
            Floats own = to_floats(codes[v]), own_ratio = e->table[OWN_RATIO][v],
                   total = e->table[OFFSET][v];
            Floats other = to_floats(
                load_bytes(residual + row * residual_bytes + v * LANES, e->signed_residual));
            if (e->residual_first) total = fused_multiply_add(own, own_ratio, total);
            total = fused_multiply_add(other, e->table[RESIDUAL_RATIO][v], total);
            if (!e->residual_first) total = fused_multiply_add(own, own_ratio, total);
            codes[v] = round_to_ints(
                at_most(at_least(total, e->table[SUM_LOW][v]), e->table[SUM_HIGH][v]));
        }
        UNROLLED for (int v = 0; v < VECTORS; v += 2)
            store_low_bytes(to + row * row_bytes + v * LANES, codes[v], codes[v + 1]);
    }
}

INLINE void finish_rescaled(const Epilogue *restrict e, int rows, Row *restrict sums,
                            char *restrict to, int64_t row_bytes) {
    const Row *is = e->rescaling;
    for (int row = 0; row < rows; row++) {
        Ints codes[VECTORS];
        EACH_VECTOR {
            Words x = (Words)integer_sums(e, sums[row][v], v, e->has_float_sums);
            x = lift(x, is[RESCALE_INPUT_ZERO][v], is[RESCALE_LEFT][v]);
            Ints y = high_product(x, is[RESCALE_MULTIPLIER][v], is[RESCALE_NUDGE][v]);
            y = rounding_shift(y, (Ints)is[RESCALE_RIGHT][v], (Ints)is[RESCALE_AWAY][v]);
            Floats total = to_floats(y) + to_floats((Ints)is[RESCALE_OUTPUT_ZERO][v]);
            codes[v] = round_to_ints(at_most(at_least(total, splat(-128)), splat(127)));
        }
        UNROLLED for (int v = 0; v < VECTORS; v += 2)
            store_low_bytes(to + row * row_bytes + v * LANES, codes[v], codes[v + 1]);
    }
}

/* To signed integers of `size` bytes. */
static void finish_wide(const Epilogue *restrict e, int rows, Row *restrict sums, char *restrict to,
                        int64_t row_bytes, int64_t size) {
    int64_t largest = ((int64_t)1 << (8 * size - 1)) - 1;
    for (int row = 0; row < rows; row++, to += row_bytes) {
        const int32_t *upper = (const int32_t *)sums[2 * row], *lower = upper + PANEL;
        int32_t results[PANEL];
        for (int i = 0; i < PANEL; i++) {
            uint64_t total =
                (uint64_t)((int64_t)upper[i] * 65536 + lower[i]) + (uint64_t)e->wide[WIDE_BIAS][i];
            int shift = e->wide[WIDE_SHIFT][i] & 63;
            total = total * (uint64_t)e->wide[WIDE_MULTIPLIER][i] + ((uint64_t)1 << shift >> 1);
            total = (uint64_t)((int64_t)total >> shift) + (uint64_t)e->wide[WIDE_ZERO_POINT][i];
            results[i] = (int32_t)larger(smaller((int64_t)total, largest), -largest - 1);
        }
        UNROLLED for (int i = 0; i < PANEL; i += 2 * LANES) {
            Ints first = (Ints)load_words(results + i),
                 second = (Ints)load_words(results + i + LANES);
            if (size == 1) store_low_bytes(to + i, first, second);
            if (size == 2) store_low_shorts(to + 2 * i, first, second);
        }
        if (size == 4) memcpy(to, results, sizeof results);
    }
}

/* int32 sums if the input is codes and there is no scale, and otherwise floats. */
INLINE void finish_words(const Epilogue *restrict e, int rows, Row *restrict sums,
                         char *restrict to, int64_t row_bytes, Matrix residual) {
    for (int row = 0; row < rows; row++) EACH_VECTOR {
            Floats result = (Floats)sums[row][v];
            if (e->from_codes) {
                Ints total = integer_sums(e, sums[row][v], v, e->has_float_sums);
                result = e->has_scale ? to_floats(total) : (Floats)total;
            }
            if (e->has_scale) result *= e->scale[v];
            if (e->has_bias) result += e->bias[v];
            if (residual.data)
                result += load(residual.data + row * residual.row_stride + v * sizeof(Words));
            store(to + row * row_bytes + v * sizeof(Words), result);
        }
}

static void finish_whole(const Product *job, const Epilogue *e, int rows, Row *sums, Matrix to,
                         Matrix residual) {
    if (has_wide_sums(job)) finish_wide(e, rows, sums, to.data, to.row_stride, to.stride);
    else if (to.stride == 4) finish_words(e, rows, sums, to.data, to.row_stride, residual);
    else if (e->rescales) finish_rescaled(e, rows, sums, to.data, to.row_stride);
    else if (residual.data)
        finish_codes(e, rows, sums, to.data, to.row_stride, residual.data, residual.row_stride,
                     e->has_float_sums);
    else if (e->has_float_sums) finish_codes(e, rows, sums, to.data, to.row_stride, NULL, 0, true);
    else finish_codes(e, rows, sums, to.data, to.row_stride, NULL, 0, false);
}

/* Of an operand [pixels, filters], either of which may be 1. */
INLINE Matrix part_of(const Tensor *t, int64_t pixel, int64_t filter) {
    if (!t->data) return (Matrix){0};
    int64_t row_stride = t->shape[0] > 1 ? t->strides[0] : 0,
            stride = t->shape[1] > 1 ? t->strides[1] : 0;
    return (Matrix){t->data + pixel * row_stride + filter * stride, row_stride, stride};
}

INLINE void copy_rows_of(Matrix to, Matrix from, int rows, int64_t bytes) {
    for (int row = 0; row < rows; row++)
        copy_bytes(to.data + row * to.row_stride, from.data + row * from.row_stride, bytes);
}

static void look_up_rows(Matrix to, Matrix from, int rows, const uint8_t *entries) {
    for (int row = 0; row < rows; row++) {
        const uint8_t *codes = (const uint8_t *)from.data + row * from.row_stride;
        UNROLLED for (int i = 0; i < PANEL; i++)
            to.data[row * to.row_stride + i] = (char)entries[codes[i]];
    }
}

/* For up to MOST_ROWS pixels from `pixel` on. A panel that the filters do not fill goes through
 * buffers, so that nothing is touched past its end. */
static void finish(const Product *job, const Epilogue *e, int64_t pixel, int rows, Row *sums,
                   Worker *worker) {
    const Tensor *t = job->operands;
    int64_t size = job->is.result_size, inputs = job->program.inputs;
    Row results[MOST_ROWS], residuals[MOST_ROWS];
    Matrix output = part_of(&t[OUTPUT], pixel, e->first),
           residual = part_of(&t[RESIDUAL], pixel, e->first);
    Matrix buffer = {(char *)results, PANEL * size, size};
    if (residual.data && e->width < PANEL) {
        Matrix padded = {memset(residuals, 0, (size_t)(rows * PANEL * size)), PANEL * size};
        copy_rows_of(padded, residual, rows, e->width * size);
        residual = padded;
    }
    Matrix to = e->width == PANEL && !inputs ? output : buffer;
    finish_whole(job, e, rows, sums, t[ENTRIES].data ? buffer : to, residual);
    if (t[ENTRIES].data) look_up_rows(to, buffer, rows, (const uint8_t *)t[ENTRIES].data);
    if (inputs) {
        Matrix sources[MAX_INPUTS];
        sources[0] = buffer;
        for (int i = 1; i < inputs; i++) sources[i] = part_of(&t[PROGRAM + i], pixel, e->first);
        run_program(&job->program, (Machine *)(worker->scratch + job->machine_at), sources, output,
                    rows, e->width, PANEL);
    } else if (e->width < PANEL) copy_rows_of(output, buffer, rows, e->width * size);
}

static Status check_program(Product *job) {
    const Tensor *t = job->operands;
    Program *program = &job->program;
    Status status = read_program(program, &t[PROGRAM]);
    if (status) return status;
    REQUIRE(size_of(program->elements[0]) == job->is.result_size &&
            size_of(program->result) == t[OUTPUT].itemsize);
    for (int i = 1; i < program->inputs; i++) {
        Tensor input = t[PROGRAM + i];
        REQUIRE(input.data && input.itemsize == size_of(program->elements[i]) &&
                broadcast_like(&input, &t[OUTPUT]));
    }
    return NULL;
}

static Status check_epilogue(Product *job) {
    const Tensor *t = job->operands, *table = &t[REQUANTIZATION];
    static const int by_filter[] = {WEIGHT_ZERO_POINTS, WEIGHT_SUMS, INTEGER_BIAS, SCALE,
                                    SCALE_FACTOR,       BIAS};
    for (size_t i = 0; i < sizeof by_filter / sizeof *by_filter; i++) {
        const Tensor *vector = &t[by_filter[i]];
        REQUIRE(!vector->data || vector->shape[0] == 1 || vector->shape[0] == job->is.filters);
    }
    const Tensor *rescaling = &t[RESCALING];
    if (rescaling->data) {
        REQUIRE(t[INPUT].itemsize == 1 && !table->data && !t[RESIDUAL].data);
        REQUIRE(rescaling->shape[0] == RESCALE_ROWS &&
                (rescaling->shape[1] == 1 || rescaling->shape[1] == job->is.filters));
    }
    int64_t size = job->is.result_size, filters = job->is.filters;
    if (has_wide_sums(job)) {
        REQUIRE(t[WIDE_RESCALING].data &&
                element_count(&t[WIDE_RESCALING]) == WIDE_ROW_COUNT * filters);
        REQUIRE((size == 1 || size == 2 || size == 4) && !t[RESIDUAL].data);
    } else REQUIRE(size == (table->data || rescaling->data ? 1 : 4));
    REQUIRE(!table->data || table->shape[0] == (t[RESIDUAL].data ? TABLE_ROWS : OWN_RATIO));
    REQUIRE(!table->data || table->shape[1] == 1 || table->shape[1] == job->is.filters);
    REQUIRE(!t[ENTRIES].data || (size == 1 && t[ENTRIES].shape[0] == 256));
    REQUIRE(t[OUTPUT].shape[1] == filters &&
            (filters == 1 || t[OUTPUT].strides[1] == t[OUTPUT].itemsize));
    const Tensor *residual = &t[RESIDUAL];
    REQUIRE(!residual->data ||
            (residual->itemsize == size && residual->shape[0] == t[OUTPUT].shape[0] &&
             residual->shape[1] == filters && (filters == 1 || residual->strides[1] == size)));
    if (t[PROGRAM].data) return check_program(job);
    REQUIRE(t[OUTPUT].itemsize == size);
    return NULL;
}
