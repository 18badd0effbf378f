"""Sites whose people have several rows."""

import json

import numpy as np
import pandas as pd
import pytest

from secure_dbfed import InputError
from tests.deploy.parties import PRIVATE, SITES, attempt, offer_in, set_policy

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
