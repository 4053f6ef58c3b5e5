/* TFLite's softmax: (x [rows, length] of int8, 256 exponentials, output of int8 or int16). The twin
 * is in primitives/fixed_point/softmax.py. */

enum { SUM_BITS = 12, LONGEST_ROW = 1 << 23 };

INLINE int64_t times_q0(int64_t a, int64_t b) { return (a * b + (1 << 30)) >> 31; }

/* In Q0, of twice `half`, which is from 1 to 2. Newton's method starts at 48/17 - 32/17 half. */
static int64_t reciprocal_q0(int64_t half) {
    int64_t inverse = times_q0(half, -1010580540) + 1515870810;
    for (int step = 0; step < 3; step++)
        inverse += 4 * times_q0(inverse, (1 << 29) - times_q0(half, inverse));
    return smaller(2 * inverse, INT32_MAX);
}

static void integer_softmax_task(const void *job, int64_t task, Worker *worker) {
    const Tensor *operands = job;
    const int32_t *powers = (const int32_t *)operands[1].data;
    int64_t length = operands[0].shape[1], rows = rows_per_task(length);
    int bits = 8 * (int)operands[2].itemsize;
    for (int64_t row = task * rows; row < smaller((task + 1) * rows, operands[0].shape[0]); row++) {
        const int8_t *x = (const int8_t *)operands[0].data + row * length;
        char *to = operands[2].data + row * length * bits / 8;
        int8_t peak = INT8_MIN;
        for (int64_t i = 0; i < length; i++) peak = x[i] > peak ? x[i] : peak;
        int64_t total = 0;
        for (int64_t i = 0; i < length; i++)
            total += ((int64_t)powers[peak - x[i]] + (1 << (SUM_BITS - 1))) >> SUM_BITS;
        int above_one = 63 - __builtin_clzll((uint64_t)total) - (31 - SUM_BITS);
        int64_t inverse = reciprocal_q0(total << (SUM_BITS - 1) >> above_one);
        int shift = above_one + 31 - bits;
        for (int64_t i = 0; i < length; i++) {
            int64_t share = times_q0(powers[peak - x[i]], inverse);
            int64_t level =
                smaller((share + ((int64_t)1 << (shift - 1))) >> shift, (1 << bits) - 1);
            if (bits == 8) to[i] = (char)(level + INT8_MIN);
            else ((int16_t *)to)[i] = (int16_t)(level + INT16_MIN);
        }
    }
}

static Status integer_softmax(const Tensor *operands, int threads) {
    const int32_t *powers = (const int32_t *)operands[1].data;
    int64_t size = element_count(&operands[0]), length = operands[0].shape[1];
    REQUIRE(operands[1].shape[0] == 256);
    REQUIRE(element_count(&operands[2]) == size && operands[2].itemsize <= 2);
    bool is_usual = powers[0] == INT32_MAX && length <= LONGEST_ROW;
    for (int i = 0; i < 256; i++) is_usual &= powers[i] >= 0;
    if (!is_usual) return UNSUITED;
    int64_t tasks = divide_up(operands[0].shape[0], rows_per_task(length));
    return run_tasks(integer_softmax_task, operands, tasks, 6 * (double)size, 0, threads);
}

static const Kernel integer_softmax_kernel = {
    "integer_softmax",
    integer_softmax,
    {{1, 2, CONTIGUOUS}, {4, 1, CONTIGUOUS}, {ANY, ANY, CONTIGUOUS | WRITTEN}}};
