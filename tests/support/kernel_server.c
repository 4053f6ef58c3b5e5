/* Runs kernels for another process, under sanitizers or an emulator. Each operand gets an
 * allocation of exactly its own extent, so that a sanitizer sees any access beyond it. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "kernel.h"

static void receive(void *to, size_t bytes) {
    if (bytes && fread(to, bytes, 1, stdin) != 1) exit(0);
}

int main(void) {
    for (;;) {
        struct {
            char set[16], kernel[32];
            int64_t threads, count;
        } request;
        struct {
            int64_t present, bytes, offset;
        } extents[MAX_OPERANDS] = {{0}};
        Tensor operands[MAX_OPERANDS] = {{0}};
        char *memory[MAX_OPERANDS] = {0};
        receive(&request, sizeof request);
        for (int i = 0; i < request.count; i++) {
            receive(&extents[i], sizeof extents[i]);
            if (!extents[i].present) continue;
            receive(&operands[i].itemsize, sizeof(Tensor) - offsetof(Tensor, itemsize));
            int64_t first = extents[i].present - 1; /* of the operands that lie in this memory */
            if (first == i) {
                memory[i] = malloc((size_t)extents[i].bytes);
                receive(memory[i], (size_t)extents[i].bytes);
            }
            operands[i].data = memory[first] + extents[i].offset;
        }
        int set = 0;
        while (strcmp(instruction_set(set)->name, request.set)) set++;
        const Kernel *kernel = find_kernel(instruction_set(set), request.kernel);
        Status status = run_kernel(kernel, operands, (int)request.threads);
        putchar(!status ? 'D' : status == UNSUITED ? 'U' : 'E');
        for (int i = 0; i < request.count; i++) {
            bool written = !status && extents[i].present && kernel->operands[i].flags & WRITTEN;
            putchar(written);
            if (written)
                fwrite(memory[extents[i].present - 1], 1, (size_t)extents[i].bytes, stdout);
        }
        for (int i = 0; i < request.count; i++) free(memory[i]);
        fflush(stdout);
    }
}
