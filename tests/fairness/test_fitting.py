from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import softmax

from secure_dbfed.export.scorer import decision_values, positive_threshold
from secure_dbfed.fairness import metrics
from secure_dbfed.fairness.ascent import Ascent
from secure_dbfed.fairness.assessment import Vocabulary
from secure_dbfed.fairness.calibration import Calibration, Curve, CutOff, log_odds_of
from secure_dbfed.fairness.confusion import Margins, count_confusion
from secure_dbfed.fairness.criteria import CRITERIA, Aim, Target
from secure_dbfed.fairness.findings import described
from secure_dbfed.fairness.fitting import TRIALS, Counts, Fitter, Start
from secure_dbfed.fairness.rules import OffsetRule, Scores, ThresholdRule
from secure_dbfed.models.predictor import predictor_of
from secure_dbfed.models.spec import ModelSpec
from secure_dbfed.notices import Code
from secure_dbfed.store.personal import personalized

PARITY = Target("demographic-parity", 0.05)
RATIO, RECALL = Target.parse("min-ratio:0.8"), Target.parse("min-group-recall:0.8")


class Population:
    """Each group leans towards one class. The network's scores are `bent` from the true chances."""

    def __init__(self, classes, shares, *, rows=12_000, lean=1, hint=2, rarity=0, **model):
        generator, count = np.random.default_rng(0), len(shares)
        self.groups = generator.choice(count, rows, p=shares)
        logits = 1.5 * generator.normal(size=(rows, classes)) - rarity * np.eye(classes)[1]
        logits += lean * np.eye(classes)[self.groups % classes]
        self.labels = (softmax(logits, 1).cumsum(1) < generator.random((rows, 1))).sum(1)
        hints = generator.normal(size=(rows, count)) + hint * np.eye(count)[self.groups]
        self.model(logits, 2 * hints, **model)

    def model(self, logits, hints, *, known=False, positive=1, bent=1, tied=None):
        (_, classes), count = logits.shape, hints.shape[1]
        logits = (logits / tied).round() * tied if tied else logits
        self.scores = Scores(softmax(bent * logits, 1), softmax(hints, 1))
        self.scores = replace(self.scores, known=self.groups if known else None)
        self.names = Vocabulary(tuple(map(str, range(classes))), tuple("abcd"[:count]), positive)
        ends = {"knots": (-600, 600), "values": (-600 / bent, 600 / bent)}
        curves = [Curve(label=n, **ends) for n in range(classes) if classes > 2 or n == positive]
        quantiles = np.quantile(softmax(logits, 1)[:, positive], np.arange(1, 48) / 48)
        self.spec = ModelSpec(
            network="mlp",
            input_shape=(1,),
            slices=1,
            slice_rule="mean-probability",
            known_group=known,
            calibration=Calibration(curves=curves, quantiles=quantiles.tolist()),
            **vars(self.names),
        )

    def fit(self, target, deviation=0.0, seed=1, min_group_size=100, aim=None):
        generator, spec = np.random.default_rng(seed), self.spec
        if aim:
            log_odds = log_odds_of(self.scores.classes, spec.positive)
            among = log_odds if aim.figure == "share" else log_odds[self.labels == spec.positive]
            place = float(np.quantile(among, 1 - aim.value))
            cut_off = CutOff(log_odds=place, score=0, share=0, recall=0)
            self.spec = spec = spec.model_copy(update={"cut_off": cut_off})

        def counted(rule):
            return Counts(generator.normal(self.table(rule), deviation), deviation)

        given = min_group_size, spec.calibration, spec.cut_off, aim
        self.start = Start(self.names, counted(None), 2 * deviation, *given)
        fitter = Fitter(target, self.start)
        for _ in range(TRIALS):
            table = self.table(fitter.proposal)
            table = table if "label" in fitter.axes else table.sum(1)
            fitter.learn(generator.normal(table, 2 * deviation))
        return fitter.confirm(counted(fitter.proposal))

    def findings(self, fit):
        found = described(fit, self.start, np.zeros(len(self.names.groups)), known_group=False)
        return found.section, {notice.code: notice.text for notice in found.notices}

    def decide(self, rule=None):
        return predictor_of(self.spec.with_rule(rule)).decide(self.scores)

    def table(self, rule=None):
        groups, classes = self.names.shape
        codes = self.groups % (groups + 1), self.labels, self.decide(rule)
        return count_confusion(*codes, (groups + 1, classes))

    def shares(self, rule=None):
        return self.table(rule).sum((0, 1)) / len(self.labels)

    def accuracy(self, rule=None):
        return np.mean(self.decide(rule) == self.labels)

    def figure(self, target, rule=None):
        return metrics.fairness(Margins.of(self.table(rule)[:-1]), self.names.positive)[
            target.metric
        ]


