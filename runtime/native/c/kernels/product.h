/* Checks a product's operands, divides the work, and runs the tiles. See product_job.h. */

enum {
    SLAB_BYTES = 48 << 10, /* what a block's slab should stay within... */
    FEWEST_PIXELS = 192,   /* ...unless so few pixels would not repay preparing each panel */
    MOST_PIXELS = 768,
    POINTS_BYTES = 160 << 10, /* the same two for Winograd's transformed input */
    FEWEST_SQUARES = 24,
};

/* Winograd's squares have two lines. */
INLINE int64_t whole_lines(const Product *job, int64_t lines) {
    return lines + (job->is.method == WINOGRAD && lines % 2);
}

/* Stages the block that a task belongs to, unless the worker holds it already. */
static Block load_block(const Product *job, Worker *worker, int64_t slab, const Patch *patch,
                        int64_t image, int64_t group, int64_t line) {
    const Settings *is = &job->is;
    int64_t lines = smaller(job->lines, is->outputs[0] - line);
    const char *from = job->operands[INPUT].data + image * job->batch_stride +
                       group * job->depth * job->channel_stride;
    char *scratch = worker->scratch;
    Block block = {job->in_place ? from + line * is->strides[0] * job->steps[0] : scratch,
                   (int32_t *)(scratch + job->pixels_at), lines * job->line_pixels,
                   scratch + job->panel_at, scratch + job->spare_at};
    if (worker->loaded == slab) return block;
    if (worker->loaded < 0) {
        int32_t *runs = (int32_t *)(scratch + job->runs_at);
        list_offsets(job, (int32_t *)(scratch + job->pixels_at),
                     (int64_t[]){job->lines, is->outputs[1], is->outputs[2]}, is->strides);
        list_offsets(job, runs, is->kernel, is->dilations);
        for (int64_t run = 0; run < patch->runs; run++) runs[run] = runs[run * job->merged_taps];
        if (job->program.inputs)
            reset_machine((Machine *)(scratch + job->machine_at), &job->program);
    }
    worker->loaded = slab;
    if (!job->in_place)
        stage_axis(job, scratch, from, 0, line * is->strides[0] - is->pads[0],
                   (int64_t)covered(is, 0, whole_lines(job, lines)),
                   smaller(job->depth, job->channels - group * job->depth));
    if (is->method == WINOGRAD) transform_input(job, &block, lines);
    if (needs_patch_sums(job))
        add_up_patches(job, &block, patch, (uint32_t *)(scratch + job->patch_sums_at));
    if (streams(job, &block) && job->method->begin_stream) job->method->begin_stream(job, &block);
    return block;
}

/* One panel of a block that begins at the output's `first` pixel. */
static void run_tiles(const Product *job, const Block *block, Panel panel, Patch *patch,
                      const Epilogue *epilogue, int64_t first, Worker *worker) {
    const uint32_t *patch_sums = (uint32_t *)(worker->scratch + job->patch_sums_at);
    bool streamed = streams(job, block);
    if (!streamed && job->method->prepare) job->method->prepare(job, block, panel, patch);
    Row sums[2 * MOST_ROWS];
    int64_t apart = has_wide_sums(job) ? 2 : 1;
    for (int64_t pixel = 0, held = 0; pixel < block->count;) {
        int rows = rows_of_tile(block->count - pixel);
        if (streamed) job->method->stream(job, block, panel, patch, sums);
        else job->tile(rows, block->slab, block->pixels + pixel, patch, sums + held * apart);
        pixel += rows, held += rows;
        if (held + ROWS <= MOST_ROWS && pixel < block->count) continue;
        if (needs_patch_sums(job))
            subtract_zero_points(epilogue, (int)held, patch_sums + pixel - held, sums);
        finish(job, epilogue, first + pixel - held, (int)held, sums, worker);
        held = 0;
    }
}

