"""`secure-dbfed predict`."""

import json
import math
import sys
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import typer

from secure_dbfed.cli import options
from secure_dbfed.cli.output import require_new, tell, warn, write_new
from secure_dbfed.errors import InputError, listing

_UNCALIBRATED = "This run has no calibration, so its scores may be far from true probabilities."


@options.with_settings(options.READING)
def predict(
    run: options.RunPath,
    data: Annotated[Path, typer.Option(help="Rows to label. They need no target or group.")],
    out: Annotated[Path | None, typer.Option(help="A new CSV file. Default: print it.")] = None,
    scores: Annotated[
        bool, typer.Option("--scores", help="Add each class's probability, as score:CLASS.")
    ] = False,
    reasons: Annotated[
        int | None,
        typer.Option(
            metavar="N",
            help="Add the N columns that did most for each decision, if it is additive.",
        ),
    ] = None,
    keep: Annotated[
        list[str] | None,
        typer.Option(metavar="COLUMN", help="Copy an input column to the output; repeats."),
    ] = None,
    accept: options.Accept = None,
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
    """Write one prediction for each record, in order."""
    if out:
        require_new(out)
    from secure_dbfed.inference.loading import load
    from secure_dbfed.inference.new_rows import Reading
    from secure_dbfed.results.by_site import score_columns
    from secure_dbfed.spool import Spool
    from secure_dbfed.storage import to_csv

    loaded = load(run, device=device or "auto")
    reading = options.stated(given | {"accept": accept})
    model = loaded._in_use(None if features else client)
    explainer = None if reasons is None else model.explainer(reasons)
    # Nothing is written until the last row has been read.
    table, lists, count = Spool(), _JsonLists(), 0
    for piece in model.reader.pieces(data, Reading(**reading)):
        parts = loaded.features(piece, client=client, **reading) if features else {}
        found = model.apply(piece, Reading(**reading), keep=keep or ())
        labels = found.labels().tolist()
        columns, document = {"prediction": labels}, {"format_version": 1, "predictions": labels}
        if data.is_dir():  # of images, whose order the user cannot see
            from secure_dbfed.data.images.dataset import folder_table

            files = folder_table(data, "file")["file"]
            columns["file"] = document["files"] = files.texts.take(files.codes).to_pylist()
        if scores:
            by_class = _listed(found.probabilities().T, digits=12)
            columns |= zip(score_columns(model.spec.classes), by_class, strict=True)
            document["scores"] = dict(zip(model.spec.classes, by_class, strict=True))
            if model.spec.calibration is None:
                warn([_UNCALIBRATED])
        if explainer:
            named = model.reasons(found.rows, explainer)
            columns |= {f"reason:{rank}": own for rank, own in enumerate(named.T.tolist(), 1)}
            document["reasons"] = [[name for name in row if name] for row in named.tolist()]
        if features:
            document["features"] = {name: _listed(rows) for name, rows in parts.items()}
            for name, rows in parts.items():
                columns |= {f"{name}_{i}": own for i, own in enumerate(_listed(rows.T))}
        if kept := dict(found.rows.kept):
            if taken := [name for name in kept if columns.get(name, kept[name]) != kept[name]]:
                raise InputError(
                    f"--keep {listing(taken)} would replace an output column. Rename it in {data}."
                )
            columns, document["kept"] = kept | columns, kept
        if out or not as_json:
            header = None if count else list(columns)
            table.add(to_csv(header, zip(*columns.values(), strict=True)).encode())
        if as_json:
            lists.add(document)
        count += len(labels)
    if out:
        write_new(out, table)
        tell(f"Wrote {count:,} predictions to {out}")
    if as_json:
        sys.stdout.writelines(lists.text(document))
        sys.stdout.write("\n")
    elif not out:
        from secure_dbfed.report.terminal import plain

        sys.stdout.writelines(plain(block.decode()).plain for block in table)


class _JsonLists:
    """A JSON document whose lists grow a piece at a time. `path` holds the keys that lead in."""

    def __init__(self) -> None:
        from secure_dbfed.spool import Spool

        self._spool = Spool()
        self._blocks: dict[tuple[str, ...], list[int]] = defaultdict(list)

    def add(self, value: Any, *path: str) -> None:
        if isinstance(value, dict):
            for key, inner in value.items():
                self.add(inner, *path, key)
        elif isinstance(value, list):
            items = json.dumps(value, indent=2, allow_nan=False)[1:-2]
            indented = items.replace("\n", "\n" + "  " * len(path))
            self._blocks[path].append(self._spool.add(indented.encode()))

    def text(self, value: Any, *path: str) -> Iterator[str]:
        """With all the items that were added, in place of the lists in `value`."""
        end = "\n" + "  " * len(path)
        if isinstance(value, dict):
            for place, (key, inner) in enumerate(value.items()):
                yield f"{',' if place else '{'}{end}  {json.dumps(key)}: "
                yield from self.text(inner, *path, key)
            yield end + "}"
        elif isinstance(value, list):
            for place, number in enumerate(self._blocks[path]):
                yield ("," if place else "[") + self._spool[number].decode()
            yield end + "]"
        else:
            yield json.dumps(value)


def _listed(rows: Any, digits: int = 6) -> list[list[float | None]]:
    """An array's rows, with None for NaN, and without digits that float32 never had."""
    return [[None if math.isnan(v) else round(v, digits) for v in row] for row in rows.tolist()]
