"""The federation runs any list of stages on any model, and needs no torch for it."""

import json
import subprocess
import sys

import secure_dbfed
from secure_dbfed.config.defaults import resolve
from secure_dbfed.runs.assembly import stages_after
from secure_dbfed.runs.plans import side_releases_of

# A model that is one number, the log-odds of the label, fitted in rounds and then evaluated.
WITHOUT_TORCH = """
import json, sys
sys.modules["torch"] = None
import numpy as np
from secure_dbfed.core.queries import Histogram
from secure_dbfed.core.rows import ExactRows
from secure_dbfed.data.examples import Examples
from secure_dbfed.federation.driver import drive
from secure_dbfed.federation.session import Session
from secure_dbfed.federation.site import Site
from secure_dbfed.federation.stage import Exchange, Rounds, State
from secure_dbfed.models.spec import ModelSpec
from secure_dbfed.stages.evaluation import Evaluation

spec = ModelSpec(
    network="odds", input_shape=(1,), classes=("no", "yes"), groups=("all",), positive=1,
    slices=1, slice_rule="summed-logits",
)
state = State(spec, {"odds": np.zeros(1)}, {"a": 4, "b": 4})

class Odds:
    names = spec.vocabulary
    version = property(lambda self: hash(state.weights["odds"][0]))
    def outputs(self, inputs): return np.repeat(state.weights["odds"], len(inputs))
    def predictor(self, with_rule=True): return self
    def scores(self, outputs, groups): return outputs
    def decide(self, scores): return (scores > 0).astype(int)

class Fitting(Rounds):
    rounds = 20
    def exchanges(self, round_):
        return [Exchange("labels", lambda site: site.ask(Histogram("n", ["label"])), self.step)]
    def step(self, state, total):
        odds = state.weights["odds"]
        odds += 4 * (total.values[1] / total.values.sum() - 1 / (1 + np.exp(-odds)))

def rows(*labels):
    return ExactRows(Examples(labels, np.array(labels), np.zeros(len(labels), int)))

sites = [Site("a", 0, rows(1, 1, 1, 0), rows(1, 0)), Site("b", 1, rows(1, 1, 0, 1), rows(1))]
stages = [Fitting(), Evaluation(noised=False, has_rule=False, by_score=False, by_person=False)]
session = Session(stages, state, Odds(), sites)
drive(session, session.adder)
print(json.dumps([np.exp(state.weights["odds"][0]), session.result(Evaluation).confusion.tolist()]))
"""


def test_a_model_that_is_no_network_is_fitted_and_evaluated_without_torch():
    done = subprocess.run([sys.executable, "-c", WITHOUT_TORCH], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    odds, confusion = json.loads(done.stdout)
    assert abs(odds - 3) < 1e-6 and confusion == [[[[0, 1], [0, 2]], [[0, 0], [0, 0]]]]


def test_the_plan_holds_what_the_method_and_each_stage_declare():
    stated = secure_dbfed.TrainConfig(dp_epsilon=1, fair="equalized-odds", noise_test_counts=True)
    config = resolve(stated, [500, 500], images=False)
    stages = [stage for stage in stages_after(config, 2) if stage.reads != "test"]
    declared = [side.what for stage in stages for side in stage.side_releases]
    assert len(declared) == 4
    planned = [side.what for side in side_releases_of(config, 2, may_lose_sites=True)]
    assert planned == ["group-counts", *declared, *(f"spare-{name}" for name in declared)]
