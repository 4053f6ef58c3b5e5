/* Low-bit weights times few rows, as when a decoder makes one token. Memory sets the pace then, so
 * no panel is made: vectors run along a filter's stored bytes, and the input is regrouped to meet
 * them. Each word of codes lies in one block, whose scale multiplies the word's sum. */

enum { FILTERS_AT_ONCE = 4 };

/* The inputs that meet one vector of stored weights. */
typedef struct {
    int64_t at;    /* the vector's place in a filter's bytes */
    int64_t block; /* its first lane's */
    Words lanes;   /* each lane's block, counted from that */
    Floats scales; /* of rounded inputs */
    /* Each lane's sum, as a float. For rounded inputs and one zero point, what that takes away. */
    Words sums;
    Words planes[]; /* floats for each code of a word, or bytes for each code of a byte */
} RowPart;

/* They take the place of a prepared panel. Eight bits need the most, and the last part overlaps. */
_Static_assert(FEW_PIXELS * (sizeof(RowPart) + sizeof(Words)) * ((8 + LANES - 1) / LANES) <=
                   MOST_PARTS * sizeof(WeightChunk),
               "the parts of rounded rows must fit");
_Static_assert(FEW_PIXELS * (sizeof(RowPart) + 4 * sizeof(Words)) * 2 <= 4 * LANES * PANEL_BYTES,
               "the parts of float rows must fit");

INLINE int planes_of(int bits, Decoding decoding) {
    return (decoding == MULTIPLY_CODES ? 8 : 32) / bits;
}

INLINE int64_t part_count(const Product *job) { return divide_up(stored_words(job), LANES); }

INLINE RowPart *row_part(const Block *block, int64_t index, int bits, Decoding decoding) {
    size_t size = sizeof(RowPart) + (size_t)planes_of(bits, decoding) * sizeof(Words);
    return (RowPart *)(block->prepared + (size_t)index * size);
}

static bool runs_along_rows(const Product *job) {
    return job->is.whole_words && stored_words(job) >= LANES;
}

INLINE void regroup_chunks(const Product *job, const InputChunk *chunks, RowPart *part, Words fresh,
                           int bits) {
    int planes = 8 / bits;
    UNROLLED for (int lane = 0; lane < LANES; lane++) {
        uint64_t word = (uint64_t)(part->at / 4 + lane), chunk = word / bits;
        UNROLLED for (int plane = 0; plane < planes; plane++)
            memcpy((char *)&part->planes[plane] + 4 * lane,
                   chunks[chunk].codes + 4 * (word % bits * planes + plane), 4);
        part->scales[lane] = chunks[chunk].scale;
    }
    Words sums = {0};
    UNROLLED for (int plane = 0; plane < planes; plane++)
        sums = dot_bytes(sums, 0x01010101 + (Words){0}, part->planes[plane] &= fresh);
    if (job->operands[BLOCK_ZERO_POINTS].data) part->sums = (Words)to_floats((Ints)sums);
    else {
        Floats zero_point = (Floats)splat_word(job->operands[WEIGHT_ZERO_POINTS].data);
        sums *= -(Words)round_to_ints(zero_point + plane_lift(bits));
        part->sums = DOT_SATURATES && bits < 8 ? sums & 0xffff : sums;
    }
}

static void regroup_floats(const Product *job, const float *x, RowPart *part, Words fresh) {
    int64_t planes = 32 / job->is.bits, first = part->at / 4 * planes,
            swap = job->is.high_first != 0;
    Floats sums = {0};
    for (int64_t plane = 0; plane < planes; plane++) {
        float *to = (float *)&part->planes[plane];
        for (int64_t lane = 0, k = first + (plane ^ swap); lane < LANES; lane++, k += planes)
            to[lane] = k < job->depth ? x[k] : 0;
    }
    for (int64_t plane = 0; plane < planes; plane++) sums += (Floats)(part->planes[plane] &= fresh);
    part->sums = (Words)sums;
}

