/* LOW_BITS_ROUNDED: with the input rounded to 8 bits in blocks, low-bit weights are multiplied as
 * integers, a chunk at a time. The codes of a byte belong to different planes: a shift and a mask
 * turn a word of codes into four bytes of one plane, and the input is reordered to match. */

_Static_assert(ROUNDED_CHUNK % (2 * LANES) == 0, "a chunk of the input is whole pairs of vectors");

enum { CHUNK_WORDS = ROUNDED_CHUNK / 4 };

/* Where the dot product saturates, codes have at most four bits and sums stay in the halves of
 * lanes for a whole chunk. Codes of eight bits are then two parts of four. */
enum { MOST_PARTS = DOT_SATURATES ? 2 : 1 };

INLINE Words small_dot(Words sums, Words codes, Words x, bool is_splat) {
    if (DOT_SATURATES) return accumulate_halves(sums, byte_products(codes, x));
    return is_splat ? dot_with_splat(sums, codes, x, false) : dot_bytes(sums, codes, x);
}

INLINE Words small_products(Words a, Halves b) {
    return DOT_SATURATES ? (Words)((Halves)a * b) : dot_halves((Words){0}, a, (Words)b);
}

INLINE Ints small_total(Words sums) {
    return (Ints)(DOT_SATURATES ? add_halves_of_lanes((Halves)sums) : sums);
}

INLINE Words plane_of(Words codes, int plane, int bits) {
    if (bits == 8) return codes ^ (DOT_IS_SIGNED ? 0x80808080 : 0);
    return codes >> (uint32_t)(plane * bits) & ((1u << bits) - 1) * 0x01010101;
}

/* What `plane_of` adds to each code, and so to its zero point. */
INLINE float plane_lift(int64_t bits) { return DOT_IS_SIGNED && bits == 8 ? -128 : 0; }

typedef struct {
    int8_t codes[ROUNDED_CHUNK]; /* for each word of weights, four of each plane */
    int16_t sums[2];             /* of the codes that fall into each half of a word */
    float scale;
} InputChunk;

typedef struct {
    Words codes[CHUNK_WORDS][VECTORS];
    Halves negated_zero_points[VECTORS];
    Floats scales[VECTORS];
} WeightChunk;

static Words order_of_planes(int planes) {
    char order[sizeof(Words)];
    for (int i = 0; i < (int)sizeof order; i++)
        order[i] = (char)((i & 15 & -4 * planes) + i % 4 * planes + (i / 4 & (planes - 1)));
    return load_words(order);
}

static void round_rows(const Product *job, char *to, const char *from, int64_t step,
                       int64_t count) {
    int64_t depth = job->depth, size = job->is.rounded_block;
    Words order = order_of_planes(8 / (int)job->is.bits);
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
                char codes[ROUNDED_CHUNK + sizeof(Words)] = {0};
                UNROLLED for (int i = 0; i < ROUNDED_CHUNK; i += 2 * LANES)
                    store_low_bytes(codes + i, round_to_ints(load(x + k + i) * inverse),
                                    round_to_ints(load(x + k + i + LANES) * inverse));
                Halves sums = {0};
                UNROLLED for (int i = 0; i < ROUNDED_CHUNK; i += sizeof(Words)) {
                    Words reordered = shuffle_bytes(load_words(codes + i), order);
                    memcpy(chunk->codes + i, &reordered,
                           (size_t)smaller(sizeof reordered, ROUNDED_CHUNK));
                    sums += byte_products(0x01010101 + (Words){0}, reordered);
                }
                chunk->sums[0] = (int16_t)sum_of_lanes(to_floats((Ints)((Words)sums << 16) >> 16));
                chunk->sums[1] = (int16_t)sum_of_lanes(to_floats((Ints)sums >> 16));
                chunk->scale = isinf(peak) ? NAN : peak / 127;
            }
        }
}

INLINE Halves negated_halves(Words zero_points) {
    return (Halves)((-zero_points & 0xffff) | -zero_points << 16);
}