@pytest.mark.parametrize("target", [*(Target(one, 0.05) for one in CRITERIA), RATIO], ids=str)
@pytest.mark.parametrize(
    ("classes", "shares", "options", "deviation"),
    [
        (2, [0.4, 0.6], {}, 0),
        (2, [0.4, 0.6], {"positive": 0}, 5),
        (2, [0.3, 0.3, 0.4], {"known": True}, 5),
        (3, [0.3, 0.3, 0.4], {}, 0),
        (4, [0.4, 0.6], {"known": True}, 2),
    ],
)
def test_the_rule_meets_the_target_at_a_small_price(target, classes, shares, options, deviation):
    people = Population(classes, shares, **options)
    fit = people.fit(target, deviation)
    reached = people.figure(target, fit.rule)
    assert target.excess(reached) <= 0 < target.excess(people.figure(target)) - 0.05
    assert people.accuracy(fit.rule) > people.accuracy() - 0.06
    section, notices = people.findings(fit)
    assert section.training_gap == pytest.approx(reached, abs=0.02)
    assert not (section.missed or section.not_applied or notices)


@pytest.mark.parametrize("known", [False, True])
@pytest.mark.parametrize("classes", [2, 3])
def test_every_group_reaches_the_recall_and_none_loses_any(classes, known):
    people = Population(classes, [0.4, 0.6], known=known)
    rule = people.fit(RECALL, 3).rule
    assert people.figure(RECALL) < 0.7 and 0.8 <= people.figure(RECALL, rule) < 0.86
    assert (people.decide(rule) == 1)[people.decide() == 1].all()


@pytest.mark.parametrize(
    ("options", "aim"),
    [
        ({"bent": 12}, None),
        ({"bent": 0.02}, None),
        ({"tied": 2}, None),
        ({"rarity": 7, "rows": 40_000}, Aim("share", 0.02)),
        ({"rarity": 7, "rows": 40_000, "known": True}, Aim("share", 0.02)),
    ],
    ids=str,
)
def test_scores_may_be_extreme_crowded_tied_or_tiny(options, aim):
    people = Population(2, [0.4, 0.6], **options)
    rule = people.fit(RATIO, 2, aim=aim).rule
    assert people.figure(RATIO) < 0.6 and 0.8 <= people.figure(RATIO, rule) < 0.97
    assert people.accuracy(rule) > people.accuracy() - 0.04


def test_rates_that_pull_against_each_other_settle_at_equal_gaps():
    ascent = Ascent(Target("equalized-odds"), np.array([[12, 67], [96, 151]])[..., None], 1.0)
    first, slopes, gaps = np.array([[0.6, 0.6], [0.02, 0.08]]), np.array([[0.2], [0.04]]), []
    for _ in range(TRIALS):
        rates = first + slopes * ascent.shifts[:, 0]
        ascent.tilt(rates[..., None], np.zeros((2, 2, 1)), np.array(0.01))
        gaps.append([*np.ptp(rates, axis=1), ascent.shifts[:, 0] @ [1, 2] / 3])
    np.testing.assert_allclose(gaps[-8:], [[0.05, 0.05, 0]] * 8, atol=0.003)


ODDS = Target("equalized-odds", 0.03)


def with_blurred_labels(shares, part, **options):
    """The second group's ROC curve lies below the others', so no shifts equalise the odds."""
    people, generator = Population(2, shares, **options), np.random.default_rng(5)
    blurred = (people.groups == 1) & (generator.random(len(people.groups)) < part)
    people.labels[blurred] = generator.permutation(people.labels[blurred])
    return people


