/* A decoder's step: appending to its caches, and attention for a few queries. */

/* Append: (q, starts, ends, total, then the past, the new rows and the present of the keys, and the
 * same of the values), for primitives/transformers/cached_attention.py. It declines lengths that do
 * not fit. A present that is its own past gets only the new rows. */

enum { APPENDED_PER_TASK = 256 };

typedef struct {
    const Tensor *kept, *caches;
    int64_t tasks_per_head;
} Appending;

INLINE int64_t length_of(const Tensor *lengths, int64_t batch) {
    return *(const int64_t *)(lengths->data + batch * lengths->strides[0]);
}

static void copy_positions(const Tensor *to, const Tensor *from, int64_t batch, int64_t head,
                           int64_t first, int64_t end, int64_t shift) {
    int64_t size = to->shape[3],
            joined = from->strides[2] == size * from->strides[3] ? end - first : 1;
    for (int64_t at = first; at < end; at += joined)
        copy_run(row_of(to, batch, head, at), to->itemsize, row_of(from, batch, head, at - shift),
                 from->strides[3], joined * size, to->itemsize);
}

static void append_task(const void *data, int64_t task, Worker *worker) {
    const Appending *job = data;
    int64_t heads = job->caches[2].shape[1], rows = job->caches[2].shape[2];
    int64_t batch = task / job->tasks_per_head / heads, head = task / job->tasks_per_head % heads;
    int64_t first = task % job->tasks_per_head * APPENDED_PER_TASK;
    int64_t end = smaller(first + APPENDED_PER_TASK, rows), kept = length_of(job->kept, batch);
    for (const Tensor *past = job->caches; past < job->caches + 6; past += 3) {
        const Tensor *new = past + 1, *present = past + 2;
        int64_t used = kept + new->shape[2], unused = larger(first, used);
        copy_positions(present, new, batch, head, larger(first, kept), smaller(end, used), kept);
        if (past->data == present->data) continue;
        if (past->data) copy_positions(present, past, batch, head, first, smaller(end, kept), 0);
        if (unused < end)
            memset(row_of(present, batch, head, unused), 0,
                   (size_t)((end - unused) * present->shape[3] * present->itemsize));
    }
}

static Status append(const Tensor *operands, int threads) {
    const Tensor *starts = &operands[1], *ends = &operands[2], *caches = &operands[4];
    int64_t length = operands[0].shape[2], total = *(const int64_t *)operands[3].data;
    int64_t batches = caches[2].shape[0], heads = caches[2].shape[1], rows = caches[2].shape[2];
    int64_t stored = caches->data ? caches->shape[2] : 0;
    REQUIRE(starts->shape[0] == batches && ends->shape[0] == batches &&
            !caches[0].data == !caches[3].data);
    for (int i = 0; i < 6; i++) {
        const Tensor *t = &caches[i], *present = &caches[i / 3 * 3 + 2];
        REQUIRE(!t->data || (t->shape[0] == batches && t->shape[1] == heads &&
                             t->shape[2] == (i % 3 == 0   ? stored
                                             : i % 3 == 1 ? length
                                                          : rows) &&
                             t->shape[3] == present->shape[3] && t->itemsize == present->itemsize));
    }
    for (int64_t batch = 0; batch < batches; batch++) {
        int64_t start = length_of(starts, batch), end = length_of(ends, batch);
        if (start < 0 || start > stored || end < 1 || end > total || start + length > total)
            return UNSUITED;
    }
    REQUIRE(total <= rows);
    Appending job = {starts, caches, divide_up(rows, APPENDED_PER_TASK)};
    int64_t moved = caches->data == caches[2].data ? length : rows;
    return run_tasks(append_task, &job, batches * heads * job.tasks_per_head,
                     (double)(batches * heads * moved * caches[2].shape[3]), 0, threads);
}

#define CACHE_OPERANDS \
    {ANY, 4, OPTIONAL}, {ANY, 4, 0}, { ANY, 4, CONTIGUOUS | WRITTEN }
static const Kernel append_kernel = {
    "append",
    append,
    {{ANY, 4, 0}, {8, 1, 0}, {8, 1, 0}, {8, 0, 0}, CACHE_OPERANDS, CACHE_OPERANDS}};

/* Few queries: the operands of `attention`, and last the `Storage` of the keys and values. These
 * are read where they lie, since few queries would not repay laying them out in panels. Each task
 * takes a run of keys for all the queries that share them, and the runs are merged at the end. */

