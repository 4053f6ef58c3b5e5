/* LOW_BITS_ROUNDED for a single row, as when a decoder makes one token. Each weight is then read
 * once, so no panel is made: the vectors run along a filter's stored bytes instead. */

enum { ROW_CHUNKS = 8 * LANES / ROUNDED_CHUNK, FILTERS_AT_ONCE = 4 };

/* The inputs that meet one vector of packed weights. */
typedef struct {
    Words evens, odds;
    Halves
        sums; /* of the four codes that meet each half; times minus a zero point that all share */
    Floats scales;
    int64_t blocks[ROW_CHUNKS];
} RowPart;

INLINE bool suits_one_row(const Product *job, int64_t rows) {
    return job->is.method == LOW_BITS_ROUNDED && rows == 1 && job->depth % (8 * LANES) == 0;
}

static void regroup_row(const Product *job, const InputChunk *chunks, RowPart *parts) {
    const Tensor *zero_points = &job->operands[WEIGHT_ZERO_POINTS];
    const Words ones = 0x01010101 + (Words){0};
    for (int64_t index = 0; index < job->depth / (8 * LANES); index++, chunks += ROW_CHUNKS) {
        uint32_t evens[LANES], odds[LANES];
        RowPart *part = &parts[index];
        UNROLLED for (int lane = 0; lane < LANES; lane++) {
            memcpy(&evens[lane], chunks[lane / 4].codes + lane % 4 * 8, 4);
            memcpy(&odds[lane], chunks[lane / 4].codes + lane % 4 * 8 + 4, 4);
            part->scales[lane] = chunks[lane / 4].scale;
        }
        part->evens = load_words(evens), part->odds = load_words(odds);
        part->sums = byte_products(ones, part->evens) + byte_products(ones, part->odds);
        if (is_uniform(zero_points))
            part->sums *= negated_halves((Floats)splat_word(zero_points->data));
        for (int chunk = 0; chunk < ROW_CHUNKS; chunk++)
            part->blocks[chunk] =
                (uint32_t)((index * ROW_CHUNKS + chunk) * ROUNDED_CHUNK) / (uint32_t)job->is.block;
    }
}

/* For each lane of a part, the scale or zero point of its block. */
INLINE Floats of_lanes(const char *filter, const int64_t offsets[ROW_CHUNKS]) {
    Floats first = (Floats)splat_word(filter + offsets[0]);
    Floats last = (Floats)splat_word(filter + offsets[ROW_CHUNKS - 1]);
    return four_then_rest(first, last);
}

INLINE void add_up_filters(const Product *job, const RowPart *part, const int64_t *filters,
                           Floats *result, bool uniform) {
    const Tensor *w = &job->operands[WEIGHTS], *scales = &job->operands[WEIGHT_SCALES];
    const Tensor *zero_points = &job->operands[WEIGHT_ZERO_POINTS];
    const char *rows[FILTERS_AT_ONCE], *scale_rows[FILTERS_AT_ONCE];
    Floats totals[FILTERS_AT_ONCE] = {{0}};
    UNROLLED for (int i = 0; i < FILTERS_AT_ONCE; i++) {
        rows[i] = w->data + filters[i] * w->shape[1];
        scale_rows[i] = scales->data + filters[i] * scales->strides[0];
    }
    /* Asking early for the next panel hides the wait for memory. Any address may be asked for. */
    uintptr_t ahead = (uintptr_t)rows[0] + (uintptr_t)(PANEL * w->shape[1]);
    for (int64_t at = 0, bytes = job->depth / 2; at < bytes; at += sizeof(Words), part++) {
        int64_t scale_at[ROW_CHUNKS], zero_at[ROW_CHUNKS];
        UNROLLED for (int chunk = 0; chunk < ROW_CHUNKS; chunk++) {
            scale_at[chunk] = part->blocks[chunk] * scales->strides[1];
            zero_at[chunk] = part->blocks[chunk] * zero_points->strides[1];
            __builtin_prefetch(
                (const void *)(ahead + (uintptr_t)(at * FILTERS_AT_ONCE + 64 * chunk)), 0, 2);
        }
        UNROLLED for (int i = 0; i < FILTERS_AT_ONCE; i++) {
            Words codes = load_words(rows[i] + at);
            Halves sums = part->sums;
            if (!uniform)
                sums *= negated_halves(
                    of_lanes(zero_points->data + filters[i] * zero_points->strides[0], zero_at));
            sums += byte_products(codes & 0x0f0f0f0f, part->evens);
            sums += byte_products(codes >> 4 & 0x0f0f0f0f, part->odds);
            Floats scale = of_lanes(scale_rows[i], scale_at) * part->scales;
            totals[i] = multiply_add(to_floats((Ints)add_halves_of_lanes(sums)), scale, totals[i]);
        }
    }
    UNROLLED for (int i = 0; i < FILTERS_AT_ONCE; i++)
        result[i] = totals[i];
}

static void one_row_sums(const Product *job, const RowPart *parts, int64_t first, int64_t width,
                         Sums result) {
    int64_t filters[PANEL];
    Floats totals[PANEL];
    for (int i = 0; i < PANEL; i++) filters[i] = first + smaller(i, width - 1);
    for (int i = 0; i < PANEL; i += FILTERS_AT_ONCE)
        if (is_uniform(&job->operands[WEIGHT_ZERO_POINTS]))
            add_up_filters(job, parts, filters + i, totals + i, true);
        else add_up_filters(job, parts, filters + i, totals + i, false);
    EACH_VECTOR {
        Words lanes[LANES];
        UNROLLED for (int i = 0; i < LANES; i++)
            lanes[i] = (Words)totals[v * LANES + i];
        transpose(lanes);
        Floats total = {0};
        UNROLLED for (int i = 0; i < LANES; i++)
            total += (Floats)lanes[i];
        result[0][v] = (Words)total;
    }
}
