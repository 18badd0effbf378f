"""What joining gave each site."""

from secure_dbfed.report.blocks import Blocks, Heading, Note, Table, Text
from secure_dbfed.report.wording import figure
from secure_dbfed.store.personal import Comparison, Personal
from secure_dbfed.store.report import Section

_MODELS = "Alone", "Federation", "Personalized"


def describe_personal(content: Section) -> Blocks:
    result = Personal.model_validate(content)
    whose = "its own test rows" if result.sites_own_test_rows else "a random share of test rows"
    yield Heading(f"What joining gave each site, on {whose}", 1)
    yield Note(
        "Alone: the same network, trained on the site's rows only and without noise. Federation: "
        "the shared model. Personalized: the shared model with the site's own calibration."
    )
    sites: list[tuple[str, Comparison]] = [(site.name, site) for site in result.sites]
    entries = sites + [("All sites", result.overall)] * (len(sites) > 1)

    yield Heading("Accuracy")
    rows = [[name, f"{s.test_rows:,}", *_each(s, "accuracy"), _gain(s)] for name, s in entries]
    yield Table(["Site", "Rows", *_MODELS, "Gain (95%)"], rows)
    yield Text(_verdict(result))

    yield Heading(f"AUC within a site, for {result.positive_label!r}")
    yield Table(["Site", *_MODELS], [[name, *_each(site, "auc")] for name, site in entries])

    yield Heading("Demographic parity gap within a site")
    rows = [[name, *_each(site, "demographic_parity_gap")] for name, site in sites]
    yield Table(["Site", *_MODELS], rows)


def _each(site: Comparison, metric: str) -> list[str]:
    models = site.alone, site.federation, site.personalized
    return [figure(getattr(model, metric)) for model in models]


def _gain(site: Comparison) -> str:
    if site.gain is None or site.gain_interval is None:
        return figure(None)
    low, high = site.gain_interval
    return f"{site.gain:+.3f} ({low:+.2f}, {high:+.2f})"


def _verdict(result: Personal) -> str:
    low, high = result.overall.gain_interval or (0, 0)
    meaning = "The gain is Personalized less Alone."
    if result.decided_by != "likeliest class":
        return f"{meaning} It includes the price of the run's {result.decided_by}."
    if low <= 0 <= high:
        return f"{meaning} Taken together, these test rows cannot tell the two apart."
    better = "joining" if low > 0 else "training alone"
    return f"{meaning} Over all rows, {better} is more accurate."
