"""Site checks across machines."""

import json

import pytest

from secure_dbfed.deploy.record import Record, record_for
from secure_dbfed.errors import InputError
from tests.deploy.parties import PRIVATE, SITES, attempt, change, offer_in, set_policy, write_sites

SETTINGS = PRIVATE | {"encrypt": True}


def test_a_stopped_run_goes_on_once_its_check_is_accepted_and_pays_once(tmp_path):
    write_sites(tmp_path, (1500, 1500, 1500))
    set_policy(tmp_path, "north", lifetime_epsilon=30, ledger="north.json")
    change(tmp_path, "south", lambda rows: rows.assign(dose=rows.dose / 1000))

    def charged():
        entries = json.loads((tmp_path / "north.json").read_text())["entries"]
        return [entry["cost"] for entry in entries]

    record = Record(offer=offer_in(tmp_path, SETTINGS), begun=True)
    record.write(hub := tmp_path / "hub")
    with pytest.raises(InputError, match=r"'south', the values of 'dose'.*--accept south:values"):
        attempt(tmp_path).run(record.offer)
    count, checks = charged()

    with pytest.raises(InputError, match="names no site: 'sooth'"):
        record.accepting(["sooth:values"])
    repeated = record_for(offer_in(tmp_path, SETTINGS | {"accept": ["south:values"]}), hub)
    assert repeated.offer == record.accepting(["south:values"]).offer
    attempt(tmp_path).run(repeated.offer)
    for site in SITES:
        (check,) = json.loads((tmp_path / f"run-{site}/report.json").read_text())["site_checks"]
        assert (check["site"], check["column"], check["accepted"]) == ("south", "dose", True)
    same, whole = charged()
    assert same == count and checks < 0.1 * whole
