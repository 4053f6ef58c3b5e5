/* The kernels that gain from a dot product. Each file builds on those before it. */
#include "functions.h"
#include "fixed_point.h"
#include "elements.h"
#include "programs.h"
#include "tiles.h"
#include "panels.h"
#include "product_job.h"
#include "staging.h"
#include "dense.h"
#include "low_bit.h"
#include "rounded.h"
#include "low_bit_rows.h"
#include "methods.h"
#include "epilogue.h"
#include "winograd.h"
#include "product.h"

/* Describe: (traits), which it fills in. */
static Status describe(const Tensor *operands, int threads) {
    Traits traits = {.lanes = LANES, .rows = ROWS, .panel = PANEL, .dot_saturates = DOT_SATURATES};
    REQUIRE(operands[0].shape[0] == sizeof traits / 8);
    memcpy(operands[0].data, &traits, sizeof traits);
    return NULL;
}

static const Kernel describe_kernel = {"describe", describe, {{8, 1, CONTIGUOUS | WRITTEN}}};

#define PRODUCT_KERNELS &describe_kernel, &pack_kernel, &survey_kernel, &product_kernel
static const Kernel *const product_kernels[] __attribute__((unused)) = {PRODUCT_KERNELS, NULL};
