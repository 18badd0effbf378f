"""What a report says of differential privacy and of encryption."""

import math
from decimal import ROUND_CEILING, Context

from secure_dbfed.core.units import PERSON
from secure_dbfed.report.blocks import (
    Blocks,
    Bullets,
    Facts,
    Folded,
    Heading,
    Note,
    PageOnly,
    Table,
    Text,
    Verdict,
    word_columns,
)
from secure_dbfed.report.wording import (
    budget_text,
    colluders_text,
    counted,
    epsilon_text,
    figure,
    size_text,
)
from secure_dbfed.store.report import (
    EncryptionReport,
    Guarantee,
    Lifetime,
    PrivacyReport,
    PrivacyTotal,
    Report,
    RunReport,
)

_EXACT = "The figures here are exact ones of the evaluated rows, which ε does not protect."
_HELD_OUT = "If a run gave exact figures of its test or validation rows, those are not covered."
_LARGEST_PART = (
    "A row is trained on, validated on or tested on, so a site's ε is the largest of those parts', "
    "plus what counting the rows cost."
)
_DRAFTED = (
    "The schema was drafted from the private rows: its bounds, categories, classes and groups lie "
    "outside ε. Check that each is known without those rows, set public = true, and train again."
)


def unit_of(privacy: Guarantee) -> str:
    return "person" if privacy.unit == PERSON else "row"


def covers_test_rows(privacy: Guarantee) -> bool:
    return any(site.test_releases for site in privacy.clients)


def privacy_section(report: Report) -> Blocks:
    yield Heading("Privacy")
    if privacy := report.privacy:
        yield PageOnly([Text(in_plain_words(unit_of(privacy)))])
        yield Text(_meaning(privacy, noised=report.withholds))
        if not report.withholds and (report.is_evaluation or covers_test_rows(privacy)):
            yield Text(_EXACT)
        yield from map(Text, [*across_runs(privacy), *[_DRAFTED] * privacy.schema_drafted])
        yield from what_was_spent(privacy)
    else:
        yield Text(
            "No differential privacy: the model and the sites' updates can reveal training rows. "
            "Add --dp-epsilon 8 to bound that."
        )
    if report.federation and report.federation.lifetime:
        yield Text(lifetime_text(report.federation.lifetime))


def validation_section(report: RunReport) -> Blocks:
    assert report.tested_on is not None
    yield Heading("Privacy")
    trained = report.tested_on.model_epsilon
    of_model = "The model itself " + (
        f"states ε = {epsilon_text(trained)} for its training rows, on its own page."
        if trained
        else "has no differential privacy, so no ε covers its training rows."
    )
    if privacy := report.privacy:
        unit, budget = unit_of(privacy), budget_text(privacy.epsilon, privacy.delta)
        own = (
            f"This validation has {budget} at each site, for each {unit} that it measured. That "
            "covers all that a site sent and this report, so counts in it are approximate. For "
            "anyone who was in the training too, the two ε add up."
        )
        shared = noise_assumption(privacy.colluding_sites, privacy.epsilon_alone)
        yield PageOnly([Text(in_plain_words(unit))])
        yield Text(
            " ".join([own, *_at_two_sites(privacy), *shared, *across_runs(privacy), of_model])
        )
        yield from what_was_spent(privacy)
    else:
        yield Text(f"{_EXACT} {of_model}")
    if report.federation and report.federation.lifetime:
        yield Text(lifetime_text(report.federation.lifetime))


def what_was_spent(privacy: Guarantee) -> Blocks:
    yield Heading("ε does not cover", 3)
    yield Bullets(privacy.not_covered)
    rows = [
        [
            "" if place else site.name,
            "" if place or site.epsilon is None else epsilon_text(site.epsilon),
            part,
            *(one.what, str(one.noise_multiplier), figure(one.sample_rate, 6), f"{one.count:,}"),
        ]
        for site in privacy.clients
        for place, (part, one) in enumerate(
            (part, one) for part, releases in site.parts.items() for one in releases
        )
    ]
    release = "Noise multiplier", "Sample rate", "Count"
    summary = f"What each site released, to recompute ε ({privacy.accountant} accountant)"
    table = Table(["Site", "Its ε in all", *word_columns("Rows", "Release"), *release], rows)
    yield Folded(summary, [Note(_LARGEST_PART), table])


def in_plain_words(unit: str) -> str:
    return (
        "In plain words: the run added random noise, so that its results would come out much the "
        f"same with or without any one {unit}. ε (epsilon) limits how much difference one {unit} "
        "can make: 0 would be none, about 1 is a strong limit, and 8 or more is weak. δ (delta) is "
        "a small allowance by which that limit may be exceeded. Neither stops the model from "
        "learning what holds for many people, and neither says that the data is anonymous in law."
    )


