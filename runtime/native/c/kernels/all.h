/* Every kernel, compiled once for each instruction set. Each file builds on those before it. */
#include "products.h"
#include "elementwise.h"
#include "moves.h"
#include "statistics.h"
#include "integer_softmax.h"
#include "attention.h"
#include "decoding.h"
#include "suppression.h"

static const Kernel *const all_kernels[] = {
    // clang-format off
    &elementwise_kernel,
    &look_up_kernel,
    &copy_kernel,
    &gather_kernel,
    &resample_kernel,
    &integers_kernel,
    &reduce_kernel,
    &moments_kernel,
    &dynamic_quantize_kernel,
    PRODUCT_KERNELS,
    &softmax_kernel,
    &integer_softmax_kernel,
    &attention_kernel,
    &rotary_kernel,
    &append_kernel,
    &few_queries_kernel,
    &suppression_kernel,
    NULL,
    // clang-format on
};
