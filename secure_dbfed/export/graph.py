"""The ONNX graph: named columns in, the exported scorer in the middle, and labels out."""

import json
import logging
import warnings
from collections.abc import Mapping
from importlib.metadata import version
from typing import Any

import numpy as np
import onnx
import torch
from onnx import TensorProto, compose, helper, numpy_helper
from torch import nn

from secure_dbfed.data import roles
from secure_dbfed.data.encoding import category_slots
from secure_dbfed.data.numbers import missing_codes
from secure_dbfed.data.schema import Column, Schema
from secure_dbfed.data.spelling import value_key
from secure_dbfed.errors import InputError, listing
from secure_dbfed.export.scorer import Encoder, Scorer
from secure_dbfed.models.spec import ModelSpec

_OPSET, _ML_OPSET = 18, 3
_OWN = "secure_dbfed/"  # keeps the graph's inner names apart from the users' columns
_OUTPUTS = "scores", "prediction"


def onnx_model(spec: ModelSpec, network: nn.Module, schema: Schema | None) -> bytes:
    """With a table's `schema` each column is an input. Otherwise one tensor is."""
    front, shape = _Nodes(), spec.input_shape
    if schema:
        network = nn.Sequential(Encoder(schema.inputs, spec.scaling), network)
        cells = [front.add("Unsqueeze", _cells(front, schema, c), [1]) for c in schema.inputs]
        rows = front.add("Concat", *cells, axis=1)
        example = [torch.zeros(3, len(cells), dtype=torch.float64)]
    else:
        rows = front.input("pixels" if spec.images else "inputs", TensorProto.FLOAT, *shape)
        example = [torch.zeros(3, *shape)]
    fed = [rows]
    if spec.needs_groups:
        group = _groups(front, schema) if schema else front.input("group", TensorProto.INT64)
        # A row without a known group must fail, as it does in `predict`, and not get any group's.
        known = front.add("Where", front.add("Less", group, 0), len(spec.groups), group)
        fed.append(front.add("Gather", np.arange(len(spec.groups)), known))
        example.append(torch.zeros(3, dtype=torch.int64))
    if clashes := [one.name for one in front.inputs if one.name in _OUTPUTS]:
        raise InputError(
            f"An exported model has the outputs {listing(_OUTPUTS)}, so it cannot take the "
            f"column {listing(clashes)}. Rename that column, and train again."
        )
    model = _exported(Scorer(spec, network).eval(), example)
    _surround(model.graph, front, fed, spec)
    model.opset_import.append(helper.make_opsetid("ai.onnx.ml", _ML_OPSET))
    model.producer_name, model.producer_version = "secure-dbfed", version("secure-dbfed")
    names = {"classes": list(spec.classes), "groups": list(spec.groups), "format_version": 1}
    helper.set_model_props(model, {key: json.dumps(value) for key, value in names.items()})
    onnx.checker.check_model(model)
    return bytes(model.SerializeToString())


class _Nodes:
    """Collects operations. An argument that is no name becomes a constant."""

    def __init__(self, prefix: str = "front") -> None:
        self._prefix = _OWN + prefix
        self.nodes: list[onnx.NodeProto] = []
        self.inputs: list[onnx.ValueInfoProto] = []

    def input(self, name: str, kind: int, *shape: int) -> str:
        self.inputs.append(helper.make_tensor_value_info(name, kind, ["rows", *shape]))
        return name

    def add(self, operation: str, *arguments: Any, name: str = "", **attributes: Any) -> str:
        inputs = [
            given
            if isinstance(given, str)
            else self.add("Constant", value=numpy_helper.from_array(np.asarray(given)))
            for given in arguments
        ]
        name = name or f"{self._prefix}{len(self.nodes)}"
        self.nodes.append(helper.make_node(operation, inputs, [name], **attributes))
        return name


def _cells(front: _Nodes, schema: Schema, column: Column) -> str:
    if column.type == "number":
        return _numbers(front, schema, column)
    slots = category_slots(column, schema.missing_keys(column))
    return front.add("Cast", _looked_up(front, schema, column, slots, 1), to=TensorProto.DOUBLE)


