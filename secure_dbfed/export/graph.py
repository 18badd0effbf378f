"""The ONNX graph: named columns in, the exported scorer in the middle, and labels out."""

import json
import logging
import warnings
from collections.abc import Mapping
from importlib.metadata import version

import numpy as np
import onnx
import torch
from onnx import TensorProto, compose, helper
from torch import Tensor, nn

from secure_dbfed.data.schema import EXCEL_ERRORS, Schema
from secure_dbfed.errors import InputError, listing
from secure_dbfed.export.columns import cells_of, groups_of
from secure_dbfed.export.nodes import OWN, Nodes
from secure_dbfed.export.reasons import Reasons
from secure_dbfed.export.scorer import Encoder, Scorer
from secure_dbfed.models.spec import ModelSpec

_OPSET = 20  # the first with regular expressions
_OUTPUTS = "scores", "prediction", "reasons"


class _Whole(nn.Module):
    def __init__(self, encoder: nn.Module, scorer: Scorer, reasons: Reasons | None) -> None:
        super().__init__()
        self.encoder, self.scorer, self.reasons = encoder, scorer, reasons

    def forward(self, cells: Tensor, known: Tensor | None = None) -> tuple[Tensor, ...]:
        rows = self.encoder(cells)
        explained = [self.reasons(rows, known)] if self.reasons else []
        return *self.scorer(rows, known), *explained


def onnx_model(
    spec: ModelSpec,
    network: nn.Module,
    schema: Schema | None,
    origin: Mapping[str, str],
    reasons: Reasons | None = None,
) -> bytes:
    """With a table's `schema` each column is an input. Otherwise one tensor is.

    `origin` says which model it is, and joins the metadata.
    """
    front, shape, outputs = Nodes(), spec.input_shape, _OUTPUTS[: 2 + bool(reasons)]
    encoder = Encoder(schema.inputs, spec.scaling) if schema else nn.Identity()
    if schema:
        cells = [front.add("Unsqueeze", cells_of(front, schema, c), [1]) for c in schema.inputs]
        rows = front.add("Concat", *cells, axis=1)
        example = [torch.zeros(3, len(cells), dtype=torch.float64)]
    else:
        rows = front.input("pixels" if spec.images else "inputs", TensorProto.FLOAT, *shape)
        example = [torch.zeros(3, *shape)]
    fed = [rows]
    if spec.needs_groups:
        group = groups_of(front, schema) if schema else front.input("group", TensorProto.INT64)
        # A row of another group must fail, as it does in `predict`. One without any has -1.
        known = front.add("Where", front.add("Less", group, -1), len(spec.groups), group)
        fed.append(front.add("Gather", np.arange(-1, len(spec.groups)), front.add("Add", known, 1)))
        example.append(torch.zeros(3, dtype=torch.int64))
    if clashes := [one.name for one in front.inputs if one.name in outputs]:
        raise InputError(
            f"An exported model has the outputs {listing(outputs)}, so it cannot take the "
            f"column {listing(clashes)}. Rename that column, and train again."
            + " Or export it with --reasons 0."
            * (clashes == ["reasons"])
        )
    model = _exported(_Whole(encoder, Scorer(spec, network), reasons).eval(), example)
    _surround(model.graph, front, fed, spec, reasons)
    model.producer_name, model.producer_version = "secure-dbfed", version("secure-dbfed")
    names = {"classes": list(spec.classes), "groups": list(spec.groups), "format_version": 1}
    if schema:  # text cannot be fed as a number, so whoever reads a file needs these
        taken = {one.name for one in front.inputs}
        numbers = [c for c in schema.columns if c.name in taken and c.is_quantity]
        markers = list(dict.fromkeys(["", *schema.missing, *EXCEL_ERRORS]))
        names["missing"] = {c.name: [*markers, *c.missing] for c in numbers}
        names["dates"] = [c.name for c in numbers if c.type == "date"]
    listed = {key: json.dumps(value) for key, value in names.items()}
    helper.set_model_props(model, listed | dict(origin))
    onnx.checker.check_model(model)
    return bytes(model.SerializeToString())


def _exported(scorer: nn.Module, example: list[torch.Tensor]) -> onnx.ModelProto:
    rows, log = torch.export.Dim("rows"), logging.getLogger("torch.onnx")
    level = log.level
    log.setLevel(logging.ERROR)  # it lists the optional packages that it misses
    try:
        with warnings.catch_warnings(action="ignore"), torch.no_grad():
            program = torch.onnx.export(
                scorer,
                tuple(example),
                dynamo=True,
                dynamic_shapes=[{0: rows}] * len(example),
                opset_version=_OPSET,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).partition("\n")[0]
        raise InputError(f"PyTorch cannot express this network in ONNX: {cause}") from error
    finally:
        log.setLevel(level)
    assert program is not None
    model = compose.add_prefix(program.model_proto, OWN)
    graph = model.graph
    for part in (graph, *graph.node, *graph.value_info, *graph.initializer):
        del part.metadata_props[:]  # they hold the paths of source files on this machine
    return model


def _surround(
    graph: onnx.GraphProto, front: Nodes, fed: list[str], spec: ModelSpec, reasons: Reasons | None
) -> None:
    for source, inner in zip(fed, graph.input, strict=True):
        front.add("Identity", source, name=inner.name)
    back, labels = Nodes("back"), spec.labels
    labels = labels.astype(object) if labels.dtype.kind == "U" else labels
    back.add("Identity", graph.output[0].name, name="scores")
    back.add("Gather", labels, graph.output[1].name, name="prediction")
    outputs = [
        helper.make_tensor_value_info("scores", TensorProto.FLOAT, ["rows", len(labels)]),
        helper.make_tensor_value_info(
            "prediction", helper.np_dtype_to_tensor_dtype(labels.dtype), ["rows"]
        ),
    ]
    if reasons:
        back.add("Gather", np.array(reasons.names, object), graph.output[2].name, name="reasons")
        shape = "rows", reasons.count
        outputs.append(helper.make_tensor_value_info("reasons", TensorProto.STRING, shape))
    nodes = [*front.nodes, *graph.node, *back.nodes]
    for field, content in (graph.node, nodes), (graph.input, front.inputs), (graph.output, outputs):
        del field[:]
        field.extend(content)
