/* One kernel computes every matrix product, convolution and pool. It works a block of output lines
 * at a time: the input that the block needs is staged in a padded, channels-last slab, and tiles
 * combine it with one panel of weights after another. A matrix product is a window of size 1. */

typedef struct Method Method;

typedef struct {
    Settings is;
    const Method *method;
    const Tensor *operands;
    Tile tile;
    Program program; /* with no inputs, if there is none */
    /* The input, in bytes. */
    int64_t batch, channels, sizes[AXES], batch_stride, channel_stride, steps[AXES];
    int zero_point; /* for BYTES, that of the input as it is staged */
    /* One group of it in the slab. */
    int64_t depth, pixel_bytes, padded[AXES], slab_steps[AXES];
    int64_t taps, merged_taps, words; /* `words` is the length of a whole patch */
    bool in_place;                    /* the input is already laid out as its slab would be */
    /* For low bits: how many blocks are in use, and how many numbers a filter has stored. */
    int64_t weight_blocks, scale_count, zero_point_count;
    /* The division of the work. */
    int64_t group_filters, panels, lines, blocks, line_pixels, panels_per_task, tasks_per_block;
    /* Where things are in a worker's scratch, after the slab. */
    int64_t pixels_at, runs_at, patch_sums_at, panel_at, spare_at, machine_at;
} Product;

/* A block's input, and the worker's memory. */
typedef struct {
    const char *slab;
    const int32_t *pixels; /* their offsets in the slab */
    int64_t count;
    char *prepared; /* for a panel as its tile reads it, or for pixels as `stream` reads them */
    char *spare;
} Block;

typedef struct {
    int64_t index;        /* among the packed ones */
    int64_t first, width; /* of its filters */
} Panel;

/* With so few pixels, as when a decoder makes one token, preparing a panel does not pay. */
enum { FEW_PIXELS = 2 };

typedef enum {
    CODES_AS_BYTES,
    CODES_AS_HALVES,
    CODES_AS_FLOATS,
    SHORTS_AS_HALVES,
    SHORTS_AS_WORDS,
    FLOATS_AS_FLOATS,
    FLOATS_AS_CHUNKS
} Staging;

/* A format of weights, and the way that it is multiplied. methods.h has the table. */
struct Method {
    Staging staging;
    Tile tile;
    bool per_channel;     /* no sum runs over channels, and codes are staged as floats */
    int64_t stored_bytes; /* of a packed panel, for each word of the patch */
    /* Checks the operands that only this method reads. */
    Status (*check)(Product *job);
    /* Gives a patch its weights. It has `prepared_bytes` for each word, and the spare ones. */
    void (*prepare)(const Product *job, const Block *block, Panel panel, Patch *patch);
    int64_t prepared_bytes;
    int64_t (*spare_bytes)(const Product *job);
    /* Optional: the sums for few pixels, straight from the stored weights. `begin_stream` sees each
     * block first. */
    bool (*can_stream)(const Product *job);
    void (*begin_stream)(const Product *job, const Block *block);
    void (*stream)(const Product *job, const Block *block, Panel panel, const Patch *patch,
                   Sums result);
};

INLINE const char *stored_panel(const Product *job, Panel panel) {
    return job->operands[WEIGHTS].data + panel.index * job->words * job->method->stored_bytes;
}

/* A panel's part of an operand that has one word per filter, or one for all, along `axis`. */
INLINE void load_columns(void *to, const Tensor *t, int axis, int64_t offset, int64_t first,
                         int64_t width) {
    int64_t stride = t->shape[axis] == 1 ? 0 : t->strides[axis];
    const char *from = t->data + offset + first * stride;
    if (stride == 0) EACH_VECTOR store_words((Words *)to + v, splat_word(from));
    else if (stride == 4 && width == PANEL) memcpy(to, from, PANEL_BYTES);
    else gather_panel(to, from, width, 1, stride, 0);
}