@pytest.mark.parametrize("deviation", [0, 2])
@pytest.mark.parametrize(("known", "part"), [(False, 0.15), (True, 0.3)])
def test_a_bend_equalises_odds_that_shifts_cannot(known, part, deviation):
    people = with_blurred_labels([0.3, 0.7], part, known=known, lean=0.5)
    rule = people.fit(ODDS, deviation).rule
    assert people.figure(ODDS, rule) <= 0.03 and rule.bends[0][1] > rule.bends[1][1] == 0
    assert people.accuracy(rule) > people.accuracy() - 0.06
    assert people.shares(rule)[1] >= 0.89 * people.shares()[1]

    given = torch.tensor(people.scores.groups), torch.tensor(people.groups) if known else None
    threshold = positive_threshold(people.spec.with_rule(rule), *given).numpy()
    selected = log_odds_of(people.scores.classes, 1) >= threshold
    np.testing.assert_array_equal(selected, people.decide(rule) == 1)


@pytest.mark.parametrize(
    "people",
    [
        lambda: Population(2, [0.4, 0.6]),
        lambda: Population(2, [0.25] * 4, rows=2000, known=True),
        lambda: with_blurred_labels([0.9, 0.1], 0.4, hint=1),
    ],
    ids=["needless", "chance", "in vain"],
)
def test_no_accuracy_is_paid_for_bends_that_do_nothing(people):
    rule = people().fit(ODDS).rule
    assert rule.is_applied and not rule.bends


def test_the_mean_of_two_rules_is_not_taken_where_ties_make_it_worse():
    people = Population(2, [0.4, 0.6], tied=3, known=True)
    fit = people.fit(Target("demographic-parity", 0.0))
    assert people.figure(PARITY, fit.rule) <= people.figure(PARITY)
    assert people.findings(fit)[0].training_gap == pytest.approx(
        people.figure(PARITY, fit.rule), abs=1e-5
    )


@pytest.mark.parametrize("classes", [2, 3])
@pytest.mark.parametrize("aim", [None, Aim("share", 0.2)])
def test_a_model_that_meets_the_target_is_left_alone(classes, aim):
    people = Population(classes, [0.4, 0.6])
    target = Target("demographic-parity", 0.4)  # a fit would aim at less
    fit = people.fit(target, 2, aim=aim)
    assert fit.not_applied == "already-met" and not people.findings(fit)[1]
    np.testing.assert_array_equal(people.decide(fit.rule), people.decide())


@pytest.mark.parametrize("deviation", [0, 5])
@pytest.mark.parametrize("classes", [2, 3])
def test_a_rule_that_cannot_tell_the_groups_apart_is_not_applied(classes, deviation):
    people = Population(classes, [0.5, 0.5], lean=0.5)
    people.scores.groups[:] = 0.6, 0.4
    fit = people.fit(PARITY, deviation)
    section, notices = people.findings(fit)
    assert section.not_applied == "no-gain" and section.missed
    assert "--known-group" in notices[Code.RULE_NOT_APPLIED]
    np.testing.assert_array_equal(people.decide(fit.rule), people.decide())


def test_no_rule_is_fitted_to_groups_that_differ_by_chance():
    people, target = Population(2, [0.25] * 4, lean=0, rows=1000), Target("equal-opportunity")
    assert people.figure(target) > 0.04 and people.fit(target).not_applied == "chance"


def confirmed(people, change):
    """The verdict on a rule whose fresh counts are the model's own, after a `change`."""
    people.fit(PARITY)
    table = people.table().astype(float)
    change(table)
    return Fitter(PARITY, people.start).confirm(Counts(table, 0)).not_applied


def test_fresh_counts_decide_whether_a_rule_is_applied():
    def move(group, to, part):
        def change(table):
            moved = part * table[group, :, 1 - to]
            table[group, :, to] += moved
            table[group, :, 1 - to] -= moved

        return change

    def spoil(table):
        move(0, 1, 0.12)(table)
        table[:] = table.sum(1, keepdims=True) / 2

    people = Population(2, [0.4, 0.6])
    assert confirmed(people, spoil) == "too-costly"
    assert confirmed(people, move(0, 1, 0.1)) is None
    assert confirmed(people, move(0, 0, 0.1)) == "no-gain"
    assert confirmed(people, move(slice(None), 1, 0.99)) == "share"


@pytest.mark.parametrize("classes", [2, 3])
def test_a_group_lost_in_the_noise_is_left_out_and_spoils_nothing(classes):
    people = Population(classes, [0.4, 0.5995, 0.0005])
    fit = people.fit(PARITY, deviation=10, min_group_size=0)
    assert people.findings(fit)[0].groups_left_out == ["c"]
    chosen = people.decide(fit.rule) == 1
    assert abs(chosen[people.groups == 0].mean() - chosen[people.groups == 1].mean()) <= 0.05


