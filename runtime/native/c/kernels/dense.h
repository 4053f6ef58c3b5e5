/* Weights that `pack` has laid out in panels: 8-bit codes, and floats of 32 or 16 bits. */

static Status check_packed(Product *job) {
    const Tensor *w = &job->operands[WEIGHTS];
    double panels = (double)(job->is.stacked ? job->batch : job->is.groups) * (double)job->panels;
    double panel_bytes = (double)job->words * (double)job->method->stored_bytes;
    REQUIRE(w->data && (double)(element_count(w) * w->itemsize) == panels * panel_bytes);
    return NULL;
}

/* While several tiles read one panel, memory has the time to bring the whole next one. */
static void use_stored(const Product *job, const Block *block, Panel panel, Patch *patch) {
    patch->panel = stored_panel(job, panel);
    patch->ahead = block->count > ROWS ? job->words * PANEL_BYTES : PREFETCH_BYTES;
}

/* CODES: both sides are centered, and multiplied in 16 bits. */

static Status check_codes(Product *job) {
    REQUIRE(job->operands[WEIGHT_ZERO_POINTS].data);
    return check_packed(job);
}

/* Each filter's zero point, in both halves of its lane. */
INLINE void load_offsets(const Product *job, Panel panel, Halves offsets[VECTORS]) {
    Floats zero_points[VECTORS];
    load_columns(zero_points, &job->operands[WEIGHT_ZERO_POINTS], 0, 0, panel.first, panel.width);
    EACH_VECTOR offsets[v] = (Halves)(((Words)round_to_ints(zero_points[v]) & 0xffff) * 0x10001);
}

/* Widens a packed panel and subtracts its zero points, once for all the tiles that read it. */
INLINE void center_panel(const Product *job, char *to, Panel panel, bool is_signed) {
    const char *from = stored_panel(job, panel);
    Halves offsets[VECTORS];
    load_offsets(job, panel, offsets);
    for (int64_t k = job->words; k; k--, from += 2 * PANEL, to += PANEL_BYTES) EACH_VECTOR
            store_words(
                to + v * sizeof(Words),
                (Words)(load_bytes_as_halves(from + v * 2 * LANES, is_signed) - offsets[v]));
}

static void center_codes(const Product *job, const Block *block, Panel panel, Patch *patch) {
    if (job->is.signed_weights) center_panel(job, block->prepared, panel, true);
    else center_panel(job, block->prepared, panel, false);
    patch->panel = block->prepared;
}

/* WIDE_CODES: the same for 16-bit codes without a zero point. */

static Status check_wide_codes(Product *job) {
    return job->words > 1 << 20 ? UNSUITED : check_codes(job); /* or even the halves could wrap */
}

/* WINOGRAD: the same for a window of 3 by 3, with fewer products. See winograd.h. */

static Status check_winograd(Product *job) {
    const Settings *is = &job->is;
    REQUIRE(job->operands[INPUT].rank == 4 && job->depth % (2 * LANES) == 0 &&
            job->depth <= WINOGRAD_DEPTH);
    for (int axis = 0; axis < 2; axis++)
        REQUIRE(is->kernel[axis] == 3 && is->strides[axis] == 1 && is->dilations[axis] == 1);
    job->padded[1] += is->outputs[1] % 2;
    return check_codes(job);
}

/* BYTES: neither side is centered, and the sums are corrected afterwards. */

static Status check_excess(const Product *job) {
    const Tensor *t = job->operands;
    if (!t[EXCESS_STARTS].data) return NULL;
    REQUIRE(DOT_SATURATES && !job->is.stacked && t[EXCESS_WORDS].data && t[EXCESS_WEIGHTS].data);
    int64_t panels = job->is.groups * job->panels, count = t[EXCESS_WORDS].shape[0];
    REQUIRE(t[EXCESS_STARTS].shape[0] == panels + 1 &&
            element_count(&t[EXCESS_WEIGHTS]) == count * PANEL_BYTES);
    const int32_t *starts = (const int32_t *)t[EXCESS_STARTS].data;
    REQUIRE(starts[0] == 0 && starts[panels] == count);
    for (int64_t panel = 0; panel < panels; panel++)
        REQUIRE(starts[panel] <= starts[panel + 1] &&
                starts[panel + 1] <= starts[panel] + 2 * job->words);
    uint32_t largest = 0;
    for (int64_t i = 0; i < count; i++) {
        uint32_t word = ((const uint32_t *)t[EXCESS_WORDS].data)[i];
        largest = word > largest ? word : largest;
    }
    REQUIRE(largest < job->words);
    return NULL;
}

static Status check_bytes(Product *job) {
    REQUIRE(!job->is.paired || (DOT_SATURATES && job->pixel_bytes % 8 == 0));
    if (DOT_SATURATES && job->is.paired) job->tile = paired_bytes_tile;
    if (job->group_filters <= PANEL / 2) job->tile = few_filters_tile;
    Status status = check_packed(job);
    return status ? status : check_excess(job);
}

