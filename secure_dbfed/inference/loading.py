"""Open a finished run."""

from pathlib import Path

from secure_dbfed.inference.run import Run
from secure_dbfed.models.custom import CustomModel
from secure_dbfed.registry import ADAPT_TITLES, from_adaptation


def load(path: str | Path, *, model: CustomModel | None = None, device: str = "auto") -> Run:
    """Open a finished run. One that used its own `nn.Module` needs it again to predict."""
    run = Run(Path(path), model, device)
    if run.report["method"] in ADAPT_TITLES:
        run = from_adaptation("run:AdaptRun")(run.path, model, device)
    return run
