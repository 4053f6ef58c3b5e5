/* Softmax, attention without the whole matrix of scores, and rotary position embedding. */

/* Writes exp(x - peak), which may be in place, and returns their sum. */
INLINE float shifted_powers(float *to, const float *x, int64_t length, float peak,
                            bool keeps_tiny) {
    double total = 0;
    for (int64_t start = 0; start < length; start += SUMMED_IN_FLOATS * LANES) {
        Floats sums = {0};
        int64_t i = start, end = smaller(start + SUMMED_IN_FLOATS * LANES, length);
        for (; i + LANES <= end; i += LANES) {
            Floats shifted = load(x + i) - peak;
            Floats powers = keeps_tiny ? exponential(shifted) : flushed_exponential(shifted);
            store(to + i, powers);
            sums += powers;
        }
        if (i < end) {
            Floats powers = exponential(load_some(x + i, end - i, -INFINITY) - peak);
            store_some(to + i, end - i, powers);
            sums += powers;
        }
        total += sum_of_lanes(sums);
    }
    return (float)total;
}

/* Softmax: (x [rows, length], output). */

static void softmax_task(const void *job, int64_t task, Worker *worker) {
    const Tensor *operands = job;
    int64_t length = operands[0].shape[1], rows = rows_per_task(length);
    for (int64_t row = task * rows; row < smaller((task + 1) * rows, operands[0].shape[0]); row++) {
        float *to = (float *)operands[1].data + row * length;
        const float *x = (const float *)operands[0].data + row * length;
        Floats peaks = splat(-INFINITY);
        for (int64_t i = 0; i < length; i += LANES)
            peaks = at_least(load_some(x + i, length - i, -INFINITY), peaks);
        float total = shifted_powers(to, x, length, largest_lane(peaks), true);
        for (int64_t i = 0; i < length; i += LANES)
            store_some(to + i, length - i, load_some(to + i, length - i, 0) / total);
    }
}

static Status softmax(const Tensor *operands, int threads) {
    int64_t size = element_count(&operands[0]);
    REQUIRE(element_count(&operands[1]) == size);
    int64_t tasks = divide_up(operands[0].shape[0], rows_per_task(operands[0].shape[1]));
    return run_tasks(softmax_task, operands, tasks, 2 * (double)size, 0, threads);
}

static const Kernel softmax_kernel = {
    "softmax", softmax, {{4, 2, CONTIGUOUS}, {4, ANY, CONTIGUOUS | WRITTEN}}};

/* Attention: (q, k, v, bias or absent, scale, output), each [batch, heads, length, size]. Then,
 * for primitives/transformers/cached_attention.py: (ends, starts if causal, window, softcap,
 * sinks). */

enum { QUERIES_PER_TASK = 8 * ROWS };

typedef struct {
    const Tensor *q, *k, *v, *output;
    const Tensor *ends, *starts;
    Tensor bias, sinks;
    float scale, softcap;
    int64_t window;
    int64_t keys, padded_keys, group, queries, tasks_per_head; /* `queries` share one key head */
    int64_t values_at, scores_at, queries_at;                  /* in the scratch, after the keys */
} Attention;

INLINE char *row_of(const Tensor *t, int64_t batch, int64_t head, int64_t position) {
    return t->data + batch * t->strides[0] + head * t->strides[1] + position * t->strides[2];
}

static void load_head(const Attention *job, char *scratch, int64_t batch, int64_t head) {
    const Tensor *k = job->k, *v = job->v;
    for (int64_t key = 0; key < job->keys; key += PANEL)
        gather_panel(scratch + key * k->shape[3] * 4, row_of(k, batch, head, key),
                     smaller(PANEL, job->keys - key), k->shape[3], k->strides[2], k->strides[3]);
    for (int64_t column = 0; column < v->shape[3]; column += PANEL)
        gather_panel(scratch + job->values_at + column * job->keys * 4,
                     row_of(v, batch, head, 0) + column * v->strides[3],
                     smaller(PANEL, v->shape[3] - column), job->keys, v->strides[3], v->strides[2]);
}

