/* Non-maximum suppression: (corners [batch, 4, boxes] as low y, low x, high y, high x, scores
 * [batch, classes, boxes], overlap, least score or absent, chosen [batch, classes, limit], counts
 * [batch, classes]). Boxes come off a heap, so only as many are sorted as are looked at. */

typedef struct {
    float score;
    int32_t index;
} Candidate;

/* As a stable sort of the negated scores has them, with NaN last. */
INLINE bool goes_before(Candidate a, Candidate b) {
    if (a.score > b.score || a.score < b.score) return a.score > b.score;
    bool lost = a.score != a.score, other_lost = b.score != b.score;
    return lost == other_lost ? a.index < b.index : other_lost;
}

static void sift_down(Candidate *heap, int64_t count, int64_t at) {
    Candidate moved = heap[at];
    for (int64_t child; (child = 2 * at + 1) < count; at = child) {
        child += child + 1 < count && goes_before(heap[child + 1], heap[child]);
        if (!goes_before(heap[child], moved)) break;
        heap[at] = heap[child];
    }
    heap[at] = moved;
}

/* `kept` has a row of `room` floats for each corner and for the area. NaN suppresses nothing. */
static bool is_suppressed(const float box[5], const float *kept, int64_t count, int64_t room,
                          float overlap) {
    for (int64_t i = 0; i < count; i += LANES) {
        Floats sides[2];
        for (int axis = 0; axis < 2; axis++)
            sides[axis] =
                maximum(minimum(splat(box[2 + axis]), load(kept + (2 + axis) * room + i)) -
                            maximum(splat(box[axis]), load(kept + axis * room + i)),
                        splat(0));
        Floats shared = sides[0] * sides[1];
        if (any(shared / (load(kept + 4 * room + i) + box[4] - shared) > overlap)) return true;
    }
    return false;
}

static void suppression_task(const void *job, int64_t task, Worker *worker) {
    const Tensor *operands = job;
    int64_t boxes = operands[1].shape[2], limit = operands[4].shape[2],
            room = round_up(limit, LANES);
    const float *corners =
        (const float *)operands[0].data + task / operands[1].shape[1] * 4 * boxes;
    const float *scores = (const float *)operands[1].data + task * boxes,
                *least = (const float *)operands[3].data;
    float *kept = (float *)worker->scratch;
    Candidate *heap = (Candidate *)(kept + 5 * room);
    int64_t *chosen = (int64_t *)operands[4].data + task * limit, waiting = 0, count = 0;
    for (int32_t index = 0; index < boxes; index++)
        if (!least || scores[index] > *least) heap[waiting++] = (Candidate){scores[index], index};
    for (int64_t at = waiting / 2; at--;) sift_down(heap, waiting, at);
    while (waiting && count < limit) {
        int32_t index = heap[0].index;
        heap[0] = heap[--waiting];
        sift_down(heap, waiting, 0);
        float box[5];
        for (int i = 0; i < 4; i++) box[i] = corners[i * boxes + index];
        box[4] = (box[2] - box[0]) * (box[3] - box[1]);
        if (is_suppressed(box, kept, count, room, *(const float *)operands[2].data)) continue;
        for (int i = 0; i < 5; i++) {
            if (count % LANES == 0) store(kept + i * room + count, splat(NAN));
            kept[i * room + count] = box[i];
        }
        chosen[count++] = index;
    }
    ((int64_t *)operands[5].data)[task] = count;
}

static Status suppression(const Tensor *operands, int threads) {
    const int64_t *shape = operands[1].shape;
    REQUIRE(operands[0].shape[0] == shape[0] && operands[0].shape[1] == 4 &&
            operands[0].shape[2] == shape[2]);
    for (int axis = 0; axis < 2; axis++)
        REQUIRE(operands[4].shape[axis] == shape[axis] && operands[5].shape[axis] == shape[axis]);
    if (shape[2] > INT32_MAX) return UNSUITED;
    return run_tasks(
        suppression_task, operands, shape[0] * shape[1], 8 * (double)element_count(&operands[1]),
        20 * (double)round_up(operands[4].shape[2], LANES) + 8 * (double)shape[2], threads);
}

static const Kernel suppression_kernel = {"suppression",
                                          suppression,
                                          {{4, 3, CONTIGUOUS},
                                           {4, 3, CONTIGUOUS},
                                           {4, 0, 0},
                                           {4, 0, OPTIONAL},
                                           {8, 3, CONTIGUOUS | WRITTEN},
                                           {8, 2, CONTIGUOUS | WRITTEN}}};