static void regroup_rows(const Product *job, const Block *block) {
    if (!runs_along_rows(job)) return;
    const int32_t *blocks = (const int32_t *)job->operands[BLOCK_INDICES].data;
    int64_t count = part_count(job), per_word = 32 / job->is.bits;
    int bits = (int)job->is.bits;
    bool rounded = job->method->staging == FLOATS_AS_CHUNKS;
    for (int64_t row = 0; row < block->count; row++)
        for (int64_t index = 0; index < count; index++) {
            const void *x = block->slab + block->pixels[row];
            RowPart *part = row_part(block, row * count + index, bits,
                                     rounded ? MULTIPLY_CODES : CENTER_AND_SCALE);
            /* The last vector overlaps the one before, and meets zeros there. */
            int64_t first = smaller(index * LANES, stored_words(job) - LANES);
            Words fresh = (Words)(lane_numbers() >= (uint32_t)(index * LANES - first));
            part->at = 4 * first, part->block = blocks[first * per_word];
            for (int lane = 0; lane < LANES; lane++)
                ((uint32_t *)&part->lanes)[lane] =
                    (uint32_t)(blocks[(first + lane) * per_word] - part->block) % LANES;
            if (!rounded) regroup_floats(job, x, part, fresh);
            else if (bits == 2) regroup_chunks(job, x, part, fresh, 2);
            else if (bits == 4) regroup_chunks(job, x, part, fresh, 4);
            else regroup_chunks(job, x, part, fresh, 8);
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

/* A code becomes a float where it lies, as the last whole bits of a power of two. */
INLINE Floats dot_floats(Words codes, Floats zero_points, const RowPart *part, int bits) {
    Floats sums = {0};
    UNROLLED for (int plane = 0; plane < 32 / bits; plane++) {
        uint32_t place = (uint32_t)(plane * bits % 16), half = (uint32_t)(plane * bits) - place;
        Floats power = splat((float)(1 << (23 - place)));
        Floats lifted = (Floats)((codes >> half & ((1u << bits) - 1) << place) | (Words)power);
        sums = multiply_add(lifted - (zero_points + power), (Floats)part->planes[plane], sums);
    }
    return sums;
}

INLINE Floats dot_levels(Words codes, const float *levels, const RowPart *part) {
    Floats sums = {0};
    UNROLLED for (uint32_t plane = 0; plane < 8; plane++)
        sums =
            multiply_add(pick_of_16(levels, codes >> 4 * plane), (Floats)part->planes[plane], sums);
    return sums;
}

/* Adds one vector of a filter's weights to its total. */
INLINE Floats add_part(const Product *job, Floats total, const RowPart *part, Words codes,
                       Floats scales, Floats zero_points, int bits, Decoding decoding,
                       bool shares_zero_point) {
    if (decoding == LOOK_UP_AND_SCALE) {
        const float *levels = (const float *)job->operands[LEVELS].data;
        return multiply_add(dot_levels(codes, levels, part), scales, total);
    }
    if (decoding == SCALE_AND_SUBTRACT) {
        Floats scaled = dot_floats(codes, splat(0), part, bits) * scales;
        return total + multiply_add(-zero_points, (Floats)part->sums, scaled);
    }
    if (decoding == CENTER_AND_SCALE) {
        uint32_t sign = job->is.signed_weights ? 1u << (bits - 1) : 0;
        codes ^= sign * (UINT32_MAX / ((1u << bits) - 1));
        return multiply_add(dot_floats(codes, zero_points + (float)sign, part, bits), scales,
                            total);
    }
    Floats sums =
        to_floats(dot_codes(shares_zero_point ? part->sums : (Words){0}, codes, part, bits));
    if (!shares_zero_point) { /* whole numbers below 2^24, so this is exact */
        if (plane_lift(bits)) zero_points += plane_lift(bits);
        sums = multiply_add(-zero_points, (Floats)part->sums, sums);
    }
    return multiply_add(sums, scales * part->scales, total);
}

INLINE void prefetch_rows(const Tensor *t, int64_t first) {
    for (int64_t at = 0; at < FILTERS_AT_ONCE * t->shape[1]; at += CACHE_LINE)
        prefetch(t->data, first * t->shape[1] + at);
}

/* Each filter's sum is spread over the lanes of its vector. */
INLINE void add_up_filters(const Product *job, const Block *block, int64_t row, SparePanel spare,
                           Panel panel, Floats result[PANEL], int bits, Decoding decoding,
                           bool shares_zero_point) {
    const Tensor *t = job->operands, *w = &t[WEIGHTS];
    int64_t row_bytes = w->shape[1], count = part_count(job);
    int64_t ahead = larger(2 * FILTERS_AT_ONCE * row_bytes, PREFETCH_BYTES);
    Floats shared = shares_zero_point ? (Floats)splat_word(t[WEIGHT_ZERO_POINTS].data) : splat(0);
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
        prefetch_rows(&t[BLOCK_SCALES], panel.first + first + PANEL);
        if (!shares_zero_point) prefetch_rows(&t[BLOCK_ZERO_POINTS], panel.first + first + PANEL);
        for (int64_t index = row * count; index < (row + 1) * count; index++) {
            const RowPart *part = row_part(block, index, bits, decoding);
            UNROLLED for (int line = 0; line < FILTERS_AT_ONCE * LANES * 4; line += CACHE_LINE)
                prefetch(rows[0], ahead + part->at * FILTERS_AT_ONCE + line);
            UNROLLED for (int i = 0; i < FILTERS_AT_ONCE; i++) {
                Floats scale = pick(load(scales[i] + part->block), part->lanes),
                       zero_point = shared;
                if (!shares_zero_point)
                    zero_point = pick(load(zero_points[i] + part->block), part->lanes);
                totals[i] = add_part(job, totals[i], part, load_words(rows[i] + part->at), scale,
                                     zero_point, bits, decoding, shares_zero_point);
            }
        }
        UNROLLED for (int i = 0; i < FILTERS_AT_ONCE; i++)
            result[first + i] = totals[i];
    }
}

INLINE void stream_rows(const Product *job, const Block *block, Panel panel, Sums result,
                        Decoding decoding) {
    SparePanel spare = read_parameter_rows(job, block, panel);
    int64_t bits = decoding == LOOK_UP_AND_SCALE ? 4 : job->is.bits;
    for (int64_t row = 0; row < block->count; row++) {
        Floats totals[PANEL];
#define ADD_UP(bits)                                                                    \
    (job->operands[BLOCK_ZERO_POINTS].data                                              \
         ? add_up_filters(job, block, row, spare, panel, totals, bits, decoding, false) \
         : add_up_filters(job, block, row, spare, panel, totals, bits, decoding, true))
        if (bits == 2) ADD_UP(2);
        else if (bits == 4) ADD_UP(4);
        else ADD_UP(8);
        EACH_VECTOR result[row][v] = (Words)sums_of_vectors(totals + v * LANES);
    }
}

static void stream_rounded(const Product *job, const Block *block, Panel panel, const Patch *patch,
                           Sums result) {
    stream_rows(job, block, panel, result, MULTIPLY_CODES);
}

#define DEFINE_DECODING(name, decoding)                                                            \
    static void expand_##name(const Product *job, const Block *block, Panel panel, Patch *patch) { \
        expand_panel(job, block, panel, patch, decoding);                                          \
    }                                                                                              \
    static void stream_##name(const Product *job, const Block *block, Panel panel,                 \
                              const Patch *patch, Sums result) {                                   \
        if (runs_along_rows(job)) stream_rows(job, block, panel, result, decoding);                \
        else stream_panel(job, block, panel, result, decoding);                                    \
    }

DEFINE_DECODING(centered, CENTER_AND_SCALE)
DEFINE_DECODING(offset, SCALE_AND_SUBTRACT)
DEFINE_DECODING(levels, LOOK_UP_AND_SCALE)
