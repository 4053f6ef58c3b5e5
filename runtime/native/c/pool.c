/* Each thread starts on its own range of a job's tasks, which keeps its data in its cache from one
 * kernel to the next, and then helps the others. Nobody waits for a thread that has not started. */
#include "pool.h"

#include "os.h"

enum {
    MAX_THREADS = 64,
    MAX_SCRATCH = 256 << 20,
    SPIN_NANOSECONDS = 400000, /* bridges the gaps between a run's kernels; then workers sleep */
};

#ifndef CYCLES_PER_THREAD /* the least work that repays handing it over; tests lower it */
#define CYCLES_PER_THREAD 6000
#endif

typedef struct {
    _Alignas(CACHE_LINE) _Atomic int64_t next;
    int64_t end;
} Range;

typedef struct {
    Task task;
    const void *data;
    size_t scratch_bytes;
    int threads;
    Range *ranges;
} Job;

static struct {
    _Atomic bool is_taken; /* by the caller whose job is running */
    int started;
    _Atomic int numbered;
    _Alignas(CACHE_LINE) _Atomic uint64_t generation;
    _Atomic(const Job *) job;
    _Alignas(CACHE_LINE) _Atomic int busy;
} pool;

static void reset_pool(void) {
    pool.is_taken = false;
    pool.started = pool.numbered = pool.busy = 0;
    pool.job = NULL;
}

__attribute__((constructor)) static void initialize(void) { after_fork(reset_pool); }

/* This thread's scratch. Its first cache line holds its size. */
static char *scratch_of(size_t bytes) {
    size_t *memory = thread_memory();
#ifdef __SANITIZE_ADDRESS__
    bool fits = memory && *memory == bytes; /* so that the sanitizer sees an overrun */
#else
    bool fits = memory && *memory >= bytes;
#endif
    if (!fits) {
        size_t *fresh = allocate_aligned(CACHE_LINE, CACHE_LINE + bytes);
        if (!fresh) return NULL;
        free_aligned(memory);
        *(memory = fresh) = bytes;
        set_thread_memory(memory);
    }
    return (char *)memory + CACHE_LINE;
}

static void work_on(const Job *job, int thread, char *scratch) {
    Worker worker = {scratch, -1};
    for (int offset = 0; offset < job->threads; offset++) {
        Range *range = &job->ranges[(thread + offset) % job->threads];
        for (int64_t index; (index = range->next++) < range->end;)
            job->task(job->data, index, &worker);
    }
}

static void relax(int spins) {
    if (spins % 1024 == 0) yield_core(); /* the thread that we wait for may need this core */
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

static void wait_for_job(uint64_t seen, int64_t spin_until) {
    for (int spins = 1; pool.generation == seen; spins++) {
        relax(spins);
        if (spins % 64 == 0 && nanoseconds() >= spin_until) sleep_while(&pool.generation, seen);
    }
}

static void serve(void) {
    int thread = ++pool.numbered;
    int64_t spin_until = 0;
    for (;;) {
        uint64_t seen = pool.generation;
        pool.busy++; /* before looking: the caller withdraws its job, then waits for `busy` */
        const Job *job = pool.job;
        bool wanted = !job || thread < job->threads;
        char *scratch = job && wanted ? scratch_of(job->scratch_bytes) : NULL;
        if (scratch) work_on(job, thread, scratch);
        pool.busy--;
        if (wanted) spin_until = nanoseconds() + SPIN_NANOSECONDS;
        wait_for_job(seen, spin_until);
    }
}

Status run_tasks(Task task, const void *data, int64_t count, double work, double scratch_bytes,
                 int threads) {
    char *scratch = scratch_bytes <= MAX_SCRATCH ? scratch_of((size_t)scratch_bytes) : NULL;
    if (!scratch) return UNSUITED;
    threads = (int)smaller(smaller(threads, MAX_THREADS), count);
    if (work < (double)CYCLES_PER_THREAD * threads) threads = (int)(work / CYCLES_PER_THREAD);
    /* While the pool serves another caller, this one works alone. */
    if (threads < 2 || atomic_exchange(&pool.is_taken, true)) {
        Worker worker = {scratch, -1};
        for (int64_t index = 0; index < count; index++) task(data, index, &worker);
        return NULL;
    }
    Range ranges[MAX_THREADS];
    for (int thread = 0; thread < threads; thread++) {
        atomic_init(&ranges[thread].next, count * thread / threads);
        ranges[thread].end = count * (thread + 1) / threads;
    }
    Job job = {task, data, (size_t)scratch_bytes, threads, ranges};
    while (pool.started < threads - 1 && start_thread(serve)) pool.started++;
    pool.job = &job;
    pool.generation++;
    wake_sleepers();
    work_on(&job, 0, scratch);
    pool.job = NULL;
    for (unsigned spins = 1; pool.busy; spins++) relax((int)(spins % 1024));
    pool.is_taken = false;
    return NULL;
}
