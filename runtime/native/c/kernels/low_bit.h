/* Weights of 2, 4 or 8 bits with a scale and zero point for each block along the summed axis.
 * They are never repacked: each panel is expanded from the stored bytes when it is needed.
 * The scales and zero points are float matrices of [filters, blocks]. */

enum { ROUNDED_CHUNK = 32 }; /* 32 products of 4 by 8 bits, added in pairs, fit in 16 bits */

typedef struct {
    char *words, *scales, *zero_points;
} StoredPanel;

static int64_t stored_words(const Product *job) { return divide_up(job->depth * job->is.bits, 32); }
static int64_t block_count(const Product *job) { return divide_up(job->depth, job->is.block); }

INLINE bool is_uniform(const Tensor *t) { return t->strides[0] == 0 && t->strides[1] == 0; }

static void gather_blocks(const Product *job, char *to, const Tensor *t, int64_t first,
                          int64_t width) {
    if (is_uniform(t)) load_columns(to, t, 0, 0, 0, PANEL);
    else
        gather_panel(to, t->data + first * t->strides[0], width, block_count(job), t->strides[0],
                     t->strides[1]);
}

/* Where a block's parameters are in what `gather_blocks` wrote. */
INLINE int64_t block_offset(const Tensor *t, int64_t block) {
    return is_uniform(t) ? 0 : block * PANEL_BYTES;
}

static StoredPanel read_parameters(const Product *job, char *spare, int64_t first, int64_t width) {
    const Tensor *scales = &job->operands[WEIGHT_SCALES];
    int64_t parameter_bytes = block_count(job) * PANEL_BYTES;
    StoredPanel panel = {spare + 2 * parameter_bytes, spare, spare + parameter_bytes};
    gather_blocks(job, panel.scales, scales, first, width);
    gather_blocks(job, panel.zero_points, &job->operands[WEIGHT_ZERO_POINTS], first, width);
    return panel;
}

/* A panel's codes for one position along the summed axis, each in the low bits of a lane. */
INLINE Words codes_at(const char *from, uint64_t k, int v, int bits, bool by_row) {
    int per_word = 32 / bits;
    if (by_row)
        return load_words(from + k / per_word * PANEL_BYTES + v * sizeof(Words)) >>
               (uint32_t)(k % per_word * bits);
    if (bits == 8) return (Words)load_bytes(from + v * LANES, false);
    Words shifts;
    UNROLLED for (int lane = 0; lane < LANES; lane++)
        shifts[lane] = (uint32_t)((v * LANES + lane) % per_word * bits);
    return splat_word(from + v * LANES / per_word * 4) >> shifts;
}

/* `from` has the words that `gather_panel` wrote if `by_row`, or else rows that are `step` apart.
 */
INLINE void dequantize_panel(const Product *job, char *to, StoredPanel stored, const char *from,
                             int64_t step, int bits, bool by_row) {
    uint32_t flip = job->is.signed_weights ? 1u << (bits - 1) : 0; /* makes the codes unsigned */
    int64_t depth = job->depth, size = job->is.block;
    for (int64_t block = 0; block * size < depth; block++) {
        Floats scales[VECTORS], offsets[VECTORS];
        const char *scale_row = stored.scales + block_offset(&job->operands[WEIGHT_SCALES], block);
        const char *zero_row =
            stored.zero_points + block_offset(&job->operands[WEIGHT_ZERO_POINTS], block);
        EACH_VECTOR scales[v] = load(scale_row + v * sizeof(Words));
        EACH_VECTOR offsets[v] = load(zero_row + v * sizeof(Words)) + (0x1p23f + (float)flip);
        for (int64_t k = block * size, end = smaller(k + size, depth); k < end; k++) {
            if (!by_row)
                __builtin_prefetch((const void *)((uintptr_t)(from + k * step) + 64), 0, 2);
            EACH_VECTOR {
                Words codes =
                    codes_at(from + k * step, (uint64_t)k, v, bits, by_row) & ((1u << bits) - 1);
                Floats shifted = (Floats)(codes ^ (flip | 0x4b000000)); /* 2^23 plus the code */
                store(to + k * PANEL_BYTES + v * sizeof(Words), (shifted - offsets[v]) * scales[v]);
            }
        }
    }
}

