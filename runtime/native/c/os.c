/* The only file that includes the system's headers. Those of Windows define names that we use. */
#define _GNU_SOURCE
#include "os.h"

#include <stdlib.h>

static _Atomic int sleepers;

#ifdef _WIN32
#include <malloc.h>
#include <windows.h>

static SRWLOCK lock = SRWLOCK_INIT;
static CONDITION_VARIABLE woken = CONDITION_VARIABLE_INIT;
static DWORD memory_key;
static double nanoseconds_per_tick;

__attribute__((constructor)) static void initialize(void) {
    LARGE_INTEGER ticks_per_second;
    QueryPerformanceFrequency(&ticks_per_second);
    nanoseconds_per_tick = 1e9 / (double)ticks_per_second.QuadPart;
    memory_key = FlsAlloc(free_aligned);
}

void *allocate_aligned(size_t alignment, size_t bytes) { return _aligned_malloc(bytes, alignment); }
void free_aligned(void *memory) { _aligned_free(memory); }
void *thread_memory(void) { return FlsGetValue(memory_key); }
void set_thread_memory(void *memory) { FlsSetValue(memory_key, memory); }

int64_t nanoseconds(void) {
    LARGE_INTEGER ticks;
    QueryPerformanceCounter(&ticks);
    return (int64_t)((double)ticks.QuadPart * nanoseconds_per_tick);
}

static DWORD WINAPI enter(void *run) {
    ((void (*)(void))run)();
    return 0;
}

bool start_thread(void (*run)(void)) {
    HANDLE thread = CreateThread(NULL, 0, enter, (void *)run, 0, NULL);
    return thread && CloseHandle(thread);
}

void yield_core(void) { SwitchToThread(); }
void after_fork(void (*reset)(void)) {}

static void acquire(void) { AcquireSRWLockExclusive(&lock); }
static void release(void) { ReleaseSRWLockExclusive(&lock); }
static void await_waking(void) { SleepConditionVariableSRW(&woken, &lock, INFINITE, 0); }
static void wake_all(void) { WakeAllConditionVariable(&woken); }

#else
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <time.h>

static pthread_mutex_t lock;
static pthread_cond_t woken;
static pthread_key_t memory_key;

static void forget_sleepers(void) {
    pthread_mutex_init(&lock, NULL);
    pthread_cond_init(&woken, NULL);
    sleepers = 0;
}

__attribute__((constructor)) static void initialize(void) {
    forget_sleepers();
    after_fork(forget_sleepers);
    pthread_key_create(&memory_key, free_aligned);
}

void *allocate_aligned(size_t alignment, size_t bytes) {
    void *memory;
    return posix_memalign(&memory, alignment, bytes) ? NULL : memory;
}

void free_aligned(void *memory) { free(memory); }
void *thread_memory(void) { return pthread_getspecific(memory_key); }
void set_thread_memory(void *memory) { pthread_setspecific(memory_key, memory); }

int64_t nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000000LL + now.tv_nsec;
}

static void *enter(void *run) {
    ((void (*)(void))run)();
    return NULL;
}

/* The thread inherits the caller's CPU affinity. It blocks signals, which are Python's. */
bool start_thread(void (*run)(void)) {
    sigset_t all, previous;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &previous);
    pthread_t thread;
    bool started = !pthread_create(&thread, NULL, enter, (void *)run) && !pthread_detach(thread);
    pthread_sigmask(SIG_SETMASK, &previous, NULL);
    return started;
}

void yield_core(void) { sched_yield(); }
void after_fork(void (*reset)(void)) { pthread_atfork(NULL, NULL, reset); }

static void acquire(void) { pthread_mutex_lock(&lock); }
static void release(void) { pthread_mutex_unlock(&lock); }
static void await_waking(void) { pthread_cond_wait(&woken, &lock); }
static void wake_all(void) { pthread_cond_broadcast(&woken); }
#endif

void sleep_while(const _Atomic uint64_t *word, uint64_t value) {
    acquire();
    sleepers++;
    while (*word == value) await_waking();
    sleepers--;
    release();
}

void wake_sleepers(void) {
    if (!sleepers) return;
    acquire();
    wake_all();
    release();
}