def _numbers(front: _Nodes, schema: Schema, column: Column) -> str:
    values = front.input(column.name, TensorProto.FLOAT)
    for code in missing_codes(schema.missing_keys(column)):
        is_code = front.add("Equal", values, np.float32(code))
        values = front.add("Where", is_code, np.float32("nan"), values)
    return front.add("Cast", values, to=TensorProto.DOUBLE)


def _looked_up(
    front: _Nodes, schema: Schema, column: Column, by_key: Mapping[str, int], otherwise: int
) -> str:
    """ONNX cannot normalise text, so the usual spellings of each value are listed."""
    written = [*(column.categories or ()), *schema.missing, *column.missing, *by_key]
    cased = {case(text) for text in written for case in (str, str.lower, str.upper, str.title)}
    cased |= {text.capitalize() for text in written}
    forms = {form.format(text) for text in cased for form in ("{}", " {}", "{} ", "{}.", "{}.0")}
    found = {text: by_key[key] for text in sorted(forms) if (key := value_key(text)) in by_key}
    return front.add(
        "LabelEncoder",
        front.input(column.name, TensorProto.STRING),
        domain="ai.onnx.ml",
        keys_strings=list(found),
        values_int64s=list(found.values()),
        default_int64=otherwise,
    )


def _groups(front: _Nodes, schema: Schema) -> str:
    """Each row's group, or a negative number where it has none."""
    group, none = front.add("Identity", 0), -(2**40)
    for column in map(schema.column, schema.sensitive):
        levels = roles.levels(column)
        if column.cuts:
            values = _numbers(front, schema, column)
            cuts = np.array(column.cuts, np.float32).astype(float)  # rounded as the inputs are
            above = front.add("Greater", front.add("Unsqueeze", values, [1]), cuts)
            code = front.add(
                "ReduceSum", front.add("Cast", above, to=TensorProto.INT64), [1], keepdims=0
            )
            code = front.add("Where", front.add("IsNaN", values), none, code)
        elif column.type == "number":
            whole = [float(level) for level in levels]
            source = front.input(column.name, TensorProto.FLOAT)
            table: dict[str, Any] = {"keys_floats": whole, "values_int64s": [*range(len(whole))]}
            code = front.add(
                "LabelEncoder", source, domain="ai.onnx.ml", default_int64=none, **table
            )
        else:
            by_key = dict.fromkeys(schema.missing_keys(column), none)
            by_key |= {value_key(name): place for place, name in enumerate(levels)}
            other = len(levels) - 1 if column.pooled else none
            code = _looked_up(front, schema, column, by_key, other)
        group = front.add("Add", front.add("Mul", group, len(levels)), code)
    return group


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
    model = compose.add_prefix(program.model_proto, _OWN)
    graph = model.graph
    for part in (graph, *graph.node, *graph.value_info, *graph.initializer):
        del part.metadata_props[:]  # they hold the paths of source files on this machine
    return model


def _surround(graph: onnx.GraphProto, front: _Nodes, fed: list[str], spec: ModelSpec) -> None:
    for source, inner in zip(fed, graph.input, strict=True):
        front.add("Identity", source, name=inner.name)
    back, labels = _Nodes("back"), spec.labels
    labels = labels.astype(object) if labels.dtype.kind == "U" else labels
    back.add("Identity", graph.output[0].name, name="scores")
    back.add("Gather", labels, graph.output[1].name, name="prediction")
    outputs = [
        helper.make_tensor_value_info("scores", TensorProto.FLOAT, ["rows", len(labels)]),
        helper.make_tensor_value_info(
            "prediction", helper.np_dtype_to_tensor_dtype(labels.dtype), ["rows"]
        ),
    ]
    nodes = [*front.nodes, *graph.node, *back.nodes]
    for field, content in (graph.node, nodes), (graph.input, front.inputs), (graph.output, outputs):
        del field[:]
        field.extend(content)
