/* Weights of 2, 4 or 8 bits, with a scale and a zero point for each block of a filter. Each
 * filter is a row of bytes. They are read where they lie, so that they can stay in the map of their
 * file. Each weight is decoded exactly as numpy does it, one panel at a time. */

static int64_t stored_words(const Product *job) { return divide_up(job->depth * job->is.bits, 32); }

INLINE int64_t storage_bits(const Product *job, int64_t storage) {
    return storage == AS_CODES ? job->is.bits : storage == AS_FLOAT32 ? 32 : 16;
}

/* A panel in the worker's spare memory. */
typedef struct {
    float *scale_rows, *zero_point_rows; /* [PANEL][as many as are stored], and a spare vector */
    float *scales, *zero_points;         /* [blocks][PANEL] */
    char *words;                         /* [stored words][PANEL] */
} SparePanel;

static SparePanel spare_panel(const Product *job, char *spare) {
    SparePanel panel = {(float *)spare};
    panel.zero_point_rows = panel.scale_rows + PANEL * (job->scale_count + 1);
    panel.scales = panel.zero_point_rows + PANEL * (job->zero_point_count + 1);
    panel.zero_points = panel.scales + PANEL * job->weight_blocks;
    panel.words = (char *)(panel.zero_points + PANEL * job->weight_blocks);
    return panel;
}

static int64_t low_bit_spare_bytes(const Product *job) {
    return PANEL_BYTES * (job->scale_count + job->zero_point_count + 2 + 2 * job->weight_blocks +
                          stored_words(job));
}

INLINE Floats load_stored(const char *from, Storage storage, int bits) {
    if (storage != AS_CODES) return load_floats(from, storage);
    if (bits == 8) return to_floats(load_bytes(from, false));
    int per_word = 32 / bits;
    uint32_t words[2] = {0};
    _Static_assert(LANES * 4 <= 8 * sizeof words, "a vector of 4-bit codes is at most two words");
    memcpy(words, from, (size_t)(LANES * bits / 8));
    Words codes = (Words)choose((Ints)(lane_numbers() < (uint32_t)per_word),
                                (Floats)splat_word(words), (Floats)splat_word(words + 1));
    return to_floats((Ints)(codes >> (lane_numbers() * (uint32_t)bits & 31) & ((1u << bits) - 1)));
}

INLINE void widen_numbers(float *to, const char *from, int64_t bytes, Storage storage, int bits) {
    int64_t step = LANES * bits / 8, at = 0;
    for (; at + step <= bytes; at += step, to += LANES)
        store(to, load_stored(from + at, storage, bits));
    if (at >= bytes) return;
    char last[sizeof(Words)] = {0};
    memcpy(last, from + at, (size_t)(bytes - at));
    store(to, load_stored(last, storage, bits));
}

/* A panel's rows of BLOCK_SCALES or BLOCK_ZERO_POINTS as floats, and a readable vector after. */
static float *widen_rows(const Product *job, float *to, const Tensor *t, int64_t storage,
                         Panel panel) {
    char *from = t->data + panel.first * t->shape[1];
    int64_t bytes = panel.width * t->shape[1];
    int64_t bytes_after = (t->shape[0] - panel.first) * t->shape[1] - bytes;
    if (storage == AS_FLOAT32 && bytes_after >= (int64_t)sizeof(Words)) return (float *)from;
    if (storage == AS_FLOAT32) memcpy(to, from, (size_t)bytes);
    else if (storage == AS_FLOAT16) widen_numbers(to, from, bytes, AS_FLOAT16, 16);
    else if (storage == AS_BFLOAT16) widen_numbers(to, from, bytes, AS_BFLOAT16, 16);
    else if (job->is.bits == 2) widen_numbers(to, from, bytes, AS_CODES, 2);
    else if (job->is.bits == 4) widen_numbers(to, from, bytes, AS_CODES, 4);
    else widen_numbers(to, from, bytes, AS_CODES, 8);
    return to;
}

static SparePanel read_parameter_rows(const Product *job, const Block *block, Panel panel) {
    const Tensor *t = job->operands;
    SparePanel spare = spare_panel(job, block->spare);
    spare.scale_rows =
        widen_rows(job, spare.scale_rows, &t[BLOCK_SCALES], job->is.scale_storage, panel);
    if (t[BLOCK_ZERO_POINTS].data)
        spare.zero_point_rows = widen_rows(job, spare.zero_point_rows, &t[BLOCK_ZERO_POINTS],
                                           job->is.zero_point_storage, panel);
    return spare;
}

