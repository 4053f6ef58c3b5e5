/* What happens to a tile's sums on their way out, while they are still in the nearest cache. */

/* One panel's parameters. */
typedef struct {
    Words integer_bias[VECTORS], weight_zero_points[VECTORS];
    Ints zero_points[VECTORS];
    Floats scale[VECTORS], bias[VECTORS], table[TABLE_ROWS][VECTORS];
    int32_t rescaling[RESCALE_ROWS][PANEL];
    bool has_float_sums, has_scale, has_bias, rescales, from_codes, signed_residual, residual_first;
    int64_t width, row_bytes;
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
    e->from_codes = t[INPUT].itemsize == 1;
    e->has_float_sums = !has_integer_sums(job);
    e->signed_residual = job->is.signed_residual;
    e->residual_first = job->is.residual_first;
    e->width = width;
    e->row_bytes = job->is.filters * t[OUTPUT].itemsize;
}

INLINE void subtract_zero_points(const Epilogue *e, int rows, const uint32_t *patch_sums,
                                 Sums sums) {
    for (int row = 0; row < rows; row++) EACH_VECTOR sums[row][v] -= e->weight_zero_points[v] * patch_sums[row];
}

/* Sums of codes taken in floats are exact whole numbers, and below 2^22. */
INLINE Ints integer_sums(const Epilogue *e, Words sums, int v, bool has_float_sums) {
    return (Ints)((has_float_sums ? (Words)round_to_ints((Floats)sums) : sums) +
                  e->integer_bias[v]);
}

INLINE void finish_codes(const Epilogue *restrict e, int rows, Sums sums, char *restrict to,
                         const char *residual, int64_t row_bytes, bool has_float_sums) {
    for (int row = 0; row < rows; row++) {
        Ints codes[VECTORS];
        EACH_VECTOR {
            Floats scaled = to_floats(integer_sums(e, sums[row][v], v, has_float_sums)) *
                            e->table[MULTIPLIER][v];
            Floats clamped = at_most(at_least(scaled, e->table[LOW][v]), e->table[HIGH][v]);
            codes[v] = round_to_ints(clamped) + e->zero_points[v];
            if (!residual) continue;
            Floats own = to_floats(codes[v]), own_ratio = e->table[OWN_RATIO][v],
                   total = e->table[OFFSET][v];
            Floats other =
                to_floats(load_bytes(residual + row * row_bytes + v * LANES, e->signed_residual));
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

INLINE void finish_rescaled(const Epilogue *restrict e, int rows, Sums sums, char *restrict to,
                            int64_t row_bytes) {
    for (int row = 0; row < rows; row++) {
        Ints totals[VECTORS];
        EACH_VECTOR totals[v] = integer_sums(e, sums[row][v], v, e->has_float_sums);
        rescale_run((const int32_t *)e->rescaling, PANEL, PANEL, (const char *)totals, false,
                    to + row * row_bytes, true);
    }
}

/* int32 sums if the input is codes and there is no scale, and otherwise floats. */
INLINE void finish_words(const Epilogue *restrict e, int rows, Sums sums, char *restrict to,
                         const char *residual, int64_t row_bytes) {
    for (int row = 0; row < rows; row++) EACH_VECTOR {
            int64_t at = row * row_bytes + v * sizeof(Words);
            Floats result = (Floats)sums[row][v];
            if (e->from_codes) {
                Ints total = integer_sums(e, sums[row][v], v, e->has_float_sums);
                result = e->has_scale ? to_floats(total) : (Floats)total;
            }
            if (e->has_scale) result *= e->scale[v];
            if (e->has_bias) result += e->bias[v];
            store(to + at, residual ? result + load(residual + at) : result);
        }
}

static void finish_whole(const Epilogue *e, bool codes, int rows, Sums sums, char *to,
                         const char *residual, int64_t row_bytes) {
    if (!codes) finish_words(e, rows, sums, to, residual, row_bytes);
    else if (e->rescales) finish_rescaled(e, rows, sums, to, row_bytes);
    else if (residual) finish_codes(e, rows, sums, to, residual, row_bytes, e->has_float_sums);
    else if (e->has_float_sums) finish_codes(e, rows, sums, to, NULL, row_bytes, true);
    else finish_codes(e, rows, sums, to, NULL, row_bytes, false);
}

/* A panel that the filters do not fill goes through buffers, so nothing is touched past its end. */
INLINE void finish_tile(const Epilogue *e, int64_t itemsize, int rows, Sums sums, char *to,
                        const char *residual) {
    if (e->width == PANEL) {
        finish_whole(e, itemsize == 1, rows, sums, to, residual, e->row_bytes);
        return;
    }
    char results[ROWS][PANEL_BYTES], residuals[ROWS][PANEL_BYTES];
    size_t bytes = (size_t)(e->width * itemsize);
    if (residual) memset(residuals, 0, sizeof residuals);
    for (int row = 0; residual && row < rows; row++)
        memcpy(residuals[row], residual + row * e->row_bytes, bytes);
    finish_whole(e, itemsize == 1, rows, sums, (char *)results, residual ? (char *)residuals : NULL,
                 PANEL_BYTES);
    for (int row = 0; row < rows; row++) memcpy(to + row * e->row_bytes, results[row], bytes);
}

static Status check_epilogue(const Product *job) {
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
    REQUIRE(t[OUTPUT].itemsize == (table->data || rescaling->data ? 1 : 4));
    REQUIRE(!table->data || table->shape[0] == (t[RESIDUAL].data ? TABLE_ROWS : OWN_RATIO));
    REQUIRE(!table->data || table->shape[1] == 1 || table->shape[1] == job->is.filters);
    REQUIRE(!t[RESIDUAL].data || t[RESIDUAL].itemsize == t[OUTPUT].itemsize);
    REQUIRE(!t[RESIDUAL].data || element_count(&t[RESIDUAL]) == element_count(&t[OUTPUT]));
    return NULL;
}
