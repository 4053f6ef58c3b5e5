"""Print a model's typed IR."""

import argparse

from quantir.cli.options import (
    add_dim_argument,
    add_fusion_argument,
    add_model_arguments,
    limits_of,
)
from quantir.model import from_onnx


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    add_fusion_argument(parser)
    add_dim_argument(parser)


def execute(arguments: argparse.Namespace) -> int:
    print(
        from_onnx(
            arguments.model,
            fuse_qdq=arguments.fuse_qdq,
            limits=limits_of(arguments),
            shapes=dict(arguments.dim),
        )
    )
    return 0
