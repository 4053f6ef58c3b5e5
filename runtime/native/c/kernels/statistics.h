/* Kernels that measure a tensor before they, or a chain, rescale it. */

/* Moments: (x [outer, length, inner], epsilon, means, deviations [outer, inner]). Either result
 * may be absent. */

enum { SUMMED_IN_FLOATS = 256, STRIP = 32, ELEMENTS_PER_TASK = 8192 };

/* The mean of x, or of its squared distance from `center`. Partial sums are added in doubles. */
INLINE float row_mean(const float *x, int64_t length, bool squares, float center) {
    double total = 0;
    for (int64_t start = 0; start < length; start += SUMMED_IN_FLOATS * LANES) {
        int64_t end = smaller(start + SUMMED_IN_FLOATS * LANES, length), i = start;
        Floats sums[4] = {{0}};
        for (; i + 4 * LANES <= end; i += 4 * LANES) {
            UNROLLED for (int part = 0; part < 4; part++) {
                Floats v = load(x + i + part * LANES) - center;
                sums[part] = squares ? multiply_add(v, v, sums[part]) : sums[part] + v;
            }
        }
        for (; i < end; i += LANES) {
            Floats v = load_some(x + i, end - i, center) - center;
            sums[0] += squares ? v * v : v;
        }
        total += sum_of_lanes((sums[0] + sums[1]) + (sums[2] + sums[3]));
    }
    return (float)(total / (double)length);
}

/* The same for up to STRIP neighbouring columns. `values` has the centers, then the results. */
INLINE void column_means(const float *x, int64_t length, int64_t inner, int64_t width, bool squares,
                         float *values) {
    double totals[STRIP] = {0};
    for (int64_t start = 0; start < length; start += SUMMED_IN_FLOATS) {
        Floats sums[STRIP / LANES] = {{0}};
        for (int64_t i = start; i < smaller(start + SUMMED_IN_FLOATS, length); i++) {
            UNROLLED for (int part = 0; part < STRIP / LANES; part++) {
                if (part * LANES >= width) break;
                Floats v = load_some(x + i * inner + part * LANES, width - part * LANES, 0);
                v -= load(values + part * LANES);
                sums[part] = squares ? multiply_add(v, v, sums[part]) : sums[part] + v;
            }
        }
        for (int column = 0; column < STRIP; column++)
            totals[column] += sums[column / LANES][column % LANES];
    }
    for (int column = 0; column < STRIP; column++)
        values[column] = (float)(totals[column] / (double)length);
}

static int64_t rows_per_task(int64_t length) { return divide_up(ELEMENTS_PER_TASK, length); }

static void row_moments_task(const void *job, int64_t task, Worker *worker) {
    const Tensor *operands = job;
    int64_t length = operands[0].shape[1], rows = rows_per_task(length);
    float epsilon = *(const float *)operands[1].data, *means = (float *)operands[2].data;
    float *deviations = (float *)operands[3].data;
    for (int64_t row = task * rows; row < smaller((task + 1) * rows, operands[0].shape[0]); row++) {
        const float *x = (const float *)operands[0].data + row * length;
        float mean = means ? (means[row] = row_mean(x, length, false, 0)) : 0;
        if (deviations) deviations[row] = sqrtf(row_mean(x, length, true, mean) + epsilon);
    }
}

static void column_moments_task(const void *job, int64_t task, Worker *worker) {
    const Tensor *operands = job;
    int64_t length = operands[0].shape[1], inner = operands[0].shape[2];
    int64_t outer = task / divide_up(inner, STRIP), first = task % divide_up(inner, STRIP) * STRIP;
    int64_t width = smaller(STRIP, inner - first);
    const float *x = (const float *)operands[0].data + outer * length * inner + first;
    float values[STRIP] = {0}, epsilon = *(const float *)operands[1].data;
    if (operands[2].data) {
        column_means(x, length, inner, width, false, values);
        memcpy((float *)operands[2].data + outer * inner + first, values, 4 * (size_t)width);
    }
    if (!operands[3].data) return;
    column_means(x, length, inner, width, true, values);
    for (int64_t column = 0; column < width; column++)
        ((float *)operands[3].data)[outer * inner + first + column] =
            sqrtf(values[column] + epsilon);
}

static Status moments(const Tensor *operands, int threads) {
    int64_t outer = operands[0].shape[0], length = operands[0].shape[1],
            inner = operands[0].shape[2];
    REQUIRE(!operands[2].data || element_count(&operands[2]) == outer * inner);
    REQUIRE(!operands[3].data || element_count(&operands[3]) == outer * inner);
    double work = (double)element_count(&operands[0]) / 2;
    if (inner == 1)
        return run_tasks(row_moments_task, operands, divide_up(outer, rows_per_task(length)), work,
                         0, threads);
    return run_tasks(column_moments_task, operands, outer * divide_up(inner, STRIP), work, 0,
                     threads);
}