@pytest.mark.parametrize("classes", [2, 3])
@pytest.mark.parametrize("target", [*map(Target, CRITERIA), RATIO], ids=str)
def test_counts_that_are_all_noise_give_no_rule(classes, target):
    people = Population(classes, [0.5, 0.5], rows=20)
    section, notices = people.findings(people.fit(target, deviation=1000))
    assert section.not_applied == "not-measured" and section.missed
    assert section.training_gap is None and Code.RULE_NOT_APPLIED in notices


@pytest.mark.parametrize("classes", [2, 3])
def test_groups_that_cannot_be_measured_get_the_recall_of_all_together(classes):
    people = Population(classes, [0.5, 0.5], rarity=3)
    fit = people.fit(RECALL, deviation=1000)
    section, notices = people.findings(fit)
    assert people.figure(RECALL) < 0.4 and people.figure(RECALL, fit.rule) > 0.8
    assert section.training_gap is None and not section.missed and 0 <= section.share_selected <= 1
    assert Code.GROUPS_OUTSIDE_RULE in notices


def test_a_ratio_of_few_selected_rows_gets_a_wide_margin_and_a_warning_on_its_own_scale():
    people = Population(2, [0.5, 0.5], rows=3000, rarity=4)
    section, notices = people.findings(people.fit(RATIO))
    assert section.aimed_gap == pytest.approx(0.95)
    assert float(notices[Code.UNCERTAIN_RULE].rstrip(".").split()[-1]) > 0.1


def with_outliers(classes, count, **options):
    """Two like groups, and a third whose rows all look like the first group's positives."""
    people = Population(classes, [0.5, 0.5, 0], lean=0, **options)
    people.groups[:count], people.labels[:count] = 2, 1
    people.scores.classes[:count] = softmax(4 * np.eye(classes)[1])
    people.scores.groups[:count] = [0.9, 0.05, 0.05]
    return people


@pytest.mark.parametrize("deviation", [0, 2])
@pytest.mark.parametrize("classes", [2, 3])
def test_a_small_group_does_not_steer_unless_the_user_asks(classes, deviation):
    people = with_outliers(classes, 60)
    section, notices = people.findings(people.fit(PARITY, deviation))
    assert people.start.small_groups == section.groups_left_out == ["c"] and not section.missed
    assert "under 100" in notices[Code.GROUPS_OUTSIDE_RULE]
    section = people.findings(people.fit(PARITY, deviation, min_group_size=30))[0]
    assert section.groups_left_out == [] and section.missed


@pytest.mark.parametrize(("size", "small"), [(60, []), (61, ["c"])])
def test_a_group_of_just_the_least_size_is_large(size, small):
    people = with_outliers(2, 60, rows=1000)
    people.fit(PARITY, min_group_size=size)
    assert people.start.small_groups == small


@pytest.mark.parametrize("classes", [2, 3])
def test_a_small_group_is_not_used_to_balance_the_others(classes):
    people = Population(classes, [0.45, 0.45, 0.1], known=True)
    kept = people.decide(people.fit(PARITY, 5, min_group_size=2000).rule) == people.decide()
    assert kept[people.groups == 2].mean() > 0.97 > kept.mean()


@pytest.mark.parametrize("criterion", CRITERIA)
def test_no_class_of_several_is_given_up_for_a_gap(criterion):
    people = Population(3, [0.5, 0.5], lean=3, hint=0.5)
    rule = people.fit(Target(criterion, 0.02)).rule
    assert rule.is_applied and (people.shares(rule) > 0.7 * people.shares()).all()


def test_a_gap_is_not_bought_by_selecting_fewer():
    people = Population(2, [0.3, 0.7], rarity=3, hint=1)
    rule = people.fit(Target("demographic-parity", 0.01)).rule
    assert rule.is_applied and people.shares(rule)[1] >= 0.89 * people.shares()[1]


