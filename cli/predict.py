"""`secure-dbfed predict`."""

import math
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from secure_dbfed.cli import options
from secure_dbfed.cli.output import require_new, tell, write_new


@options.with_settings(options.READING)
def predict(
    run: options.RunPath,
    data: Annotated[Path, typer.Option(help="Rows to label. They need no target or group.")],
    out: Annotated[Path | None, typer.Option(help="A new CSV file. Default: print it.")] = None,
    client: options.Client = None,
    features: Annotated[
        bool,
        typer.Option(
            "--features", help="Add the three feature parts of an adapt run, as --client has them."
        ),
    ] = False,
    device: options.Device = None,
    as_json: options.Json = False,
    **given: Any,
) -> None:
    """Write one prediction for each row, in order."""
    if out:
        require_new(out)
    from secure_dbfed.storage import to_csv, to_json
    from secure_dbfed.workflows.loading import load

    loaded = load(run, device=device or "auto")
    reading = options.stated(given)
    parts = loaded.features(data, client=client, **reading) if features else {}
    labels = loaded.predict(data, client=None if features else client, **reading)
    exported = {name: _listed(rows) for name, rows in parts.items()}
    columns = {"prediction": labels.tolist()}
    if data.is_dir():  # of images, whose order the user cannot see
        from secure_dbfed.data.images.dataset import folder_table

        files = folder_table(data, "file")["file"]
        columns["file"] = files.texts.take(files.codes).to_pylist()
    for name, rows in exported.items():
        columns |= {f"{name}_{i}": list(own) for i, own in enumerate(zip(*rows, strict=True))}
    text = to_csv(list(columns), zip(*columns.values(), strict=True))
    if out:
        write_new(out, text)
        tell(f"Wrote {len(labels):,} predictions to {out}")
    if as_json:
        sys.stdout.write(
            to_json(
                {"format_version": 1, "predictions": labels.tolist()}
                | ({"files": columns["file"]} if "file" in columns else {})
                | ({"features": exported} if features else {})
            )
        )
    elif not out:
        from secure_dbfed.reporting.terminal import plain

        sys.stdout.write(plain(text).plain)


def _listed(rows: Any) -> list[list[float | None]]:
    """An array's rows, with None for NaN, and without digits that float32 never had."""
    return [[None if math.isnan(v) else round(v, 6) for v in row] for row in rows.tolist()]