INLINE void split_chunks(const Product *job, Panel panel, SparePanel stored, WeightChunk *chunk,
                         int bits) {
    const int32_t *blocks = (const int32_t *)job->operands[BLOCK_INDICES].data;
    int planes = 8 / bits, parts = bits == 8 ? MOST_PARTS : 1;
    for (int64_t index = 0; index < job->words; index++) {
        const char *words = stored.words + index * bits * PANEL_BYTES;
        int64_t at = (int64_t)blocks[index * ROUNDED_CHUNK] * PANEL;
        UNROLLED for (int word = 0; word < bits; word++)
            prefetch_word(job, panel, index * bits + word);
        UNROLLED for (int part = 0; part < parts; part++, chunk++)
            EACH_VECTOR {
                UNROLLED for (int word = 0; word < CHUNK_WORDS; word++) {
                    Words codes =
                        load_words(words + word / planes * PANEL_BYTES + v * sizeof(Words));
                    chunk->codes[word][v] =
                        parts > 1 ? plane_of(codes, part, 4) : plane_of(codes, word % planes, bits);
                }
                Words zero_points = (Words)round_to_ints(load(stored.zero_points + at + v * LANES));
                if (parts > 1) zero_points = zero_points >> 4 * part & 15;
                chunk->negated_zero_points[v] = negated_halves(zero_points);
                chunk->scales[v] = load(stored.scales + at + v * LANES) * (part ? 16.0f : 1.0f);
            }
    }
}

/* A patch's runs are the parts of its codes. */
static void split_codes(const Product *job, const Block *block, Panel panel, Patch *patch) {
    SparePanel stored = read_panel(job, block, panel, plane_lift(job->is.bits));
    WeightChunk *chunks = (WeightChunk *)block->prepared;
    if (job->is.bits == 2) split_chunks(job, panel, stored, chunks, 2);
    else if (job->is.bits == 4) split_chunks(job, panel, stored, chunks, 4);
    else split_chunks(job, panel, stored, chunks, 8);
    patch->panel = block->prepared;
    patch->runs = job->is.bits == 8 ? MOST_PARTS : 1;
}

INLINE void rounded_products(int rows, const char *slab, const int32_t *pixels, const Patch *patch,
                             Sums result, int unused) {
    const WeightChunk *weights = (const WeightChunk *)patch->panel;
    int64_t halving = MOST_PARTS > 1 && patch->runs > 1;
    EACH_SUM result[row][v] = (Words){0};
    for (int64_t index = 0; index < patch->words << halving; index++, weights++) {
        const InputChunk *x[ROWS];
        Sums sums;
        EACH_ROW x[row] = (const InputChunk *)(slab + pixels[row]) + (index >> halving);
        EACH_SUM
            sums[row][v] =
                small_products(splat_word(x[row]->sums), weights->negated_zero_points[v]);
#pragma GCC unroll 1 /* unrolled, it runs out of registers */
        for (int word = 0; word < CHUNK_WORDS; word++) {
            Words codes[VECTORS];
            EACH_VECTOR codes[v] = weights->codes[word][v];
            EACH_ROW {
                Words input = splat_word(x[row]->codes + 4 * word);
                EACH_VECTOR sums[row][v] = small_dot(sums[row][v], codes[v], input, true);
            }
        }
        EACH_SUM
            result[row][v] =
                (Words)multiply_add(to_floats(small_total(sums[row][v])),
                                    weights->scales[v] * x[row]->scale, (Floats)result[row][v]);
    }
}

DEFINE_TILE(rounded_tile, rounded_products, 0)

/* The caller has made sure that no chunk spans two blocks, and that zero points are codes. */
static Status check_rounded(Product *job) {
    const Settings *is = &job->is;
    REQUIRE(!is->signed_weights && !is->high_first && is->rounded_block > 0);
    REQUIRE((job->depth | is->rounded_block) % ROUNDED_CHUNK == 0);
    return job->channel_stride == 4 ? check_low_bits(job) : UNSUITED;
}
