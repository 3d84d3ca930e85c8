import jax
import numpy as np
import orbax.checkpoint as ocp

from emergent_icl import files
from tests import helpers


def test_orbax_opens_a_checkpoint_straight_from_the_bucket(bucket, storage):
    local = files.as_path(helpers.ROOT / "tests/fixtures/format1/checkpoints/4")
    files.copy_tree(local, bucket / "4")
    storage.requests.clear()
    with ocp.PyTreeCheckpointer() as checkpointer:
        there, here = checkpointer.restore(str(bucket / "4")), checkpointer.restore(local)
    assert jax.tree.leaves(here)
    np.testing.assert_equal(there, here)
    assert any(request.path.endswith("manifest.ocdbt") for request in storage.requests)
