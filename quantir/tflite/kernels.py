"""The operators that may be written: those that TFLite Micro and all of LiteRT's modes run.

Nothing reaches a file unless it fits this table, and a test runs every entry in each runtime.
"""


class Kernel:
    def __init__(self, axes: int, options: str = "", **versions: int) -> None:
        self.axes = axes
        """The most that an operand or the result may have."""
        self.options = options and f"{options}Options"
        """The name of its table in the schema."""
        self.versions = versions
        """The types of data that it takes, each with the first version of the operator to do so."""


KERNELS = {
    **dict.fromkeys(["ABS", "CEIL", "FLOOR", "NEG", "ROUND", "SQRT"], Kernel(8, float32=1)),
    **dict.fromkeys(["COS", "EXP", "LOG", "SIN"], Kernel(8, float32=1)),
    **dict.fromkeys(["LOGISTIC", "TANH"], Kernel(8, float32=1, int8=2)),
    **dict.fromkeys(["LOGICAL_AND", "LOGICAL_OR"], Kernel(4, bool=1)),
    **dict.fromkeys(["MAXIMUM", "MINIMUM"], Kernel(4, float32=1, int8=2, int16=4, int32=1)),
    **dict.fromkeys(["REDUCE_MAX", "REDUCE_MIN"], Kernel(4, "Reducer", float32=1, int8=2)),
    "ADD": Kernel(4, "Add", float32=1, int8=2, int16=3, int32=1),
    "ARG_MAX": Kernel(4, "ArgMax", float32=1, int8=2),
    "ARG_MIN": Kernel(4, "ArgMin", float32=1, int8=2),
    "AVERAGE_POOL_2D": Kernel(4, "Pool2D", float32=1, int8=2, int16=3),
    "BATCH_MATMUL": Kernel(4, "BatchMatMul", float32=1, int8=2, int16=3),
    "BROADCAST_TO": Kernel(4, float32=2, int8=3, uint8=2, int16=3, int32=2, bool=2),
    "CAST": Kernel(8, float32=1, int8=3, int16=1, int32=1, bool=1),
    "CONCATENATION": Kernel(4, "Concatenation", float32=1, int8=2, int16=3, int32=1, bool=1),
    "CONV_2D": Kernel(4, "Conv2D", float32=1, int8=3, int16=4),
    "CUMSUM": Kernel(4, "Cumsum", float32=1),
    "DEPTHWISE_CONV_2D": Kernel(4, "DepthwiseConv2D", float32=1, int8=3, int16=5),
    "DEQUANTIZE": Kernel(8, int8=2, int16=3),
    "DIV": Kernel(4, "Div", float32=1, int32=1),
    "EQUAL": Kernel(4, float32=1, int32=1, bool=1),
    "FLOOR_MOD": Kernel(4, float32=1),
    "FULLY_CONNECTED": Kernel(2, "FullyConnected", float32=1, int8=4),
    "GATHER": Kernel(8, "Gather", float32=1, int8=2),
    "GATHER_ND": Kernel(8, float32=1, int8=1),
    "HARD_SWISH": Kernel(4, "HardSwish", int8=1),
    "LEAKY_RELU": Kernel(4, "LeakyRelu", int8=1),
    "LESS": Kernel(4, float32=1, int32=1),
    "LESS_EQUAL": Kernel(4, float32=1, int32=1, int64=1),
    "LOGICAL_NOT": Kernel(8, bool=1),
    "LOG_SOFTMAX": Kernel(4, float32=1),
    "MAX_POOL_2D": Kernel(4, "Pool2D", float32=1, int8=2, int16=3),
    "MEAN": Kernel(4, "Reducer", float32=1, int8=2, int16=3),
    "MUL": Kernel(4, "Mul", float32=1, int8=2, int16=4, int32=1),
    "NOT_EQUAL": Kernel(4, bool=1),
    "PADV2": Kernel(4, float32=1, int8=2, int16=3, int32=1),
    "QUANTIZE": Kernel(8, float32=1, int8=1, uint8=1, int16=1, int32=1),
    "RESHAPE": Kernel(8, float32=1, int8=1, uint8=1, int16=1, int32=1, int64=1, bool=1),
    "RESIZE_BILINEAR": Kernel(4, "ResizeBilinear", float32=1, int8=2),
    "RESIZE_NEAREST_NEIGHBOR": Kernel(4, "ResizeNearestNeighbor", float32=1, int8=2, int16=4),
    "SELECT_V2": Kernel(4, float32=1, int8=1, int16=1),
    "SLICE": Kernel(4, float32=1, int8=2, int16=4, int32=1, bool=1),
    "SOFTMAX": Kernel(4, "Softmax", float32=1, int8=2),
    "STRIDED_SLICE": Kernel(4, "StridedSlice", float32=1, int8=2, int16=2, int32=1, bool=3),
    "SUB": Kernel(4, "Sub", float32=1, int8=2, int16=3, int32=1),
    "SUM": Kernel(4, "Reducer", float32=1, int8=2, int16=2),
    "TRANSPOSE": Kernel(4, float32=1, int8=2, int16=5),
}
