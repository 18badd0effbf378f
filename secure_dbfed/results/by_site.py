"""A run by site: `sites[]` and `training_mix` for the report, and scores.csv for the site."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from secure_dbfed.data.examples import Dataset, Ownership
from secure_dbfed.fairness.assessment import COLLAPSED_SHARE, Vocabulary, number
from secure_dbfed.fairness.confusion import count_cells
from secure_dbfed.fairness.noised import shares_of
from secure_dbfed.fairness.scoring import auc_of
from secure_dbfed.fairness.suppression import hidden_cells, hidden_rows
from secure_dbfed.models.spec import ModelSpec
from secure_dbfed.parts import NO_GROUP, SMALLEST_SHOWN
from secure_dbfed.results.findings import CountedRows
from secure_dbfed.stages.evaluation import Evaluated
from secure_dbfed.storage import to_csv
from secure_dbfed.store.fit import Scored
from secure_dbfed.store.report import RunReport, SiteMix, SiteResult


@dataclass(frozen=True)
class SiteResults:
    spec: ModelSpec
    test: Scored
    owners: Ownership

    @classmethod
    def of(cls, spec: ModelSpec, models: Sequence[Scored], owners: Ownership) -> "SiteResults":
        """Where each site has a model of its own, a row is scored by that of its site."""
        logits = models[0].logits.clone()
        for site, own in enumerate(models[1:], 1):
            logits[owners.rows_of(site)] = own.logits[owners.rows_of(site)]
        return cls(spec, replace(models[0], logits=logits), owners)

    def scores_csv(self) -> str:
        spec, test = self.spec, self.test
        sites = np.array([*self.owners.sites, ""])[self.owners.codes]  # no site is -1
        named = (
            np.array(spec.classes)[test.labels],
            np.array([*spec.groups, ""])[test.groups],
            sites,
        )
        columns = (column.tolist() for column in (*named, *test.probabilities(spec).T))
        header = ["label", "group", "site", *score_columns(spec.classes)]
        return to_csv(header, zip(*columns, strict=True))

    def add_to(self, report: RunReport, everyone: np.ndarray | None = None) -> None:
        """Exact figures, for test rows that no ε covers.

        `everyone` is counts[group or none, class] of all sites, where other machines hold some.
        """
        spec, test, sites = self.spec, self.test, self.owners.sites
        shape = len(sites) + 1, len(spec.groups) + 1, len(spec.classes)
        # The last row is whoever is at none of these sites. The report's totals would give it away.
        cells = np.stack([self.owners.codes % shape[0], test.groups % shape[1], test.labels])
        counts, people = (
            count_cells(shape, *own) for own in (cells, cells[:, test.one_row_each()])
        )
        if everyone is not None:
            elsewhere = (everyone - counts[:-1].sum(0)).clip(0)
            counts[-1] = elsewhere
            people[-1] = elsewhere if test.people is None else np.minimum(elsewhere, people[-1])
        hidden = hidden_rows(people.sum((1, 2)))
        classes = _shares(counts.sum(1), people.sum(1), hidden, spec.classes)
        groups = _shares(counts.sum(2), people.sum(2), hidden, _named(spec.groups, counts))
        predicted = test.predictions(spec)
        # The accuracy of a model that gives everyone one class is that class's share.
        one_class = np.bincount(predicted, minlength=1).max() >= COLLAPSED_SHARE * len(predicted)
        right = predicted == test.labels
        scores, outcomes = test.probabilities(spec)[:, spec.positive], test.labels == spec.positive
        entries = []
        for site, name in enumerate(sites):
            own, shown = self.owners.rows_of(site), not hidden[site]
            positives = people[site, :, spec.positive].sum()
            rarer = min(positives, people[site].sum() - positives)
            ranked = shown and rarer >= SMALLEST_SHOWN
            telling = one_class and None in classes[site].values()
            entries.append(
                SiteResult(
                    name=name,
                    test_rows=len(own) if shown else None,
                    accuracy=float(right[own].mean()) if shown and not telling else None,
                    auc=auc_of(scores[own], outcomes[own]) if ranked else None,
                    classes=classes[site],
                    groups=groups[site],
                )
            )
        report.sites, report.sites_own_test_rows = entries, self.owners.known


def add_noised_sites(
    report: RunReport, counts: Evaluated, names: Vocabulary, owners: Ownership
) -> None:
    """Under shared noise a site has no figures of its own."""
    if counts.by_site:
        each = zip(owners.sites, counts.by_site.values(), strict=False)  # as a test site is named
        report.sites = [noised_site(*own, names) for own in each]
        report.sites_own_test_rows = owners.known


def noised_site(name: str, own: Evaluated, names: Vocabulary) -> SiteResult:
    """From what the site has released by itself, with all of the noise."""
    totals, cells = own.totals[0], len(names.classes)
    counted = CountedRows.of(names, own)
    table = (counted.whole or counted).noised()
    groups = shares_of(table.counts.sum((1, 2)), own.noise * cells, totals.effect)
    return SiteResult(
        name=name,
        test_rows=totals.rows,
        accuracy=number(totals.accuracy().values),
        auc=own.all_scores.overall().auc if own.all_scores else None,
        classes=dict(zip(names.classes, map(number, totals.class_shares().values), strict=True)),
        groups={
            group: number(share) if rows else None
            for group, share, rows in zip(
                table.names.groups, groups.values, table.sizes, strict=True
            )
        },
    )


def training_mix(dataset: Dataset) -> list[SiteMix]:
    """Each site's shares of the classes and the groups, without the small cells."""
    shape, counts, people = (len(dataset.groups) + 1, len(dataset.classes)), [], []
    for rows in dataset.clients.values():
        whose = np.arange(len(rows)) if rows.people is None else rows.people
        first = np.unique(whose, return_index=True)[1]
        counts.append(count_cells(shape, codes := rows.groups % shape[0], rows.labels))
        people.append(count_cells(shape, codes[first], rows.labels[first]))
    hidden = hidden_rows(np.sum(people, (1, 2)))
    classes, groups = (
        _shares(np.sum(counts, axis), np.sum(people, axis), hidden, names)
        for axis, names in ((1, dataset.classes), (2, _named(dataset.groups, np.array(counts))))
    )
    return [
        SiteMix(name=name, rows=len(rows), classes=classes[site], groups=groups[site])
        for site, (name, rows) in enumerate(dataset.clients.items())
    ]


def score_columns(classes: Sequence[str]) -> list[str]:
    return [f"score:{name}" for name in classes]


def _named(groups: Sequence[str], counts: np.ndarray) -> list[str]:
    """The names for counts[site, group or none, class]. The last is told only if it has rows."""
    return [*groups, *[NO_GROUP] * bool(counts[:, -1].any())]


def _shares(
    counts: np.ndarray, people: np.ndarray, hidden_sites: np.ndarray, names: Sequence[str]
) -> list[dict[str, float | None]]:
    shares = counts / counts.sum(1, keepdims=True).clip(1)
    shares[hidden_cells(people, hidden_sites)] = np.nan
    return [dict(zip(names, map(number, row[: len(names)]), strict=True)) for row in shares]
