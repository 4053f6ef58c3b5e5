/* Interprets a small program of elementwise operations, on registers of up to CHUNK numbers that
 * stay in the nearest cache. The elementwise kernel is one, and a product may end in one. */

enum { CHUNK = 512 };

/* The registers are the numbers, the inputs and then the results. An instruction writes none that
 * it reads. */
typedef struct {
    int32_t operation, to, a, b, c;
} Instruction;

/* Stored as the counts of its numbers and inputs, the numbers' bits, the `Elements` of the result
 * and of the inputs, and then the instructions. */
typedef struct {
    int64_t numbers, inputs, length, registers, cycles;
    Elements result;
    const int32_t *bits, *elements;
    const Instruction *instructions;
} Program;

/* Groups of PANEL numbers, `step` bytes apart. With a step of 0 one group stands for all. */
typedef struct {
    char *at;
    int64_t step;
} Register;

/* What a worker keeps between the chunks of one job. */
typedef struct {
    Register registers[MAX_REGISTERS];
    struct {
        const char *data;
        int64_t rows, width;
    } held[MAX_INPUTS]; /* so that an input that repeats is read once */
    _Alignas(CACHE_LINE) Words numbers[MAX_NUMBERS][VECTORS];
    float storage[][CHUNK + PANEL];
} Machine;

static Status read_program(Program *program, const Tensor *stored) {
#define AS_CYCLES(name, cycles, result) cycles,
    static const int cycles[] = {OPERATIONS(AS_CYCLES)};
    const int32_t *code = (const int32_t *)stored->data;
    REQUIRE(stored->shape[0] > 2);
    int64_t numbers = code[0], inputs = code[1], given = numbers + inputs;
    int64_t length = (stored->shape[0] - 3 - given) / 5;
    REQUIRE(numbers >= 0 && numbers <= MAX_NUMBERS && inputs > 0 && inputs <= MAX_INPUTS &&
            length > 0);
    const int32_t *elements = code + 2 + numbers;
    for (int i = 0; i <= inputs; i++) REQUIRE(elements[i] >= 0 && elements[i] < ELEMENTS_COUNT);
    *program = (Program){numbers,  inputs,       length,
                         given,    inputs,       (Elements)*elements,
                         code + 2, elements + 1, (const Instruction *)(elements + 1 + inputs)};
    for (int64_t i = 0; i < length; i++) {
        Instruction next = program->instructions[i];
        REQUIRE(next.operation >= 0 && next.operation < OPERATION_COUNT);
        REQUIRE((next.a | next.b | next.c) >= 0 &&
                larger(larger(next.a, next.b), next.c) < program->registers);
        REQUIRE(next.to >= given && next.to <= program->registers && next.to < MAX_REGISTERS);
        program->registers += next.to == program->registers;
        program->cycles += cycles[next.operation];
    }
    return NULL;
}

INLINE int64_t machine_bytes(const Program *program) {
    return (int64_t)sizeof(Machine) +
           (program->registers - program->numbers + 1) * 4 * (CHUNK + PANEL);
}

static void reset_machine(Machine *machine, const Program *program) {
    memset(machine->held, 0, sizeof machine->held);
    for (int64_t i = 0; i < program->numbers; i++) {
        EACH_VECTOR machine->numbers[i][v] = splat_word(program->bits + i);
        machine->registers[i] = (Register){(char *)machine->numbers[i], 0};
    }
}

/* `rows` of `width` elements. In a register the rows are `pitch` apart: `width`, or else PANEL. */
typedef struct {
    int64_t rows, width, pitch, groups;
} Chunk;

/* The step from group to group, if the matrix is laid out in whole groups. Otherwise 0. */
INLINE int64_t step_in(Matrix x, int64_t size, Chunk chunk) {
    if (x.stride != size || chunk.rows * chunk.width != chunk.groups * PANEL) return 0;
    if (chunk.rows == 1 || x.row_stride == chunk.width * size) return PANEL * size;
    return chunk.width == PANEL ? x.row_stride : 0;
}