/* With the input rounded to 8 bits in blocks, 4-bit weights are multiplied as integers. */

typedef struct {
    int8_t codes[ROUNDED_CHUNK]; /* of each eight, the even ones and then the odd: as nibbles lie */
    int16_t sums[2];             /* of the codes that fall into each half of a word */
    float scale;
} InputChunk;

typedef struct {
    Words codes[ROUNDED_CHUNK / 4][VECTORS];
    Halves negated_zero_points[VECTORS];
    Floats scales[VECTORS];
} WeightChunk;

static void round_rows(const Product *job, char *to, const char *from, int64_t step,
                       int64_t count) {
    int64_t depth = job->depth, size = job->is.rounded_block;
    for (int64_t row = 0; row < count; row++)
        for (int64_t start = 0; start < depth; start += size) {
            const float *x = (const float *)(from + row * step);
            int64_t end = smaller(start + size, depth);
            Floats peaks = {0};
            for (int64_t k = start; k < end; k += LANES)
                peaks = maximum(magnitude(load(x + k)), peaks);
            float peak = any(peaks != peaks) ? NAN : largest_lane(peaks);
            float inverse = isinf(127 / peak) ? 0 : 127 / peak;
            for (int64_t k = start; k < end; k += ROUNDED_CHUNK) {
                InputChunk *chunk = (InputChunk *)(to + row * job->pixel_bytes) + k / ROUNDED_CHUNK;
                char codes[ROUNDED_CHUNK];
                UNROLLED for (int i = 0; i < ROUNDED_CHUNK; i += 2 * LANES)
                    store_low_bytes(codes + i, round_to_ints(load(x + k + i) * inverse),
                                    round_to_ints(load(x + k + i + LANES) * inverse));
                Words sums = {0};
                UNROLLED for (int i = 0; i < ROUNDED_CHUNK; i += sizeof(Words)) {
                    Words reordered = evens_then_odds(load_words(codes + i));
                    store_words(chunk->codes + i, reordered);
                    sums =
                        (Words)((Halves)sums + byte_products(0x01010101 + (Words){0}, reordered));
                }
                chunk->sums[0] = (int16_t)sum_of_lanes(to_floats((Ints)(sums << 16) >> 16));
                chunk->sums[1] = (int16_t)sum_of_lanes(to_floats((Ints)sums >> 16));
                chunk->scale = isinf(peak) ? NAN : peak / 127;
            }
        }
}

INLINE Halves negated_halves(Floats zero_points) {
    Words negated = (Words)round_to_ints(-zero_points);
    return (Halves)((negated & 0xffff) | negated << 16);
}

static void split_nibbles(const Product *job, WeightChunk *chunks, StoredPanel stored) {
    int64_t count = job->depth / ROUNDED_CHUNK, per_block = job->is.block / ROUNDED_CHUNK;
    for (int64_t index = 0; index < count; index++) {
        WeightChunk *chunk = &chunks[index];
        const char *words = stored.words + index * ROUNDED_CHUNK / 8 * PANEL_BYTES;
        int64_t block = (uint32_t)index / (uint32_t)per_block;
        const char *scales = stored.scales + block_offset(&job->operands[WEIGHT_SCALES], block);
        const char *zero_points =
            stored.zero_points + block_offset(&job->operands[WEIGHT_ZERO_POINTS], block);
        EACH_VECTOR {
            UNROLLED for (int word = 0; word < ROUNDED_CHUNK / 8; word++) {
                Words codes = load_words(words + word * PANEL_BYTES + v * sizeof(Words));
                chunk->codes[2 * word][v] = codes & 0x0f0f0f0f;
                chunk->codes[2 * word + 1][v] = codes >> 4 & 0x0f0f0f0f;
            }
            chunk->negated_zero_points[v] = negated_halves(load(zero_points + v * sizeof(Words)));
            chunk->scales[v] = load(scales + v * sizeof(Words));
        }
    }
}

INLINE Floats add_chunk(Floats total, Halves sums, Floats weight_scales, const InputChunk *x) {
    return multiply_add(to_floats((Ints)add_halves_of_lanes(sums)), weight_scales * x->scale,
                        total);
}

