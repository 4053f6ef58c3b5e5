"""What to do about operators that quantir leaves out on purpose."""

_SEARCHES = ("BeamSearch", "GreedySearch", "Sampling", "WhisperBeamSearch")
_BY_DOMAIN = {
    "com.microsoft.nchwc": "ONNX Runtime wrote it for one processor, so use the original model"
    " or save it at ORT_ENABLE_EXTENDED",
    "ai.onnx.ml": "convert the model to tensor operators, as Hummingbird does, or export only its"
    " neural network",
    "ai.onnx.contrib": "export the model without its pre- and post-processing",
    "ai.onnx.preview.training": "export the model for inference",
}
_BY_OPERATOR = {
    **{
        ("com.microsoft", name): "export the encoder and the decoder as models of their own, and"
        " search outside them"
        for name in _SEARCHES
    },
    ("ai.onnx.ml", "ZipMap"): "export the model with the option zipmap=False",
    ("", "ImageDecoder"): "decode the image outside the model",
}


def remedy(domain: str, op_type: str) -> str:
    """The end of the message that refuses an operator."""
    advice = _BY_OPERATOR.get((domain, op_type)) or _BY_DOMAIN.get(domain)
    return f"; {advice}" if advice else ""