typedef struct {
    int64_t first, end;
} Keys;

INLINE int64_t length_at(const Tensor *lengths, int64_t batch, int64_t most) {
    return larger(0,
                  smaller(*(const int64_t *)(lengths->data + batch * lengths->strides[0]), most));
}

static Keys visible_keys(const Attention *job, int64_t batch, int64_t position) {
    int64_t end = job->ends->data ? larger(1, length_at(job->ends, batch, job->keys)) : job->keys;
    if (job->starts->data) end = smaller(end, length_at(job->starts, batch, end) + position + 1);
    return (Keys){job->window > 0 ? larger(0, end - job->window) : 0, end};
}

/* Scales and biases a row's `own` scores, and returns the largest. The others that the tile has
 * computed become -infinity, up to a whole vector. */
static float finish_scores(const Attention *job, float *scores, const char *bias, Keys own,
                           Keys tile) {
    int64_t stride = job->bias.strides[3], i;
    float *copy = scores + ROWS * job->padded_keys, scale = job->scale;
    if (bias && stride != 4) read_floats(copy, bias, stride, own.end);
    const float *offsets = stride == 4 ? (const float *)bias : copy;
    if (job->softcap) {
        for (i = tile.first; i < own.end; i += LANES)
            store(scores + i, hyperbolic_tangent(load(scores + i) * (scale / job->softcap)));
        scale = job->softcap;
    }
    for (i = tile.first; i < own.first; i++) scores[i] = -INFINITY;
    Floats peaks = splat(-INFINITY);
    for (; i + LANES <= own.end; i += LANES) {
        Floats finished =
            bias ? load(scores + i) * scale + load(offsets + i) : load(scores + i) * scale;
        store(scores + i, finished);
        peaks = at_least(finished, peaks);
    }
    float peak = largest_lane(peaks);
    for (; i < own.end; i++) {
        scores[i] = scores[i] * scale + (bias ? offsets[i] : 0);
        peak = scores[i] > peak ? scores[i] : peak;
    }
    for (; i < round_up(tile.end, LANES); i++) scores[i] = -INFINITY;
    return peak;
}

