"""`secure-dbfed predict`."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from secure_dbfed.cli import options
from secure_dbfed.cli.output import require_new, tell, write_new


def predict(
    run: options.RunPath,
    data: Annotated[Path, typer.Option(help="Rows to label. They need no target or group.")],
    out: Annotated[Path | None, typer.Option(help="A new CSV file. Default: print it.")] = None,
    client: options.Client = None,
    missing: options.Missing = None,
    encoding: options.Encoding = None,
    decimal: options.Decimal = None,
    sheet: options.Sheet = None,
    device: options.Device = None,
    as_json: options.Json = False,
) -> None:
    """Write one prediction for each row, in order."""
    if out:
        require_new(out)
    from secure_dbfed.runs.run import load
    from secure_dbfed.storage import to_csv, to_json

    loaded = load(run, device=device or "auto")
    labels = loaded.predict(
        data, client=client, encoding=encoding, decimal=decimal, sheet=sheet, missing=missing or ()
    )
    columns = {"prediction": labels.tolist()}
    if data.is_dir():  # of images, whose order the user cannot see
        from secure_dbfed.data.images.dataset import folder_table

        files = folder_table(data, "file")["file"]
        columns["file"] = files.texts.take(files.codes).to_pylist()
    text = to_csv(list(columns), zip(*columns.values(), strict=True))
    if out:
        write_new(out, text)
        tell(f"Wrote {len(labels):,} predictions to {out}")
    if as_json:
        sys.stdout.write(
            to_json(
                {"format_version": 1, "predictions": labels.tolist()}
                | ({"files": columns["file"]} if "file" in columns else {})
            )
        )
    elif not out:
        from secure_dbfed.reporting.terminal import plain

        sys.stdout.write(plain(text).plain)
