"""quantir behind onnxruntime's interface."""

from quantir.runtime.plan.stopping import TerminatedError
from quantir.session.binding import IOBinding
from quantir.session.descriptions import ModelMetadata, NodeArg
from quantir.session.inference import InferenceSession

__all__ = ["IOBinding", "InferenceSession", "ModelMetadata", "NodeArg", "TerminatedError"]