INLINE void load_input(const Program *program, Machine *machine, int input, Matrix x, Chunk chunk) {
    Elements elements = (Elements)program->elements[input];
    Register *own = &machine->registers[program->numbers + input];
    __typeof__(*machine->held) *held = &machine->held[input];
    if (held->data == x.data && held->rows >= chunk.rows && held->width == chunk.width) return;
    bool repeats = x.stride == 0 || x.row_stride == 0;
    *held = (__typeof__(*held)){repeats ? x.data : NULL, chunk.rows, chunk.width};
    int64_t step = elements == WORDS ? step_in(x, 4, chunk) : 0;
    if (step) {
        *own = (Register){x.data, step};
        return;
    }
    bool is_one_row = x.row_stride == 0 || chunk.rows == 1;
    bool is_one_group = is_one_row && (x.stride == 0 || chunk.pitch == PANEL);
    float *to = machine->storage[input];
    if (is_one_group) chunk = (Chunk){1, x.stride ? chunk.width : PANEL, PANEL, 1};
    /* What was left in unused lanes might be subnormal, and slow. */
    for (int64_t group = chunk.pitch > chunk.width ? 0 : chunk.groups - 1; group < chunk.groups;
         group++)
        EACH_VECTOR store(to + group * PANEL + v * LANES, splat(1));
    read_rows(to, chunk.pitch, x, chunk.rows, chunk.width, elements);
    *own = (Register){(char *)to, is_one_group ? 0 : PANEL_BYTES};
}

static void apply(int operation, Register to, Register first, Register second, Register third,
                  int64_t groups) {
#define AS_CASE(name, cycles, result)                                                           \
    case DO_##name:                                                                             \
        for (; groups; groups--) {                                                              \
            EACH_VECTOR {                                                                       \
                size_t i = v * sizeof(Words);                                                   \
                Floats a = load(first.at + i), b = load(second.at + i), c = load(third.at + i); \
                (void)b, (void)c;                                                               \
                store(to.at + i, (Floats)(result));                                             \
            }                                                                                   \
            to.at += to.step, first.at += first.step;                                           \
            second.at += second.step, third.at += third.step;                                   \
        }                                                                                       \
        break;
    switch (operation) { OPERATIONS(AS_CASE) }
}

static void run_program(const Program *program, Machine *machine, const Matrix *inputs,
                        Matrix output, int64_t rows, int64_t width, int64_t pitch) {
    Chunk chunk = {rows, width, pitch, divide_up(rows * pitch, PANEL)};
    for (int i = 0; i < program->inputs; i++) load_input(program, machine, i, inputs[i], chunk);
    int64_t size = size_of(program->result), step = step_in(output, size, chunk);
    Register *registers = machine->registers, to = {0};
    for (int64_t i = 0; i < program->length; i++) {
        Instruction next = program->instructions[i];
        Register a = registers[next.a], b = registers[next.b], c = registers[next.c];
        bool is_last = i == program->length - 1, varies = is_last || (a.step | b.step | c.step);
        to = (Register){(char *)machine->storage[next.to - program->numbers],
                        varies ? PANEL_BYTES : 0};
        if (is_last && step && size == 4) to = (Register){output.data, step};
        apply(next.operation, registers[next.to] = to, a, b, c, varies ? chunk.groups : 1);
    }
    if (size < 4) {
        char *narrowed =
            step ? output.data : (char *)machine->storage[program->registers - program->numbers];
        narrow(narrowed, step ? step : PANEL * size, (float *)to.at, chunk.groups, program->result);
        to.at = narrowed;
    }
    if (step) return;
    if (pitch == width && output.row_stride == width * output.stride) width *= rows, rows = 1;
    for (int64_t row = 0; row < rows; row++)
        copy_run(output.data + row * output.row_stride, output.stride, to.at + row * pitch * size,
                 size, width, size);
}
