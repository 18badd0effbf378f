"""What a site says of its rows before a run has a plan."""

import json

import pytest

from secure_dbfed import InputError
from secure_dbfed.core.counts import laplace
from secure_dbfed.deploy.messages import Message
from secure_dbfed.report.wording import epsilon_text
from tests.deploy.parties import (
    FIVE,
    PRIVATE,
    SCHEMA,
    SHARED,
    attempt,
    offer_in,
    set_policy,
    write_sharing_sites,
)


def stated(sites, offer):
    reply = attempt(sites).participants["north"].answer(Message.of(offer))
    return reply.content()


def test_a_sites_count_is_noisy_is_drawn_once_for_a_run_and_is_paid_for_at_once(sites, monkeypatch):
    monkeypatch.setattr("secure_dbfed.core.counts.laplace", laplace)
    set_policy(sites, "north", lifetime_epsilon=20)
    lifetime = attempt(sites).site_settings["north"].policy.lifetime
    offer = offer_in(sites, PRIVATE | {"dp_epsilon": 0.5})
    first, spent = stated(sites, offer), lifetime.balance()
    assert spent["counted_epsilon"] > 0 and spent["runs"] == 0 and first.table_rows == first.rows
    assert [stated(sites, offer).rows for _ in range(3)] == [first.rows] * 3
    assert lifetime.balance() == spent
    others = {stated(sites, offer.model_copy(update={"run": f"run-{n}"})).rows for n in range(4)}
    assert len(others) > 2 and lifetime.balance()["counted_epsilon"] > spent["counted_epsilon"]
    assert stated(sites, offer).rows == first.rows
    assert "another ε" in stated(sites, offer.model_copy(update={"settings": PRIVATE})).reason


def test_a_schema_from_exact_rows_is_refused_by_a_private_site_and_by_the_coordinator(sites):
    (sites / "schema.toml").write_text(SCHEMA.model_copy(update={"public": False}).to_toml())
    with pytest.raises(InputError, match="drafted from exact rows"):
        offer_in(sites, PRIVATE)
    set_policy(sites, "north", max_epsilon=8)
    with pytest.raises(InputError, match="drafted from exact rows"):
        attempt(sites)


@pytest.mark.parametrize(("settings", "least", "most"), [(PRIVATE, 1.2, 2.0), (SHARED, 2.0, 3.5)])
@pytest.mark.slow
def test_a_sites_card_gives_the_epsilon_at_two_sites(tmp_path, settings, least, most):
    folder = write_sharing_sites(tmp_path)
    attempt(folder, sites=FIVE).run(offer_in(folder, settings | {"dp_epsilon": 3}, FIVE))
    privacy = json.loads((folder / "run-north" / "report.json").read_text())["privacy"]
    assert least < privacy["epsilon_at_two_sites"] / privacy["epsilon"] < most
    stated = f"at two sites, this run alone has ε = {epsilon_text(privacy['epsilon_at_two_sites'])}"
    assert stated in (folder / "run-north" / "report.html").read_text()
