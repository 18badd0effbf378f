import numpy as np
import pytest

from secure_dbfed import InputError
from secure_dbfed.store.arrays import under
from tests.methods.reference import assert_close, central, federated, network, weights
from tests.samples import triple

INPUTS, LABELS, GROUPS = triple(80, seed=2)
CLIENTS = [triple(50, seed=1), (INPUTS, 1 - LABELS, GROUPS)]  # they disagree on every row
TEST = triple(300, seed=3)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    out = tmp_path_factory.mktemp("local")
    return federated(out, CLIENTS, network(), TEST, method="local", rounds=3, local_epochs=3)


def test_each_client_trains_as_if_it_were_alone(run):
    for index, rows in enumerate(CLIENTS):
        expected = weights(central(network(), rows, steps=9))
        assert_close(under(f"client-{index}", weights(run)), expected)


def test_the_report_is_the_mean_and_spread_of_the_clients_models(run):
    own = [np.mean(run.predict(TEST[0], client=i) == TEST[1].numpy()) for i in range(2)]
    assert own[0] > 0.8 > 0.2 > own[1]
    assert [client["accuracy"] for client in run.report["clients"]] == pytest.approx(own)
    assert run.report["accuracy"] == pytest.approx(np.mean(own))
    assert run.report["spread"]["accuracy"] == pytest.approx(np.std(own, ddof=1))


def test_a_warning_about_one_model_names_its_client(run):
    (warning,) = [text for text in run.report["warnings"] if "no more accurate" in text]
    assert warning.startswith("client-1: ")


@pytest.mark.parametrize("client", [None, 2, -1, "elsewhere"])
def test_predicting_needs_a_client_that_exists(run, client):
    with pytest.raises(InputError, match="client-"):
        run.predict(TEST[0], client=client)
