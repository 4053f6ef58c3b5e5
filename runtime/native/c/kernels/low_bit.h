/* Weights of 2, 4 or 8 bits with a scale and zero point for each block along the summed axis.
 * They are never repacked: each panel is expanded from the stored bytes when it is needed.
 * The scales and zero points are float matrices of [filters, blocks]. */

enum { ROUNDED_CHUNK = 32 }; /* 32 products of 4 by 8 bits, added in pairs, fit in 16 bits */

typedef struct {
    char *words, *scales, *zero_points;
} StoredPanel;

static int64_t stored_words(const Product *job) { return divide_up(job->depth * job->is.bits, 32); }
static int64_t block_count(const Product *job) { return divide_up(job->depth, job->is.block); }

/* The bytes of the next panel are far away in memory. Asking early hides that. */
INLINE void prefetch(const char *from, int64_t bytes) {
    for (int64_t at = 0; at < bytes; at += 64)
        __builtin_prefetch((const void *)((uintptr_t)from + at), 0, 2);
}

static void gather_blocks(const Product *job, char *to, const Tensor *t, int64_t first,
                          int64_t width) {
    if (t->strides[0] == 0 && t->strides[1] == 0) load_columns(to, t, 0, 0, 0, PANEL);
    else
        gather_panel(to, t->data + first * t->strides[0], width, block_count(job), t->strides[0],
                     t->strides[1]);
}

/* Where a block's parameters are in what `gather_blocks` wrote. */
INLINE int64_t block_offset(const Tensor *t, int64_t block) {
    return t->strides[0] == 0 && t->strides[1] == 0 ? 0 : block * PANEL_BYTES;
}

static StoredPanel read_stored(const Product *job, char *spare, int64_t first, int64_t width) {
    const Tensor *w = &job->operands[WEIGHTS], *scales = &job->operands[WEIGHT_SCALES];
    int64_t parameter_bytes = block_count(job) * PANEL_BYTES;
    StoredPanel panel = {spare + 2 * parameter_bytes, spare, spare + parameter_bytes};
    gather_blocks(job, panel.scales, scales, first, width);
    gather_blocks(job, panel.zero_points, &job->operands[WEIGHT_ZERO_POINTS], first, width);
    if (job->is.weights_by_row) {
        const char *rows = w->data + first * w->shape[1];
        gather_panel(panel.words, rows, width, stored_words(job), w->shape[1], 4);
    }
    return panel;
}

INLINE void dequantize_panel(const Product *job, char *to, StoredPanel stored, int64_t first,
                             int64_t width, int bits) {
    const Tensor *w = &job->operands[WEIGHTS];
    uint32_t mask = (1u << bits) - 1;
    uint32_t flip = job->is.signed_weights ? 1u << (bits - 1) : 0; /* makes the codes unsigned */
    int per_word = 32 / bits;
    Words shifts;
    for (int lane = 0; lane < LANES; lane++) shifts[lane] = (uint32_t)(lane * bits % 32);
    bool by_row = job->is.weights_by_row;
    int64_t row_bytes = w->shape[1], depth = job->depth, size = job->is.block;
    for (int64_t block = 0; block * size < depth; block++) {
        Floats scales[VECTORS], zero_points[VECTORS];
        const char *scale_row = stored.scales + block_offset(&job->operands[WEIGHT_SCALES], block);
        const char *zero_row =
            stored.zero_points + block_offset(&job->operands[WEIGHT_ZERO_POINTS], block);
        EACH_VECTOR scales[v] = load(scale_row + v * sizeof(Words));
        EACH_VECTOR zero_points[v] = load(zero_row + v * sizeof(Words)) + (float)flip;
        for (uint64_t k = (uint64_t)(block * size),
                      end = (uint64_t)smaller((block + 1) * size, depth);
             k < end; k++) {
            char last_panel[PANEL] = {0};
            const char *row = by_row ? NULL : w->data + k * row_bytes + first * bits / 8;
            if (!by_row && width < PANEL)
                row = memcpy(last_panel, row, (size_t)divide_up(width * bits, 8));
            EACH_VECTOR {
                Words codes = by_row      ? load_words(stored.words + k / per_word * PANEL_BYTES +
                                                       v * sizeof(Words)) >>
                                                (uint32_t)(k % per_word * bits)
                              : bits == 8 ? (Words)load_bytes(row + v * LANES, false)
                                          : splat_word(row + v * LANES / per_word * 4) >>
                                                (shifts + (uint32_t)(v * LANES % per_word * bits));
                Floats centered = to_floats((Ints)((codes & mask) ^ flip)) - zero_points[v];
                store(to + k * PANEL_BYTES + v * sizeof(Words), centered * scales[v]);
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
                    sums = (Words)add_byte_products((Halves)sums, 0x01010101 + (Words){0}, reordered);
                }
                chunk->sums[0] = (int16_t)sum_of_lanes(to_floats((Ints)(sums << 16) >> 16));
                chunk->sums[1] = (int16_t)sum_of_lanes(to_floats((Ints)sums >> 16));
                chunk->scale = isinf(peak) ? NAN : peak / 127;
            }
        }
}

