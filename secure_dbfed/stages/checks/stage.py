"""Two sums that open a run: all sites' profiles, and then each site's verdict on itself.

A site compares itself with the total less its own part, so nobody needs another site's counts.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from secure_dbfed.core.answers import Total
from secure_dbfed.core.plan import SideRelease
from secure_dbfed.core.release import CHECKED_BINS, CHECKED_TRENDS
from secure_dbfed.data.schema import Schema
from secure_dbfed.errors import listing, quoted
from secure_dbfed.federation.messages import FailedCheckError
from secure_dbfed.federation.stage import Exchange, SiteView, Stage, State
from secure_dbfed.stages.checks.comparison import Fault, faults_of
from secure_dbfed.stages.checks.profile import Profile

PROFILES, VERDICTS = "site-profiles", "site-verdicts"
STOPPING = "outcome", "values"

_MOST_FAULTS = 12  # that one site reports
_MOST_TOLD = 3
_CHECKS = {
    Fault.REVERSED: "outcome",
    Fault.APART: "values",
    Fault.OUTSIDE: "values",
    Fault.REPEATS: "size",
    Fault.EMPTY: "missing",
}
_HIDDEN = {"outcome": Fault.HIDDEN_OUTCOME, "values": Fault.HIDDEN_VALUES}
_WORDS = {
    Fault.REVERSED: "the outcome {} runs against the other sites', as if its labels were reversed",
    Fault.APART: "the values of {} lie apart from all other sites', as with another unit or code",
    Fault.OUTSIDE: "most values of {} are outside the schema's range or categories",
    Fault.REPEATS: "one row is repeated so often that it sways the model and inflates the test "
    "figures",
    Fault.EMPTY: "the column {} is empty, or nearly so",
}


@dataclass(frozen=True)
class Failure:
    site: str
    check: str
    column: str | None
    words: str

    def __str__(self) -> str:
        return f"At the site {self.site!r}, {self.words}."


class CheckingSites(Stage[None]):
    """Its result is in the state, which a resumed run restores. `failures_in` reads it."""

    side_releases = (
        SideRelease(CHECKED_BINS, 1, share=0.02, has_own_noise=True),
        SideRelease(CHECKED_TRENDS, 1, share=0.025, has_own_noise=True),
    )

    def __init__(
        self,
        schema: Schema | None,
        accepted: Sequence[str] = (),
        *,
        stops: bool = True,
        by_person: bool = False,
        is_skewed: bool = False,
    ) -> None:
        """A plan of the releases needs no `schema`."""
        self._schema, self._accepted, self._stops = schema, accepted, stops
        self._by_person, self._is_skewed = by_person, is_skewed
        self._profiles: dict[str, Profile] = {}

    def opening(self) -> Sequence[Exchange]:
        return (
            Exchange(PROFILES, self._summarise, self._keep_total),
            Exchange(VERDICTS, self._judge, self._conclude),
        )

    def _summarise(self, site: SiteView) -> dict[str, np.ndarray]:
        assert self._schema is not None
        profile = Profile(site, self._schema.inputs, by_person=self._by_person)
        self._profiles[site.name] = profile
        return profile.summary().arrays()

    def _keep_total(self, state: State, total: Total) -> None:
        self._total = total.values

    def _judge(self, site: SiteView) -> np.ndarray:
        """Each site fills its own line with a number for each fault."""
        assert self._schema is not None
        own, sites = self._profiles.pop(site.name), list(site.state.site_rows)
        faults = faults_of(
            own,
            own.summary().taken_from(self._total),
            site.state.training(sites),
            has_declared_ranges=self._schema.private_draft is None,
            is_skewed=self._is_skewed,
        )
        faults = iter(()) if site.name == site.state.left_out else faults
        codes = [fault * len(own.columns) + place for fault, place in faults][:_MOST_FAULTS]
        lines = np.zeros((len(sites), _MOST_FAULTS), np.int64)
        lines[sites.index(site.name), : len(codes)] = codes
        return lines

    def _conclude(self, state: State, total: Total) -> None:
        assert self._schema is not None
        state.sums[VERDICTS], sites = np.rint(total.values).astype(np.int64), list(state.site_rows)
        failed = [one for one in failures_in(state, self._schema, sites) if one.check in STOPPING]
        # Two sites are each apart from the other, and one word settles that.
        waived = {one.check for one in failed if is_accepted(one, self._accepted)}
        failed = [one for one in failed if not is_accepted(one, self._accepted)]
        failed = [one for one in failed if state.training(sites) > 2 or one.check not in waived]
        if failed and self._stops:
            raise FailedCheckError(_refusal(failed, state.training(sites)))


def is_accepted(failure: Failure, accepted: Sequence[str]) -> bool:
    return f"{failure.site}:{failure.check}" in accepted


def failures_in(state: State, schema: Schema, sites: Sequence[str]) -> Iterator[Failure]:
    """`sites` are all with which the run began."""
    columns, lines = schema.inputs, state.sums.get(VERDICTS, np.zeros((len(sites), 0), int))
    found = [
        (site, Fault(code // len(columns)), code % len(columns))
        for site, line in zip(sites, lines.tolist(), strict=True)
        for code in line
        if code // len(columns) in _CHECKS
    ]
    sharing = Counter((fault, place) for _, fault, place in found)
    count = state.training(sites)
    for site, fault, place in found:
        is_everywhere, repeating = sharing[fault, place] == count, sharing[Fault.REPEATS, 0]
        if fault == Fault.APART and (is_everywhere if count > 2 else repeating):
            continue  # the column describes sites, as a postcode does, or the other site is odd
        if fault == Fault.REPEATS and repeating > max(1, count / 2):
            continue  # a table of few values has a common row
        name = {Fault.REVERSED: schema.target, Fault.REPEATS: None}.get(fault, columns[place].name)
        yield Failure(site, _CHECKS[fault], name, _WORDS[fault].format(listing([name])))


def unchecked_in(state: State, schema: Schema, sites: Sequence[str]) -> dict[str, list[str]]:
    """By check: the sites that neither failed nor passed it."""
    faults = state.sums.get(VERDICTS, np.zeros((len(sites), 0), int)) // max(1, len(schema.inputs))
    return {
        check: [site for site, own in zip(sites, faults, strict=True) if hidden in own]
        for check, hidden in _HIDDEN.items()
        if hidden in faults
    }


def _refusal(failed: Sequence[Failure], sites: int) -> str:
    words = [str(one) for one in failed[:_MOST_TOLD]]
    if len(failed) > _MOST_TOLD:
        words.append(f"{len(failed) - _MOST_TOLD} more checks failed.")
    if sites == 2 == len({one.site for one in failed}):
        words.append("With two sites, nobody can tell which one is wrong.")
    options = dict.fromkeys(f"--accept {quoted(f'{one.site}:{one.check}')}" for one in failed)
    return (
        f"{' '.join(words)} Nothing was trained. Correct the file or the schema, and start again "
        f"with a new --out. If the sites truly differ, go on with {' '.join(options)}"
    )
