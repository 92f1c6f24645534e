"""`fastlr export`."""

from fastlr.cli.flags import check_output
from fastlr.model import storage
from fastlr.shipping.exporting import export, is_onnx


def run(model: str, output: str) -> None:
    if is_onnx(output):
        check_output(output, [model])
    export(storage.load(model), output)
