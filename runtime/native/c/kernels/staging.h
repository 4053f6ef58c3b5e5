/* Copies the input of one block into the slab: centered, widened, padded and channels last. */

/* Whether bytes must change their sign bit, and so their zero point, to suit the dot product. */
INLINE bool flips_bytes(bool is_signed) { return is_signed != DOT_IS_SIGNED; }

/* Of an element of the input. */
INLINE int64_t staged_size(Staging staging) {
    return staging <= CODES_AS_FLOATS ? 1 : staging <= SHORTS_AS_WORDS ? 2 : 4;
}

INLINE Words stage_vector(const char *from, int zero_point, Staging staging, bool is_signed) {
    switch (staging) {
    case CODES_AS_BYTES: return load_words(from) ^ (flips_bytes(is_signed) ? 0x80808080 : 0);
    case CODES_AS_HALVES:
        return (Words)(load_bytes_as_halves(from, is_signed) - (uint16_t)zero_point);
    case CODES_AS_FLOATS: return (Words)to_floats(load_bytes(from, is_signed) - zero_point);
    case SHORTS_AS_WORDS: return load_shorts(from);
    default: return load_words(from);
    }
}

INLINE void stage_element(void *to, const char *from, int zero_point, Staging staging,
                          bool is_signed) {
    switch (staging) {
    case CODES_AS_BYTES:
        *(uint8_t *)to = (uint8_t)*from ^ (flips_bytes(is_signed) ? 0x80 : 0);
        break;
    case CODES_AS_HALVES: *(int16_t *)to = (int16_t)(byte_at(from, is_signed) - zero_point); break;
    case CODES_AS_FLOATS: *(float *)to = (float)(byte_at(from, is_signed) - zero_point); break;
    case SHORTS_AS_HALVES: memcpy(to, from, 2); break;
    case SHORTS_AS_WORDS: *(uint32_t *)to = *(const uint16_t *)from; break;
    default: memcpy(to, from, 4);
    }
}

INLINE void stage_pixels(const Product *job, char *to, const char *from, int64_t step,
                         int64_t count, int64_t channels, Staging staging, bool is_signed) {
    int64_t stride = job->channel_stride, pixel_bytes = job->pixel_bytes;
    bool as_halves = staging == CODES_AS_HALVES || staging == SHORTS_AS_HALVES;
    int64_t size = staging == CODES_AS_BYTES ? 1 : as_halves ? 2 : 4;
    int64_t per_vector = sizeof(Words) / size, input_size = staged_size(staging);
    int zero_point = job->zero_point;
    if (channels * size < pixel_bytes)
        memset(to, staging == CODES_AS_BYTES ? zero_point : 0, (size_t)(count * pixel_bytes));
    else if (stride == input_size && step == channels * stride) channels *= count, count = 1;
    bool adjacent = stride == input_size && channels >= per_vector;
    for (int64_t pixel = 0; adjacent && pixel < count; pixel++)
        for (int64_t next = 0; next < channels; next += per_vector) {
            int64_t c = smaller(next, channels - per_vector); /* the last vector overlaps */
            store_words(
                to + pixel * pixel_bytes + c * size,
                stage_vector(from + pixel * step + c * input_size, zero_point, staging, is_signed));
        }
    bool is_few = stride == input_size && channels >= 4 && channels < per_vector;
    for (int64_t pixel = 0; is_few && pixel < count; pixel++) {
        const char *own = from + pixel * step;
        char some[sizeof(Words)];
        /* Reading on into the next pixels is safe if they follow without a gap. */
        if (step != channels * stride || (count - pixel) * channels < per_vector) {
            store_words(some, (Words){0});
            copy_bytes(some, own, channels * input_size);
            own = some;
        }
        store_words(some, stage_vector(own, zero_point, staging, is_signed));
        copy_bytes(to + pixel * pixel_bytes, some, channels * size);
    }
    /* Channels first: a few pixels at a time, so that both sides stay in the cache. */
    for (int64_t start = 0; !adjacent && !is_few && start < count; start += 32)
        for (int64_t c = 0, end = smaller(start + 32, count); c < channels; c++)
            for (int64_t pixel = start; pixel < end; pixel++)
                stage_element(to + pixel * pixel_bytes + c * size, from + pixel * step + c * stride,
                              zero_point, staging, is_signed);
}