static void attention_task(const void *data, int64_t task, Worker *worker) {
    const Attention *job = data;
    int64_t shared = task / job->tasks_per_head, size = job->q->shape[3], length = job->q->shape[2];
    int64_t batch = shared / job->k->shape[1], key_head = shared % job->k->shape[1];
    if (worker->loaded != shared) load_head(job, worker->scratch, batch, key_head);
    worker->loaded = shared;
    float *scores = (float *)(worker->scratch + job->scores_at);
    float *queries = (float *)(worker->scratch + job->queries_at);
    int64_t start = task % job->tasks_per_head * QUERIES_PER_TASK;
    for (int64_t first = start; first < smaller(start + QUERIES_PER_TASK, job->queries);
         first += ROWS) {
        int rows = (int)smaller(ROWS, job->queries - first);
        int32_t query_rows[ROWS], score_rows[ROWS], no_offset = 0;
        int64_t heads[ROWS], positions[ROWS];
        float peaks[ROWS], inverses[ROWS];
        Keys own[ROWS], tile = {job->keys, 0};
        Sums sums;
        for (int row = 0; row < rows; row++) {
            heads[row] = key_head * job->group + (first + row) / length,
            positions[row] = (first + row) % length;
            query_rows[row] = (int32_t)(4 * row * size),
            score_rows[row] = (int32_t)(4 * row * job->padded_keys);
            read_floats(queries + row * size, row_of(job->q, batch, heads[row], positions[row]),
                        job->q->strides[3], size);
            own[row] = visible_keys(job, batch, positions[row]);
            tile.first = smaller(tile.first, own[row].first / PANEL * PANEL);
            tile.end = larger(tile.end, own[row].end);
        }
        for (int64_t key = tile.first; key < tile.end; key += PANEL) {
            float_tile(rows, (char *)queries, query_rows,
                       &(Patch){&no_offset, 1, size, worker->scratch + key * size * 4}, sums);
            for (int row = 0; row < rows; row++) EACH_VECTOR
                    store_words(scores + row * job->padded_keys + key + v * LANES, sums[row][v]);
        }
        for (int row = 0; row < rows; row++) {
            const char *bias =
                job->bias.data ? row_of(&job->bias, batch, heads[row], positions[row]) : NULL;
            peaks[row] = finish_scores(job, scores + row * job->padded_keys, bias, own[row], tile);
        }
        int64_t seen = tile.end - tile.first;
        for (int row = 0; row < rows; row++) {
            float *weights = scores + row * job->padded_keys + tile.first, sink = -INFINITY;
            if (job->sinks.data)
                sink = *(const float *)(job->sinks.data + heads[row] * job->sinks.strides[0]);
            float peak = peaks[row] > sink ? peaks[row] : sink;
            float total = shifted_powers(weights, weights, round_up(seen, LANES), peak, false);
            inverses[row] = 1 / (sink == -INFINITY ? total : total + expf(sink - peak));
        }
        for (int64_t column = 0, width = job->v->shape[3]; column < width; column += PANEL) {
            const char *values = worker->scratch + job->values_at + column * job->keys * 4;
            float_tile(rows, (char *)(scores + tile.first), score_rows,
                       &(Patch){&no_offset, 1, seen, values + tile.first * PANEL_BYTES}, sums);
            for (int row = 0; row < rows; row++) {
                Ints undefined = {0};
                EACH_VECTOR undefined |= (Floats)sums[row][v] != (Floats)sums[row][v];
                if (any(undefined)) { /* perhaps from 0 times a value that the row cannot see */
                    Sums alone;
                    Patch patch = {&no_offset, 1, own[row].end - own[row].first,
                                   values + own[row].first * PANEL_BYTES};
                    float_tile(1, (char *)(scores + own[row].first), &score_rows[row], &patch,
                               alone);
                    EACH_VECTOR sums[row][v] = alone[0][v];
                }
                float *to = (float *)row_of(job->output, batch, heads[row], positions[row]);
                for (int64_t v = 0, at = column; v < VECTORS && at < width; v++, at += LANES)
                    store_some(to + at, width - at, (Floats)sums[row][v] * inverses[row]);
            }
        }
    }
}

static Status plan_attention(Attention *planned, const Tensor *operands) {
    const Tensor *q = &operands[0], *k = &operands[1], *v = &operands[2], *output = &operands[5];
    Attention job = {q, k, v, output, &operands[6], &operands[7], .keys = k->shape[2]};
    job.scale = *(const float *)operands[4].data;
    job.window = operands[8].data ? *(const int64_t *)operands[8].data : 0;
    job.softcap = operands[9].data ? *(const float *)operands[9].data : 0;
    job.sinks = operands[10];
    REQUIRE(!job.sinks.data ||
            broadcast_like(&job.sinks, &(Tensor){.rank = 1, .shape = {q->shape[1]}}));
    REQUIRE(!job.ends->data || job.ends->shape[0] == q->shape[0]);
    REQUIRE(!job.starts->data || job.starts->shape[0] == q->shape[0]);
    REQUIRE(k->shape[0] == q->shape[0] && q->shape[1] % k->shape[1] == 0 &&
            k->shape[3] == q->shape[3]);
    for (int axis = 0; axis < 3; axis++)
        REQUIRE(v->shape[axis] == k->shape[axis] && output->shape[axis] == q->shape[axis]);
    REQUIRE(output->shape[3] == v->shape[3] && (output->strides[3] == 4 || v->shape[3] == 1));
    if (operands[3].data) {
        Tensor scores = *q;
        scores.shape[3] = job.keys;
        job.bias = operands[3];
        REQUIRE(broadcast_like(&job.bias, &scores));
    }
    job.padded_keys = round_up(job.keys, PANEL);
    job.group = q->shape[1] / k->shape[1];
    job.queries = job.group * q->shape[2];
    *planned = job;
    return NULL;
}