static void split_nibbles(const Product *job, WeightChunk *chunks, StoredPanel stored, int64_t first) {
    const Tensor *w = &job->operands[WEIGHTS], *scales = &job->operands[WEIGHT_SCALES];
    int64_t count = job->depth / ROUNDED_CHUNK, per_block = job->is.block / ROUNDED_CHUNK;
    const char *next = w->data + smaller(first + PANEL, w->shape[0] - 1) * w->shape[1];
    const char *next_scales = scales->data + smaller(first + PANEL, w->shape[0] - 1) * scales->strides[0];
    for (int64_t index = 0, block = 0, used = 0; index < count; index++) {
        WeightChunk *chunk = &chunks[index];
        prefetch(next + index * PANEL * ROUNDED_CHUNK / 2, PANEL * ROUNDED_CHUNK / 2);
        prefetch(next_scales + block * PANEL_BYTES, PANEL_BYTES);
        EACH_VECTOR {
            int64_t at = v * sizeof(Words);
            UNROLLED for (int word = 0; word < ROUNDED_CHUNK / 8; word++) {
                Words codes = load_words(stored.words + (index * ROUNDED_CHUNK / 8 + word) * PANEL_BYTES + at);
                chunk->codes[2 * word][v] = codes & 0x0f0f0f0f;
                chunk->codes[2 * word + 1][v] = codes >> 4 & 0x0f0f0f0f;
            }
            Floats zero_points = load(stored.zero_points + block_offset(&job->operands[WEIGHT_ZERO_POINTS], block) + at);
            Words negated = (Words)round_to_ints(-zero_points);
            chunk->negated_zero_points[v] = (Halves)((negated & 0xffff) | negated << 16);
            chunk->scales[v] = load(stored.scales + block_offset(scales, block) + at);
        }
        if (++used == per_block) used = 0, block++;
    }
}

INLINE void rounded_products(int rows, const char *slab, const int32_t *pixels, const Patch *patch,
                             const char *panel, Sums result, int unused) {
    const WeightChunk *weights = (const WeightChunk *)panel;
    EACH_SUM result[row][v] = (Words){0};
    for (int64_t index = 0; index < patch->words; index++, weights++) {
        const InputChunk *x[ROWS];
        Halves sums[ROWS][VECTORS];
        EACH_ROW {
            x[row] = (const InputChunk *)(slab + pixels[row]) + index;
            EACH_VECTOR sums[row][v] = (Halves)splat_word(x[row]->sums) * weights->negated_zero_points[v];
        }
        _Pragma("GCC unroll 1") for (int word = 0; word < ROUNDED_CHUNK / 4; word++) EACH_ROW {
            Words codes = splat_word(x[row]->codes + 4 * word);
            EACH_VECTOR sums[row][v] = add_byte_products(sums[row][v], weights->codes[word][v], codes);
        }
        EACH_SUM {
            Words total = add_pair_products((Words){0}, (Words)sums[row][v], 0x10001 + (Words){0});
            Floats scale = weights->scales[v] * x[row]->scale;
            result[row][v] = (Words)multiply_add(to_floats((Ints)total), scale, (Floats)result[row][v]);
        }
    }
}

DEFINE_TILE(rounded_tile, rounded_products, 0)

static void expand_low_bits(const Product *job, char *to, char *spare, int64_t first, int64_t width) {
    StoredPanel stored = read_stored(job, spare, first, width);
    if (job->is.method == LOW_BITS_ROUNDED) split_nibbles(job, (WeightChunk *)to, stored, first);
    else if (job->is.bits == 2) dequantize_panel(job, to, stored, first, width, 2);
    else if (job->is.bits == 4) dequantize_panel(job, to, stored, first, width, 4);
    else dequantize_panel(job, to, stored, first, width, 8);
}

static Status check_low_bits(const Product *job) {
    const Settings *is = &job->is;
    const Tensor *w = &job->operands[WEIGHTS];
    REQUIRE((is->bits == 2 || is->bits == 4 || is->bits == 8) && is->block > 0);
    REQUIRE(is->groups == 1 && job->taps == 1 && w->itemsize == 1 && w->rank == 2);
    if (is->weights_by_row) REQUIRE(w->shape[0] == is->filters && w->shape[1] >= 4 * stored_words(job));
    else REQUIRE(w->shape[0] == job->depth && w->shape[1] >= divide_up(is->filters * is->bits, 8));
    for (int operand = WEIGHT_ZERO_POINTS; operand <= WEIGHT_SCALES; operand++) {
        const Tensor *t = &job->operands[operand];
        REQUIRE(t->data && t->rank == 2 && t->shape[0] == is->filters && t->shape[1] == block_count(job));
    }
    if (is->method == LOW_BITS) return NULL;
    REQUIRE(is->bits == 4 && is->weights_by_row && !is->signed_weights && is->rounded_block > 0);
    REQUIRE((job->depth | is->block | is->rounded_block) % ROUNDED_CHUNK == 0 && job->channel_stride == 4);
    return NULL;
}