@pytest.mark.parametrize("share", [0.1, 0.7])
@pytest.mark.parametrize(("classes", "positive"), [(2, 0), (2, 1), (3, 1)])
def test_the_users_share_replaces_the_models(classes, positive, share):
    people = Population(classes, [0.4, 0.6], positive=positive)
    fit = people.fit(PARITY, 2, aim=Aim("share", share))
    assert people.shares(fit.rule)[positive] == pytest.approx(share, abs=0.005)
    assert people.figure(PARITY, fit.rule) <= 0.05
    assert people.findings(fit)[0].share_selected == pytest.approx(share, abs=0.005)


def test_the_share_is_of_all_rows_where_those_with_a_group_are_unlike_the_others():
    people = Population(2, [0.4, 0.6])
    people.groups[(people.labels == 0) & (np.arange(len(people.labels)) % 2 == 0)] = -1
    rule = people.fit(PARITY, 2, aim=Aim("share", 0.3)).rule
    assert people.shares(rule)[1] == pytest.approx(0.3, abs=0.005)
    assert people.figure(PARITY, rule) <= 0.05


@pytest.mark.parametrize("classes", [2, 3])
def test_the_users_recall_holds_over_all_groups(classes):
    people = Population(classes, [0.4, 0.6])
    rule = people.fit(PARITY, 2, aim=Aim("recall", 0.9)).rule
    assert 0.9 <= (people.decide(rule)[people.labels == 1] == 1).mean() < 0.92
    assert people.figure(PARITY, rule) <= 0.05


@settings(max_examples=10, deadline=None)
@given(
    st.sampled_from([2, 3]),
    st.sampled_from(CRITERIA[:2]),
    st.floats(0, 3),
    st.floats(0, 2),
    st.sampled_from([0.3, 1, 3]),
    st.integers(0, 10),
    st.integers(0, 2**32),
)
def test_no_rule_widens_its_gap_or_strays_from_the_models_shares(
    classes, criterion, lean, hint, bent, deviation, seed
):
    people = Population(classes, [0.3, 0.7], lean=lean, hint=hint, bent=bent, rows=5000)
    rule = people.fit(target := Target(criterion, 0.01), deviation, seed).rule
    assert people.shares(rule) == pytest.approx(people.shares(), abs=0.12)
    assert people.figure(target, rule) <= people.figure(target) + deviation / 300


def every_way_to_decide(people):
    classes = len(people.names.classes)
    stated = {"criterion": "demographic-parity", "max_gap": 0.1}
    earlier = ThresholdRule(**stated, positive=1, thresholds=[0, 0.3, 0.6, 1])
    if classes > 2:
        earlier = OffsetRule(**stated, offsets=[[[0.1, 0, -0.2], [0, 0.3, 0]]])
    yield from (people.spec.with_rule(one) for one in (None, earlier, people.fit(PARITY).rule))
    aimed = people.fit(PARITY, aim=Aim("share", 0.2)).rule
    yield from (people.spec.with_rule(one) for one in (None, aimed))


@pytest.mark.parametrize("known", [False, True])
@pytest.mark.parametrize("classes", [2, 3])
def test_the_tensor_functions_decide_as_the_predictor_does(classes, known):
    people = Population(classes, [0.4, 0.6], known=known, bent=2, rows=3000)
    own, groups = torch.tensor(people.scores.classes), torch.tensor(people.scores.groups)
    given = groups, torch.tensor(people.groups) if known else None
    for spec in every_way_to_decide(people):
        decided = predictor_of(spec).decide(people.scores)
        np.testing.assert_array_equal(decision_values(spec, own, *given).argmax(1), decided)
        if (threshold := positive_threshold(spec, *given)) is None:
            assert classes > 2 and not spec.cut_off
        else:
            selected = log_odds_of(people.scores.classes, 1) >= threshold.numpy()
            np.testing.assert_array_equal(selected, decided == 1)


@pytest.mark.parametrize("classes", [2, 3])
def test_a_higher_score_never_loses_the_label_and_a_sites_calibration_moves_none(classes):
    people = Population(classes, [0.4, 0.6], bent=2, rows=3000)
    rule = people.fit(Target("equalized-odds")).rule
    before, offsets = people.decide(rule), (1.0, 0.0, -1.0)[: len(people.spec.calibration.curves)]
    people.spec = personalized(people.spec, offsets)
    np.testing.assert_array_equal(people.decide(rule), before)
    higher = softmax(np.log(people.scores.classes) + 0.3 * np.eye(classes)[1], 1)
    people.scores = replace(people.scores, classes=higher)
    assert (people.decide(rule) == 1)[before == 1].all()
