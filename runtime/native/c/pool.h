/* The one thread pool. */
#ifndef QUANTIR_POOL_H
#define QUANTIR_POOL_H

#include "kernel.h"

/* What one thread keeps between the tasks that it takes from one job. */
typedef struct {
    char *scratch;  /* aligned to a cache line */
    int64_t loaded; /* free for tasks to note what the scratch holds; starts at -1 */
} Worker;

typedef void (*Task)(const void *job, int64_t index, Worker *worker);

/* Runs tasks 0 to count - 1 on up to `threads` threads, the caller's included. `work` estimates the
 * whole job in processor cycles, since a small one is not worth sharing. Gives UNSUITED, with
 * nothing done, if the scratch cannot be had. */
Status run_tasks(Task task, const void *job, int64_t count, double work, double scratch_bytes,
                 int threads);

#endif