static void product_task(const void *data, int64_t task, Worker *worker) {
    const Product *job = data;
    const Settings *is = &job->is;
    int64_t slab = task / job->tasks_per_block, group = slab % is->groups;
    int64_t line = slab / is->groups % job->blocks * job->lines;
    int64_t image = slab / is->groups / job->blocks, runs = job->taps / job->merged_taps;
    Patch patch = {(int32_t *)(worker->scratch + job->runs_at), runs, job->words / runs};
    Block block = load_block(job, worker, slab, &patch, image, group, line);
    int64_t pixel = (image * is->outputs[0] + line) * job->line_pixels;
    int64_t start = task % job->tasks_per_block * job->panels_per_task;
    for (int64_t own = start; own < smaller(start + job->panels_per_task, job->panels); own++) {
        int64_t first = group * job->group_filters + own * PANEL;
        Panel panel = {
            (is->stacked ? image : group) * job->panels + own, first,
            smaller(PANEL, smaller(job->group_filters - own * PANEL, is->filters - first))};
        Epilogue epilogue;
        load_epilogue(job, &epilogue, first, panel.width);
        if (is->method == WINOGRAD) winograd(job, &block, panel, &epilogue, pixel, worker);
        else run_tiles(job, &block, panel, &patch, &epilogue, pixel, worker);
    }
}

static Status read_geometry(Product *job) {
    Settings *is = &job->is;
    const Tensor *x = &job->operands[INPUT], *zero_point = &job->operands[INPUT_ZERO_POINT];
    REQUIRE(job->operands[SETTINGS].shape[0] == sizeof *is / 8);
    const int64_t *fields = (const int64_t *)job->operands[SETTINGS].data;
    for (size_t field = 0; field < sizeof *is / 8; field++)
        if (fields[field] < 0 || fields[field] > INT32_MAX) return UNSUITED;
    memcpy(is, fields, sizeof *is);
    REQUIRE(is->method < METHOD_COUNT && is->groups > 0 && is->filters > 0 && x->rank >= 3 &&
            x->rank <= 2 + AXES);
    job->method = &methods[is->method];
    int64_t channel_axis = is->channels_last ? x->rank - 1 : 1,
            first_axis = is->channels_last ? 1 : 2;
    job->batch = x->shape[0], job->batch_stride = x->strides[0];
    job->channels = x->shape[channel_axis], job->channel_stride = x->strides[channel_axis];
    job->zero_point = zero_point->data ? byte_at(zero_point->data, is->signed_input) : 0;
    if (job->method->staging == CODES_AS_BYTES && flips_bytes(is->signed_input))
        job->zero_point += is->signed_input ? 128 : -128;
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
    bool adjacent = !job->method->per_channel && is->dilations[x->rank - 3] == 1;
    job->merged_taps = adjacent ? is->kernel[x->rank - 3] : 1;
    return NULL;
}

/* How many channels a word of the slab holds, and its size. */
static const struct {
    int64_t channels, bytes;
} slab_words[] = {
    [CODES_AS_BYTES] = {4, 4},
    [CODES_AS_HALVES] = {2, 4},
    [SHORTS_AS_HALVES] = {2, 4},
    [FLOATS_AS_FLOATS] = {1, 4},
    [FLOATS_AS_CHUNKS] = {ROUNDED_CHUNK, sizeof(InputChunk)},
};

static Status lay_out_patch(Product *job) {
    Settings *is = &job->is;
    const Method *method = job->method;
    int64_t input_size = job->operands[INPUT].itemsize;
    job->tile = method->tile;
    if (method->per_channel) { /* a group is then the channels of one panel */
        REQUIRE(is->filters == job->channels && !is->stacked);
        REQUIRE(has_wide_sums(job) ? input_size == 2 : input_size == 1 || input_size == 4);
        int64_t exact_taps = method->stored_bytes ? EXACT_TAPS : EXACT_TAPS * 255;
        if (input_size < 4 && job->taps > exact_taps) return UNSUITED;
        is->groups = divide_up(job->channels, PANEL);
        job->depth = job->group_filters = PANEL;
        job->pixel_bytes = PANEL_BYTES;
        job->words = job->taps;
    } else {
        REQUIRE(job->channels % is->groups == 0 && is->filters % is->groups == 0);
        REQUIRE(input_size == staged_size(method->staging) && (!is->stacked || is->groups == 1));
        job->depth = job->channels / is->groups, job->group_filters = is->filters / is->groups;
        int64_t words = divide_up(job->depth, slab_words[method->staging].channels);
        job->pixel_bytes = words * slab_words[method->staging].bytes;
        job->words = words * job->taps;
    }
    job->panels = divide_up(job->group_filters, PANEL);
    return method->check ? method->check(job) : NULL;
}

