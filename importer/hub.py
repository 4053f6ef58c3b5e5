"""Fetches `hf://owner/repo/path.onnx` and its external data into the Hugging Face cache."""

import posixpath
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from urllib.parse import unquote

import onnx

from quantir.runtime.errors import InputError, QuantirError

SCHEME = "hf://"


@dataclass(frozen=True)
class HubFile:
    repo: str
    revision: str | None
    path: str

    @staticmethod
    def named(source: str) -> "HubFile":
        match = re.fullmatch(r"([^/@]+/[^/@]+)(?:@([^/]+))?/(.+)", source.removeprefix(SCHEME))
        if match is None or not _is_inside(match[3]):
            raise InputError(f"'{source}' does not have the form {SCHEME}owner/repo/path.onnx")
        return HubFile(match[1], match[2] and unquote(match[2]), match[3])

    def download(self) -> Path:
        try:
            import huggingface_hub  # noqa: PLC0415 (an optional dependency)
        except ImportError as error:
            raise QuantirError(
                f"{SCHEME} needs huggingface_hub: install quantir's 'hub' extra"
            ) from error
        try:
            path = huggingface_hub.hf_hub_download(self.repo, self.path, revision=self.revision)
        except Exception as error:  # the hub's errors and its HTTP client's share no other base
            reason = " ".join(str(error).split())
            raise InputError(f"cannot fetch '{self.path}' from {self.repo}: {reason}") from error
        return Path(path)

    def download_external_data(self, model: onnx.ModelProto) -> None:
        bodies = [node for function in model.functions for node in function.node]
        tensors = (*model.graph.initializer, *_tensors([*model.graph.node, *bodies]))
        locations = {
            str(entry.value)
            for tensor in tensors
            if tensor.data_location == onnx.TensorProto.EXTERNAL
            for entry in tensor.external_data
            if entry.key == "location"
        }
        for location in sorted(filter(_is_inside, locations)):  # the importer refuses the others
            path = posixpath.normpath(posixpath.join(posixpath.dirname(self.path), location))
            replace(self, path=path).download()


def _is_inside(path: str) -> bool:
    return not path.startswith("/") and ".." not in re.split(r"[/\\]", path)


def _tensors(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.TensorProto]:
    for node in nodes:
        for attribute in node.attribute:
            yield attribute.t
            yield from attribute.g.initializer
            yield from _tensors(attribute.g.node)