/* Turns a panel so that a vector holds several filters. `lift` is added to the zero points. */
static SparePanel read_panel(const Product *job, const Block *block, Panel panel, float lift) {
    const Tensor *t = job->operands, *w = &t[WEIGHTS];
    SparePanel spare = read_parameter_rows(job, block, panel);
    int64_t blocks = job->weight_blocks, words = stored_words(job);
    gather_panel((char *)spare.scales, (char *)spare.scale_rows, panel.width, blocks,
                 4 * job->scale_count, 4);
    if (t[BLOCK_ZERO_POINTS].data) {
        gather_panel((char *)spare.zero_points, (char *)spare.zero_point_rows, panel.width, blocks,
                     4 * job->zero_point_count, 4);
        for (int64_t i = 0; lift && i < blocks * PANEL; i++) spare.zero_points[i] += lift;
    } else {
        float shared = *(const float *)t[WEIGHT_ZERO_POINTS].data + lift;
        for (int64_t i = 0; i < blocks * PANEL; i++) spare.zero_points[i] = shared;
    }
    gather_panel(spare.words, w->data + panel.first * w->shape[1], panel.width, words, w->shape[1],
                 4);
    for (int64_t at = 0; job->is.high_first && at < words * PANEL_BYTES; at += sizeof(Words)) {
        Words codes = load_words(spare.words + at);
        store_words(spare.words + at, (codes & 0x0f0f0f0f) << 4 | (codes >> 4 & 0x0f0f0f0f));
    }
    return spare;
}

/* What the next panel will read, asked for a little at a time while this one is decoded. */
INLINE void prefetch_word(const Product *job, Panel panel, int64_t word) {
    const Tensor *w = &job->operands[WEIGHTS];
    prefetch_words(w->data, (panel.first + PANEL) * w->shape[1] + word * PANEL_BYTES);
}

typedef enum {
    CENTER_AND_SCALE,   /* (code - zero point) * scale */
    SCALE_AND_SUBTRACT, /* code * scale - zero point */
    LOOK_UP_AND_SCALE,  /* levels[code] * scale */
    MULTIPLY_CODES,     /* as the first, but in integers: see rounded.h */
} Decoding;

typedef struct {
    SparePanel panel;
    const int32_t *blocks;
    float levels[16];
    uint32_t flip; /* makes a code unsigned, and then a float that is 2^23 more */
} Decoder;

/* The weights at position `k`, from the codes in the low bits of each lane. */
INLINE Floats decode(const Decoder *d, Words codes, int64_t k, int v, int bits, Decoding decoding) {
    int64_t at = (int64_t)d->blocks[k] * PANEL + v * LANES;
    Floats scale = load(d->panel.scales + at), zero_point = load(d->panel.zero_points + at);
    if (decoding == LOOK_UP_AND_SCALE) return pick_of_16(d->levels, codes) * scale;
    Floats lifted = (Floats)((codes & ((1u << bits) - 1)) ^ d->flip);
    return decoding == CENTER_AND_SCALE ? (lifted - zero_point) * scale
                                        : (lifted - 0x1p23f) * scale - zero_point;
}

/* Stores a panel's weights at `to`. If `x` is given, it stores their sums with that instead. */
INLINE void decode_panel(const Product *job, Panel panel, const Decoder *restrict d, const float *x,
                         char *restrict to, int bits, Decoding decoding, bool summing) {
    Floats sums[2][VECTORS] = {{{0}}}; /* two, so that no sum waits for the one before */
    int per_word = 32 / bits;
    int64_t depth = job->depth, k = 0;
    const char *words = d->panel.words;
#define DECODE(i, part)                                                                       \
    EACH_VECTOR {                                                                             \
        Words codes = load_words(words + v * sizeof(Words)) >> (uint32_t)((i) * bits);        \
        Floats weights = decode(d, codes, k + (i), v, bits, decoding);                        \
        if (summing) sums[part][v] = multiply_add(splat(x[k + (i)]), weights, sums[part][v]); \
        else store(to + (k + (i)) * PANEL_BYTES + v * sizeof(Words), weights);                \
    }
    for (; k + per_word <= depth; k += per_word, words += PANEL_BYTES) {
        prefetch_word(job, panel, k / per_word);
        UNROLLED for (int i = 0; i < per_word; i++)
            DECODE(i, i % 2)
    }
#pragma GCC unroll 1
    for (int i = 0; k + i < depth; i++) DECODE(i, 0)
    if (summing) EACH_VECTOR store(to + v * sizeof(Words), sums[0][v] + sums[1][v]);
}

