"""Two labelled sites and one without labels, by `serve` and `join`."""

import json
from contextlib import closing

import pandas as pd
import pytest
from safetensors.numpy import load_file

import secure_dbfed
from secure_dbfed import InputError
from secure_dbfed.deploy.messages import FinalMetrics
from tests.deploy import parties
from tests.deploy.parties import SITES, offer_in, set_policy, write_roster, write_sites
from tests.folders import private

ADAPT = {"method": "adapt", "unlabelled_site": ["west"], "rounds": 4}


@pytest.fixture
def sites(tmp_path):
    write_roster(write_sites(tmp_path))
    rows = pd.read_csv(tmp_path / "west.csv")
    rows.drop(columns="outcome").to_csv(tmp_path / "west.csv", index=False)
    return tmp_path


def attempt(folder):
    own = {site: {"test": None, "unlabelled": site == "west"} for site in SITES}
    return parties.attempt(folder, **own)


def require_one_model(folder):
    models = [load_file(folder / f"run-{site}/model.safetensors") for site in SITES]
    assert len({b"".join(one[name].tobytes() for name in sorted(one)) for one in models}) == 1


@pytest.mark.parametrize(
    "protection", [{}, pytest.param({"dp_epsilon": 8, "encrypt": True}, marks=pytest.mark.slow)]
)
def test_each_site_gets_the_model_and_keeps_its_figures(sites, protection):
    for site in SITES if protection else ():
        set_policy(sites, site, max_epsilon=8)
    line = attempt(sites)
    line.run(offer_in(sites, ADAPT | protection))
    require_one_model(sites)
    told = [one for reply in line.replies if isinstance(one := reply.content(), FinalMetrics)]
    assert [one.metrics for one in told] == [None] * 3
    west, north = (secure_dbfed.load(sites / f"run-{site}") for site in ("west", "north"))
    assert west.report["class_mix"] == north.report["class_mix"]
    assert west.report["accuracy"] is None and west.report["parity"]["groups"]
    assert north.report["comparison"]["source_held_out"]["rows"] == pytest.approx(60, abs=30)
    for site in (west, north) if protection else ():
        assert site.report["federation"]["own_test_rows"] is None
        assert len(site.report["privacy"]["not_covered"]) == 5
    assert west.report["signs_of_harm"] == north.report["signs_of_harm"]
    stored = pd.read_csv(private(west.path) / "predictions.csv")["prediction"]
    assert west.predict(sites / "west.csv").tolist() == stored.tolist()
    assert north.features(sites / "north.csv")["specific"].shape == (300, 32)
    with pytest.raises(InputError, match="Only the networks of 'north'"):
        north.features(sites / "north.csv", client="west")


def test_what_cannot_work_is_refused(sites):
    for names in ([], ["east"], list(SITES)):
        with pytest.raises(InputError, match="needs sites with labels, and others"):
            offer_in(sites, ADAPT | {"unlabelled_site": names})
    with pytest.raises(InputError, match="The site has no labels"):
        attempt(sites).run(offer_in(sites, ADAPT | {"unlabelled_site": ["north"]}))
    set_policy(sites, "north", require_encryption=True)
    with pytest.raises(InputError, match="does not hide a lone source"):
        attempt(sites).run(offer_in(sites, ADAPT | {"encrypt": True}))
    set_policy(sites, "north", max_epsilon=8)
    with pytest.raises(InputError, match="requires noise on test counts"):
        attempt(sites).run(offer_in(sites, ADAPT | {"dp_epsilon": 8, "exact_test_counts": True}))
    set_policy(sites, "north", fewest_sites=3)
    with pytest.raises(InputError, match="only the sources or only the targets"):
        attempt(sites).run(offer_in(sites, ADAPT))


@pytest.mark.slow
def test_three_processes_adapt_to_a_site_without_labels(sites):
    pytest.importorskip("nvflare")
    from tests.deploy.processes import Deployment

    with closing(Deployment(sites)) as deployment:
        method = ["--method", "adapt", "--unlabelled-site", "west", "--rounds", 12]
        coordinator = deployment.serve(*method, "--dp-epsilon", 8, "--encrypt")
        sources = [deployment.join(site, test=False) for site in ("north", "south")]
        west = deployment.join("west", "--unlabelled", "--json", test=False)
        for party in (coordinator, *sources, west):
            party.ends_with(0)
    require_one_model(sites)
    assert "scores its own rows" in coordinator.stdout and "This run serves" in sources[0].stdout
    assert 7.5 < json.loads(west.stdout)["privacy"]["epsilon"] <= 8
    assert (
        secure_dbfed.load(sites / "run-west").evaluate(sites / "west-test.csv")["scores"]["auc"]
        > 0.7
    )