static const Kernel moments_kernel = {"moments",
                                      moments,
                                      {{4, 3, CONTIGUOUS},
                                       {4, 0, 0},
                                       {4, ANY, OPTIONAL | CONTIGUOUS | WRITTEN},
                                       {4, ANY, OPTIONAL | CONTIGUOUS | WRITTEN}}};

/* Reduce: (x [outer, length, inner], its `Elements` and the `Fold`, center, output [outer, inner]).
 * The center is taken from each term of a sum. Sums of codes are exact. */

enum { FOLDED = 256 }; /* so many codes of 16 bits add up exactly in a float */

INLINE Floats fold_two(Floats a, Floats b, Fold fold) {
    return fold == LARGEST ? maximum(a, b) : fold == LEAST ? minimum(a, b) : a + b;
}

INLINE double fold_doubles(double a, double b, Fold fold) {
    return fold < LARGEST ? a + b : b != b || (fold == LARGEST ? b > a : b < a) ? b : a;
}

/* Up to FOLDED columns. A single one is taken as several, which are then folded too. */
static void fold_columns(const Tensor *x, const char *from, int64_t width, Elements elements,
                         Fold fold, double *totals) {
    float identity = fold == LARGEST ? -INFINITY : fold == LEAST ? INFINITY : 0;
    float row[FOLDED + LANES], partial[FOLDED];
    bool is_row = x->shape[2] == 1;
    int64_t length = x->shape[1], lanes = is_row ? LANES : round_up(width, LANES);
    for (int64_t i = 0; i < width; i++) totals[i] = identity;
    for (int64_t start = 0; start < length; start += FOLDED) {
        int64_t count = smaller(FOLDED, length - start);
        for (int64_t i = 0; i < lanes; i += LANES) store(partial + i, splat(identity));
        for (int64_t n = start; n < start + (is_row ? 1 : count); n++) {
            int64_t some = is_row ? count : width;
            Matrix piece = {(char *)from + n * x->shape[2] * x->itemsize, 0, x->itemsize};
            read_rows(row, some, piece, 1, some, elements);
            store(row + some, splat(identity));
            for (int64_t i = 0; i < some; i += LANES) {
                float *to = partial + (is_row ? 0 : i);
                store(to, fold_two(load(to), load(row + i), fold));
            }
        }
        for (int64_t i = 0; i < (is_row ? LANES : width); i++)
            totals[is_row ? 0 : i] = fold_doubles(totals[is_row ? 0 : i], partial[i], fold);
    }
}

/* Sums of int32, which wrap. */
static void add_words(const Tensor *x, const uint32_t *from, int64_t width, uint32_t *totals) {
    int64_t length = x->shape[1], inner = x->shape[2];
    uint32_t total = 0;
    memset(totals, 0, 4 * (size_t)width);
    if (inner == 1)
        for (int64_t n = 0; n < length; n++) total += from[n];
    else
        for (int64_t n = 0; n < length; n++)
            for (int64_t i = 0; i < width; i++) totals[i] += from[n * inner + i];
    *totals += total;
}

static int64_t strips_per_task(const Tensor *x) {
    return rows_per_task(x->shape[1] * smaller(x->shape[2], FOLDED));
}

static void reduce_task(const void *job, int64_t task, Worker *worker) {
    const Tensor *x = job;
    const int32_t *settings = (const int32_t *)x[1].data;
    int64_t length = x->shape[1], inner = x->shape[2], strips = divide_up(inner, FOLDED);
    double totals[FOLDED], offset = x[2].data ? (double)length * *(const float *)x[2].data : 0;
    int64_t end = smaller((task + 1) * strips_per_task(x), x->shape[0] * strips);
    for (int64_t strip = task * strips_per_task(x); strip < end; strip++) {
        int64_t outer = strip / strips, first = strip % strips * FOLDED;
        int64_t width = smaller(FOLDED, inner - first);
        const char *from = x->data + (outer * length * inner + first) * x->itemsize;
        if (settings[0] == WORDS && settings[1] == INT32_SUM) {
            add_words(x, (const uint32_t *)from, width,
                      (uint32_t *)x[3].data + outer * inner + first);
            continue;
        }
        fold_columns(x, from, width, (Elements)settings[0], (Fold)settings[1], totals);
        for (int64_t i = 0, at = outer * inner + first; i < width; i++, at++)
            if (settings[1] == INT32_SUM)
                ((uint32_t *)x[3].data)[at] = (uint32_t)(int64_t)totals[i];
            else ((float *)x[3].data)[at] = (float)(totals[i] - offset);
    }
}