static bool needs_no_staging(const Product *job) {
    const Settings *is = &job->is;
    int64_t itemsize = job->operands[INPUT].itemsize;
    Staging staging = job->method->staging;
    bool same = staging == FLOATS_AS_FLOATS || staging == SHORTS_AS_HALVES ||
                (staging == CODES_AS_BYTES && !flips_bytes(is->signed_input));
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
    if (is->method == WINOGRAD) {
        int64_t squares = larger(POINTS_BYTES / POINTS / job->pixel_bytes, FEWEST_SQUARES);
        lines = 2 * divide_up(squares, squares_across(job));
    }
    int64_t blocks = divide_up(is->outputs[0], lines);
    /* Threads that have blocks of their own share neither staging nor cache lines of the output. */
    if (blocks > 1 || (job->batch * is->groups == 1 && job->panels < 4 * threads))
        blocks = round_up(blocks, threads);
    job->lines = divide_up(is->outputs[0], blocks);
    if (job->line_pixels == 1) job->lines = smaller(round_up(job->lines, ROWS), is->outputs[0]);
    job->lines = whole_lines(job, job->lines);
    job->blocks = divide_up(is->outputs[0], job->lines);
    job->panels_per_task = job->panels < 16 * threads && job->blocks == 1 ? 1 : 4;
    job->tasks_per_block = divide_up(job->panels, job->panels_per_task);

    double slab_bytes = covered(is, 0, job->lines) * line_bytes;
    if (slab_bytes > INT32_MAX) return INFINITY;
    if ((job->in_place = needs_no_staging(job))) {
        memcpy(job->slab_steps, job->steps, sizeof job->steps);
        slab_bytes = 0;
    }
    const Method *method = job->method;
    int64_t pixels = job->lines * job->line_pixels;
    job->pixels_at = round_up((int64_t)slab_bytes, PANEL_BYTES);
    job->runs_at = job->pixels_at + 4 * pixels;
    job->patch_sums_at = job->runs_at + 4 * job->taps;
    job->panel_at = round_up(job->patch_sums_at + 4 * pixels, PANEL_BYTES);
    job->spare_at = round_up(job->panel_at + job->words * method->prepared_bytes, PANEL_BYTES);
    int64_t spare_bytes = is->method == WINOGRAD ? winograd_bytes(job)
                          : method->spare_bytes  ? method->spare_bytes(job)
                                                 : 0;
    job->machine_at = round_up(job->spare_at + spare_bytes, PANEL_BYTES);
    return (double)(job->machine_at + (job->program.inputs ? machine_bytes(&job->program) : 0));
}

static Status product(const Tensor *operands, int threads) {
    Product job = {.operands = operands};
    Status status = read_geometry(&job);
    if (!status) status = check_epilogue(&job);
    if (!status) status = lay_out_patch(&job);
    if (status) return status;
    double scratch_bytes = divide_work(&job, (int)larger(threads, 1));
    if (isinf(scratch_bytes)) return UNSUITED;
    int64_t depth = job.method->per_channel ? 1 : job.depth;
    double work = (double)(element_count(&operands[OUTPUT]) + 2 * job.is.filters) *
                  (double)(depth * job.taps + 8 + 2 * job.program.cycles) / 16;
    return run_tasks(product_task, &job,
                     job.batch * job.blocks * job.is.groups * job.tasks_per_block, work,
                     scratch_bytes, threads);
}

#define AS_OPERAND(name, itemsize, rank, flags) {itemsize, rank, flags},
static const Kernel product_kernel = {
    "product",
    product,
    {SLOTS(AS_OPERAND)[SLOT_COUNT... PROGRAM + MAX_INPUTS - 1] = {ANY, 2, OPTIONAL}}};
