import numpy as np

from secure_dbfed.attacks.updates import UpdateAudit
from tests.attacks.audited import small_run, target_of


def test_a_summed_step_is_attacked_as_the_small_batch_that_it_is(tmp_path):
    run = small_run(tmp_path, local_epochs=None, local_steps=1, batch_size=2, model="mlp")
    audit = UpdateAudit(target_of(run), 8, 0.001, np.random.default_rng(0), {})
    coordinator, *_ = audit.findings("reconstruction", "as-trained", 1)
    assert coordinator["verdict"] == "leak" and coordinator["score"] > 0.8