def _meaning(privacy: Guarantee, *, noised: bool) -> str:
    epsilon, delta, unit = privacy.epsilon, privacy.delta, unit_of(privacy)
    rounded_up = float(Context(3, ROUND_CEILING).create_decimal(repr(math.exp(epsilon))))
    factor = f"{rounded_up:,.0f}" if 100 <= rounded_up < 1e6 else f"{rounded_up:.3g}"
    caught = min(1.0, math.exp(epsilon) * 0.01 + delta, 1 - math.exp(-epsilon) * (0.99 - delta))
    rows = "row" if covers_test_rows(privacy) else "training row"
    whole = f"one {rows}" if unit == "row" else f"one person, with all their {rows}s,"
    example = (
        f"A test for one {unit} that wrongly accuses 1% of outsiders catches at most "
        f"{math.ceil(caught * 100)}% of members."
        if caught < 0.95
        else "At this size that is a loose worst-case bound; near ε = 1 it is a strong one."
    )
    shared = noise_assumption(privacy.colluding_sites, privacy.epsilon_alone)
    sent = "the sums show" if shared else "a site sends"
    meaning = (
        f"{budget_text(epsilon, delta)} for each site over the whole run (lower is more private). "
        f"Adding or removing {whole} changes the chance of anything that {sent} by a factor of at "
        f"most e^ε ≈ {factor}, plus δ."
    )
    everyone = (
        "That holds for anyone in the data that the run read, whether they were trained on, "
        "validated on or tested on. It covers the model"
    ) + (" and the run's report, so counts in it are approximate." if noised else ".")
    sentences = [meaning, *[everyone] * covers_test_rows(privacy), example]
    return " ".join([*sentences, *_at_two_sites(privacy), *shared])


def _at_two_sites(privacy: Guarantee) -> list[str]:
    if not isinstance(privacy, PrivacyReport) or privacy.epsilon_at_two_sites is None:
        return []
    both, unit = epsilon_text(privacy.epsilon_at_two_sites), unit_of(privacy)
    # A schema does not record whether its sites shared the noise, so no total for two is known.
    earlier = "That is no total: what the earlier runs cost at both sites comes on top."
    return [
        f"For a {unit} at two sites, this run alone has ε = {both}, and more at further sites.",
        *[earlier] * bool(privacy.total),
    ]


def noise_assumption(colluders: int | None, alone: float | None = None) -> list[str]:
    """The sentences on which an ε under shared noise rests."""
    if not colluders:
        return []
    sentences = [
        f"The sites share the noise, so ε holds only{colluders_text(colluders)[1:]} with the "
        "coordinator, and all others add their part."
    ]
    if alone:
        left = epsilon_text(alone)
        sentences.append(f"If that fails and a site's own upload is read, ε = {left} is left.")
    return sentences


def total_text(total: PrivacyTotal) -> str:
    """It gives no number of trainings, since a description or a schema's draft is in it too."""
    if total.epsilon is None:
        return f"no ε covers them together, since {total.no_guarantee}."
    return (
        f"the total is {budget_text(total.epsilon, total.delta)}"
        f"{colluders_text(total.colluding_sites)}. {_HELD_OUT}"
    )


def of_sweep(privacy: Guarantee | None) -> Blocks:
    """The card of a sweep's run begins with it, since all trainings read the same rows."""
    if not (privacy and (total := privacy.total) and total.sweep):
        return
    trainings = counted(total.runs, "training")
    if total.epsilon is None:
        detail = f"It has {trainings}, and {total.no_guarantee}. Do not hand its folder on."
        yield Verdict("Sweep", "bad", "The sweep as a whole has no privacy guarantee", detail)
        return
    headline = f"The sweep's total is {budget_text(total.epsilon, total.delta)}"
    detail = (
        f"This run is part of a sweep of {trainings} on the same rows. Quote the total for any "
        f"model from it. This run alone has ε = {epsilon_text(privacy.epsilon)}."
    )
    yield Verdict("Sweep", "neutral", headline + colluders_text(total.colluding_sites), detail)


def across_runs(privacy: Guarantee) -> list[str]:
    """For a run with an earlier schema, earlier weights or a budget file."""
    lines = []
    if privacy.total and not privacy.total.sweep:
        before = "With the runs that made its schema or its first weights"
        lines.append(f"{before}, {total_text(privacy.total)}")
    if privacy.lifetime:
        lines = [line.removesuffix(f" {_HELD_OUT}") for line in lines]
        lines.append(f"In the budget file, {_counted_runs(privacy.lifetime, 'of')} {_HELD_OUT}")
    return lines


