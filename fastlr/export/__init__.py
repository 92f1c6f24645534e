"""A model for places that have no fastlr: a folder that needs only NumPy, or an ONNX file."""

import os
from pathlib import Path

from fastlr.errors import InputError
from fastlr.export.folder import write_folder
from fastlr.model.flat import Flat
from fastlr.model.trained import Model


def is_onnx(path: str | os.PathLike[str]) -> bool:
    return Path(path).suffix.lower() == ".onnx"


def export(model: Model, path: str | os.PathLike[str]) -> None:
    if not os.fspath(path):
        raise InputError("name a folder to export to, or a file that ends in .onnx")
    if encoder := model.featuriser.encoder:
        raise InputError(
            f"an export cannot hold the encoder {encoder.description.name!r}; serve this model "
            "with fastlr, or train one without it"
        )
    if not is_onnx(path):
        write_folder(model, Path(path))
        return
    if model.featuriser.makes_features or not isinstance(model.scorer, Flat):
        this = "makes its own features" if model.featuriser.makes_features else "is a label tree"
        raise InputError(
            f"ONNX is for flat models of matrices, and this one {this}; export it to a folder"
        )
    from fastlr.export import onnx_file

    onnx_file.write(model, Path(path))
