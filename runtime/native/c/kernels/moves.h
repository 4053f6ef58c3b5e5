/* Copies, gathers, resampling and arithmetic on sizes. */

enum { BYTES_PER_TASK = 32768 };

/* Two tensors of one shape, with the axes in the order of the target's memory and merged. */
typedef struct {
    int64_t rank, itemsize, rows, rows_per_task;
    struct {
        int64_t size, from, to;
    } axes[MAX_RANK + 1]; /* the innermost first */
    const char *from;
    char *to;
} Copy;

static Copy plan_copy(const Tensor *from, const Tensor *to, int first_axis) {
    Copy job = {.itemsize = to->itemsize, .rows = 1, .from = from->data, .to = to->data};
    for (int axis = first_axis; axis < to->rank; axis++) {
        if (to->shape[axis] == 1) continue;
        int64_t at = job.rank++;
        for (; at && job.axes[at - 1].to > to->strides[axis]; at--) job.axes[at] = job.axes[at - 1];
        job.axes[at] =
            (__typeof__(*job.axes)){to->shape[axis], from->strides[axis], to->strides[axis]};
    }
    if (!job.rank) job.axes[job.rank++].size = 1;
    while (job.rank > 1 && job.axes[1].from == job.axes[0].from * job.axes[0].size &&
           job.axes[1].to == job.axes[0].to * job.axes[0].size &&
           job.axes[0].size * job.itemsize < BYTES_PER_TASK) {
        job.axes[0].size *= job.axes[1].size;
        memmove(&job.axes[1], &job.axes[2], (size_t)(--job.rank - 1) * sizeof *job.axes);
    }
    for (int axis = 1; axis < job.rank; axis++) job.rows *= job.axes[axis].size;
    job.rows_per_task = divide_up(BYTES_PER_TASK, job.axes[0].size * job.itemsize);
    return job;
}

static void copy_rows(const Copy *job, const char *from, char *to, int64_t first, int64_t end) {
    int64_t index[MAX_RANK + 1] = {0};
    for (int64_t axis = 1, rest = first; rest; rest /= job->axes[axis++].size) {
        index[axis] = rest % job->axes[axis].size;
        from += index[axis] * job->axes[axis].from, to += index[axis] * job->axes[axis].to;
    }
    for (int64_t row = first; row < end; row++) {
        copy_run(to, job->axes[0].to, from, job->axes[0].from, job->axes[0].size, job->itemsize);
        for (int axis = 1; axis < job->rank; axis++) {
            int64_t step = ++index[axis] < job->axes[axis].size ? 1 : 1 - index[axis];
            from += step * job->axes[axis].from, to += step * job->axes[axis].to;
            if (index[axis] < job->axes[axis].size) break;
            index[axis] = 0;
        }
    }
}

static void copy_task(const void *data, int64_t task, Worker *worker) {
    const Copy *job = data;
    int64_t first = task * job->rows_per_task;
    copy_rows(job, job->from, job->to, first, smaller(first + job->rows_per_task, job->rows));
}

/* (source, target). The source broadcasts. */
static Status copy(const Tensor *operands, int threads) {
    Tensor from = operands[0];
    REQUIRE(from.itemsize == operands[1].itemsize && broadcast_like(&from, &operands[1]));
    Copy job = plan_copy(&from, &operands[1], 0);
    return run_tasks(copy_task, &job, divide_up(job.rows, job.rows_per_task),
                     (double)(element_count(&from) * from.itemsize) / 8, 0, threads);
}

static const Kernel copy_kernel = {"copy", copy, {{ANY, ANY, 0}, {ANY, ANY, WRITTEN}}};

INLINE int64_t integer_at(const char *from, int64_t itemsize) {
    return itemsize == 8   ? *(const int64_t *)from
           : itemsize == 4 ? *(const int32_t *)from
                           : !!*from;
}

/* (x, indices [count, depth] into its first axes, output [count, ...]). An index out of range is
 * left to numpy. */
static Status gather(const Tensor *operands, int threads) {
    const Tensor *x = &operands[0], *indices = &operands[1], *output = &operands[2];
    int64_t depth = indices->shape[1];
    REQUIRE(x->rank >= depth && output->rank == x->rank - depth + 1 &&
            output->itemsize == x->itemsize);
    REQUIRE(output->shape[0] == indices->shape[0] &&
            (indices->itemsize == 4 || indices->itemsize == 8));
    Tensor slice = *output;
    for (int axis = 1; axis < output->rank; axis++) {
        REQUIRE(output->shape[axis] == x->shape[depth + axis - 1]);
        slice.strides[axis] = x->strides[depth + axis - 1];
    }
    Copy job = plan_copy(&slice, output, 1);
    for (int64_t i = 0; i < indices->shape[0]; i++) {
        const char *from = x->data;
        for (int axis = 0; axis < depth; axis++) {
            int64_t at = integer_at(indices->data + (i * depth + axis) * indices->itemsize,
                                    indices->itemsize);
            if (at < -x->shape[axis] || at >= x->shape[axis]) return UNSUITED;
            from += (at < 0 ? at + x->shape[axis] : at) * x->strides[axis];
        }
        copy_rows(&job, from, output->data + i * output->strides[0], 0, job.rows);
    }
    return NULL;
}

static const Kernel gather_kernel = {
    "gather", gather, {{ANY, ANY, 0}, {ANY, 2, CONTIGUOUS}, {ANY, ANY, WRITTEN}}};

/* Resample: (x [outer, length, inner], indices [taps, count], weights [taps, count], output
 * [outer, count, inner]). Without weights there is one tap, and the elements may be of any type. */

static int64_t resampled_per_task(const Tensor *output) {
    return divide_up(BYTES_PER_TASK / 4, output->shape[2] * output->itemsize);
}

