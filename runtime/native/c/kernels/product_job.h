/* One kernel computes every matrix product, convolution and pool. It works a block of output lines
 * at a time: the input that the block needs is staged in a padded, channels-last slab, and tiles
 * combine it with one panel of weights after another. A matrix product is a window of size 1. */

typedef enum {
    CODES,
    BYTES,
    FLOATS,
    LOW_BITS,
    LOW_BITS_ROUNDED,
    DEPTHWISE,
    SUM_POOL,
    MAX_POOL
} Method;

enum { AXES = 3 }; /* spatial ones. Those that the input lacks have size 1 */

/* The fields and their order are those of `Settings` in products.py. */
typedef struct {
    int64_t method, groups, filters, channels_last, signed_input, signed_weights;
    int64_t stacked;                                    /* each batch entry has its own weights */
    int64_t bits, block, rounded_block, weights_by_row; /* for LOW_BITS */
    int64_t paired; /* for BYTES: two words' products fit in 16 bits too */
    int64_t signed_residual;
    int64_t residual_first; /* the order of the quantized addends, which moves ties */
    int64_t kernel[AXES], strides[AXES], dilations[AXES], pads[AXES];
    int64_t outputs[AXES]; /* 0: as many as inputs */
} Settings;

enum {
    SETTINGS,
    INPUT_TENSOR,
    INPUT_ZERO_POINT,
    OUTPUT,
    WEIGHTS,
    WEIGHT_ZERO_POINTS,
    WEIGHT_SCALES,
    /* For BYTES. What was taken out of WEIGHTS to make them safe, which word of the
     * patch that is, and where each panel's share of both begins. */
    EXCESS_WEIGHTS,
    EXCESS_WORDS,
    EXCESS_STARTS,
    WEIGHT_SUMS, /* BYTES are not centered, so this corrects for the input's zero point */
    INTEGER_BIAS,
    SCALE,
    SCALE_FACTOR,
    BIAS,
    REQUANTIZATION,
    RESIDUAL,
};

typedef struct {
    Settings is;
    const Tensor *operands;
    Tile tile;
    /* The input, in bytes. */
    int64_t batch, channels, sizes[AXES], batch_stride, channel_stride, steps[AXES];
    int zero_point; /* for BYTES, that of the input made unsigned */
    /* One group of it in the slab. */
    int64_t depth, pixel_bytes, padded[AXES], slab_steps[AXES];
    int64_t taps, merged_taps, words; /* `words` is the length of a whole patch */
    bool in_place;                    /* the input is already laid out as its slab would be */
    /* The division of the work. */
    int64_t group_filters, panels, lines, blocks, line_pixels, panels_per_task, tasks_per_block;
    /* Where things are in a worker's scratch, after the slab. */
    int64_t pixels_at, runs_at, panel_at, spare_at;
} Product;

INLINE bool is_per_channel(const Product *job) { return job->is.method >= DEPTHWISE; }

/* A panel's part of an operand that has one word per filter, or one for all, along `axis`. */
static void load_columns(void *to, const Tensor *t, int axis, int64_t offset, int64_t first,
                         int64_t width) {
    int64_t stride = t->shape[axis] == 1 ? 0 : t->strides[axis];
    if (stride == 0) EACH_VECTOR store_words((Words *)to + v, splat_word(t->data + offset));
    else gather_panel(to, t->data + offset + first * stride, width, 1, stride, 0);
}
