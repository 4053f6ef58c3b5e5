/* The table of methods: a row for each format of weights. product_job.h explains the columns. */

#define PACKED(bytes, checker) .stored_bytes = bytes, .check = checker
#define NARROW(name)                                                                        \
    FLOATS_AS_FLOATS, float_tile, PACKED(2 * PANEL, check_packed), .prepare = widen_##name, \
        .prepared_bytes = PANEL_BYTES, .stream = stream_##name
#define DECODED(name, checker)                                                \
    FLOATS_AS_FLOATS, float_tile, .check = checker, .prepare = expand_##name, \
        .prepared_bytes = PANEL_BYTES, .spare_bytes = low_bit_spare_bytes,    \
        .can_stream = keeps_float32, .begin_stream = regroup_rows, .stream = stream_##name

// clang-format off
static const Method methods[METHOD_COUNT] = {
    [CODES] = {CODES_AS_HALVES, halves_tile, PACKED(2 * PANEL, check_codes),
               .prepare = center_codes, .prepared_bytes = PANEL_BYTES},
    [BYTES] = {CODES_AS_BYTES, bytes_tile, PACKED(PANEL_BYTES, check_bytes),
               .prepare = add_excess, .prepared_bytes = 2 * sizeof(int32_t),
               .spare_bytes = excess_patch_bytes},
    [WINOGRAD] = {CODES_AS_HALVES, halves_tile, PACKED(2 * PANEL, check_winograd)},
    [WIDE_CODES] = {SHORTS_AS_HALVES, wide_tile, PACKED(2 * PANEL, check_wide_codes),
                    .prepare = center_codes, .prepared_bytes = PANEL_BYTES},
    [FLOATS] = {FLOATS_AS_FLOATS, float_tile, PACKED(PANEL_BYTES, check_packed),
                .prepare = use_stored},
    [FLOAT16S] = {NARROW(float16s)},
    [BFLOAT16S] = {NARROW(bfloat16s)},
    [LOW_BITS] = {DECODED(centered, check_low_bits)},
    [LOW_BITS_OFFSET] = {DECODED(offset, check_low_bits)},
    [LOW_BITS_LEVELS] = {DECODED(levels, check_levels)},
    [LOW_BITS_ROUNDED] = {FLOATS_AS_CHUNKS, rounded_tile, .check = check_rounded,
                          .prepare = split_codes, .prepared_bytes = MOST_PARTS * sizeof(WeightChunk),
                          .spare_bytes = low_bit_spare_bytes, .can_stream = runs_along_rows,
                          .begin_stream = regroup_rows, .stream = stream_rounded},
    [DEPTHWISE] = {CODES_AS_FLOATS, depthwise_tile, .per_channel = true,
                   PACKED(PANEL_BYTES, check_packed), .prepare = use_stored},
    [WIDE_DEPTHWISE] = {SHORTS_AS_WORDS, wide_depthwise_tile, .per_channel = true,
                        PACKED(PANEL_BYTES, check_packed), .prepare = use_stored},
    [SUM_POOL] = {CODES_AS_FLOATS, sum_pool_tile, .per_channel = true},
    [MAX_POOL] = {CODES_AS_FLOATS, max_pool_tile, .per_channel = true},
};
// clang-format on

INLINE bool has_integer_sums(const Product *job) {
    return job->method->staging == CODES_AS_BYTES || job->method->staging == CODES_AS_HALVES;
}

INLINE bool has_wide_sums(const Product *job) { return staged_size(job->method->staging) == 2; }

INLINE bool streams(const Product *job, const Block *block) {
    const Method *method = job->method;
    return method->stream && block->count <= FEW_PIXELS &&
           (!method->can_stream || method->can_stream(job));
}
