/* Every kernel, compiled once for each instruction set. Each file builds on those before it. */
#include "functions.h"
#include "elementwise.h"
#include "rescale.h"
#include "moves.h"
#include "statistics.h"
#include "tiles.h"
#include "panels.h"
#include "product_job.h"
#include "staging.h"
#include "low_bit.h"
#include "one_row.h"
#include "epilogue.h"
#include "product.h"
#include "attention.h"

static const Kernel *const all_kernels[] = {
    &elementwise_kernel,
    &look_up_kernel,
    &rescale_kernel,
    &copy_kernel,
    &gather_kernel,
    &integers_kernel,
    &moments_kernel,
    &dynamic_quantize_kernel,
    &pack_kernel,
    &survey_kernel,
    &product_kernel,
    &softmax_kernel,
    &attention_kernel,
    &rotary_kernel,
    NULL,
};
