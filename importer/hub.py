"""Fetches `hf://owner/repo/path.onnx` and its external data into the Hugging Face cache."""

import posixpath
import re
from dataclasses import dataclass, replace
from pathlib import Path

import onnx

from quantir.importer.external_data import data_locations
from quantir.runtime.errors import InputError, QuantirError

SCHEME = "hf://"


@dataclass(frozen=True)
class HubFile:
    repo_type: str
    repo: str
    revision: str | None
    path: str

    @staticmethod
    def named(source: str) -> "HubFile":
        try:
            from huggingface_hub import parse_hf_uri  # noqa: PLC0415 (an optional dependency)
        except ImportError as error:
            raise QuantirError(
                f"{SCHEME} needs a recent huggingface_hub: install quantir's 'hub' extra"
            ) from error
        fault = f"'{source}' does not have the form {SCHEME}owner/repo/path.onnx"
        try:
            uri = parse_hf_uri(source)
        except ValueError as error:
            raise InputError(f"{fault}: {error}") from error
        if uri.is_bucket or not uri.path_in_repo or not _is_inside(uri.path_in_repo):
            raise InputError(fault)
        return HubFile(uri.type, uri.id, uri.revision, uri.path_in_repo)

    def download(self) -> Path:
        from huggingface_hub import hf_hub_download  # noqa: PLC0415 (an optional dependency)

        try:
            path = hf_hub_download(
                self.repo, self.path, repo_type=self.repo_type, revision=self.revision
            )
        except Exception as error:  # the hub's errors and its HTTP client's share no other base
            reason = " ".join(str(error).split())
            raise InputError(f"cannot fetch '{self.path}' from {self.repo}: {reason}") from error
        return Path(path)

    def download_external_data(self, model: onnx.ModelProto) -> None:
        for location in filter(_is_inside, data_locations(model)):  # the importer refuses the rest
            path = posixpath.normpath(posixpath.join(posixpath.dirname(self.path), location))
            replace(self, path=path).download()


def _is_inside(path: str) -> bool:
    return not path.startswith("/") and ".." not in re.split(r"[/\\]", path)
