/* The fixed-point rescale: (parameters, input, output), the last two as vectors. The parameters'
 * columns repeat along those, so that one loop serves every layout of channels. */

enum {
    RESCALE_INPUT_ZERO,
    RESCALE_LEFT,
    RESCALE_MULTIPLIER,
    RESCALE_NUDGE, /* 2^30 to round the product, or 0 to leave it to the shift */
    RESCALE_RIGHT,
    RESCALE_AWAY, /* 1 if the shift's ties go away from zero, and 0 if they go up */
    RESCALE_OUTPUT_ZERO,
    RESCALE_ROWS
};

INLINE void rescale_run(const int32_t *restrict rows, int64_t period, int64_t count,
                        const char *restrict from, bool from_bytes, char *restrict to,
                        bool to_bytes) {
    const uint32_t *words = (const uint32_t *)rows;
    for (int64_t i = 0; i < count; i++) {
        int32_t x = from_bytes ? ((const int8_t *)from)[i] : ((const int32_t *)from)[i];
        uint32_t centered = (uint32_t)x - words[RESCALE_INPUT_ZERO * period + i];
        int32_t lifted = (int32_t)(centered << (words[RESCALE_LEFT * period + i] & 31));
        uint64_t product = (uint64_t)((int64_t)lifted * rows[RESCALE_MULTIPLIER * period + i]);
        int32_t high = (int32_t)((product + words[RESCALE_NUDGE * period + i]) >> 31);
        int32_t right = rows[RESCALE_RIGHT * period + i] & 31, mask = (int32_t)((1u << right) - 1);
        int32_t half = (mask >> 1) + ((high < 0) & rows[RESCALE_AWAY * period + i]);
        int32_t y = (int32_t)((uint32_t)(high >> right) + ((high & mask) > half));
        if (to_bytes) {
            y = (y < -256  ? -256
                 : y > 256 ? 256
                           : y) +
                (int8_t)rows[RESCALE_OUTPUT_ZERO * period + i];
            to[i] = (char)(y < -128 ? -128 : y > 127 ? 127 : y);
        } else ((int32_t *)to)[i] = y;
    }
}

static int64_t rescaled_per_task(const Tensor *parameters) {
    return round_up(CODES_PER_TASK, parameters->shape[1]);
}

static void rescale_task(const void *job, int64_t task, Worker *worker) {
    const Tensor *parameters = job, *input = parameters + 1, *output = parameters + 2;
    const int32_t *rows = (const int32_t *)parameters->data;
    int64_t period = parameters->shape[1], share = rescaled_per_task(parameters);
    int64_t end = smaller((task + 1) * share, input->shape[0]);
    for (int64_t at = task * share; at < end; at += period) {
        const char *from = input->data + at * input->itemsize;
        char *to = output->data + at * output->itemsize;
        int64_t count = smaller(period, end - at);
        if (input->itemsize == 4 && output->itemsize == 4)
            rescale_run(rows, period, count, from, false, to, false);
        else if (input->itemsize == 4) rescale_run(rows, period, count, from, false, to, true);
        else if (output->itemsize == 4) rescale_run(rows, period, count, from, true, to, false);
        else rescale_run(rows, period, count, from, true, to, true);
    }
}

static Status rescale(const Tensor *operands, int threads) {
    int64_t size = operands[1].shape[0];
    REQUIRE(operands[0].shape[0] == RESCALE_ROWS && operands[2].shape[0] == size);
    for (int i = 1; i < 3; i++) REQUIRE(operands[i].itemsize == 1 || operands[i].itemsize == 4);
    return run_tasks(rescale_task, operands, divide_up(size, rescaled_per_task(operands)),
                     2.0 * (double)size, 0, threads);
}

static const Kernel rescale_kernel = {
    "rescale", rescale, {{4, 2, CONTIGUOUS}, {ANY, 1, CONTIGUOUS}, {ANY, 1, CONTIGUOUS | WRITTEN}}};
