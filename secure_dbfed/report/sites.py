"""What joining gave each site, in the terminal."""

from rich.console import Console

from secure_dbfed.report.terminal import heading, plain, table
from secure_dbfed.report.wording import Report, figure

_MODELS = {"alone": "Alone", "federation": "Federation", "personalized": "Personalized"}


def show_personal(console: Console, result: Report) -> None:
    sites, label = result["sites"], result["positive_label"]
    whose = "its own test rows" if result["sites_own_test_rows"] else "a random share of test rows"
    console.print(plain(f"What joining gave each site, on {whose}", "bold"))
    legend = (
        "Alone: the same network, trained on the site's rows only and without noise. Federation: "
        "the shared model. Personalized: the shared model with the site's own calibration."
    )
    console.print(plain(legend, "dim"))
    entries = [*sites, *[result["overall"] | {"name": "All sites"}] * (len(sites) > 1)]

    heading(console, "Accuracy")
    rows = [[s["name"], f"{s['test_rows']:,}", *_each(s, "accuracy"), _gain(s)] for s in entries]
    console.print(table(["Site", "Rows", *_MODELS.values(), "Gain (95%)"], rows))
    console.print(plain(_verdict(result)))

    heading(console, f"AUC within a site, for {label!r}")
    rows = [[s["name"], *_each(s, "auc")] for s in entries]
    console.print(table(["Site", *_MODELS.values()], rows))

    heading(console, "Demographic parity gap within a site")
    rows = [[s["name"], *_each(s, "demographic_parity_gap")] for s in sites]
    console.print(table(["Site", *_MODELS.values()], rows))


def _each(site: Report, metric: str) -> list[str]:
    return [figure(site[model][metric]) for model in _MODELS]


def _gain(site: Report) -> str:
    if site["gain"] is None:
        return figure(None)
    low, high = site["gain_interval"]
    return f"{site['gain']:+.3f} ({low:+.2f}, {high:+.2f})"


def _verdict(result: Report) -> str:
    low, high = result["overall"]["gain_interval"] or (0, 0)
    meaning = "The gain is Personalized less Alone."
    if result["decided_by"] != "likeliest class":
        return f"{meaning} It includes the price of the run's {result['decided_by']}."
    if low <= 0 <= high:
        return f"{meaning} Taken together, these test rows cannot tell the two apart."
    better = "joining" if low > 0 else "training alone"
    return f"{meaning} Over all rows, {better} is more accurate."
