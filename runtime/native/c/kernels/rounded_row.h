/* LOW_BITS_ROUNDED for few rows, as when a decoder makes one token. Memory sets the pace then, so
 * no panel is made: the vectors run along a filter's stored bytes instead. */

enum { MOST_PLANES = 4, FILTERS_AT_ONCE = 4 };

/* The inputs that meet one vector of stored weights. */
typedef struct {
    Words planes[MOST_PLANES];
    /* Each lane's sum, as a float. If all share a zero point, what that takes from the lane. */
    Words sums;
    Floats scales;
    Words lanes; /* each lane's block, counted from... */
    int64_t block;
    int64_t at; /* the vector's place in a filter's bytes */
} RowPart;

_Static_assert(FEW_PIXELS * sizeof(RowPart) * ((8 + LANES - 1) / LANES) <=
                   MOST_PARTS * sizeof(WeightChunk),
               "the rows' parts take the place of a prepared panel");

static int64_t row_parts(const Product *job) { return divide_up(stored_words(job), LANES); }

static bool fills_vectors(const Product *job) {
    return !job->is.in_panels && stored_words(job) >= LANES;
}

INLINE void regroup_row(const Product *job, const InputChunk *chunks, RowPart *part, int bits) {
    const int32_t *blocks = (const int32_t *)job->operands[BLOCK_INDICES].data;
    const Tensor *shared = &job->operands[WEIGHT_ZERO_POINTS];
    int planes = 8 / bits;
    for (int64_t next = 0, end = stored_words(job); next < end; next += LANES, part++) {
        int64_t first = smaller(next, end - LANES); /* the last vector overlaps the one before */
        part->at = 4 * first;
        part->block = blocks[first / bits * ROUNDED_CHUNK];
        UNROLLED for (int lane = 0; lane < LANES; lane++) {
            uint64_t word = (uint64_t)(first + lane), chunk = word / bits;
            UNROLLED for (int plane = 0; plane < planes; plane++)
                memcpy((char *)&part->planes[plane] + 4 * lane,
                       chunks[chunk].codes + 4 * (word % bits * planes + plane), 4);
            part->scales[lane] = chunks[chunk].scale;
            part->lanes[lane] = (uint32_t)(blocks[chunk * ROUNDED_CHUNK] - part->block) % LANES;
        }
        Words sums = {0};
        UNROLLED for (int plane = 0; plane < planes; plane++) {
            part->planes[plane] &= (Words)(lane_numbers() >= (uint32_t)(next - first));
            sums = dot_bytes(sums, 0x01010101 + (Words){0}, part->planes[plane]);
        }
        if (job->operands[BLOCK_ZERO_POINTS].data) part->sums = (Words)to_floats((Ints)sums);
        else {
            Floats zero_point = (Floats)splat_word(shared->data) + plane_lift(bits);
            sums *= -(Words)round_to_ints(zero_point);
            part->sums = DOT_SATURATES && bits < 8 ? sums & 0xffff : sums;
        }
    }
}

static void regroup_rows(const Product *job, const Block *block) {
    for (int64_t row = 0; row < block->count; row++) {
        const InputChunk *chunks = (const InputChunk *)(block->slab + block->pixels[row]);
        RowPart *parts = (RowPart *)block->prepared + row * row_parts(job);
        if (job->is.bits == 2) regroup_row(job, chunks, parts, 2);
        else if (job->is.bits == 4) regroup_row(job, chunks, parts, 4);
        else regroup_row(job, chunks, parts, 8);
    }
}

INLINE Ints dot_codes(Words sums, Words codes, const RowPart *part, int bits) {
    if (DOT_SATURATES && bits == 8) { /* neither the top bits nor the others can saturate */
        sums = dot_bytes(sums, codes & 0x80808080, part->planes[0]);
        return (Ints)dot_bytes(sums, codes & 0x7f7f7f7f, part->planes[0]);
    }
    UNROLLED for (int plane = 0; plane < 8 / bits; plane++)
        sums = small_dot(sums, plane_of(codes, plane, bits), part->planes[plane], false);
    return small_total(sums);
}

