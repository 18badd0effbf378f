"""`secure-dbfed export`."""

from pathlib import Path
from typing import Annotated

import typer

from secure_dbfed.cli import options
from secure_dbfed.cli.output import require_new, tell


def export(
    run: options.RunPath,
    out: Annotated[Path, typer.Option(metavar="FILE.onnx", help="A new file.")],
    client: Annotated[str | None, typer.Option(help="Whose model to take in a local run.")] = None,
    reasons: Annotated[
        int | None,
        typer.Option(metavar="N", help="How many an additive model gives for a row. Default: 4."),
    ] = None,
) -> None:
    """Write the model as one ONNX file, which onnxruntime can score without this package."""
    require_new(out)
    from secure_dbfed.inference.exporting import export_onnx

    export_onnx(run, out, client=client, reasons=reasons)
    tell(f"Wrote {out}. It gives 'scores' and 'prediction', and an additive model also 'reasons'.")
