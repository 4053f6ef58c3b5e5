"""The IR's primitives. Use them as `from quantir.runtime import primitives as p`."""

from quantir.runtime.ir import primitive as _records
from quantir.runtime.ir.types import Blocks
from quantir.runtime.primitives.casting import BITCAST, CAST, UNPACK
from quantir.runtime.primitives.containers import (
    CONCAT_FROM_SEQUENCE,
    OPTIONAL,
    OPTIONAL_GET_ELEMENT,
    OPTIONAL_HAS_ELEMENT,
    SEQUENCE,
    SEQUENCE_AT,
    SEQUENCE_ERASE,
    SEQUENCE_INSERT,
    SEQUENCE_LENGTH,
    SPLIT_TO_SEQUENCE,
)
from quantir.runtime.primitives.control import CHECK, ENOUGH, IF, LOOP
from quantir.runtime.primitives.determinant import DET
from quantir.runtime.primitives.einsum import EINSUM
from quantir.runtime.primitives.elementwise import (
    ABS,
    ACOS,
    ACOSH,
    ADD,
    AND,
    ASIN,
    ASINH,
    ATAN,
    ATANH,
    CEIL,
    COS,
    COSH,
    DIV,
    EQUAL,
    ERF,
    EXP,
    EXPM1,
    FLOOR,
    FMOD,
    LESS,
    LESS_EQUAL,
    LOG,
    LOG1P,
    MAX,
    MIN,
    MOD,
    MUL,
    NEG,
    NOT,
    OR,
    POW,
    RATIONAL_SIGMOID,
    ROUND,
    SHIFT_LEFT,
    SHIFT_RIGHT,
    SIGMOID,
    SIGN,
    SIN,
    SINH,
    SQRT,
    SUB,
    TAN,
    TANH,
    WHERE,
    XOR,
)
from quantir.runtime.primitives.fixed_point.images import (
    DILATE,
    INTEGER_AVERAGE_POOL,
    INTEGER_RESIZE,
)
from quantir.runtime.primitives.fixed_point.rescaling import (
    QUANTIZE_AWAY,
    RESCALE,
    TABLE,
    Builtin,
    Scales,
)
from quantir.runtime.primitives.fixed_point.rows import INTEGER_NORMALIZE, MUL_HIGH, WIDE_SOFTMAX
from quantir.runtime.primitives.fixed_point.softmax import INTEGER_SOFTMAX
from quantir.runtime.primitives.fourier import DFT
from quantir.runtime.primitives.images.col2im import COL2IM
from quantir.runtime.primitives.images.pooling import AVERAGE_POOL, MAX_POOL, MAX_POOL_INDICES
from quantir.runtime.primitives.images.resizing import RESIZE, Resampling
from quantir.runtime.primitives.images.roi_align import ROI_ALIGN
from quantir.runtime.primitives.images.sampling import GRID_SAMPLE
from quantir.runtime.primitives.images.suppression import NON_MAX_SUPPRESSION
from quantir.runtime.primitives.images.window import AutoPad, Window
from quantir.runtime.primitives.indexing import (
    GATHER,
    GATHER_ELEMENTS,
    GATHER_ND,
    NONZERO,
    SCATTER_ELEMENTS,
    SCATTER_ND,
    Combine,
)
from quantir.runtime.primitives.linear import CONV, MATMUL
from quantir.runtime.primitives.quantized.integer import CONV_INTEGER, MATMUL_INTEGER
from quantir.runtime.primitives.quantized.levels import NEAREST_LEVEL
from quantir.runtime.primitives.quantized.qlinear import (
    QUANTIZED_ADD,
    QUANTIZED_AVERAGE_POOL,
    QUANTIZED_MEAN,
    QUANTIZED_MUL,
    QUANTIZED_SOFTMAX,
)
from quantir.runtime.primitives.quantized.quantization import (
    DEQUANTIZE,
    DYNAMIC_QUANTIZE,
    QUANTIZE,
    REQUANTIZE,
    ROUND_BLOCKS,
    SCALE_GROUPS,
)
from quantir.runtime.primitives.randomness import RANDOM
from quantir.runtime.primitives.reduction import (
    ARG_EXTREME,
    CUMULATE,
    NORMALIZE,
    REDUCE,
    SOFTMAX,
    TOP_K,
    Reduction,
)
from quantir.runtime.primitives.region import REGION
from quantir.runtime.primitives.shaping import (
    BROADCAST,
    CONCAT,
    PAD,
    RANGE,
    RESHAPE,
    SHAPE,
    SLICE,
    SQUEEZE,
    TILE,
    TRANSPOSE,
    UNSQUEEZE,
    PadMode,
)
from quantir.runtime.primitives.transformers.attention import ATTENTION, ROTARY
from quantir.runtime.primitives.transformers.cache_update import UPDATE_CACHE
from quantir.runtime.primitives.transformers.cached_attention import CACHED_ATTENTION
from quantir.runtime.primitives.transformers.experts import EXPERTS
from quantir.runtime.primitives.unique import UNIQUE

ELEMENTWISE = {p for p in _records.PRIMITIVES.values() if _records.Trait.ELEMENTWISE in p.traits}

CORE = frozenset({
    ADD, SUB, MUL, DIV, MOD, POW, MIN, MAX, EQUAL, LESS, AND, OR, XOR, WHERE,
    FLOOR, ROUND, SQRT, EXP, LOG, TANH, SIN, COS, ATAN, CAST, BITCAST, QUANTIZE, DEQUANTIZE, DFT,
    MATMUL, CONV, MATMUL_INTEGER, CONV_INTEGER, MAX_POOL, AVERAGE_POOL, REDUCE, CUMULATE, TOP_K,
    SHAPE, RANGE, RESHAPE, TRANSPOSE, SLICE, CONCAT, PAD, BROADCAST,
    GATHER, GATHER_ND, SCATTER_ND, NONZERO, IF, LOOP, CHECK, RANDOM,
})  # fmt: skip
"""What every decomposition ends in. ATAN and DFT could be approximated, but a model that takes a
spectrum's phase reads the signs of its last bits, and the matrices of a long DFT are vast."""

HOST = frozenset({
    SEQUENCE, SEQUENCE_AT, SEQUENCE_ERASE, SEQUENCE_INSERT, SEQUENCE_LENGTH, SPLIT_TO_SEQUENCE,
    CONCAT_FROM_SEQUENCE, OPTIONAL, OPTIONAL_GET_ELEMENT, OPTIONAL_HAS_ELEMENT,
})  # fmt: skip
"""Sequences and optionals hold no arithmetic, and are left to the host."""
