/* Each thread starts on its own range of a job's tasks, which keeps its data in its cache from one
 * kernel to the next, and then helps the others. Nobody waits for a thread that has not started. */
#define _GNU_SOURCE
#include "pool.h"

#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <time.h>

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
    pthread_mutex_t owner; /* held by the caller whose job is running */
    pthread_mutex_t lock;
    pthread_cond_t wake;
    int started;
    _Alignas(CACHE_LINE) _Atomic uint64_t generation;
    _Atomic(const Job *) job;
    _Atomic int sleeping;
    _Alignas(CACHE_LINE) _Atomic int busy;
} pool;

static pthread_once_t once = PTHREAD_ONCE_INIT;
static pthread_key_t scratch_key;

/* Also runs in the child of a fork, which has none of the parent's threads. */
static void reset_pool(void) {
    pthread_mutex_init(&pool.owner, NULL);
    pthread_mutex_init(&pool.lock, NULL);
    pthread_cond_init(&pool.wake, NULL);
    pool.started = pool.sleeping = pool.busy = 0;
    pool.job = NULL;
}

static void initialize(void) {
    reset_pool();
    pthread_key_create(&scratch_key, free);
    pthread_atfork(NULL, NULL, reset_pool);
}

/* This thread's scratch. Its first cache line holds its size. */
static char *scratch_of(size_t bytes) {
    size_t *memory = pthread_getspecific(scratch_key);
#ifdef __SANITIZE_ADDRESS__
    bool fits = memory && *memory == bytes; /* so that the sanitizer sees an overrun */
#else
    bool fits = memory && *memory >= bytes;
#endif
    if (!fits) {
        void *fresh;
        if (posix_memalign(&fresh, CACHE_LINE, CACHE_LINE + bytes)) return NULL;
        free(memory);
        *(memory = fresh) = bytes;
        pthread_setspecific(scratch_key, memory);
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
    if (spins % 1024 == 0) sched_yield(); /* the thread that we wait for may need this core */
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

static int64_t nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000000LL + now.tv_nsec;
}

static void wait_for_job(uint64_t seen, int64_t spin_until) {
    for (int spins = 1; pool.generation == seen; spins++) {
        relax(spins);
        if (spins % 64 || nanoseconds() < spin_until) continue;
        pthread_mutex_lock(&pool.lock);
        pool.sleeping++;
        while (pool.generation == seen) pthread_cond_wait(&pool.wake, &pool.lock);
        pool.sleeping--;
        pthread_mutex_unlock(&pool.lock);
    }
}

static void *serve(void *argument) {
    int thread = (int)(intptr_t)argument;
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
    return NULL;
}

/* New threads inherit the caller's CPU affinity. They block signals, which are Python's. */
static void start_workers(int count) {
    if (pool.started >= count) return;
    sigset_t all, previous;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &previous);
    for (pthread_t thread; pool.started < count; pool.started++) {
        if (pthread_create(&thread, NULL, serve, (void *)(intptr_t)(pool.started + 1))) break;
        pthread_detach(thread);
    }
    pthread_sigmask(SIG_SETMASK, &previous, NULL);
}

Status run_tasks(Task task, const void *data, int64_t count, double work, double scratch_bytes,
                 int threads) {
    pthread_once(&once, initialize);
    char *scratch = scratch_bytes <= MAX_SCRATCH ? scratch_of((size_t)scratch_bytes) : NULL;
    if (!scratch) return UNSUITED;
    threads = (int)smaller(smaller(threads, MAX_THREADS), count);
    if (work < (double)CYCLES_PER_THREAD * threads) threads = (int)(work / CYCLES_PER_THREAD);
    /* While the pool serves another caller, this one works alone. */
    if (threads < 2 || pthread_mutex_trylock(&pool.owner)) {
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
    start_workers(threads - 1);
    pool.job = &job;
    pool.generation++;
    if (pool.sleeping) {
        pthread_mutex_lock(&pool.lock);
        pthread_cond_broadcast(&pool.wake);
        pthread_mutex_unlock(&pool.lock);
    }
    work_on(&job, 0, scratch);
    pool.job = NULL;
    for (unsigned spins = 1; pool.busy; spins++) relax((int)(spins % 1024));
    pthread_mutex_unlock(&pool.owner);
    return NULL;
}
