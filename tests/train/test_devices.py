import json

import numpy as np
from support import samples
from support.runs import command, small_recipe

from rabbet import train


def test_a_run_begun_on_a_device_ends_on_the_cpu_with_the_cpus_model(tmp_path, device):
    data = samples.write_idx_folder(tmp_path / "data", 24)
    recipe = small_recipe(
        data, model={"layers": ["Flatten", "Linear"]}, schedule={"type": "constant"}
    )
    (path := tmp_path / "recipe.toml").write_text(recipe.to_toml())

    def loss_of(out, *options):
        ending = command("train", path, "--out", tmp_path / out, "--json", "--no-plots", *options)
        return json.loads(ending.out)["train_loss"]

    loss_of("moved", "--device", device, "--epochs", 1)
    assert str(next(train.load(tmp_path / "moved", device).model.parameters()).device) == device
    moved = loss_of("moved", "--device", "cpu", "--resume")
    np.testing.assert_allclose(moved, loss_of("whole"), rtol=1e-3, atol=1e-6)
