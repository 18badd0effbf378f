"""The words and number formats that every kind of report shares."""

import math
from collections.abc import Mapping
from decimal import ROUND_CEILING, Context
from typing import Any, NamedTuple

from secure_dbfed.core.units import PERSON
from secure_dbfed.errors import listing
from secure_dbfed.registry import title_of
from secure_dbfed.report.hidden import Hidden

Report = dict[str, Any]

CRITERIA = {
    "demographic-parity": "Demographic parity",
    "equal-opportunity": "Equal opportunity",
    "equalized-odds": "Equalised odds",
}


class Metric(NamedTuple):
    title: str
    digits: int = 3
    best: str = "0"


METRICS = {
    "accuracy": Metric("Accuracy", best="1"),
    "demographic_parity_gap": Metric("Demographic parity gap"),
    "equal_opportunity_gap": Metric("Equal opportunity gap"),
    "equalized_odds_gap": Metric("Equalised odds gap"),
    "skewed_error_ratio": Metric("Skewed error ratio", 2, "1"),
    "equal_opportunity_variance": Metric("Equal opportunity variance", 4),
    "demographic_parity_variance": Metric("Demographic parity variance", 4),
    "bias_amplification": Metric("Bias amplification"),
}


USUAL = [name for name in METRICS if name == "accuracy" or name.endswith("_gap")]
PAPER = {
    "skewed_error_ratio": "The highest group's error rate over the lowest's.",
    "equal_opportunity_variance": "How much the groups' true positive rates vary.",
    "demographic_parity_variance": "How much the groups' predicted rates vary.",
    "bias_amplification": "How far one group dominates the predictions. Size raises it too.",
}
HIDDEN = (
    "A figure is hidden where it could give away a count of under ten people, alone or with "
    "other figures. ≥ marks the least that it can be. A gap that is hidden or so marked may be "
    "large: whoever holds report.json can read it there. Without --person, each row counts as a "
    "person."
)
DRAFTED = (
    "The schema was drafted from the private rows: its bounds, categories, classes and groups lie "
    "outside ε. Check that each is known without those rows, set public = true, and train again."
)


def has_drafted_schema(privacy: Report | None) -> bool:
    return any(item.startswith("the schema") for item in (privacy or {}).get("not_covered", ()))


def schedule(report: Report) -> str | None:
    if not (training := report.get("training")):
        return None
    rounds = f"{training['rounds']:,} round{'s' * (training['rounds'] != 1)}"
    if training.get("schedule") == "summed-step":
        return f"One summed step a round, for {rounds}: all sites take the same step."
    steps = training.get("local_steps")
    count, unit = (steps, "step") if steps else (training["local_epochs"], "epoch")
    then = (
        "and nothing is combined" if report["method"] == "local" else "before models are combined"
    )
    each = f"each site trains alone for {count:,} {unit}{'s' * (count != 1)} a round"
    return f"Local training, for {rounds}: {each}, {then}."


def protects_people(privacy: Report) -> bool:
    return bool(privacy.get("unit") == PERSON)


def plain_privacy(privacy: Report) -> str:
    unit = "one person" if protects_people(privacy) else "one row"
    return (
        f"In plain words: training added random noise, so that the model would come out much the "
        f"same with or without any {unit}. ε (epsilon) limits how much difference {unit} can make: "
        "0 would be none, about 1 is a strong limit, and 8 or more is weak. δ (delta) is a small "
        "allowance by which that limit may be exceeded. Neither stops the model from learning what "
        "holds for many people, and neither says that the data is anonymous in law."
    )


def figure(value: float | Hidden | None, digits: int = 3) -> str:
    return "n/a" if value is None else f"{value:.{digits}f}"


def metric_value(report: Report, name: str) -> float | None:
    value: float | None = report["accuracy"] if name == "accuracy" else report["fairness"][name]
    return value


def uncertainty(report: Report, name: str) -> str:
    digits = METRICS[name].digits
    if report.get("spread"):
        return "± " + figure(report["spread"][name], digits)
    target = report.get("fair_target")
    if target and target["metric"] == name:
        return _target_interval(target)  # the one that the verdict rests on
    ends = report["intervals"][name]
    if isinstance(ends, Hidden):
        return figure(ends)
    return " to ".join(figure(end, digits) for end in ends) if ends else "n/a"


def _target_interval(target: Report) -> str:
    if isinstance(target["interval"], Hidden):
        return figure(target["interval"])
    low, high = target["interval"]
    # Rounded outwards, so that the figures never seem to contradict the verdict.
    return f"{math.floor(low * 1000) / 1000:.3f} to {math.ceil(high * 1000) / 1000:.3f}"