static Status reduce(const Tensor *operands, int threads) {
    const Tensor *x = operands;
    const uint32_t *settings = (const uint32_t *)x[1].data;
    REQUIRE(x[1].shape[0] == 2 && settings[0] < ELEMENTS_COUNT && settings[1] < FOLD_COUNT);
    REQUIRE(x->itemsize == size_of(settings[0]) &&
            (settings[1] != INT32_SUM || settings[0] == WORDS || settings[0] >= UINT16S));
    REQUIRE(element_count(&x[3]) == x->shape[0] * x->shape[2]);
    int64_t strips = x->shape[0] * divide_up(x->shape[2], FOLDED);
    return run_tasks(reduce_task, operands, divide_up(strips, strips_per_task(x)),
                     (double)element_count(x) / 2, 0, threads);
}

static const Kernel reduce_kernel = {
    "reduce",
    reduce,
    {{ANY, 3, CONTIGUOUS}, {4, 1, CONTIGUOUS}, {4, 0, OPTIONAL}, {4, ANY, CONTIGUOUS | WRITTEN}}};

/* Dynamic quantization: (x, codes, scale, zero point). NaN has no part in the range. */

enum { MAX_PARTS = 64 };

typedef struct {
    const float *x;
    char *codes;
    int64_t size, part;
    float scale, zero_point;
    struct {
        float below, above;
    } *ranges;
} DynamicQuantization;

static void range_task(const void *data, int64_t task, Worker *worker) {
    const DynamicQuantization *job = data;
    int64_t end = smaller((task + 1) * job->part, job->size);
    Floats low = {0}, high = {0};
    for (int64_t i = task * job->part; i < end; i += LANES) {
        Floats v = load_some(job->x + i, end - i, 0);
        low = at_most(v, low), high = at_least(v, high);
    }
    job->ranges[task].below = largest_lane(-low);
    job->ranges[task].above = largest_lane(high);
}

INLINE Ints to_uint8(Floats x, float scale, float zero_point) {
    Floats clamped = at_most(at_least(x / scale, splat(-zero_point)), splat(255 - zero_point));
    return round_to_ints(clamped) + (int32_t)zero_point;
}

static void dynamic_quantize_task(const void *data, int64_t task, Worker *worker) {
    const DynamicQuantization job = *(const DynamicQuantization *)data;
    int64_t i = task * job.part, end = smaller(i + job.part, job.size);
    for (; i + 2 * LANES <= end; i += 2 * LANES)
        store_low_bytes(job.codes + i, to_uint8(load(job.x + i), job.scale, job.zero_point),
                        to_uint8(load(job.x + i + LANES), job.scale, job.zero_point));
    for (; i < end; i++)
        job.codes[i] = (char)to_uint8(splat(job.x[i]), job.scale, job.zero_point)[0];
}

static Status dynamic_quantize(const Tensor *operands, int threads) {
    DynamicQuantization job = {(const float *)operands[0].data, operands[1].data,
                               operands[0].shape[0]};
    REQUIRE(operands[1].shape[0] == job.size);
    __typeof__(*job.ranges) ranges[MAX_PARTS];
    job.ranges = ranges;
    job.part = round_up(divide_up(job.size, MAX_PARTS), ELEMENTS_PER_TASK);
    int64_t parts = divide_up(job.size, job.part);
    double work = (double)job.size / 2;
    if (run_tasks(range_task, &job, parts, work, 0, threads)) return UNSUITED;
    float below = 0, above = 0;
    for (int part = 0; part < parts; part++)
        below = fmaxf(below, ranges[part].below), above = fmaxf(above, ranges[part].above);
    job.scale = above + below == 0 ? 1 : (above + below) / 255;
    job.zero_point = (float)to_uint8(splat(below), job.scale, 0)[0];
    *(float *)operands[2].data = job.scale;
    *(uint8_t *)operands[3].data = (uint8_t)job.zero_point;
    return run_tasks(dynamic_quantize_task, &job, parts, work, 0, threads);
}

static const Kernel dynamic_quantize_kernel = {
    "dynamic_quantize",
    dynamic_quantize,
    {{4, 1, CONTIGUOUS}, {1, 1, CONTIGUOUS | WRITTEN}, {4, 0, WRITTEN}, {1, 0, WRITTEN}}};
