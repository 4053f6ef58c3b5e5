/* Runs a chain of elementwise operations in one pass over memory: (program, output, inputs). */

enum { ELEMENTS_PER_CHAIN_TASK = 4096 };

/* A chunk is some whole rows, or a piece of one. Axis 0 runs along the rows, and 1 across them. */
typedef struct {
    Program program;
    int64_t rank, shape[MAX_RANK + 2], counts[MAX_RANK + 2]; /* of elements, and of chunks */
    int64_t rows, chunks, chunks_per_task;
    struct {
        char *data;
        int64_t strides[MAX_RANK + 2];
    } tensors[1 + MAX_INPUTS]; /* the output first */
} Chain;

static void chain_task(const void *job, int64_t task, Worker *worker) {
    const Chain *chain = job;
    Machine *machine = (Machine *)worker->scratch;
    if (worker->loaded++ < 0) reset_machine(machine, &chain->program);
    int64_t first = task * chain->chunks_per_task;
    for (int64_t n = first; n < smaller(first + chain->chunks_per_task, chain->chunks); n++) {
        int64_t index[MAX_RANK + 2] = {0};
        for (int64_t axis = 0, rest = n; rest; rest /= chain->counts[axis++])
            index[axis] = rest % chain->counts[axis];
        index[0] *= CHUNK, index[1] *= chain->rows;
        Matrix all[1 + MAX_INPUTS];
        for (int i = 0; i <= chain->program.inputs; i++) {
            const int64_t *strides = chain->tensors[i].strides;
            int64_t offset = index[0] * strides[0] + index[1] * strides[1];
            for (int axis = 2; axis < chain->rank; axis++) offset += index[axis] * strides[axis];
            all[i] = (Matrix){chain->tensors[i].data + offset, strides[1], strides[0]};
        }
        int64_t width = smaller(CHUNK, chain->shape[0] - index[0]);
        run_program(&chain->program, machine, all + 1, all[0],
                    smaller(chain->rows, chain->shape[1] - index[1]), width, width);
    }
}

static void swap_axes(Chain *chain, int64_t a, int64_t b) {
    for (int i = -1; i <= chain->program.inputs; i++) {
        int64_t *list = i < 0 ? chain->shape : chain->tensors[i].strides, kept = list[a];
        list[a] = list[b], list[b] = kept;
    }
}

/* Follows the output through memory, and merges the axes that every tensor lets us merge. */
static void lay_out_chain(Chain *chain, const Tensor *tensors) {
    int64_t count = 1 + chain->program.inputs, order[MAX_RANK], axes = 0;
    for (int axis = 0; axis < tensors->rank; axis++) {
        if (tensors->shape[axis] == 1) continue;
        int64_t at = axes++;
        for (; at && tensors->strides[order[at - 1]] > tensors->strides[axis]; at--)
            order[at] = order[at - 1];
        order[at] = axis;
    }
    chain->rank = 0;
    for (int64_t n = 0; n < axes || chain->rank < 2; n++) {
        int64_t last = chain->rank - 1, size = n < axes ? tensors->shape[order[n]] : 1;
        bool merges = last >= 0 && n < axes;
        for (int i = 0; merges && i < count; i++)
            merges = tensors[i].strides[order[n]] ==
                     chain->tensors[i].strides[last] * chain->shape[last];
        for (int i = 0; !merges && i < count; i++)
            chain->tensors[i].strides[chain->rank] = n < axes ? tensors[i].strides[order[n]] : 0;
        if (merges) chain->shape[last] *= size;
        else chain->shape[chain->rank++] = size;
    }
    for (int axis = 2; axis < chain->rank; axis++) /* a chunk should not be tiny */
        if (chain->shape[0] * chain->shape[1] < 64 && chain->shape[axis] > chain->shape[1])
            swap_axes(chain, 1, axis);
}

static Status elementwise(const Tensor *operands, int threads) {
    Chain chain;
    Status status = read_program(&chain.program, &operands[0]);
    if (status) return status;
    Tensor tensors[1 + MAX_INPUTS];
    for (int i = 0; i <= chain.program.inputs; i++) {
        Elements elements = i ? (Elements)chain.program.elements[i - 1] : chain.program.result;
        REQUIRE(operands[1 + i].data && operands[1 + i].itemsize == size_of(elements));
        tensors[i] = operands[1 + i];
        REQUIRE(broadcast_like(&tensors[i], &operands[1]));
        chain.tensors[i].data = tensors[i].data;
    }
    lay_out_chain(&chain, tensors);
    int64_t width = smaller(chain.shape[0], CHUNK), whole = PANEL / smaller(width & -width, PANEL);
    chain.rows = CHUNK / width;
    chain.rows -= chain.rows > whole ? chain.rows % whole : 0; /* whole groups need no copies */
    chain.chunks = 1;
    for (int axis = 0; axis < chain.rank; chain.chunks *= chain.counts[axis++])
        chain.counts[axis] = divide_up(chain.shape[axis], axis > 1 ? 1 : axis ? chain.rows : CHUNK);
    int64_t size = element_count(tensors);
    chain.chunks_per_task = divide_up(ELEMENTS_PER_CHAIN_TASK, size / chain.chunks);
    return run_tasks(chain_task, &chain, divide_up(chain.chunks, chain.chunks_per_task),
                     (double)size * (double)chain.program.cycles / LANES,
                     (double)machine_bytes(&chain.program), threads);
}

static const Kernel elementwise_kernel = {
    "elementwise",
    elementwise,
    {{4, 1, CONTIGUOUS}, {ANY, ANY, WRITTEN}, [2 ... 1 + MAX_INPUTS] = {ANY, ANY, OPTIONAL}}};

/* A function of one code of 8 or 16 bits needs no program: (table, codes, output). */

enum { CODES_PER_TASK = 16384 };

static void look_up_task(const void *job, int64_t task, Worker *worker) {
    const Tensor *table = job, *codes = table + 1, *output = table + 2;
    int64_t first = task * CODES_PER_TASK, end = smaller(first + CODES_PER_TASK, codes->shape[0]);
#define LOOK_UP(Code)                                                                   \
    const Code *entries = (const Code *)table->data, *from = (const Code *)codes->data; \
    Code *restrict to = (Code *)output->data;                                           \
    _Pragma("GCC unroll 8") for (int64_t i = first; i < end; i++) to[i] = entries[from[i]]
    if (codes->itemsize == 1) {
        LOOK_UP(uint8_t);
    } else {
        LOOK_UP(uint16_t);
    }
}

static Status look_up(const Tensor *operands, int threads) {
    int64_t size = operands[1].shape[0], itemsize = operands[1].itemsize;
    REQUIRE(itemsize <= 2 && operands[0].itemsize == itemsize && operands[2].itemsize == itemsize);
    REQUIRE(operands[0].shape[0] == 1 << 8 * itemsize && operands[2].shape[0] == size);
    return run_tasks(look_up_task, operands, divide_up(size, CODES_PER_TASK), (double)size, 0,
                     threads);
}

static const Kernel look_up_kernel = {
    "look_up",
    look_up,
    {{ANY, 1, CONTIGUOUS}, {ANY, 1, CONTIGUOUS}, {ANY, 1, CONTIGUOUS | WRITTEN}}};