def uncertainty_title(report: Report) -> str:
    return "Sites' spread" if report.get("spread") else "95% interval"


def epsilon_text(epsilon: float) -> str:
    """Rounded up, since a smaller ε would be a stronger claim than was earned."""
    digits = 2 if epsilon >= 0.1 else 4
    return f"{math.ceil(round(epsilon * 10**digits, 9)) / 10**digits:.{digits}f}"


def delta_text(delta: float) -> str:
    """Two digits, rounded up like ε."""
    return f"{float(Context(2, ROUND_CEILING).create_decimal(repr(delta))):g}"


def size_text(size: float) -> str:
    for unit, scale in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if size >= scale:
            return f"{size / scale:,.1f} {unit}"
    return f"{size:.0f} bytes"


def sizes(data: Report) -> tuple[str, str]:
    """Of the training part and of the test part."""
    unit = "people in training" if data.get("counted") == "people" else "training rows"
    whose = f" of {data['test_people']:,} people" if data.get("test_people") else ""
    return f"{data['training_rows']:,} {unit}", f"{data['test_rows']:,} test rows{whose}"


def setting(report: Report) -> str:
    data = report["data"]
    task = f": {data['target']} by {' and '.join(data['sensitive'])}" if data["target"] else ""
    whose = f" (the model of {report['client']})" if report.get("client") else ""
    clients = len(data["clients"])
    (training, rows), seen_by, noised = sizes(data), "", ""
    if federation := report.get("federation"):
        seen_by = f", as the site {federation['site']!r}"
        rows += " at all sites together"
    if noise := report.get("test_count_noise"):
        rows = f"about {rows}"
        noised = f" Each test count carries noise of ±{noise:.2g}, which the intervals include."
    return (
        f"{title_of(report['method'])}{whose} on {data['name']}{seen_by}{task}. "
        f"{clients:,} site{'' if clients == 1 else 's'}, "
        f"{training}, {rows}.{noised}"
    )


def gap_meaning(report: Report) -> str:
    if len(report["classes"]) == 2:
        subject = f"{report['positive_label']!r}"
    else:
        subject = "a class (the worst class is shown)"
    return (
        f"A gap is the highest group's rate minus the lowest's. Parity compares how often "
        f"{subject} is predicted, opportunity how often it is found where true, and odds also how "
        "often it is predicted wrongly. 'True labels' is what a perfect predictor would score."
    ) + _among_large_groups(report)


def _among_large_groups(report: Report) -> str:
    evaluated = {group["name"] for group in report["groups"] if group["rows"]}
    if not (small := [name for name in report.get("small_groups") or () if name in evaluated]):
        return ""
    large = report["fairness_among_large_groups"]
    gaps = [f"{METRICS[n].title.lower()} {figure(large[n])}" for n in METRICS if n.endswith("_gap")]
    return f" Without the small groups {listing(small)}: {'; '.join(gaps)}."


def verdict(target: Report) -> str:
    """The headline for a report's `fair_target`."""
    goal = f"{CRITERIA[target['criterion']].lower()} gap of at most {target['max_gap']:g}"
    found = f"The test rows show {figure(target['gap'])}"
    if not isinstance(target["gap"], Hidden):
        found += f", with a 95% interval of {_target_interval(target)}"
    elif not target["gap"].at_least:
        found = "The gap is hidden here, since it rests on a few people"
    outcome = target["verdict"].capitalize()
    if target["one_class"] is not None:
        link = " only by" if target["verdict"] == "met" else ", and the rule is"
        outcome += f"{link} predicting one class, {target['one_class']!r}, for nearly everyone"
    doubt = ""
    if target["verdict"] == "inconclusive" and target["empty_cells"]:
        cells = (
            "Cells too small for the noise" if target.get("accuracy_paid_noise") else "Empty cells"
        )
        named = target["empty_cells"]
        which = "" if isinstance(named, Hidden) else f": {listing(named)}"
        doubt = f" {cells} (group / class) rule out 'met'{which}."
    elif target["verdict"] == "inconclusive":
        doubt = " That reaches both sides of the target, so it takes more test rows to tell."
    return f"{outcome}: the target is a{'n' * (goal[0] == 'e')} {goal}. {found}.{doubt}"


