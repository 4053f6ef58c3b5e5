/* The names by which Python and the kernels understand each other. Their numbers exist only here:
 * module.c hands them to interface.py. */
#ifndef QUANTIR_INTERFACE_H
#define QUANTIR_INTERFACE_H

#include "kernel.h"

#define AS_ENUM(name) name,
#define AS_FIELD(name) int64_t name;
#define AS_AXES(name) int64_t name[AXES];

/* What the `describe` kernel says of its instruction set. vectors.h explains each. */
#define TRAITS(X) X(lanes) X(rows) X(panel) X(dot_saturates)
typedef struct {
    TRAITS(AS_FIELD)
} Traits;

/* The product kernel */

enum {
    AXES = 3,             /* spatial ones. Those that the input lacks have size 1 */
    EXACT_TAPS = 64,      /* so many products of codes stay below 2^22, and are exact in floats */
    WINOGRAD_DEPTH = 896, /* four times a sum over so many channels fits in 32 bits */
    ROUNDED_CHUNK = 32,   /* so many products of 4 by 8 bits, added in pairs, fit in 16 bits */
};

/* Each has a row in kernels/methods.h. */
#define METHODS(X)      \
    X(CODES)            \
    X(BYTES)            \
    X(WINOGRAD)         \
    X(WIDE_CODES)       \
    X(FLOATS)           \
    X(FLOAT16S)         \
    X(BFLOAT16S)        \
    X(LOW_BITS)         \
    X(LOW_BITS_OFFSET)  \
    X(LOW_BITS_LEVELS)  \
    X(LOW_BITS_ROUNDED) \
    X(DEPTHWISE)        \
    X(WIDE_DEPTHWISE)   \
    X(SUM_POOL)         \
    X(MAX_POOL)
enum { METHODS(AS_ENUM) METHOD_COUNT };

/* How numbers are stored, which an operand's item size does not tell. */
#define STORAGES(X) X(AS_FLOAT32) X(AS_FLOAT16) X(AS_BFLOAT16) X(AS_CODES)
typedef enum { STORAGES(AS_ENUM) STORAGE_COUNT } Storage;

/* The operands: name, item size, rank, flags. */
#define SLOTS(X)                                                                        \
    X(SETTINGS, 8, 1, CONTIGUOUS)                                                       \
    X(INPUT, ANY, ANY, 0)                                                               \
    X(INPUT_ZERO_POINT, 1, 0, OPTIONAL)                                                 \
    X(OUTPUT, ANY, 2, WRITTEN) /* [pixels, filters] */                                  \
    X(WEIGHTS, ANY, ANY, OPTIONAL | CONTIGUOUS)                                         \
    X(WEIGHT_ZERO_POINTS, 4, 1, OPTIONAL) /* floats, one for each filter or for all */  \
    /* For low bits. The first two are [filters, bytes]. */                             \
    X(BLOCK_SCALES, 1, 2, OPTIONAL | CONTIGUOUS)                                        \
    X(BLOCK_ZERO_POINTS, 1, 2, OPTIONAL | CONTIGUOUS)                                   \
    X(BLOCK_INDICES, 4, 1, OPTIONAL | CONTIGUOUS) /* of each position that is summed */ \
    X(LEVELS, 4, 1, OPTIONAL | CONTIGUOUS)        /* what each code stands for */       \
    /* For BYTES. What was taken out of WEIGHTS so that no sum saturates, which word */ \
    /* of the patch that is, and where each panel's share of both begins. */            \
    X(EXCESS_WEIGHTS, 1, 2, OPTIONAL | CONTIGUOUS)                                      \
    X(EXCESS_WORDS, 4, 1, OPTIONAL | CONTIGUOUS)                                        \
    X(EXCESS_STARTS, 4, 1, OPTIONAL | CONTIGUOUS)                                       \
    X(WEIGHT_SUMS, 4, 1, OPTIONAL) /* they correct for the input's zero point */        \
    /* The epilogue's. */                                                               \
    X(INTEGER_BIAS, 4, 1, OPTIONAL)                                                     \
    X(SCALE, 4, 1, OPTIONAL)                                                            \
    X(SCALE_FACTOR, 4, 1, OPTIONAL)                                                     \
    X(BIAS, 4, 1, OPTIONAL)                                                             \
    X(REQUANTIZATION, 4, 2, OPTIONAL)                                                   \
    X(RESCALING, 4, 2, OPTIONAL) /* in fixed point, instead: see fixed_point.h */       \
    X(WIDE_RESCALING, 8, 2, OPTIONAL | CONTIGUOUS) /* instead of all those */           \
    X(RESIDUAL, ANY, 2, OPTIONAL)                                                       \
    X(ENTRIES, 1, 1, OPTIONAL | CONTIGUOUS) /* then each code is looked up in these */  \
    /* Last, a program. It reads those results, and the operands that follow it. */     \
    X(PROGRAM, 4, 1, OPTIONAL | CONTIGUOUS)