INLINE Decoder decoder_of(const Product *job, const Block *block, Panel panel, Decoding decoding) {
    uint32_t sign = job->is.signed_weights ? 1u << (job->is.bits - 1) : 0;
    float lift = decoding == CENTER_AND_SCALE ? 0x1p23f + (float)sign : 0;
    Decoder d = {read_panel(job, block, panel, lift),
                 (const int32_t *)job->operands[BLOCK_INDICES].data, .flip = sign | 0x4b000000};
    if (decoding == LOOK_UP_AND_SCALE)
        memcpy(d.levels, job->operands[LEVELS].data, sizeof d.levels);
    return d;
}

INLINE void decode_any_bits(const Product *job, Panel panel, const Decoder *d, const float *x,
                            char *to, Decoding decoding, bool summing) {
    int64_t bits = decoding == LOOK_UP_AND_SCALE ? 4 : job->is.bits;
    if (bits == 2) decode_panel(job, panel, d, x, to, 2, decoding, summing);
    else if (bits == 4) decode_panel(job, panel, d, x, to, 4, decoding, summing);
    else decode_panel(job, panel, d, x, to, 8, decoding, summing);
}

static bool keeps_float32(const Product *job) { return job->is.weight_storage == AS_FLOAT32; }

static void round_panel(const Product *job, char *panel) {
    bool to_float16 = job->is.weight_storage == AS_FLOAT16;
    for (char *end = panel + job->depth * PANEL_BYTES; panel < end; panel += sizeof(Words))
        store(panel, to_float16 ? round_to_float16(load(panel)) : round_to_bfloat16(load(panel)));
}

INLINE void expand_panel(const Product *job, const Block *block, Panel panel, Patch *patch,
                         Decoding decoding) {
    Decoder d = decoder_of(job, block, panel, decoding);
    decode_any_bits(job, panel, &d, NULL, block->prepared, decoding, false);
    if (!keeps_float32(job)) round_panel(job, block->prepared);
    patch->panel = block->prepared;
}

INLINE void stream_panel(const Product *job, const Block *block, Panel panel, Sums result,
                         Decoding decoding) {
    Decoder d = decoder_of(job, block, panel, decoding);
    for (int64_t row = 0; row < block->count; row++)
        decode_any_bits(job, panel, &d, (const float *)(block->slab + block->pixels[row]),
                        (char *)result[row], decoding, true);
}

static Status count_parameters(const Product *job, const Tensor *t, int64_t storage,
                               int64_t *count) {
    REQUIRE(t->data && t->shape[0] == job->is.filters && storage < STORAGE_COUNT);
    REQUIRE(t->shape[1] * 8 % storage_bits(job, storage) == 0);
    *count = t->shape[1] * 8 / storage_bits(job, storage);
    /* numpy has the words for a block that does not exist. */
    return *count < job->weight_blocks || *count > 1 << 24 ? UNSUITED : NULL;
}

static Status check_low_bits(Product *job) {
    const Settings *is = &job->is;
    const Tensor *t = job->operands, *w = &t[WEIGHTS], *indices = &t[BLOCK_INDICES];
    REQUIRE((is->bits == 2 || is->bits == 4 || is->bits == 8) && is->weight_storage < AS_CODES);
    REQUIRE(is->groups == 1 && !is->stacked && job->taps == 1 && w->data && w->itemsize == 1);
    REQUIRE(w->rank == 2 && w->shape[0] == is->filters && w->shape[1] >= 4 * stored_words(job));
    REQUIRE(!is->high_first || is->bits == 4);
    REQUIRE(indices->data && indices->shape[0] == job->depth);
    uint32_t largest = 0;
    for (int64_t k = 0; k < indices->shape[0]; k++) {
        uint32_t index = ((const uint32_t *)indices->data)[k];
        largest = index > largest ? index : largest;
    }
    job->weight_blocks = (int64_t)largest + 1;
    Status status = count_parameters(job, &t[BLOCK_SCALES], is->scale_storage, &job->scale_count);
    if (status) return status;
    if (t[BLOCK_ZERO_POINTS].data)
        return count_parameters(job, &t[BLOCK_ZERO_POINTS], is->zero_point_storage,
                                &job->zero_point_count);
    REQUIRE(t[WEIGHT_ZERO_POINTS].data && t[WEIGHT_ZERO_POINTS].shape[0] == 1);
    return NULL;
}

static Status check_levels(Product *job) {
    REQUIRE(job->is.bits == 4 && job->operands[LEVELS].data &&
            job->operands[LEVELS].shape[0] == 16);
    return check_low_bits(job);
}
