/* Checks a product's operands, divides the work, and runs the tiles. See product_job.h. */

enum {
    SLAB_BYTES = 48 << 10, /* what a block's slab should stay within... */
    FEWEST_PIXELS = 192,   /* ...unless so few pixels would not repay preparing each panel */
    MOST_PIXELS = 768,
    EXACT_TAPS = 64, /* so many products of codes stay below 2^22 */
};

/* The panel's weights as its tile reads them. */
static const char *prepare_panel(const Product *job, char *scratch, int64_t panel, int64_t first,
                                 int64_t width) {
    const Tensor *w = &job->operands[WEIGHTS];
    char *to = scratch + job->panel_at;
    if (job->is.method == BYTES || job->is.method == FLOATS || job->is.method == DEPTHWISE)
        return w->data + panel * job->words * PANEL_BYTES;
    if (job->is.method == CODES) {
        float zero_points[PANEL];
        const char *from = w->data + panel * job->words * 2 * PANEL;
        load_columns(zero_points, &job->operands[WEIGHT_ZERO_POINTS], 0, 0, first, width);
        if (job->is.signed_weights) center_panel(to, from, job->words, zero_points, true);
        else center_panel(to, from, job->words, zero_points, false);
    } else if (!is_per_channel(job)) {
        expand_low_bits(job, to, scratch + job->spare_at, first, width);
    }
    return to;
}

/* What was taken out of a panel's risky words, each a run of its own. */
static Patch excess_patch(const Product *job, const Patch *whole, int32_t *offsets, int64_t panel) {
    const Tensor *t = job->operands;
    const int32_t *starts = (const int32_t *)t[EXCESS_STARTS].data + panel;
    const int32_t *words = (const int32_t *)t[EXCESS_WORDS].data + starts[0];
    int32_t count = starts[1] - starts[0], per_run = (int32_t)whole->words;
    for (int32_t i = 0; i < count; i++)
        offsets[i] = whole->offsets[words[i] / per_run] + 4 * (words[i] % per_run);
    return (Patch){offsets, count, 1, t[EXCESS_WEIGHTS].data + (int64_t)starts[0] * PANEL_BYTES};
}

