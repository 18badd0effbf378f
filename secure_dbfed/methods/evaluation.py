"""Each site scores the final model on its own test rows, and the counts are summed."""

from secure_dbfed.aggregation.base import Payload
from secure_dbfed.fairness.confusion import count_confusion
from secure_dbfed.federation.site import Exchange, Site


def _count(site: Site, round_: int) -> Payload:
    predictions = site.memory["test_predictions"] = site.predict(site.test)
    shape = site.consensus.spec.vocabulary.shape
    return {"test_counts": count_confusion(site.test.groups, site.test.labels, predictions, shape)}


EVALUATION = Exchange("evaluation", _count)
