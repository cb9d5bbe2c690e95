from pathlib import Path

import pytest

from torchvfa import load
from torchvfa.__main__ import main

CONFIGS = sorted((Path(__file__).parents[1] / "configs").glob("*.yaml"))


@pytest.mark.parametrize("config", CONFIGS, ids=lambda path: path.stem)
def test_config_trains_and_its_run_loads(config, tmp_path, capsys):
    main(["fit", "--config", str(config), "--steps", "300", "--trainer.max_steps", "2", "--logdir", str(tmp_path)])
    assert "tensorboard --logdir" in capsys.readouterr().out
    method = load(tmp_path)
    assert method([0.0] * method.spaces.state_size).isfinite().all()