static Status check_excess(const Product *job) {
    const Tensor *t = job->operands;
    if (!t[EXCESS_STARTS].data) return NULL;
    REQUIRE(job->is.method == BYTES && !job->is.stacked && t[EXCESS_WORDS].data &&
            t[EXCESS_WEIGHTS].data);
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

static void product_task(const void *data, int64_t task, Worker *worker) {
    const Product *job = data;
    const Settings *is = &job->is;
    const Tensor *output = &job->operands[OUTPUT], *residual = &job->operands[RESIDUAL];
    int64_t slab = task / job->tasks_per_block, group = slab % is->groups;
    int64_t block = slab / is->groups % job->blocks, image = slab / is->groups / job->blocks;
    int64_t line = block * job->lines, lines = smaller(job->lines, is->outputs[0] - line);
    int32_t *pixels = (int32_t *)(worker->scratch + job->pixels_at);
    int32_t *runs = (int32_t *)(worker->scratch + job->runs_at);
    Patch patch = {runs, job->taps / job->merged_taps, job->words / (job->taps / job->merged_taps)};
    if (worker->loaded < 0) {
        list_offsets(job, pixels, (int64_t[]){job->lines, is->outputs[1], is->outputs[2]},
                     is->strides);
        list_offsets(job, runs, is->kernel, is->dilations);
        for (int64_t run = 0; run < patch.runs; run++) runs[run] = runs[run * job->merged_taps];
    }
    const char *from = job->operands[INPUT_TENSOR].data + image * job->batch_stride +
                       group * job->depth * job->channel_stride;
    const char *staged =
        job->in_place ? from + line * is->strides[0] * job->steps[0] : worker->scratch;
    if (!job->in_place && worker->loaded != slab)
        stage_axis(job, worker->scratch, from, 0, line * is->strides[0] - is->pads[0],
                   (int64_t)covered(is, 0, lines),
                   smaller(job->depth, job->channels - group * job->depth));
    bool one_row = suits_one_row(job, lines * job->line_pixels);
    RowPart *row_parts = (RowPart *)(worker->scratch + job->panel_at);
    if (one_row && worker->loaded != slab) regroup_row(job, (const InputChunk *)staged, row_parts);
    worker->loaded = slab;
    int64_t count = lines * job->line_pixels,
            start = task % job->tasks_per_block * job->panels_per_task;
    for (int64_t panel = start; panel < smaller(start + job->panels_per_task, job->panels);
         panel++) {
        int64_t first = group * job->group_filters + panel * PANEL;
        int64_t width =
            smaller(PANEL, smaller(job->group_filters - panel * PANEL, is->filters - first));
        int64_t stored = (is->stacked ? image : group) * job->panels + panel;
        Epilogue epilogue;
        load_epilogue(job, &epilogue, first, width);
        int64_t at = ((image * is->outputs[0] + line) * job->line_pixels * is->filters + first) *
                     output->itemsize;
        Sums sums;
        if (one_row) {
            one_row_sums(job, row_parts, first, width, sums);
            finish_tile(&epilogue, output->itemsize, 1, sums, output->data + at,
                        residual->data ? residual->data + at : NULL);
            continue;
        }
        patch.panel = prepare_panel(job, worker->scratch, stored, first, width);
        Patch excess = {0};
        if (job->operands[EXCESS_STARTS].data)
            excess =
                excess_patch(job, &patch, (int32_t *)(worker->scratch + job->panel_at), stored);
        patch.then = excess.runs ? &excess : NULL;
        int rows;
        for (int64_t pixel = 0; pixel < count; pixel += rows, at += rows * epilogue.row_bytes) {
            rows = rows_of_tile(count - pixel);
            job->tile(rows, staged, pixels + pixel, &patch, sums);
            finish_tile(&epilogue, output->itemsize, rows, sums, output->data + at,
                        residual->data ? residual->data + at : NULL);
        }
    }
}

static Status read_geometry(Product *job) {
    Settings *is = &job->is;
    const Tensor *x = &job->operands[INPUT_TENSOR], *zero_point = &job->operands[INPUT_ZERO_POINT];
    REQUIRE(job->operands[SETTINGS].shape[0] == sizeof *is / 8);
    const int64_t *fields = (const int64_t *)job->operands[SETTINGS].data;
    for (size_t field = 0; field < sizeof *is / 8; field++)
        if (fields[field] < 0 || fields[field] > INT32_MAX) return UNSUITED;
    memcpy(is, fields, sizeof *is);
    REQUIRE(is->method <= MAX_POOL && is->groups > 0 && is->filters > 0 && x->rank >= 3 &&
            x->rank <= 2 + AXES);
    int64_t channel_axis = is->channels_last ? x->rank - 1 : 1,
            first_axis = is->channels_last ? 1 : 2;
    job->batch = x->shape[0], job->batch_stride = x->strides[0];
    job->channels = x->shape[channel_axis], job->channel_stride = x->strides[channel_axis];
    job->zero_point = zero_point->data ? byte_at(zero_point->data, is->signed_input) : 0;
    if (is->method == BYTES && is->signed_input) job->zero_point += 128;
    double taps = 1, results = (double)job->batch * (double)is->filters;
    for (int axis = 0; axis < AXES; axis++) {
        bool present = axis < x->rank - 2;
        job->sizes[axis] = present ? x->shape[first_axis + axis] : 1;
        job->steps[axis] = present ? x->strides[first_axis + axis] : 0;
        if (!is->outputs[axis]) is->outputs[axis] = job->sizes[axis];
        REQUIRE(is->kernel[axis] > 0 && is->strides[axis] > 0 && is->dilations[axis] > 0);
        REQUIRE(present || (is->kernel[axis] == 1 && is->outputs[axis] == 1));
        if (covered(is, axis, is->outputs[axis]) > INT32_MAX) return UNSUITED;
        job->padded[axis] = (int64_t)covered(is, axis, is->outputs[axis]);
        taps *= (double)is->kernel[axis], results *= (double)is->outputs[axis];
    }
    REQUIRE(results == (double)element_count(&job->operands[OUTPUT]));
    if (taps > 1 << 20 || job->channels > 1 << 24) return UNSUITED;
    job->taps = (int64_t)taps;
    job->line_pixels = is->outputs[1] * is->outputs[2];
    /* Neighbouring taps along the last axis are neighbours in the slab too, and make one run. */
    bool adjacent = !is_per_channel(job) && is->dilations[x->rank - 3] == 1;
    job->merged_taps = adjacent ? is->kernel[x->rank - 3] : 1;
    return NULL;
}

static Status choose_method(Product *job) {
    static const Tile tiles[] = {halves_tile,  bytes_tile,     float_tile,    float_tile,
                                 rounded_tile, depthwise_tile, sum_pool_tile, max_pool_tile};
    Settings *is = &job->is;
    const Tensor *w = &job->operands[WEIGHTS], *zero_points = &job->operands[WEIGHT_ZERO_POINTS];
    int64_t input_size = job->operands[INPUT_TENSOR].itemsize;
    job->tile = tiles[is->method];
    if (is_per_channel(job)) { /* a group is then the channels of one panel */
        REQUIRE(is->filters == job->channels && !is->stacked &&
                (input_size == 1 || input_size == 4));
        int64_t exact_taps = is->method == DEPTHWISE ? EXACT_TAPS : EXACT_TAPS * 255;
        if (input_size == 1 && job->taps > exact_taps) return UNSUITED;
        is->groups = divide_up(job->channels, PANEL);
        job->depth = job->group_filters = PANEL;
        job->pixel_bytes = PANEL_BYTES;
        job->words = job->taps;
    } else {
        REQUIRE(job->channels % is->groups == 0 && is->filters % is->groups == 0);
        REQUIRE(input_size == (is->method <= BYTES ? 1 : 4) && (!is->stacked || is->groups == 1));
        job->depth = job->channels / is->groups, job->group_filters = is->filters / is->groups;
        int64_t per_word = is->method == CODES              ? 2
                           : is->method == BYTES            ? 4
                           : is->method == LOW_BITS_ROUNDED ? ROUNDED_CHUNK
                                                            : 1;
        int64_t words = divide_up(job->depth, per_word);
        job->pixel_bytes =
            words * (is->method == LOW_BITS_ROUNDED ? (int64_t)sizeof(InputChunk) : 4);
        job->words = words * job->taps;
    }
    REQUIRE(!is->paired || (is->method == BYTES && job->pixel_bytes % 8 == 0));
    if (is->paired) job->tile = paired_bytes_tile;
    job->panels = divide_up(job->group_filters, PANEL);
    if (is->method == SUM_POOL || is->method == MAX_POOL) return NULL;
    REQUIRE(w->data);
    if (is->method == LOW_BITS || is->method == LOW_BITS_ROUNDED) return check_low_bits(job);
    double panels = (double)(is->stacked ? job->batch : is->groups) * (double)job->panels;
    double panel_bytes = (double)job->words * (is->method == CODES ? 2 * PANEL : PANEL_BYTES);
    REQUIRE((double)(element_count(w) * w->itemsize) == panels * panel_bytes);
    REQUIRE(is->method != CODES || (zero_points->data && zero_points->rank == 1));
    REQUIRE(is->method != CODES || zero_points->shape[0] == 1 ||
            zero_points->shape[0] == is->filters);
    return NULL;
}

static bool needs_no_staging(const Product *job) {
    const Settings *is = &job->is;
    int64_t itemsize = job->operands[INPUT_TENSOR].itemsize;
    bool same = is->method == FLOATS || is->method == LOW_BITS ||
                (is->method == BYTES && !is->signed_input);
    same &= job->taps == 1 && job->channel_stride == itemsize &&
            job->depth * itemsize == job->pixel_bytes;
    double reach = (double)job->pixel_bytes;
    for (int axis = 0; axis < AXES; axis++) {
        same &= is->pads[axis] == 0 && job->padded[axis] <= job->sizes[axis];
        reach += fabs((double)job->steps[axis]) * (double)job->sizes[axis];
    }
    return same && reach < INT32_MAX;
}

/* Returns the size of a worker's scratch, or infinity for one too large to address. */
static double divide_work(Product *job, int threads) {
    const Settings *is = &job->is;
    double line_bytes = (double)job->pixel_bytes * (double)job->padded[1] * (double)job->padded[2];
    if (line_bytes > INT32_MAX) return INFINITY;
    job->slab_steps[2] = job->pixel_bytes;
    job->slab_steps[1] = job->pixel_bytes * job->padded[2];
    job->slab_steps[0] = (int64_t)line_bytes;
    int64_t lines =
        smaller(SLAB_BYTES / job->slab_steps[0] / is->strides[0], MOST_PIXELS / job->line_pixels);
    lines = larger(lines, divide_up(FEWEST_PIXELS, job->line_pixels));
    int64_t blocks = divide_up(is->outputs[0], lines);
    /* Threads that have blocks of their own share neither staging nor cache lines of the output. */
    if (blocks > 1 || (job->batch * is->groups == 1 && job->panels < 4 * threads))
        blocks = round_up(blocks, threads);
    job->lines = divide_up(is->outputs[0], blocks);
    if (job->line_pixels == 1) job->lines = smaller(round_up(job->lines, ROWS), is->outputs[0]);
    job->blocks = divide_up(is->outputs[0], job->lines);
    job->panels_per_task = job->panels < 16 * threads && job->blocks == 1 ? 1 : 4;
    job->tasks_per_block = divide_up(job->panels, job->panels_per_task);

    double slab_bytes = covered(is, 0, job->lines) * line_bytes;
    if (slab_bytes > INT32_MAX) return INFINITY;
    if ((job->in_place = needs_no_staging(job))) {
        memcpy(job->slab_steps, job->steps, sizeof job->steps);
        slab_bytes = 0;
    }
    bool low_bits = is->method == LOW_BITS || is->method == LOW_BITS_ROUNDED;
    int64_t word_bytes =
        is->method == CODES || low_bits ? PANEL_BYTES : 0; /* of a prepared panel */
    if (is->method == LOW_BITS_ROUNDED) word_bytes = sizeof(WeightChunk);
    if (is->method == BYTES) word_bytes = 2 * sizeof(int32_t); /* the offsets of the excess */
    job->pixels_at = round_up((int64_t)slab_bytes, PANEL_BYTES);
    job->runs_at = job->pixels_at + 4 * job->lines * job->line_pixels;
    job->panel_at = round_up(job->runs_at + 4 * job->taps, PANEL_BYTES);
    job->spare_at = job->panel_at + job->words * word_bytes;
    return (double)(job->spare_at +
                    (low_bits ? (2 * block_count(job) + stored_words(job)) * PANEL_BYTES : 0));
}

static Status product(const Tensor *operands, int threads) {
    Product job = {.operands = operands};
    Status status = read_geometry(&job);
    if (!status) status = choose_method(&job);
    if (!status) status = check_excess(&job);
    if (!status) status = check_epilogue(&job);
    if (status) return status;
    double scratch_bytes = divide_work(&job, (int)larger(threads, 1));
    if (isinf(scratch_bytes)) return UNSUITED;
    int64_t depth = is_per_channel(&job) ? 1 : job.depth;
    double work = (double)(element_count(&operands[OUTPUT]) + 2 * job.is.filters) *
                  (double)(depth * job.taps + 8) / 16;
    return run_tasks(product_task, &job,
                     job.batch * job.blocks * job.is.groups * job.tasks_per_block, work,
                     scratch_bytes, threads);
}

static const Kernel product_kernel = {"product",
                                      product,
                                      {[SETTINGS] = {8, 1, CONTIGUOUS},
                                       [INPUT_TENSOR] = {ANY, ANY, 0},
                                       [INPUT_ZERO_POINT] = {1, 0, OPTIONAL},
                                       [OUTPUT] = {ANY, ANY, CONTIGUOUS | WRITTEN},
                                       [WEIGHTS] = {ANY, ANY, OPTIONAL | CONTIGUOUS},
                                       [WEIGHT_ZERO_POINTS] = {4, ANY, OPTIONAL},
                                       [WEIGHT_SCALES] = {4, 2, OPTIONAL},
                                       [EXCESS_WEIGHTS] = {1, 2, OPTIONAL | CONTIGUOUS},
                                       [EXCESS_WORDS] = {4, 1, OPTIONAL | CONTIGUOUS},
                                       [EXCESS_STARTS] = {4, 1, OPTIONAL | CONTIGUOUS},
                                       [WEIGHT_SUMS] = {4, 1, OPTIONAL},
                                       [INTEGER_BIAS] = {4, 1, OPTIONAL},
                                       [SCALE] = {4, 1, OPTIONAL},
                                       [SCALE_FACTOR] = {4, 1, OPTIONAL},
                                       [BIAS] = {4, 1, OPTIONAL},
                                       [REQUANTIZATION] = {4, 2, OPTIONAL},
                                       [RESIDUAL] = {ANY, ANY, OPTIONAL | CONTIGUOUS}}};
