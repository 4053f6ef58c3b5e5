/* All that the kernels need of the operating system: threads, aligned memory and the clock. */
#ifndef QUANTIR_OS_H
#define QUANTIR_OS_H

#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* NULL if there is none. */
void *allocate_aligned(size_t alignment, size_t bytes);
void free_aligned(void *memory);

/* One block of aligned memory for each thread, which is freed when the thread ends. */
void *thread_memory(void);
void set_thread_memory(void *memory);

int64_t nanoseconds(void);

/* It is never joined. Gives false if the system has no more threads. */
bool start_thread(void (*run)(void));
void yield_core(void);
/* Whoever changes the word calls `wake_sleepers` afterwards. */
void sleep_while(const _Atomic uint64_t *word, uint64_t value);
void wake_sleepers(void);

/* The child of a fork has none of its parent's threads. */
void after_fork(void (*reset)(void));

#endif