def lifetime_text(lifetime: Lifetime) -> str:
    return f"This site's {_counted_runs(lifetime, 'towards its lifetime budget of')}"


def _counted_runs(lifetime: Lifetime, of: str) -> str:
    runs = f"{lifetime.runs} run{'s count' if lifetime.runs != 1 else ' counts'}"
    return (
        f"{runs} as ε = {epsilon_text(lifetime.counted_epsilon)} {of} {lifetime.epsilon:g}"
        f"{colluders_text(lifetime.colluding_sites)}, by a more cautious accountant than one run's."
    )


def privacy_verdict(privacy: Guarantee | None) -> Verdict:
    if privacy is None:
        detail = "The model and the sites' updates can reveal training rows."
        return Verdict("Privacy", "bad", "No differential privacy", detail)
    unit = unit_of(privacy)
    headline = f"{budget_text(privacy.epsilon, privacy.delta)} for a {unit}"
    headline += colluders_text(privacy.colluding_sites)
    rows = "rows" if covers_test_rows(privacy) else "training rows"
    sentences = [
        "Over this whole run, and lower is more private.",
        "A person with several rows has less protection than that."
        if unit == "row"
        else f"It covers all of a person's {rows} at one site.",
        *_at_two_sites(privacy),
        *noise_assumption(privacy.colluding_sites, privacy.epsilon_alone),
        *across_runs(privacy),
        "Read below what it leaves out.",
    ]
    if total := privacy.total:
        # The model carries what earlier weights or a choice knew, so its own ε would flatter it.
        if total.epsilon is None:
            headline = "No ε covers this model's " + ("sweep" if total.sweep else "first weights")
            sentences.insert(
                0, f"This run alone has {budget_text(privacy.epsilon, privacy.delta)}."
            )
            return Verdict("Privacy", "bad", headline, " ".join(sentences))
        over = "over the whole sweep" if total.sweep else "with earlier runs"
        headline = (
            f"{budget_text(total.epsilon, total.delta)} for a {unit}, "
            f"{over}{colluders_text(total.colluding_sites)}; "
            f"this run alone has ε = {epsilon_text(privacy.epsilon)}"
        )
    return guarantee_verdict(privacy, headline, sentences)


def guarantee_verdict(privacy: Guarantee, headline: str, sentences: list[str]) -> Verdict:
    if privacy.schema_drafted:
        detail = " ".join([*sentences, _DRAFTED])
        return Verdict("Privacy", "caution", f"{headline}, but not for the schema", detail)
    return Verdict("Privacy", "neutral", headline, " ".join(sentences))


def encryption_verdict(report: Report) -> Verdict:
    if report.encryption:
        detail = "The coordinator adds the sites' updates without being able to read them."
        if report.encryption.keys in ("unmasked", "key-file"):
            detail += " That can fail if any one site gives it the key that the sites share."
            return Verdict("Encryption", "caution", "Updates are encrypted, under one key", detail)
        detail += " Masks hide each update even if other sites help it, and every sum is verified."
        return Verdict("Encryption", "good", "Updates are encrypted", detail)
    if report.method == "pooled":
        return Verdict("Encryption", "bad", "Rows are pooled", "One site holds everyone's rows.")
    if report.method == "local":
        return Verdict("Encryption", "neutral", "Not needed", "No site sends a model update.")
    detail = "The coordinator can read each site's update."
    return Verdict("Encryption", "caution", "Updates are not encrypted", detail)


def encryption_section(report: Report) -> Blocks:
    if encryption := report.encryption:
        yield Heading("Encryption")
        yield Text(encryption.threat_model)
        yield Facts(encryption_facts(encryption))
    else:
        yield PageOnly([Heading("Encryption"), Text(f"None. {encryption_verdict(report).detail}")])


def encryption_facts(encryption: EncryptionReport) -> dict[str, str]:
    def traffic(size: int, each: float | None) -> str:
        return f"{size_text(size)} in all; {figure(each, 1)} bytes per parameter of an update"

    return {
        "Scheme": f"{encryption.scheme}, {encryption.security_bits}-bit security",
        "A site's upload": traffic(encryption.upload_bytes, encryption.upload_bytes_per_parameter),
        "A site's download": traffic(
            encryption.download_bytes, encryption.download_bytes_per_parameter
        ),
        "Time": f"{encryption.seconds:,.1f} s",
        "Masks and verified sums": "no" if encryption.keys == "unmasked" else "yes",
        "Fewest sites in a sum": str(encryption.fewest_sites),
    }