#define AS_SLOT(name, itemsize, rank, flags) name,
enum { SLOTS(AS_SLOT) SLOT_COUNT };

#define SETTING_FIELDS(X)                                                               \
    X(method)                                                                           \
    X(groups)                                                                           \
    X(filters)                                                                          \
    X(channels_last)                                                                    \
    X(signed_input)                                                                     \
    X(signed_weights)                                                                   \
    X(stacked) /* each batch entry has its own weights */                               \
    X(paired)  /* for BYTES: two words' products fit in 16 bits too */                  \
    /* For low bits. */                                                                 \
    X(bits)                                                                             \
    X(whole_words) /* no word of codes spans two blocks, and the blocks are in order */ \
    X(high_first)  /* of a byte's two codes */                                          \
    X(scale_storage)                                                                    \
    X(zero_point_storage)                                                               \
    X(weight_storage) /* each dequantized weight is rounded to this */                  \
    X(rounded_block)  /* of the input */                                                \
    /* For the epilogue. */                                                             \
    X(result_size) /* in bytes, before any program */                                   \
    X(signed_residual)                                                                  \
    X(residual_first) /* the order of the quantized addends, which moves ties */
/* `outputs` of 0 mean as many as inputs. */
#define WINDOW_FIELDS(X) X(kernel) X(strides) X(dilations) X(pads) X(outputs)
typedef struct {
    SETTING_FIELDS(AS_FIELD)
    WINDOW_FIELDS(AS_AXES)
} Settings;

/* The rows of the REQUANTIZATION operand. Those from OWN_RATIO on are for a residual. */
#define REQUANTIZATION_ROWS(X) \
    X(MULTIPLIER)              \
    X(ZERO_POINT)              \
    X(LOW)                     \
    X(HIGH)                    \
    X(OWN_RATIO)               \
    X(RESIDUAL_RATIO)          \
    X(OFFSET)                  \
    X(SUM_LOW)                 \
    X(SUM_HIGH)
enum { REQUANTIZATION_ROWS(AS_ENUM) TABLE_ROWS };

/* The rows of the WIDE_RESCALING operand. */
#define WIDE_ROWS(X) X(WIDE_BIAS) X(WIDE_MULTIPLIER) X(WIDE_SHIFT) X(WIDE_ZERO_POINT)
enum { WIDE_ROWS(AS_ENUM) WIDE_ROW_COUNT };

/* Programs */

enum { MAX_INPUTS = 16, MAX_NUMBERS = 32, MAX_REGISTERS = 128 };
_Static_assert(SLOT_COUNT + MAX_INPUTS - 1 <= MAX_OPERANDS, "a product has too many operands");

/* A word is a float32 or an int32, which a register holds as it is. The others become floats. */
#define ELEMENTS(X) X(WORDS) X(HALF_FLOATS) X(BRAIN_FLOATS) X(UINT16S) X(INT16S) X(UINT8S) X(INT8S)
typedef enum { ELEMENTS(AS_ENUM) ELEMENTS_COUNT } Elements;

