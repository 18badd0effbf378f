"""How far the noised figures of the test rows lie from the exact ones, and what is withheld.

No model is trained. Made-up rows with known scores go through the sites' ledgers, the evaluation's
sums and the report's findings.

python benchmarks/test_noise.py --runs 100
"""

import argparse
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch

from secure_dbfed.core.ledger import Ledger
from secure_dbfed.core.plan import PrivacyPlan, held_out_plan
from secure_dbfed.core.rows import PrivateRows
from secure_dbfed.data.examples import Examples, TensorInputs
from secure_dbfed.fairness.calibration import Calibration, Curve
from secure_dbfed.federation.site import Site, Upload
from secure_dbfed.federation.stage import State
from secure_dbfed.models.predictor import predictor_of
from secure_dbfed.models.spec import ModelSpec
from secure_dbfed.results.findings import CountedRows, findings_of
from secure_dbfed.stages.evaluation import PrivateEvaluation
from secure_dbfed.store.fit import Scored

GAPS = "demographic_parity_gap", "equal_opportunity_gap", "equalized_odds_gap"
SCORES = "auc", "average_precision", "brier", "calibration_error"


@dataclass(frozen=True)
class Case:
    rows: int = 1500
    sites: int = 3
    epsilon: float = 3.0
    level: float = -1.5  # the mean log-odds, at which a quarter of the rows are positive
    groups: tuple[float, ...] = (0.6, 0.4, 0.0)  # their shares; the last is "(other)"
    has_rule: bool = False  # whose second table takes its part of the budget
    is_calibrated: bool = True


CASES = {
    "1,500 rows, 3 sites, ε = 3": Case(),
    "With a rule's share": Case(has_rule=True),
    "Not calibrated": Case(is_calibrated=False),
    "50 sites": Case(sites=50),
    "ε = 0.5": Case(epsilon=0.5),
    "4% positive": Case(level=-4.4),
    "A group of 2%": Case(groups=(0.58, 0.4, 0.02, 0.0)),
    "40 rows": Case(rows=40),
    "20,000 rows": Case(rows=20_000),
}


@dataclass(frozen=True)
class KnownScores:
    """A model whose inputs are its logits."""

    spec: ModelSpec
    version = 0

    @property
    def names(self):
        return self.spec.vocabulary

    def outputs(self, inputs):
        return inputs.values

    def predictor(self, *, with_rule=True):
        return predictor_of(self.spec)


def made_up(case, rows, generator):
    groups = generator.choice(len(case.groups), rows, p=case.groups)
    log_odds = case.level + 0.5 * (groups == 1) + 1.7 * generator.normal(size=rows)
    labels = (generator.random(rows) < 1 / (1 + np.exp(-log_odds))).astype(np.int64)
    logits = torch.from_numpy(np.stack([0 * log_odds, log_odds], 1)).float()
    return Examples(TensorInputs(logits), labels, groups)


def spec_of(case, generator):
    scores = made_up(case, 20_000, generator).inputs.values.softmax(1)[:, 1].numpy()
    unchanged = Curve(label=1, knots=(-40, 40), values=(-40, 40))
    quantiles = tuple(np.quantile(scores, np.arange(1, 48) / 48).tolist())
    return ModelSpec(
        network="linear",
        input_shape=(2,),
        classes=("no", "yes"),
        groups=(*"abc"[: len(case.groups) - 1], "(other)"),
        positive=1,
        slices=1,
        slice_rule="mean-probability",
        calibration=Calibration(curves=(unchanged,), quantiles=quantiles)
        if case.is_calibrated
        else None,
    )


def noised_findings(case, spec, rows, generator):
    stage = PrivateEvaluation(has_rule=case.has_rule, is_calibrated=case.is_calibrated)
    budget = {"epsilon": case.epsilon, "delta": 1e-5, "extra_epsilon": 0.04 * case.epsilon}
    training = PrivacyPlan(**budget, rows=1, clip_norm=1, steps_per_round=1, releases=())
    plan = held_out_plan(training, stage.side_releases, 1, None)
    owners, model = generator.integers(case.sites, size=len(rows)), KnownScores(spec)
    state = State(spec, {}, {str(n): 4 * case.rows // case.sites for n in range(case.sites)})
    with tempfile.TemporaryDirectory() as folder:
        views = []
        for place, name in enumerate(state.site_rows):
            ledger = Ledger.create(Path(folder, f"{name}.json"), name, plan)
            own = PrivateRows(rows.select(np.flatnonzero(owners == place)), ledger)
            views.append(Site(name, place, own, own).view(state, model, 1, "test"))
        for exchange in stage.closing():
            sent = [Upload.of(exchange.contribute(view)).arrays for view in views]
            summed = {name: sum(one[name] for one in sent) for name in sent[0]}
            exchange.receive(state, Upload().total(summed, tuple(state.site_rows)))
    return findings_of(spec, CountedRows.of(spec.vocabulary, stage.result))


def trial(case, seed):
    """For each figure that is shown: its error, and whether its interval holds the exact one."""
    generator = np.random.default_rng(seed)
    spec, rows = spec_of(case, generator), made_up(case, case.rows, generator)
    noised = noised_findings(case, spec, rows, generator)

    def exact(left_out=()):
        kept = rows.select(np.flatnonzero(~np.isin(np.array(spec.groups)[rows.groups], left_out)))
        counts = CountedRows.exact(spec, Scored(kept.inputs.values, kept.labels, kept.groups))
        return findings_of(spec, counts if not left_out else replace(counts, scores=None))

    truth, found = exact(), {}
    for name in ("accuracy", *GAPS):
        if (value := noised.metric(name)) is not None:
            # A gap speaks only of the groups that it does not name as left out.
            left_out = [one for one in noised.unmeasured_groups.get(name, ()) if one != "(other)"]
            true = (exact(left_out) if left_out else truth).metric(name)
            found[name] = value, noised.interval(name), true
    for name in SCORES:
        if (value := getattr(noised.scores, name)) is not None:
            found[name] = value, noised.scores.interval(name), getattr(truth.scores, name)
    return {
        name: (abs(value - true), low <= true <= high)
        for name, (value, (low, high), true) in found.items()
        if true is not None
    }


def measure(case, runs):
    """For each figure: the runs that show it, its mean error, and the runs that cover it."""
    trials = [trial(case, seed) for seed in range(runs)]
    each = {n: [one[n] for one in trials if n in one] for n in ("accuracy", *SCORES, *GAPS)}
    return {
        name: (len(own), np.mean([error for error, _ in own]), sum(held for _, held in own))
        for name, own in each.items()
        if own
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=100)
    runs = parser.parse_args().runs
    names = "accuracy", *SCORES, *GAPS
    print("Each cell is the mean error, and the runs covered of those that show the figure.")
    print("| Case |", " | ".join(names), "|\n" + "|---" * (1 + len(names)) + "|")
    for title, case in CASES.items():
        found = measure(case, runs)
        cells = (
            "{1:.3f}, {2} of {0}".format(*found[n]) if n in found else "withheld" for n in names
        )
        print(f"| {title} |", " | ".join(cells), "|", flush=True)
