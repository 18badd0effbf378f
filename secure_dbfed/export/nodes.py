"""ONNX operations that are written by hand, before and after the exported scorer."""

from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

OWN = "secure_dbfed/"  # keeps the graph's inner names apart from the users' columns


class Nodes:
    """Collects operations. An argument that is no name becomes a constant."""

    def __init__(self, prefix: str = "front") -> None:
        self._prefix = OWN + prefix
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

    def distinct(self, values: str) -> tuple[str, str]:
        """The distinct values, and each row's place among them."""
        found = self.add("Unique", values)
        self.nodes[-1].output.extend([f"{found}/first", f"{found}/places"])
        return found, f"{found}/places"
