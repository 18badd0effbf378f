"""A model that selects nearly nobody needs a cut-off if the outcome is rare, whatever the noise."""

import numpy as np

from secure_dbfed.fairness.assessment import RARE_SHARE, rare_outcome
from secure_dbfed.fairness.sections import Findings, Selection
from secure_dbfed.models.spec import ModelSpec
from secure_dbfed.notices import Code

_USEFUL_AUC = 0.6
_MANY_SELECTED, _MANY_FOUND = 0.02, 0.25  # of all rows, and of those with the outcome
_OF_ACCURACY = Code.RARE_OUTCOME, Code.COLLAPSED, Code.NO_BETTER_THAN_GUESSING


def advise_a_cut_off(
    findings: Findings, spec: ModelSpec, table: np.ndarray, noised: Selection | None
) -> None:
    """Where the test rows are too few to show that the scores rank, or that few are selected.

    `table` is [true, predicted]. Under noise the model's own quantiles of its scores say more than
    the test rows do. They come from releases, and are part of the model.
    """
    has_advice = any(one.code == Code.RARE_OUTCOME for one in findings.notices)
    if has_advice or spec.cut_off or not findings.scores or len(spec.classes) != 2:
        return
    ends = findings.scores.interval("auc")
    seems_rare = table[spec.positive].sum() < RARE_SHARE * table.sum()
    # Rows that give an AUC also show how common the outcome is. No cut-off mends a poor AUC.
    if isinstance(ends, list) and (ends[1] < _USEFUL_AUC or not seems_rare):
        return
    scores = spec.calibration.quantiles if noised and spec.calibration else ()
    are_low = bool(scores) and np.mean(scores) < RARE_SHARE and scores[-1] < 0.5
    if findings.one_class is None:
        is_due = are_low and not spec.applied_rule and not (noised and _selects_many(noised))
    else:
        is_due = (are_low or seems_rare) and findings.one_class != spec.classes[spec.positive]
    if is_due:
        ranks = isinstance(ends, list) and ends[0] > 0.5
        others = (one for one in findings.notices if one.code not in _OF_ACCURACY)
        ranking = "Its scores do rank the rows" if ranks else "Its scores may still rank the rows"
        findings.notices = [rare_outcome(spec.classes[spec.positive], "few", ranking), *others]


def _selects_many(tested: Selection) -> bool:
    each = (tested.interval("share"), _MANY_SELECTED), (tested.interval("recall"), _MANY_FOUND)
    return any(isinstance(ends, list) and ends[0] > many for ends, many in each)
