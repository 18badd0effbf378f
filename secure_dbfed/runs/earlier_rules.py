"""Continuing a run whose fairness rule an earlier release fitted, by a method that is gone."""

from collections.abc import Sequence
from contextlib import suppress

from secure_dbfed.core.ledger import Ledger
from secure_dbfed.core.release import TEST_COUNTS
from secure_dbfed.errors import InputError
from secure_dbfed.fairness.rules import Rule, ShiftRule
from secure_dbfed.models.spec import ModelSpec
from secure_dbfed.stages.rule import CHECK, HISTOGRAM
from secure_dbfed.store.arrays import read_arrays
from secure_dbfed.store.fit import StoredFit
from secure_dbfed.store.folder import RunFolder


def earlier_rule(folder: RunFolder, ledgers: Sequence[Ledger]) -> Rule | None:
    """The rule to keep, if the run has one. It refuses a run that has lost one that it needs."""
    if folder.is_finished:
        with suppress(InputError):  # the model may be what is damaged
            rule = read_arrays(folder.model, ModelSpec)[1].rule
            return None if isinstance(rule, ShiftRule) else rule
    if any(map(_has_tested_one, ledgers)) or (folder.is_finished and _has_fitted_one(folder)):
        raise InputError(
            f"An earlier release fitted the fairness rule of {folder.path}, and this one cannot "
            f"fit it again. Restore {folder.model.name} from a copy, or resume with that release."
        )
    return None


def _has_fitted_one(folder: RunFolder) -> bool:
    with suppress(InputError):
        return folder.targets.exists() and not StoredFit.read(folder.path).rules.fits
    return False


def _has_tested_one(ledger: Ledger) -> bool:
    """The ledger would repeat those test counts, and they would pass for another rule's."""
    paid = [(charge.what, charge.round) for charge in ledger.charges()]
    kinds = [what for what, _ in paid]
    if (HISTOGRAM, 0) in paid or not {CHECK, TEST_COUNTS} <= set(kinds):
        return False
    return kinds.count(CHECK) == ledger.plan.release(CHECK).count