static Status attention(const Tensor *operands, int threads) {
    Attention job;
    Status status = plan_attention(&job, operands);
    if (status) return status;
    const Tensor *q = job.q, *k = job.k, *v = job.v;
    job.tasks_per_head = divide_up(job.queries, QUERIES_PER_TASK);
    job.values_at = 4 * job.padded_keys * q->shape[3];
    job.scores_at = job.values_at + 4 * job.keys * round_up(v->shape[3], PANEL);
    job.queries_at = job.scores_at + 4 * 2 * ROWS * job.padded_keys;
    int64_t heads = k->shape[0] * k->shape[1];
    double work = (double)heads * (double)(job.queries + 8) * (double)job.keys *
                  (double)(q->shape[3] + v->shape[3]) / 16;
    return run_tasks(attention_task, &job, heads * job.tasks_per_head, work,
                     (double)(job.queries_at + 4 * (ROWS * q->shape[3] + LANES)), threads);
}

#define ATTENTION_OPERANDS(cache_itemsize)                                                         \
    {4, 4, 0}, {cache_itemsize, 4, 0}, {cache_itemsize, 4, 0}, {4, ANY, OPTIONAL}, {4, 0, 0},      \
        {4, 4, WRITTEN}, {8, 1, OPTIONAL}, {8, 1, OPTIONAL}, {8, 0, OPTIONAL}, {4, 0, OPTIONAL}, { \
        4, ANY, OPTIONAL                                                                           \
    }
static const Kernel attention_kernel = {"attention", attention, {ATTENTION_OPERANDS(4)}};

/* Rotary: (x [batch, heads, length, size], cos, sin, interleaved, output). */

typedef struct {
    const Tensor *x, *output;
    Tensor cos, sin;
    bool interleaved;
} Rotation;

static void rotary_task(const void *data, int64_t task, Worker *worker) {
    const Rotation *job = data;
    int64_t batch = task / job->x->shape[1], head = task % job->x->shape[1],
            pairs = job->cos.shape[3];
    for (int64_t position = 0; position < job->x->shape[2]; position++) {
        const float *x = (const float *)row_of(job->x, batch, head, position);
        const float *cos = (const float *)row_of(&job->cos, batch, head, position);
        const float *sin = (const float *)row_of(&job->sin, batch, head, position);
        float *restrict to = (float *)row_of(job->output, batch, head, position);
        if (job->interleaved)
            for (int64_t i = 0; i < pairs; i++) {
                to[2 * i] = x[2 * i] * cos[i] - x[2 * i + 1] * sin[i];
                to[2 * i + 1] = x[2 * i + 1] * cos[i] + x[2 * i] * sin[i];
            }
        else
            for (int64_t i = 0; i < pairs; i++) {
                to[i] = x[i] * cos[i] - x[pairs + i] * sin[i];
                to[pairs + i] = x[pairs + i] * cos[i] + x[i] * sin[i];
            }
        for (int64_t i = 2 * pairs; i < job->x->shape[3]; i++) to[i] = x[i];
    }
}

static Status rotary(const Tensor *operands, int threads) {
    Rotation job = {&operands[0], &operands[4], operands[1], operands[2], *operands[3].data};
    Tensor table = *job.x;
    REQUIRE(job.cos.rank > 0 && memcmp(job.x->shape, job.output->shape, 4 * sizeof(int64_t)) == 0);
    table.shape[3] = job.cos.shape[job.cos.rank - 1];
    REQUIRE(2 * table.shape[3] <= job.x->shape[3]);
    REQUIRE(broadcast_like(&job.cos, &table) && broadcast_like(&job.sin, &table));
    if (job.x->strides[3] != 4 || job.cos.strides[3] != 4 || job.sin.strides[3] != 4)
        return UNSUITED;
    return run_tasks(rotary_task, &job, table.shape[0] * table.shape[1],
                     (double)element_count(job.x) / 2, 0, threads);
}

static const Kernel rotary_kernel = {
    "rotary",
    rotary,
    {{4, 4, 0}, {4, ANY, 0}, {4, ANY, 0}, {1, 0, 0}, {4, 4, CONTIGUOUS | WRITTEN}}};
