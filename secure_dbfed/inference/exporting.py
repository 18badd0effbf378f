"""Write a finished run's model as ONNX."""

from pathlib import Path

from secure_dbfed.errors import InputError
from secure_dbfed.inference.in_use import ModelInUse
from secure_dbfed.inference.loading import load
from secure_dbfed.inference.run import Run
from secure_dbfed.storage import write_atomically
from secure_dbfed.store.private import make_folder


def export_onnx(
    run: Run | str | Path,
    out: str | Path,
    *,
    client: str | int | None = None,
    reasons: int | None = None,
) -> Path:
    """Write one ONNX file with the encoding, the network, the calibration and the decision.

    An additive model also gives so many `reasons` for each decision, or four.
    Scoring it needs onnxruntime alone. A run with its own `nn.Module` must be passed as a `Run`.
    """
    from secure_dbfed.export.graph import onnx_model  # slow to import
    from secure_dbfed.export.reasons import USUAL_REASONS

    run, out = run if isinstance(run, Run) else load(run), Path(out)
    if out.exists():
        raise InputError(f"{out} already exists, and is never overwritten. Choose another --out.")
    spec = run._stored.spec
    is_table = run._reader.schema_path is not None and not spec.images
    network, schema = run._network(client).cpu(), run._reader.schema if is_table else None
    origin = {"model_sha256": run._fingerprint, "positive_label": spec.classes[spec.positive]}
    if owner := run._stored.owner(client):
        origin["client"] = owner
    reasons = USUAL_REASONS * bool(spec.curves) if reasons is None else reasons
    explainer = ModelInUse(spec, network, run._reader).explainer(reasons) if reasons else None
    content = onnx_model(spec, network, schema, origin, explainer)
    make_folder(out.parent)
    write_atomically(out, content)
    return out