enum { KEYS_PER_TASK = 128, SUMMED_VECTORS = LANES > 8 ? 4 : 8 };

typedef struct {
    float peak, total, sums[];
} Share;

typedef struct {
    Attention of;
    Storage storage;
    int64_t runs, share_bytes;
    char *shares; /* [batch, heads, length, runs] */
} FewQueries;

/* The first `count` of a vector of keys or values, and zeros after them. */
INLINE Floats load_cached(const char *from, int64_t count, Storage storage) {
    if (count >= LANES) return load_floats(from, storage);
    char words[sizeof(Words)];
    store(words, load_part(from, storage == AS_FLOAT32 ? count : count / 2, 0));
    return load_floats(words, storage);
}

INLINE void score_keys(const Tensor *k, const char *keys, int64_t count, const float *query,
                       float *scores, Storage storage) {
    int64_t size = k->shape[3], itemsize = storage == AS_FLOAT32 ? 4 : 2;
    for (int64_t first = 0; first < count; first += LANES) {
        const char *rows[LANES];
        Floats sums[LANES] = {{0}};
        UNROLLED for (int key = 0; key < LANES; key++)
            rows[key] = keys + smaller(first + key, count - 1) * k->strides[2];
        int64_t i = 0;
        for (; i + LANES <= size; i += LANES) {
            Floats part = load(query + i);
            UNROLLED for (int key = 0; key < LANES; key++)
                sums[key] =
                    multiply_add(load_floats(rows[key] + i * itemsize, storage), part, sums[key]);
        }
        if (i < size) {
            Floats part = load_part(query + i, size - i, 0);
            UNROLLED for (int key = 0; key < LANES; key++)
                sums[key] = multiply_add(load_cached(rows[key] + i * itemsize, size - i, storage),
                                         part, sums[key]);
        }
        store(scores + first, sums_of_vectors(sums));
    }
}

INLINE void weigh_values(const char *values, int64_t stride, int64_t count, const float *weights,
                         float *to, int vectors, int64_t width, Storage storage) {
    Floats sums[SUMMED_VECTORS] = {{0}};
    for (int64_t key = 0; key < count; key++, values += stride) {
        Floats weight = splat(weights[key]);
        UNROLLED for (int v = 0; v < vectors; v++)
            sums[v] = multiply_add(load_cached(values + v * LANES * (storage == AS_FLOAT32 ? 4 : 2),
                                               width - v * LANES, storage),
                                   weight, sums[v]);
    }
    UNROLLED for (int v = 0; v < vectors; v++)
        store_some(to + v * LANES, width - v * LANES, sums[v]);
}

INLINE void attend_to_run(const Attention *job, int64_t batch, int64_t head, int64_t position,
                          Keys keys, float *scratch, Share *share, Storage storage) {
    int64_t count = keys.end - keys.first, key_head = head / job->group, width = job->v->shape[3];
    float *scores = scratch, *offsets = scores + KEYS_PER_TASK + LANES;
    float *query = offsets + KEYS_PER_TASK + LANES;
    read_floats(query, row_of(job->q, batch, head, position), job->q->strides[3], job->q->shape[3]);
    score_keys(job->k, row_of(job->k, batch, key_head, keys.first), count, query, scores, storage);
    if (job->bias.data)
        read_floats(offsets,
                    row_of(&job->bias, batch, head, position) + keys.first * job->bias.strides[3],
                    job->bias.strides[3], count);
    Floats peaks = splat(-INFINITY);
    for (int64_t i = 0; i < count; i += LANES) {
        Floats x = load(scores + i);
        x = job->softcap ? hyperbolic_tangent(x * (job->scale / job->softcap)) * job->softcap
                         : x * job->scale;
        store(scores + i, job->bias.data ? x + load_some(offsets + i, count - i, 0) : x);
        peaks = at_least(load_some(scores + i, count - i, -INFINITY), peaks);
    }
    share->peak = largest_lane(peaks);
    share->total =
        shifted_powers(scores, scores, count, share->peak == -INFINITY ? 0 : share->peak, false);
    const char *values = row_of(job->v, batch, key_head, keys.first);
    int64_t at = 0, itemsize = job->v->itemsize, stride = job->v->strides[2];
    for (; at + SUMMED_VECTORS * LANES <= width; at += SUMMED_VECTORS * LANES)
        weigh_values(values + at * itemsize, stride, count, scores, share->sums + at,
                     SUMMED_VECTORS, SUMMED_VECTORS * LANES, storage);
    for (; at < width; at += LANES)
        weigh_values(values + at * itemsize, stride, count, scores, share->sums + at, 1, width - at,
                     storage);
}