def target_notes(target: Report) -> list[str]:
    """What the rule cost, and what it acts on."""
    before, after, paid = target["before"], target["after"], target["accuracy_paid"]
    change, noise = "Accuracy", None
    if not isinstance(paid, Hidden):
        points = f"{100 * abs(paid):.1f} points of accuracy"
        change = f"The rule {'cost' if paid >= 0 else 'gained'} {points}"
        noise = target.get("accuracy_paid_noise")
    if noise:
        change += f", give or take {100 * noise:.1f} for noise"
        if abs(paid) <= noise:
            change = "The noise in the counts hides what the rule did to the accuracy"
    notes = [
        f"{change}: {figure(before['accuracy'])} without it, {figure(after['accuracy'])} with it."
    ]
    if noise:
        notes.append("Each figure has noise of its own, so a gap may seem to change, or not to.")
    for name in target["worsened"]:
        was, now = before["fairness"][name], after["fairness"][name]
        how = "" if isinstance(now, Hidden) else f": from {figure(was)} to {figure(now)}"
        notes.append(f"The {METRICS[name].title.lower()} got worse{how}.")
    acts_on = (
        "The rule reads each row's true group, so predict needs the sensitive columns."
        if target["known_group"]
        else "The rule needs no sensitive column, but it acts on the model's estimate of the group."
    )
    return [*notes, f"{acts_on} Check that this is lawful where you use it."]


def privacy_meaning(privacy: Report | None) -> str:
    if privacy is None:
        return (
            "No differential privacy: the model and the sites' updates can reveal training rows. "
            "Add --dp-epsilon 8 to bound that."
        )
    epsilon, delta = privacy["epsilon"], privacy["delta"]
    rounded_up = float(Context(3, ROUND_CEILING).create_decimal(repr(math.exp(epsilon))))
    factor = f"{rounded_up:,.0f}" if 100 <= rounded_up < 1e6 else f"{rounded_up:.3g}"
    caught = min(1.0, math.exp(epsilon) * 0.01 + delta, 1 - math.exp(-epsilon) * (0.99 - delta))
    one, whole = "row", "one training row"
    if protects_people(privacy):
        one, whole = "person", "one person, with all their training rows,"
    example = (
        f"A test for one {one} that wrongly accuses 1% of outsiders catches at most "
        f"{math.ceil(caught * 100)}% of members."
        if caught < 0.95
        else "At this size that is a loose worst-case bound; near ε = 1 it is a strong one."
    )
    sent, shared = "anything that a site sends", ""
    if assumption := noise_assumption(privacy):
        sent, shared = "anything that the sums show", f" {assumption}"
    return (
        f"ε = {epsilon_text(epsilon)}, δ = {delta_text(delta)} for each site over the whole run "
        f"(lower is more private). Adding or removing {whole} changes the chance of "
        f"{sent} by a factor of at most e^ε ≈ {factor}, plus δ. {example}{shared}"
    )


def colluders_text(stated: Mapping[str, Any]) -> str:
    """The condition on any ε that rests on shared noise, to follow that ε. Otherwise empty."""
    if not (most := stated.get("colluding_sites")):
        return ""
    return f", if at most {most} site{'s collude' if most > 1 else ' colludes'}"


def noise_assumption(privacy: Report) -> str | None:
    if not privacy.get("colluding_sites"):
        return None
    text = (
        f"The sites share the noise, so ε holds only{colluders_text(privacy)[1:]} with the "
        "coordinator, and all others add their part."
    )
    if alone := privacy.get("epsilon_alone"):
        text += (
            f" If that fails and a site's own upload is read, ε = {epsilon_text(alone)} is left."
        )
    return text


def lifetime_text(lifetime: Report) -> str:
    runs = f"{lifetime['runs']} run{'s count' if lifetime['runs'] != 1 else ' counts'}"
    return (
        f"This site's {runs} as ε = {epsilon_text(lifetime['counted_epsilon'])} towards its "
        f"lifetime budget of {lifetime['epsilon']:g}{colluders_text(lifetime)}, by a more "
        "cautious accountant than one run's."
    )


def encryption_facts(encryption: Report) -> dict[str, str]:
    """Short facts by title. The threat model is a sentence, and is shown apart."""

    def traffic(direction: str) -> str:
        per_parameter = figure(encryption[f"{direction}_bytes_per_parameter"], 1)
        in_all = size_text(encryption[f"{direction}_bytes"])
        return f"{in_all} in all; {per_parameter} bytes per parameter of an update"

    return {
        "Scheme": f"{encryption['scheme']}, {encryption['security_bits']}-bit security",
        "A site's upload": traffic("upload"),
        "A site's download": traffic("download"),
        "Time": f"{encryption['seconds']:,.1f} s",
        "Masks and verified sums": "no"
        if encryption.get("keys", "unmasked") == "unmasked"
        else "yes",
        "Fewest sites in a sum": str(encryption["fewest_sites"]),
    }
