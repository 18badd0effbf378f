"""The options that train and serve share."""

from typing import Annotated, Literal

from secure_dbfed.cli.options import described

BY_SIZE = "Default: chosen from the data's size."

Epsilon = Annotated[
    float | None,
    described("Privacy", "Each client's budget for the whole run; lower is more private."),
]
Delta = Annotated[
    float | None, described("Privacy", "Default: 1e-5, or a tenth of 1/rows if smaller.")
]
Encrypt = Annotated[
    bool | None, described("Privacy", "The coordinator adds updates that it cannot read.")
]
Fair = Annotated[
    Literal["demographic-parity", "equal-opportunity", "equalized-odds"] | None,
    described(
        "Fairness",
        "Fit a rule for demographic-parity, equal-opportunity or equalized-odds.",
        metavar="CRITERION",
    ),
]
MaxGap = Annotated[
    float | None, described("Fairness", "The largest gap that you accept. Default: 0.02.")
]
Rounds = Annotated[int | None, described("Training", BY_SIZE)]
Seed = Annotated[
    int | None, described("Training", "Fixes the split and the start, never DP noise.")
]