INLINE Floats weigh_taps(const Tensor *operands, const char *from, int64_t place, int64_t width) {
    const int32_t *indices = (const int32_t *)operands[1].data + place;
    const float *weights = (const float *)operands[2].data + place;
    int64_t count = operands[1].shape[1], step = 4 * operands[0].shape[2];
    Floats total = load_some(from + *indices * step, width, 0) * *weights;
    for (int64_t at = count; at < operands[1].shape[0] * count; at += count)
        total += load_some(from + indices[at] * step, width, 0) * weights[at];
    return total;
}

static void resample_task(const void *job, int64_t task, Worker *worker) {
    const Tensor *x = job, *output = x + 3;
    const int32_t *indices = (const int32_t *)x[1].data;
    int64_t count = output->shape[1], inner = x->shape[2], bytes = inner * x->itemsize;
    int64_t first = task * resampled_per_task(output), place = first % count;
    int64_t end = smaller(first + resampled_per_task(output), x->shape[0] * count);
    const char *from = x->data + first / count * x->shape[1] * bytes;
    for (char *to = output->data + first * bytes; to < output->data + end * bytes; to += bytes) {
        if (!x[2].data) copy_bytes(to, from + indices[place] * bytes, bytes);
        else if (inner == 1) *(float *)to = weigh_taps(x, from, place, 1)[0];
        else
            for (int64_t i = 0; i < inner; i += LANES)
                store_some((float *)to + i, inner - i,
                           weigh_taps(x, from + 4 * i, place, inner - i));
        if (++place == count) place = 0, from += x->shape[1] * bytes;
    }
}

static Status resample(const Tensor *operands, int threads) {
    const Tensor *x = operands, *indices = x + 1, *weights = x + 2, *output = x + 3;
    REQUIRE(output->shape[0] == x->shape[0] && output->shape[1] == indices->shape[1] &&
            output->shape[2] == x->shape[2] && output->itemsize == x->itemsize);
    int64_t count = element_count(indices);
    REQUIRE(!weights->data || (x->itemsize == 4 && element_count(weights) == count));
    for (int64_t i = 0; i < count; i++)
        REQUIRE(((const uint32_t *)indices->data)[i] < smaller(x->shape[1], INT32_MAX));
    int64_t tasks = divide_up(output->shape[0] * output->shape[1], resampled_per_task(output));
    double work = (double)element_count(output) * (double)(x->itemsize * indices->shape[0]) / 8;
    return run_tasks(resample_task, operands, tasks, work, 0, threads);
}

static const Kernel resample_kernel = {"resample",
                                       resample,
                                       {{ANY, 3, CONTIGUOUS},
                                        {4, 2, CONTIGUOUS},
                                        {4, 2, OPTIONAL | CONTIGUOUS},
                                        {ANY, 3, CONTIGUOUS | WRITTEN}}};

static bool combine(char sign, int64_t a, int64_t b, int64_t c, int64_t *result) {
    switch (sign) {
    case '+': *result = (int64_t)((uint64_t)a + (uint64_t)b); break;
    case '-': *result = (int64_t)((uint64_t)a - (uint64_t)b); break;
    case '*': *result = (int64_t)((uint64_t)a * (uint64_t)b); break;
    case '/': *result = b > 0 ? a / b : 0; return b > 0;
    case 'v': *result = smaller(a, b); break;
    case '^': *result = larger(a, b); break;
    case '<': *result = a < b; break;
    case '[': *result = a <= b; break;
    case '=': *result = a == b; break;
    case '&': *result = a & b; break;
    case '|': *result = a | b; break;
    case '?': *result = a ? b : c; break;
    case '!': *result = a; return a;
    default: *result = a;
    }
    return true;
}

/* (sign, output, up to three operands that broadcast), of int64, int32 or bool by their sizes. The
 * sign '!' declines unless all is true, and '/' unless the divisors are positive. 'f' converts to
 * float32, and an unknown one copies. */
static Status integers(const Tensor *operands, int threads) {
    const Tensor *output = &operands[1];
    Tensor all[4] = {[3] = *output};
    char sign = *operands[0].data;
    for (int i = 0; i < 3; i++) {
        all[i] = operands[operands[2 + i].data ? 2 + i : 2];
        int64_t size = all[i].itemsize;
        REQUIRE((size == 1 || size == 4 || size == 8) && broadcast_like(&all[i], output));
    }
    REQUIRE(output->itemsize <= 8 && (sign != 'f' || output->itemsize == 4));
    int64_t index[MAX_RANK] = {0}, offsets[4] = {0}, values[3], result;
    for (int64_t n = 0, count = element_count(output); n < count; n++) {
        for (int i = 0; i < 3; i++)
            values[i] = integer_at(all[i].data + offsets[i], all[i].itemsize);
        if (!combine(sign, values[0], values[1], values[2], &result)) return UNSUITED;
        if (sign == 'f') *(float *)(output->data + offsets[3]) = (float)result;
        else if (output->itemsize == 1) output->data[offsets[3]] = result != 0;
        else memcpy(output->data + offsets[3], &result, (size_t)output->itemsize);
        for (int64_t axis = output->rank - 1; axis >= 0; index[axis--] = 0) {
            bool within = ++index[axis] < output->shape[axis];
            for (int i = 0; i < 4; i++)
                offsets[i] += (within ? 1 : 1 - index[axis]) * all[i].strides[axis];
            if (within) break;
        }
    }
    return NULL;
}

static const Kernel integers_kernel = {
    "integers",
    integers,
    {{1, 1, 0}, {ANY, ANY, WRITTEN}, {ANY, ANY, 0}, {ANY, ANY, OPTIONAL}, {ANY, ANY, OPTIONAL}}};
