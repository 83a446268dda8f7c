"""The two formats: how a detector becomes the bytes of a file, and how those bytes are run."""

import io
import json
import traceback
from collections.abc import Callable, Mapping
from contextlib import redirect_stderr
from typing import Any

import torch
from torch import Tensor

from detlight.errors import UserError
from detlight.inference.export import onnx_ops, torch_ops
from detlight.inference.export.graph import trace
from detlight.inference.predictor import Predictor

LARGEST_ONNX_FILE = 2**31 - 2**24  # bytes of weights; Protocol Buffers end at 2 GB
OUTPUTS = ("boxes", "scores", "labels", "sigmas")

Run = Callable[[Tensor], Mapping[str, Tensor]]


def encode(predictor: Predictor, suffix: str) -> bytes:
    # Stack traces would put this computer's paths into the file.
    before, torch.fx.config.do_not_emit_stack_traces = torch.fx.config.do_not_emit_stack_traces, True
    try:
        with redirect_stderr(io.StringIO()):  # after an error, torch prints the whole graph
            return _encode_onnx(predictor) if suffix == ".onnx" else _encode_pt2(predictor)
    except Exception as error:  # the exporters share no narrower type
        raise UserError(f"{_culprit(predictor, error)} cannot be exported to {suffix}: {cause_of(error)}") from error
    finally:
        torch.fx.config.do_not_emit_stack_traces = before


def open_file(content: bytes, suffix: str) -> Run:
    return _open_onnx(content) if suffix == ".onnx" else torch.export.load(io.BytesIO(content)).module()


def _culprit(predictor: Predictor, error: Exception) -> str:
    """The innermost part that was running."""
    names = {id(module): name for name, module in predictor.detector.named_modules() if name}
    owners = [frame.f_locals.get("self") for frame, _ in traceback.walk_tb(error.__traceback__)]
    part = next((owner for owner in reversed(owners) if id(owner) in names), None)
    return "this model" if part is None else f"model.{names[id(part)]} ({type(part).__name__})"


def cause_of(error: BaseException) -> str:
    return cause_of(error.__cause__) if error.__cause__ else str(error).strip().partition("\n")[0][:300]


def _metadata(predictor: Predictor) -> dict[str, str]:
    """Each value is JSON. Label 1 is the first of `classes`."""
    values = {"classes": predictor.classes, "category_ids": predictor.category_ids}
    return {key: json.dumps(value) for key, value in (values | {"best_threshold": predictor.best_threshold}).items()}


def _encode_onnx(predictor: Predictor) -> bytes:
    if sum(weight.nbytes for weight in predictor.detector.state_dict().values()) > LARGEST_ONNX_FILE:
        raise UserError("its weights are beyond the format's limit of 2 GB; export to .pt2")
    program = trace(predictor.detector, predictor.size, onnx_ops.OPS)
    names = OUTPUTS[: len(program.graph_signature.user_outputs)]
    exported: Any = torch.onnx.export(
        program,
        output_names=names,
        opset_version=onnx_ops.OPSET,
        custom_translation_table=onnx_ops.translations(),
        verbose=False,
    )
    model = exported.model
    for node in model.graph.all_nodes():
        node.metadata_props.clear()
    for value in (*model.graph.inputs, *model.graph.outputs):
        axes = ("batch", "height", "width") if value.name == "images" else ("batch", "detections")
        value.shape = type(value.shape)([*axes, *value.shape[len(axes) :]])
    model.graph.metadata_props.clear()
    model.metadata_props.update(_metadata(predictor))
    return exported.model_proto.SerializeToString()


def _open_onnx(content: bytes) -> Run:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]
    return lambda images: dict(
        zip(names, map(torch.tensor, session.run(names, {"images": images.numpy()})), strict=True)
    )


def _encode_pt2(predictor: Predictor) -> bytes:
    file, program = io.BytesIO(), trace(predictor.detector, predictor.size, torch_ops.OPS)
    torch.export.save(program, file, extra_files=_metadata(predictor))
    return file.getvalue()