static void few_queries_task(const void *data, int64_t task, Worker *worker) {
    const FewQueries *job = data;
    const Attention *of = &job->of;
    int64_t run = task % job->runs, shared = task / job->runs, length = of->q->shape[2];
    int64_t batch = shared / of->k->shape[1], first_head = shared % of->k->shape[1] * of->group;
    for (int64_t query = 0; query < of->queries; query++) {
        int64_t head = first_head + query / length, position = query % length;
        Share *share = (Share *)(job->shares + ((shared * of->queries + query) * job->runs + run) *
                                                   job->share_bytes);
        Keys keys = visible_keys(of, batch, position);
        keys = (Keys){larger(keys.first, run * KEYS_PER_TASK),
                      smaller(keys.end, (run + 1) * KEYS_PER_TASK)};
        float *scratch = (float *)worker->scratch;
        if (keys.first >= keys.end) share->total = -1;
        else if (job->storage == AS_FLOAT32)
            attend_to_run(of, batch, head, position, keys, scratch, share, AS_FLOAT32);
        else if (job->storage == AS_FLOAT16)
            attend_to_run(of, batch, head, position, keys, scratch, share, AS_FLOAT16);
        else attend_to_run(of, batch, head, position, keys, scratch, share, AS_BFLOAT16);
    }
}

/* A share with a negative total saw no key. */
static void merge_shares(const FewQueries *job, const char *first, float sink, float *to) {
    const char *end = first + job->runs * job->share_bytes;
    int64_t width = job->of.v->shape[3];
    float peak = sink;
    for (const char *at = first; at < end; at += job->share_bytes)
        if (!(((const Share *)at)->total < 0)) peak = fmaxf(peak, ((const Share *)at)->peak);
    float total = expf(sink - peak);
    memset(to, 0, 4 * (size_t)width);
    for (const char *at = first; at < end; at += job->share_bytes) {
        const Share *share = (const Share *)at;
        if (share->total < 0) continue;
        float weight = expf(share->peak - peak);
        total += weight * share->total;
        for (int64_t i = 0; i < width; i++) to[i] += share->sums[i] * weight;
    }
    for (int64_t i = 0; i < width; i++) to[i] /= total;
}

static Status few_queries(const Tensor *operands, int threads) {
    FewQueries job = {.storage = (Storage) * (const int64_t *)operands[11].data};
    Status status = plan_attention(&job.of, operands);
    if (status) return status;
    const Tensor *q = job.of.q, *k = job.of.k, *v = job.of.v;
    REQUIRE(job.storage == AS_FLOAT32 || job.storage == AS_FLOAT16 || job.storage == AS_BFLOAT16);
    REQUIRE(k->itemsize == (job.storage == AS_FLOAT32 ? 4 : 2) && v->itemsize == k->itemsize);
    if (k->shape[3] % 2 || v->shape[3] % 2 || k->strides[3] != k->itemsize ||
        v->strides[3] != v->itemsize)
        return UNSUITED;
    job.runs = divide_up(job.of.keys, KEYS_PER_TASK);
    job.share_bytes = (int64_t)sizeof(Share) + 4 * v->shape[3];
    int64_t heads = q->shape[1], length = q->shape[2], rows = q->shape[0] * heads * length;
    double bytes = (double)rows * (double)job.runs * (double)job.share_bytes;
    if (bytes > 0x1p30 || !(job.shares = malloc((size_t)bytes))) return UNSUITED;
    double work = (double)rows * (double)job.of.keys * (double)(k->shape[3] + v->shape[3]) / 8;
    status = run_tasks(few_queries_task, &job, k->shape[0] * k->shape[1] * job.runs, work,
                       4.0 * (double)(2 * KEYS_PER_TASK + 3 * LANES + q->shape[3]), threads);
    for (int64_t row = 0; !status && row < rows; row++) {
        int64_t head = row / length % heads;
        const Tensor *sinks = &job.of.sinks;
        merge_shares(&job, job.shares + row * job.runs * job.share_bytes,
                     sinks->data ? *(const float *)(sinks->data + head * sinks->strides[0])
                                 : -INFINITY,
                     (float *)row_of(job.of.output, row / length / heads, head, row % length));
    }
    free(job.shares);
    return status;
}

static const Kernel few_queries_kernel = {
    "few_queries", few_queries, {ATTENTION_OPERANDS(ANY), {8, 0, 0}}};
