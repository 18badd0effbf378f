"""Sites whose people have several rows."""

import json

import numpy as np
import pandas as pd
import pytest

from secure_dbfed import InputError
from tests.deploy.parties import PRIVATE, QUICK, SITES, attempt, offer_in, set_policy

BY_ROW = {"person": "none"}
NAMED = {"person": "patient"}


@pytest.fixture
def sites(sites):
    for number, path in enumerate(sorted(sites.glob("*.csv"))):
        frame = pd.read_csv(path)
        frame.assign(patient=1000 * number + np.arange(len(frame)) // 4).to_csv(path, index=False)
    return sites


def test_sites_send_numbers_of_people_and_claim_epsilon_for_a_person(sites):
    set_policy(sites, "south", require_person=True, lifetime_epsilon=20)
    attempt(sites, **dict.fromkeys(SITES, NAMED)).run(offer_in(sites, PRIVATE))
    report = json.loads((sites / "run-south/report.json").read_text())
    assert [client["rows"] for client in report["data"]["clients"]] == pytest.approx(
        [75] * 3, abs=30
    )
    assert report["privacy"]["unit"] == "one person, added or removed"


def test_exact_test_rows_are_judged_by_their_own_people(sites):
    for number, site in enumerate(SITES):
        once = pd.read_csv(sites / f"{site}.csv")
        once.assign(patient=10**4 * (number + 1) + once.index).to_csv(
            sites / f"{site}.csv", index=False
        )
        test = pd.read_csv(sites / f"{site}-test.csv").head(15)
        test = test.assign(patient=100 * number + test.index).loc[test.index.repeat(20)]
        test.to_csv(sites / f"{site}-test.csv", index=False)
    attempt(sites, **dict.fromkeys(SITES, NAMED)).run(offer_in(sites, QUICK))
    report = json.loads((sites / "run-south/report.json").read_text())
    assert report["data"]["test_rows"] == 900 and report["cell_sizes"]["rows_of_ten_people"] > 180
    assert np.ptp(report["intervals"]["accuracy"]) > 0.1  # of 45 people


def test_a_policy_can_require_it(sites):
    set_policy(sites, "south", require_person=True)
    with pytest.raises(InputError, match="requires that ε is for a person"):
        attempt(sites)


def test_sites_that_differ_in_it_do_not_train(sites):
    with pytest.raises(InputError, match="--person"):
        attempt(sites, north=NAMED, south=BY_ROW, west=BY_ROW).run(offer_in(sites, PRIVATE))


def test_a_repeating_identifier_stops_a_private_site_before_it_connects(sites):
    set_policy(sites, "south", max_epsilon=8)
    with pytest.raises(InputError, match=r"--person patient\..*--person none"):
        attempt(sites)
