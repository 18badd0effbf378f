"""Each site scores the final model on its own test rows, and the counts are summed."""

from dataclasses import replace
from functools import partial

import numpy as np
import torch

from secure_dbfed.aggregation.base import Payload
from secure_dbfed.fairness.confusion import count_confusion
from secure_dbfed.federation.site import Exchange, Site
from secure_dbfed.methods.method import Method
from secure_dbfed.privacy.plan import SideRelease

TEST_COUNTS = "test-counts"


def _count(site: Site, round_: int, *, noised: bool = False) -> Payload:
    spec, test = site.consensus.spec, site.test
    logits = torch.zeros(0, spec.objective.outputs)
    if len(test):
        logits = site.trainer.outputs(site.consensus.weights, test.inputs)
    site.memory["test_logits"] = logits.numpy()
    models = {"test_counts": spec}
    if spec.rule:
        models["test_counts_before_rule"] = spec.model_copy(update={"rule": None})
    sent = {}
    for number, (name, model) in enumerate(models.items()):
        predicted = model.decide(logits, test.groups) if len(test) else np.zeros(0, np.int64)
        sent[name] = count_confusion(test.groups, test.labels, predicted, spec.vocabulary.shape)
        if noised:
            sent[name], _ = site.release(TEST_COUNTS, number, sent[name])
    return sent


EVALUATION = Exchange("evaluation", _count)


def with_noised_evaluation(method: Method, *, with_rule: bool) -> Method:
    """The counts are charged beside the training rows' releases, so ε covers test rows too."""
    count = 1 + with_rule
    return replace(
        method,
        closing=(
            *method.closing[:-1],
            replace(EVALUATION, contribute=partial(_count, noised=True)),
        ),
        side_releases=(*method.side_releases, SideRelease(TEST_COUNTS, count, share=0.03 * count)),
    )


def summed_deviation(site: Site, sites: int) -> float:
    """Of the noise in a cell of the summed counts. Sites share one ε and δ, and so one noise."""
    assert site.guard is not None
    return site.guard.deviation(TEST_COUNTS) * float(np.sqrt(sites))