INLINE void rounded_products(int rows, const char *slab, const int32_t *pixels, const Patch *patch,
                             Sums result, int unused) {
    const WeightChunk *weights = (const WeightChunk *)patch->panel;
    EACH_SUM result[row][v] = (Words){0};
    for (int64_t index = 0; index < patch->words; index++, weights++) {
        const InputChunk *x[ROWS];
        Halves sums[ROWS][VECTORS];
        EACH_ROW x[row] = (const InputChunk *)(slab + pixels[row]) + index;
        EACH_SUM sums[row][v] = (Halves)splat_word(x[row]->sums) * weights->negated_zero_points[v];
#pragma GCC unroll 1 /* unrolled, it runs out of registers */
        for (int word = 0; word < ROUNDED_CHUNK / 4; word++) {
            Words codes[VECTORS];
            EACH_VECTOR codes[v] = weights->codes[word][v];
            EACH_ROW {
                Words input = splat_word(x[row]->codes + 4 * word);
                Halves products[VECTORS];
                EACH_VECTOR products[v] = byte_products(codes[v], input);
                EACH_VECTOR sums[row][v] = accumulate_halves(sums[row][v], products[v]);
            }
        }
        EACH_SUM
            result[row][v] =
                (Words)add_chunk((Floats)result[row][v], sums[row][v], weights->scales[v], x[row]);
    }
}

DEFINE_TILE(rounded_tile, rounded_products, 0)

static void expand_low_bits(const Product *job, char *to, char *spare, int64_t first,
                            int64_t width) {
    const Tensor *w = &job->operands[WEIGHTS];
    StoredPanel stored = read_parameters(job, spare, first, width);
    int64_t bits = job->is.bits, step = w->shape[1];
    const char *from = w->data + (job->is.weights_by_row ? first * step : first * bits / 8);
    if (job->is.weights_by_row) {
        gather_panel(stored.words, from, width, stored_words(job), step, 4);
    } else if (width < PANEL) { /* the last panel's rows are copied, so as not to read past them */
        memset(stored.words, 0, (size_t)(job->depth * 2 * bits));
        for (int64_t k = 0; k < job->depth; k++)
            memcpy(stored.words + k * 2 * bits, from + k * step,
                   (size_t)divide_up(width * bits, 8));
        from = stored.words, step = 2 * bits;
    }
#define DEQUANTIZE(bits)                                                                     \
    (job->is.weights_by_row ? dequantize_panel(job, to, stored, stored.words, 0, bits, true) \
                            : dequantize_panel(job, to, stored, from, step, bits, false))
    if (job->is.method == LOW_BITS_ROUNDED) split_nibbles(job, (WeightChunk *)to, stored);
    else if (bits == 2) DEQUANTIZE(2);
    else if (bits == 4) DEQUANTIZE(4);
    else DEQUANTIZE(8);
}

static Status check_low_bits(const Product *job) {
    const Settings *is = &job->is;
    const Tensor *w = &job->operands[WEIGHTS];
    REQUIRE((is->bits == 2 || is->bits == 4 || is->bits == 8) && is->block > 0);
    REQUIRE(is->groups == 1 && job->taps == 1 && w->itemsize == 1 && w->rank == 2);
    if (is->weights_by_row)
        REQUIRE(w->shape[0] == is->filters && w->shape[1] >= 4 * stored_words(job));
    else REQUIRE(w->shape[0] == job->depth && w->shape[1] >= divide_up(is->filters * is->bits, 8));
    for (int operand = WEIGHT_ZERO_POINTS; operand <= WEIGHT_SCALES; operand++) {
        const Tensor *t = &job->operands[operand];
        REQUIRE(t->data && t->rank == 2 && t->shape[0] == is->filters &&
                t->shape[1] == block_count(job));
    }
    if (is->method == LOW_BITS) return NULL;
    REQUIRE(is->bits == 4 && is->weights_by_row && !is->signed_weights && is->rounded_block > 0);
    REQUIRE((job->depth | is->block | is->rounded_block) % ROUNDED_CHUNK == 0);
    return job->channel_stride == 4 ? NULL : UNSUITED;
}
