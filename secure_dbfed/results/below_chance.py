"""Tell a site if the model ranks its own rows the wrong way round."""

from collections.abc import Iterator

import numpy as np

from secure_dbfed.data.examples import Ownership
from secure_dbfed.fairness.scoring import auc_of
from secure_dbfed.models.spec import ModelSpec
from secure_dbfed.notices import Code, Notice
from secure_dbfed.store.fit import Scored

_FALSE_ALARMS = 0.005  # the chance that any site is told so of a model that only guesses


def below_chance(spec: ModelSpec, test: Scored, owners: Ownership) -> Iterator[Notice]:
    """From exact rows, so a report passes these notices to the site's own log."""
    from scipy.special import ndtri  # slow to import

    if not (owners.known and len(test.labels)):
        return
    scores, outcomes = test.probabilities(spec)[:, spec.positive], test.labels == spec.positive
    people = np.arange(len(scores)) if test.people is None else test.people
    for site, name in enumerate(owners.sites):
        own = owners.rows_of(site)
        cases, others = (len(np.unique(people[own][outcomes[own] == one])) for one in (True, False))
        if not (cases and others) or (auc := auc_of(scores[own], outcomes[own])) is None:
            continue
        # Mann and Whitney's test, in which a person counts once however many rows they have.
        error = np.sqrt((cases + others + 1) / (12 * cases * others))
        if auc < 0.5 + ndtri(_FALSE_ALARMS / len(owners.sites)) * error:
            yield Notice.of(
                Code.SITE_BELOW_CHANCE,
                f"At {name!r} the model is worse than chance: its AUC on the site's own "
                f"{len(own):,} test rows is {auc:.3f}. Do not use it there. Check that "
                f"{spec.classes[spec.positive]!r} means there what it means in the training rows, "
                "and likewise each column. This figure is exact, so keep it at the site.",
            )