/* name, cycles per vector, result */
#define OPERATIONS(X)                                                       \
    X(ADD, 1, a + b)                                                        \
    X(SUB, 1, a - b)                                                        \
    X(MUL, 1, (a * b))                                                      \
    X(DIV, 4, a / b)                                                        \
    X(MIN, 1, minimum(a, b))                                                \
    X(MAX, 1, maximum(a, b))                                                \
    X(NEG, 1, -a)                                                           \
    X(ABS, 1, magnitude(a))                                                 \
    X(SQRT, 5, square_root(a))                                              \
    X(ROUND, 1, round_even(a))                                              \
    X(EXP, 8, exponential(a))                                               \
    X(EXPM1, 12, exponential_less_one(a))                                   \
    X(ERF, 10, error_function(a))                                           \
    X(TANH, 10, hyperbolic_tangent(a))                                      \
    X(SIGMOID, 10, sigmoid(a))                                              \
    X(SIN, 8, sine(a, false))                                               \
    X(COS, 8, sine(a, true))                                                \
    X(LESS, 1, choose(a < b, splat(1), splat(0)))                           \
    X(WHERE, 2, choose(a != 0, b, c))                                       \
    X(FMA, 2, fused_multiply_add(a, b, c))                                  \
    X(TO_FLOAT16, 2, round_to_float16(a))                                   \
    X(TO_BFLOAT16, 3, round_to_bfloat16(a))                                 \
    X(SATURATE, 2, at_most(at_least(round_even(a), b), c))                  \
    X(ROUND_AWAY, 3, round_away(a))                                         \
    X(QUANTIZE, 4, round_even(a / b) + c)                                   \
    /* Two of those in one, with the same roundings. */                     \
    X(SUB_MUL, 2, ((a - b) * c))                                            \
    X(SUB_DIV, 4, (a - b) / c)                                              \
    X(MUL_MUL, 2, (a * b * c))                                              \
    X(MUL_ADD, 2, (a * b + c))                                              \
    X(ADD_MUL, 2, ((a + b) * c))                                            \
    X(MAX_MIN, 2, minimum(maximum(a, b), c))                                \
    X(SIGMOID_MUL, 10, (sigmoid(a) * c))                                    \
    /* On int32, which wraps. The last three are the steps of a rescale. */ \
    X(TO_INTS, 1, round_to_ints(a))                                         \
    X(TO_FLOATS, 1, to_floats((Ints)a))                                     \
    X(INT_ADD, 1, (Words)a + (Words)b)                                      \
    X(INT_SUB, 1, (Words)a - (Words)b)                                      \
    X(INT_MUL, 2, ((Words)a * (Words)b))                                    \
    X(INT_DIV, 8, quotient((Ints)a, (Ints)b))                               \
    X(MUL_HIGH, 5, high_part((Ints)a, (Ints)b))                             \
    X(INT_MIN_OF, 1, choose((Ints)a < (Ints)b, a, b))                       \
    X(INT_MAX_OF, 1, choose((Ints)a > (Ints)b, a, b))                       \
    X(LIFT, 2, lift((Words)a, (Words)b, (Words)c))                          \
    X(HIGH_PRODUCT, 3, high_product((Words)a, (Words)b, (Words)c))          \
    X(ROUNDING_SHIFT, 3, rounding_shift((Ints)a, (Ints)b, (Ints)c))

#define AS_OPCODE(name, cycles, result) DO_##name,
enum { OPERATIONS(AS_OPCODE) OPERATION_COUNT };

/* The reduce kernel */

#define FOLDS(X) X(FLOAT_SUM) X(INT32_SUM) X(LARGEST) X(LEAST)
typedef enum { FOLDS(AS_ENUM) FOLD_COUNT } Fold;

#endif
