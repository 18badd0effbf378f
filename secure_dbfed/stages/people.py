"""How many rows people have. The closing sums count rows, and one person may have many.

Under DP a person weighs as much as their rows, up to a limit by which the noise is multiplied.
The limit is as high as the people who stand out of the noise need it to be.
"""

from collections.abc import Sequence

import numpy as np

from secure_dbfed.core.answers import Answer, Total
from secure_dbfed.core.plan import SideRelease
from secure_dbfed.core.queries import Histogram
from secure_dbfed.federation.stage import Exchange, RowsOfPeople, SiteView, Stage, State

ROWS_OF_PEOPLE = "rows-of-people"

MOST_ROWS = np.array([1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 64, 128, 256, 1024])  # in each bin
_USUAL = (MOST_ROWS + np.append(0, MOST_ROWS[:-1]) + 1) / 2
_SURE, _LIKELY = 4.0, 1.5  # deviations of noise, for a bin alone and for one above a filled bin
_MAY_BE_LOST = 0.005  # of all rows


class CountingPeople(Stage[RowsOfPeople]):
    side_releases = (SideRelease(ROWS_OF_PEOPLE, 1, share=0.02),)

    def closing(self) -> Sequence[Exchange]:
        return (Exchange(ROWS_OF_PEOPLE, count_people, self._keep),)

    def _keep(self, state: State, total: Total) -> None:
        deviation = np.sqrt(round(total.variance or 0, 6))
        found = limited(total.values, deviation) if deviation else unlimited(total.values)
        self.result = state.people = found


def count_people(site: SiteView) -> Answer:
    return site.ask(Histogram(ROWS_OF_PEOPLE, [("rows-of-person", MOST_ROWS[:-1] + 0.5)], index=0))


def unlimited(rows: np.ndarray) -> RowsOfPeople:
    """From exact counts of the rows, by how many their person has."""
    effect = float(np.average(_USUAL, weights=rows))
    most = max(MOST_ROWS[rows > 0].max(), rows[-1])  # the last bin has no upper end
    return RowsOfPeople(most=int(most), design_effect=effect)


def limited(people: np.ndarray, deviation: float) -> RowsOfPeople:
    """From noised counts of the people, by how many rows they have."""
    is_filled = people > _SURE * deviation
    is_filled[0] |= not is_filled.any()
    for place in range(1, len(people)):
        is_filled[place] |= is_filled[place - 1] and people[place] > _LIKELY * deviation
    people = np.where(is_filled, people.clip(1), 0)
    counted = np.minimum(_USUAL, MOST_ROWS[:, None])  # [limit, bin]
    enough = int((counted @ people >= (1 - _MAY_BE_LOST) * (_USUAL @ people)).argmax())
    each = counted[enough]
    return RowsOfPeople(
        most=int(MOST_ROWS[enough]),
        mean=float(np.average(each, weights=people)),
        design_effect=float(np.average(each, weights=each * people)),
    )