static void round_rows(const Product *job, char *to, const char *from, int64_t step, int64_t count);

static void stage_run(const Product *job, char *to, const char *from, int64_t step, int64_t count,
                      int64_t channels) {
    Staging staging = job->method->staging;
#define STAGE(channels, staging)                                                              \
    (job->is.signed_input ? stage_pixels(job, to, from, step, count, channels, staging, true) \
                          : stage_pixels(job, to, from, step, count, channels, staging, false))
    if (staging == FLOATS_AS_CHUNKS) round_rows(job, to, from, step, count);
    else if (staging == CODES_AS_BYTES) STAGE(channels, CODES_AS_BYTES);
    else if (staging == CODES_AS_HALVES) STAGE(channels, CODES_AS_HALVES);
    else if (staging == SHORTS_AS_HALVES)
        stage_pixels(job, to, from, step, count, channels, SHORTS_AS_HALVES, true);
    else if (staging == SHORTS_AS_WORDS)
        stage_pixels(job, to, from, step, count, channels, SHORTS_AS_WORDS, true);
    else if (job->operands[INPUT].itemsize == 4) STAGE(channels, FLOATS_AS_FLOATS);
    else if (channels == PANEL) STAGE(PANEL, CODES_AS_FLOATS);
    else STAGE(channels, CODES_AS_FLOATS);
}

static void stage_padding(const Product *job, char *to, int64_t bytes) {
    if (job->tile != max_pool_tile)
        memset(to, job->method->staging == CODES_AS_BYTES ? job->zero_point : 0, (size_t)bytes);
    else
        for (int64_t at = 0; at < bytes; at += sizeof(Words)) store(to + at, splat(-INFINITY));
}

/* Stages `count` positions along `axis`, starting at the input's position `start`. */
static void stage_axis(const Product *job, char *to, const char *from, int axis, int64_t start,
                       int64_t count, int64_t channels) {
    int64_t step = job->slab_steps[axis];
    int64_t first = smaller(larger(-start, 0), count);
    int64_t end = larger(smaller(job->sizes[axis] - start, count), first);
    stage_padding(job, to, first * step);
    stage_padding(job, to + end * step, (count - end) * step);
    bool innermost = true;
    for (int inner = axis + 1; inner < AXES; inner++)
        innermost &= job->padded[inner] == 1 && job->is.pads[inner] == 0;
    if (innermost && first < end)
        stage_run(job, to + first * step, from + (start + first) * job->steps[axis],
                  job->steps[axis], end - first, channels);
    for (int64_t i = first; !innermost && i < end; i++)
        stage_axis(job, to + i * step, from + (start + i) * job->steps[axis], axis + 1,
                   -job->is.pads[axis + 1], job->padded[axis + 1], channels);
}

/* How many padded input positions `outputs` windows cover. */
static double covered(const Settings *is, int axis, int64_t outputs) {
    return (double)(outputs - 1) * (double)is->strides[axis] +
           (double)(is->kernel[axis] - 1) * (double)is->dilations[axis] + 1;
}

/* Lists the slab offsets of a grid of positions, in row-major order. */
static void list_offsets(const Product *job, int32_t *to, const int64_t *counts,
                         const int64_t *spacing) {
    int64_t steps[AXES];
    for (int axis = 0; axis < AXES; axis++)
        steps[axis] = counts[axis] > 1 ? spacing[axis] * job->slab_steps[axis] : 0;
    for (int64_t i = 0; i < counts[0]; i++)
        for (int64_t j = 0; j < counts[1]; j++)
            for (int64_t k = 0; k < counts[2]; k++)
                *to++ = (int32_t)(i * steps[0] + j * steps[1] + k * steps[2]);
}
