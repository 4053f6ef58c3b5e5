from . import backend as backend
from . import ir as ir
from . import legalizing as legalizing
from .comparison.compare import compare as compare
from .coverage.survey import check as check
from .coverage.target import Target as Target
from .exporter.export import export as export
from .lowering.lower import lower as lower
from .model import Model as Model
from .model import TensorInfo as TensorInfo
from .model import from_onnx as from_onnx
from .model import load as load
from .op_converters.registry import load_plugin as load_plugin
from .quantizer.calibration.calibrate import calibrate as calibrate
from .quantizer.quantization import quantize as quantize
from .relax.export import to_relax as to_relax
from .runtime.errors import InputError as InputError
from .runtime.errors import LimitError as LimitError
from .runtime.errors import ModelError as ModelError
from .runtime.errors import QuantirError as QuantirError
from .runtime.errors import UnsupportedError as UnsupportedError
from .runtime.limits import Limits as Limits
from .session import InferenceSession as InferenceSession
from .session.patching import patch_onnxruntime as patch_onnxruntime
from .tflite.export import export_tflite as export_tflite
from .tosa.export import export_tosa as export_tosa

__version__: str