/* What was taken out of a panel's risky words follows as a second patch, each word a run. */
static void add_excess(const Product *job, const Block *block, Panel panel, Patch *patch) {
    const Tensor *t = job->operands;
    use_stored(job, block, panel, patch);
    if (!t[EXCESS_STARTS].data) return;
    const int32_t *starts = (const int32_t *)t[EXCESS_STARTS].data + panel.index;
    const int32_t *words = (const int32_t *)t[EXCESS_WORDS].data + starts[0];
    int32_t count = starts[1] - starts[0], per_run = (int32_t)patch->words;
    int32_t *offsets = (int32_t *)block->prepared;
    for (int32_t i = 0; i < count; i++)
        offsets[i] = patch->offsets[words[i] / per_run] + 4 * (words[i] % per_run);
    Patch *excess = (Patch *)block->spare;
    *excess = (Patch){offsets, count, 1, t[EXCESS_WEIGHTS].data + (int64_t)starts[0] * PANEL_BYTES};
    patch->then = count ? excess : NULL;
}

static int64_t excess_patch_bytes(const Product *job) { return sizeof(Patch); }

INLINE bool needs_patch_sums(const Product *job) {
    return job->method->staging == CODES_AS_BYTES && job->operands[WEIGHT_ZERO_POINTS].data;
}

/* The sum of each pixel's centered patch, which is what the weights' zero points multiply. */
static void add_up_patches(const Product *job, const Block *block, const Patch *patch,
                           uint32_t *to) {
    const Words ones = 0x01010101 + (Words){0};
    const Words lanes = lane_numbers();
    /* The last vector of a run overlaps the one before. */
    int64_t words = patch->words, last = words - LANES;
    Words last_ones = ones & (Words)(lanes >= (uint32_t)(round_up(words, LANES) - words));
    for (int64_t pixel = 0; pixel < block->count; pixel++) {
        uint32_t total = (uint32_t)(-4 * job->words * job->zero_point);
        Words sums = {0};
        for (int64_t run = 0; run < patch->runs; run++) {
            const char *from = block->slab + block->pixels[pixel] + patch->offsets[run];
            for (int64_t k = 0; k < last; k += LANES)
                sums += dot_bytes((Words){0}, load_words(from + 4 * k), ones);
            if (last >= 0) sums += dot_bytes((Words){0}, load_words(from + 4 * last), last_ones);
            else
                for (int64_t k = 0; k < words; k++)
                    sums +=
                        dot_bytes((Words){0}, splat_word(from + 4 * k), ones & (Words)(lanes == 0));
        }
        UNROLLED for (int lane = 0; lane < LANES; lane++)
            total += sums[lane];
        to[pixel] = total;
    }
}

/* FLOAT16S and BFLOAT16S: the weights stay narrow in memory. */

INLINE void widen_panel(const Product *job, const Block *block, Panel panel, Patch *patch,
                        Storage storage) {
    const char *from = stored_panel(job, panel);
    char *to = block->prepared;
    for (int64_t i = 0, count = job->words * PANEL; i < count; i += PANEL) {
        prefetch(from, 2 * i + PREFETCH_BYTES);
        EACH_VECTOR store(to + 4 * (i + v * LANES), load_floats(from + 2 * (i + v * LANES), storage));
    }
    patch->panel = to;
}

INLINE void stream_narrow(const Product *job, const Block *block, Panel panel, const Patch *patch,
                          Sums result, Storage storage) {
    for (int64_t row = 0; row < block->count; row++) {
        const char *from = stored_panel(job, panel);
        Floats sums[2][VECTORS] = {{{0}}}; /* two, so that no sum waits for the one before */
        for (int64_t run = 0; run < patch->runs; run++) {
            const char *x = block->slab + block->pixels[row] + patch->offsets[run];
            for (int64_t k = 0; k < patch->words; k += 2) {
                prefetch_words(from, PREFETCH_BYTES);
                UNROLLED for (int i = 0; i < 2; i++) {
                    if (k + i == patch->words) break;
                    EACH_VECTOR
                        sums[i][v] =
                            multiply_add((Floats)splat_word(x + 4 * (k + i)),
                                         load_floats(from + 2 * v * LANES, storage), sums[i][v]);
                    from += 2 * PANEL;
                }
            }
        }
        EACH_VECTOR result[row][v] = (Words)(sums[0][v] + sums[1][v]);
    }
}

#define DEFINE_NARROW(name, storage)                                                              \
    static void widen_##name(const Product *job, const Block *block, Panel panel, Patch *patch) { \
        widen_panel(job, block, panel, patch, storage);                                           \
    }                                                                                             \
    static void stream_##name(const Product *job, const Block *block, Panel panel,                \
                              const Patch *patch, Sums result) {                                  \
        stream_narrow(job, block, panel, patch, result, storage);                                 \
    }

DEFINE_NARROW(float16s, AS_FLOAT16)
DEFINE_NARROW(bfloat16s, AS_BFLOAT16)
