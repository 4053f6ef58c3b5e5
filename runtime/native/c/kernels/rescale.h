/* The fixed-point rescale: (parameters, input, output), the last two as vectors. The parameters'
 * columns repeat along those, so that one loop serves every layout of channels. */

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