INLINE void prefetch_rows(const Tensor *t, int64_t first) {
    for (int64_t at = 0; at < FILTERS_AT_ONCE * t->shape[1]; at += CACHE_LINE)
        prefetch(t->data, first * t->shape[1] + at);
}

/* Each filter's sum is spread over the lanes of its vector. */
INLINE void add_up_filters(const Product *job, const RowPart *parts, SparePanel spare, Panel panel,
                           Floats result[PANEL], int bits, bool shares_zero_point) {
    const Tensor *w = &job->operands[WEIGHTS];
    int64_t row_bytes = w->shape[1], count = row_parts(job);
    for (int first = 0; first < PANEL; first += FILTERS_AT_ONCE) {
        const char *rows[FILTERS_AT_ONCE];
        const float *scales[FILTERS_AT_ONCE], *zero_points[FILTERS_AT_ONCE];
        Floats totals[FILTERS_AT_ONCE] = {{0}};
        UNROLLED for (int i = 0; i < FILTERS_AT_ONCE; i++) {
            int64_t filter = smaller(first + i, panel.width - 1);
            rows[i] = w->data + (panel.first + filter) * row_bytes;
            scales[i] = spare.scale_rows + filter * job->scale_count;
            zero_points[i] = spare.zero_point_rows + filter * job->zero_point_count;
        }
        prefetch_rows(&job->operands[BLOCK_SCALES], panel.first + first + PANEL);
        if (!shares_zero_point)
            prefetch_rows(&job->operands[BLOCK_ZERO_POINTS], panel.first + first + PANEL);
        int64_t ahead = larger(2 * FILTERS_AT_ONCE * row_bytes, PREFETCH_BYTES);
        for (const RowPart *part = parts; part < parts + count; part++) {
            UNROLLED for (int line = 0; line < FILTERS_AT_ONCE * LANES * 4; line += CACHE_LINE)
                prefetch(rows[0], ahead + part->at * FILTERS_AT_ONCE + line);
            UNROLLED for (int i = 0; i < FILTERS_AT_ONCE; i++) {
                Words start = shares_zero_point ? part->sums : (Words){0};
                Floats sums =
                    to_floats(dot_codes(start, load_words(rows[i] + part->at), part, bits));
                if (!shares_zero_point) { /* whole numbers below 2^24, so this is exact */
                    Floats zero_point = pick(load(zero_points[i] + part->block), part->lanes);
                    if (plane_lift(bits)) zero_point += plane_lift(bits);
                    sums = multiply_add(-zero_point, (Floats)part->sums, sums);
                }
                Floats scale = pick(load(scales[i] + part->block), part->lanes) * part->scales;
                totals[i] = multiply_add(sums, scale, totals[i]);
            }
        }
        UNROLLED for (int i = 0; i < FILTERS_AT_ONCE; i++)
            result[first + i] = totals[i];
    }
}

static void stream_rounded(const Product *job, const Block *block, Panel panel, const Patch *patch,
                           Sums result) {
    SparePanel spare = read_parameter_rows(job, block, panel);
    for (int64_t row = 0; row < block->count; row++) {
        const RowPart *parts = (const RowPart *)block->prepared + row * row_parts(job);
        Floats totals[PANEL];
#define ADD_UP(bits)                                                     \
    (job->operands[BLOCK_ZERO_POINTS].data                               \
         ? add_up_filters(job, parts, spare, panel, totals, bits, false) \
         : add_up_filters(job, parts, spare, panel, totals, bits, true))
        if (job->is.bits == 2) ADD_UP(2);
        else if (job->is.bits == 4) ADD_UP(4);
        else ADD_UP(8);
        EACH_VECTOR result[row][v] = (Words)sums_of_vectors(totals + v * LANES);
    }
}
