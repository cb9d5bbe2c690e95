import functools
import os
import re
import signal
import subprocess
import sys
import time

import gymnasium as gym
import numpy as np
import pytest
import torch

from tests.training.trainers import events
from torchvfa import Transitions, collect, evaluate, load, storage
from torchvfa.__main__ import main
from torchvfa.catalog import find_config, shipped_configs
from torchvfa.command import progress
from torchvfa.command.options import FIT_OPTIONS
from torchvfa.envs.swing_up import SwingUp

SWING_UP = ["fit", "--config", "eg_td_swing_up", "--trainer.enable_progress_bar=false", "--trainer.logger=false"]


def run(folder, *arguments):
    main([*map(str, arguments), "--logdir", str(folder)])
    return load(folder)


def header(folder):
    return storage.read(storage.find(folder))[storage.HEADER]


def error_of(*arguments):
    with pytest.raises(SystemExit) as stop:
        main(list(map(str, arguments)))
    assert "\n" not in stop.value.code
    return stop.value.code


def test_fit_reports_its_results_and_evaluate_agrees(tmp_path, capsys):
    method = run(tmp_path, *SWING_UP, "--trainer.max_steps", 3)
    report = capsys.readouterr().out
    expected = f"Greedy return: {evaluate(method, 'torchvfa/SwingUp-v0').mean():.2f}"
    assert expected in report
    assert re.search(r"Checkpoint: +(.*)", report)[1] == str(storage.find(tmp_path))
    main(["evaluate", str(tmp_path)])
    assert expected in capsys.readouterr().out


def test_seeds_decide_the_run_and_runs_never_overwrite_each_other(tmp_path):
    first, again, other = (run(tmp_path, *SWING_UP, "--steps", 80, "--seed", seed).weights for seed in (1, 1, 2))
    assert torch.equal(first, again)
    assert not torch.equal(first, other)
    assert len(list(tmp_path.rglob("*.ckpt"))) == 3


def test_a_config_saved_on_windows_gives_the_same_run(tmp_path):
    text = find_config("eg_td_swing_up").read_text(encoding="utf-8").replace("gamma: 0.9", "gamma: 9e-1")
    (tmp_path / "windows.yaml").write_text(text, encoding="utf-8-sig", newline="\r\n")
    typed = run(tmp_path / "a", "fit", "--config", tmp_path / "windows.yaml", "--steps", 80)
    assert torch.equal(typed.weights, run(tmp_path / "b", *SWING_UP, "--steps", 80).weights)


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("(?s).*", "", "typed.yaml, which is empty"),
        ("gamma: 0.9", "gamma: 0.9\n        gamma: 0.5", "typed.yaml is not: the key gamma is repeated, on lines"),
        ("gamma: 0.9", "gamma: [0.9", "typed.yaml is not"),
        ("torchvfa.nn.RBFGrid", "", "features needs a class_path"),
        ("class_path: torchvfa.nn.RBFGrid", "", "features needs a class_path"),
    ],
)
def test_a_config_with_a_gap_says_what_is_missing(old, new, cause, tmp_path):
    (tmp_path / "typed.yaml").write_text(re.sub(old, new, find_config("brm_swing_up").read_text()))
    assert cause in error_of("fit", "--config", tmp_path / "typed.yaml", "--logdir", tmp_path)


def test_a_config_that_is_not_utf_8_is_named(tmp_path):
    (tmp_path / "old.yaml").write_text("# Fréchet\nenv: CartPole-v1", encoding="cp1252")
    assert re.search("UTF-8, and .*old.yaml is not", error_of("fit", "--config", tmp_path / "old.yaml"))


def test_a_config_needs_no_model_and_may_write_counts_with_exponents(tmp_path):
    (tmp_path / "run.yaml").write_text("env: FrozenLake-v1\nenv_kwargs: {map_name: 8x8}\nsteps: 5e1")
    method = run(tmp_path / "a", "fit", "--config", tmp_path / "run.yaml", "--trainer.logger=false")
    assert (method.spaces.state_size, header(tmp_path / "a")["env_steps"]) == (64, 50)
    run(tmp_path / "b", "fit", "--steps", "2e1", "--config", next(tmp_path.rglob("config.yaml")))
    assert (load(tmp_path / "b").spaces.state_size, header(tmp_path / "b")["env_steps"]) == (64, 20)


def test_a_task_beside_the_user_takes_arguments_and_logs_to_the_home_folder(tmp_path, monkeypatch, capsys):
    (tmp_path / "my_tasks.py").write_text(
        "import gymnasium\ngymnasium.register('Mine-v0', 'gymnasium.envs.toy_text:FrozenLakeEnv', max_episode_steps=9)"
    )
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setattr(sys, "path", [path for path in sys.path if path])
    kwargs = '{"is_slippery": false, "desc": ["SF", "FG"]}'
    main(["fit", "--env", "my_tasks:Mine-v0", "--env_kwargs", kwargs, "--steps", "200", "--logdir=~/x"])
    assert {path.name[:6] for path in (tmp_path / "home" / "x").rglob("*.*")} >= {"last.c", "config", "events"}
    assert not (tmp_path / "~").exists()
    main(["evaluate", "~/x", "--env", "my_tasks:Mine-v0"])
    assert "1.00 ± 0.00" in capsys.readouterr().out
    main(["evaluate", "~/x", "--env", "my_tasks:Mine-v0", "--env_kwargs", '{"desc": ["SH", "HG"]}'])
    assert "0.00 ± 0.00" in capsys.readouterr().out


def test_seeds_run_side_by_side_and_match_single_runs(tmp_path, capsys):
    brief = [*SWING_UP, "--steps=40"]
    main([*brief, "--seed=1", "--seeds=3", f"--logdir={tmp_path / 'all'}"])
    report = capsys.readouterr().out
    methods = [run(tmp_path / str(seed), *brief, "--seed", seed) for seed in (1, 2, 3)]
    low, median, high = sorted(evaluate(method, "torchvfa/SwingUp-v0").mean() for method in methods)
    assert low < median < high
    assert f"median {median:.2f}, range {low:.2f} to {high:.2f} over 3 seeds" in report
    assert torch.equal(load(re.search(r"Seed 2: +\S+ +(.*)", report)[1]).weights, methods[1].weights)
    assert "Seed 0: env must be" in error_of("fit", "--env=Nowhere-v0", "--seeds=1")


def test_help_fits_a_screen_and_the_full_list_is_behind_a_flag(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["fit", "--help"])
    text = capsys.readouterr().out
    assert len(text.splitlines()) < 24
    assert max(map(len, text.splitlines())) <= 80
    assert all(f"--{name} " in text for name in FIT_OPTIONS)
    with pytest.raises(SystemExit, match="0"):
        main(["fit", "--full_help"])
    assert "--trainer.max_time" in capsys.readouterr().out


def test_configs_are_listed_on_a_console_without_greek():
    done = subprocess.run(command("configs"), capture_output=True, env=os.environ | {"PYTHONIOENCODING": "cp1252"})
    assert done.returncode == 0
    assert len(done.stdout.splitlines()) == len(shipped_configs())


def test_the_bar_counts_rounds_on_fixed_data_and_moves_within_one(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(progress, "_REFRESH", 0.001)
    main(
        [
            "fit",
            "--config=lspi_balance",
            "--model.round_steps=300",
            "--steps=300",
            f"--logdir={tmp_path}",
            "--trainer.logger=false",
        ]
    )
    frames, rounds = capsys.readouterr().err.split("\r"), storage.read(storage.find(tmp_path))["global_step"]
    assert f"{rounds}/{rounds}" in frames[-1]
    assert len({frame[:1] for frame in frames if "0 rounds" in frame}) > 2


def test_a_run_on_logs_learns_from_other_logs_on_resume(tmp_path):
    for name, reward in (("old", 1), ("new", 3)):
        Transitions(state=[0.0], next_state=[0.0], reward=[reward], terminated=[True]).save(tmp_path / f"{name}.npz")
    (tmp_path / "mean.yaml").write_text(
        "trainer: {max_steps: 1, logger: false}\nmodel: {class_path: PolicyIteration, init_args: {method: {class_path: "
        "torchvfa.methods.LSTD, init_args: {gamma: 0.9, features: {class_path: torchvfa.nn.Constant, "
        "init_args: {in_features: 1}}}}}}"
    )
    run(tmp_path / "a", "fit", "--config", tmp_path / "mean.yaml", "--data", tmp_path / "old.npz")
    for folder, resumed, logs, mean in [("b", "a", "old", 1), ("c", "a", "new", 2), ("d", "c", "new", 2)]:
        resume = ["--ckpt_path", tmp_path / resumed, "--data", tmp_path / f"{logs}.npz", "--trainer.logger=false"]
        assert run(tmp_path / folder, "fit", *resume)([0.0]).item() == pytest.approx(mean, rel=1e-3)


def test_a_table_is_fitted_judged_and_exported_by_its_column_names(tmp_path, capsys):
    lines = [
        f"{i},{i % 10},{valve},{int((valve == 'drain') == (i % 10 > 4))},1"
        for i, valve in enumerate(["fill", "drain", "drain"] * 100)
    ]
    (tmp_path / "log.csv").write_text("\n".join(["run,level,valve,margin,end", *lines]))
    columns = ["--state=level", "--action=valve", "--reward=margin", "--episode=run", "--terminated=end"]
    method = run(tmp_path / "logs", "fit", "--data", tmp_path / "log.csv", *columns)
    assert [method.act({"level": level}) for level in (1, 8)] == ["fill", "drain"]
    assert re.search("(?s)Data: +300 transitions.*Gain: .*better", capsys.readouterr().out)
    main(["evaluate", str(tmp_path / "logs"), "--data", str(tmp_path / "log.csv")])
    assert re.search("Gain: .*better", capsys.readouterr().out)
    main(["export", str(tmp_path / "logs"), str(tmp_path / "policy.pt2")])
    actions = torch.export.load(tmp_path / "policy.pt2").module()(torch.tensor([[1.0], [8.0]]))[0]
    assert actions.tolist() == method.policy([1.0, 8.0]).tolist()


@pytest.mark.parametrize(("grid", "kind"), [([], "AdaptiveActorCritic"), (["--model.grid_points=3"], "AdaptiveQ")])
def test_real_actions_keep_their_grid_only_if_one_is_asked_for(grid, kind, tmp_path):
    pendulum = ["--env=Pendulum-v1", '--env_kwargs={"max_episode_steps": 5}', "--steps=30"]
    assert type(run(tmp_path, "fit", *pendulum, *grid)).__name__ == kind
    assert "policy/greedy_action" in events(storage.find(tmp_path).parents[1]).Tags()["images"]


def test_real_actions_in_a_file_are_read_given_their_bounds(tmp_path):
    data = collect("Pendulum-v1", steps=50, seed=0)
    arrays = {"observations": data.state, "next_observations": data.next_state, "actions": data.action_vector}
    np.savez(tmp_path / "log.npz", **arrays, rewards=data.reward, terminals=data.terminated)
    for folder, space in (("a", "[-2, 2]"), ("b", "Pendulum-v1")):
        logs = ["--data", tmp_path / "log.npz", "--action_space", space, "--grid_points=3", "--trainer.logger=false"]
        assert run(tmp_path / folder, "fit", *logs).spaces.action_grid.ravel().tolist() == [-2, 0, 2]


def test_a_config_finds_the_files_beside_it(tmp_path):
    (tmp_path / "loop.yaml").write_text("class_path: TrajectoryTD\ninit_args: {method: torchvfa.methods.AdaptiveQ}")
    (tmp_path / "run.yaml").write_text("env: CartPole-v1\nsteps: 30\nmodel: loop.yaml")
    assert len(run(tmp_path / "logs", "fit", "--config", tmp_path / "run.yaml").replay_buffer) == 30


@pytest.mark.parametrize("override", [["--model.method.symmetry=null"], ["--model.init_args.method.symmetry", "null"]])
def test_null_clears_one_option_of_a_config_and_keeps_the_rest(override, tmp_path):
    method = run(tmp_path, *SWING_UP, *override, "--steps", 40)
    assert method.symmetry is None
    assert method.model is not None
    assert method.gamma == 0.9


def test_a_checkpoint_alone_resumes_and_overrides_apply_or_are_refused(tmp_path):
    whole = run(tmp_path / "whole", *SWING_UP, "--steps", 200, "--seed", 4)
    run(tmp_path / "half", *SWING_UP, "--steps", 80, "--seed", 4)
    resume = ["fit", "--ckpt_path", tmp_path / "half", "--steps", 200]
    assert torch.equal(run(tmp_path / "rest", *resume).weights, whole.weights)
    assert run(tmp_path / "changed", *resume, "--model.method.lam=0.1").lam == 0.1
    assert "seed must be 4" in error_of(*resume, "--seed", 5, "--logdir", tmp_path / "refused")


def test_the_default_agent_learns_from_an_environment_or_a_file(tmp_path):
    assert run(tmp_path / "online", "fit", "--env", "CartPole-v1", "--steps", 600).act([0, 0, 0, 0]) in (0, 1)
    assert header(tmp_path / "online")["env_steps"] == 600
    collect("CartPole-v1", steps=300, seed=0).save(tmp_path / "shards" / "log.npz")
    offline = run(tmp_path / "offline", "fit", "--data", tmp_path / "shards" / "log.npz")
    assert offline.n_active > 0
    scored = run(tmp_path / "scored", "fit", "--data", tmp_path / "shards", "--env", "CartPole-v1")
    assert torch.equal(scored.weights, offline.weights)
    assert header(tmp_path / "scored")["env_steps"] == 0


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["fit"], "--env ID"),
        (["fit", "--env", "Nowhere-v0"], "env must be.*Nowhere"),
        (["fit", "--env", "nowhere:Task-v0"], "No module named 'nowhere'"),
        (["fit", "--env", "CartPole-v1", "--steps", "0"], "steps must be at least 1, got 0"),
        (["fit", "--env", "CartPole-v1", "--steps", "many"], "steps.*many"),
        (["fit", "--env", "CartPole-v1", "--env_kwargs", "{lead: 4}"], "env_kwargs: must be a JSON object"),
        (["fit", "--env", "CartPole-v1", "--env_kwargs", '{"lead": 4}'], "unexpected keyword argument 'lead'"),
        (["fit", "--env", "CartPole-v1", "--seeds", "0"], "seeds must be at least 1, got 0"),
        (["fit", "--env", "CartPole-v1", "--reward", "margin"], "--reward needs --data"),
        (["fit", "--data", "missing.npz"], "missing.npz"),
        (["fit", "--config", "missing.yaml"], "missing.yaml"),
        ([*SWING_UP, "--model.method.gamma=1.5"], r"gamma must be.*\[0, 1\], got 1.5"),
        ([*SWING_UP, "--model.method.lambda=0.5"], "lambda"),
        ([*SWING_UP, "--speed", "3"], "speed"),
        (["evaluate", "missing"], "does not exist"),
    ],
)
def test_bad_input_is_one_line_that_names_the_cause(arguments, cause, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    message = error_of(*arguments)
    print(message)
    assert re.search(cause, message)
    assert not list(tmp_path.iterdir())


class Breaking(SwingUp):
    steps = 0

    def step(self, action):
        self.steps += 1
        observation, reward, *rest = super().step(action)
        return observation, float("nan") if self.steps == 100 else reward, *rest


gym.register("Breaking-v0", Breaking, max_episode_steps=40)


def test_an_environment_that_returns_nan_leaves_the_last_good_round(tmp_path, capsys):
    assert "reward must hold finite" in error_of(*SWING_UP, "--env", "Breaking-v0", "--logdir", tmp_path / "broken")
    assert "Failed after round 2" in capsys.readouterr().err
    assert header(tmp_path / "broken")["env_steps"] == 80
    assert torch.equal(load(tmp_path / "broken").weights, run(tmp_path / "good", *SWING_UP, "--steps", 80).weights)


class Interrupting(SwingUp):
    steps, presses = 0, 0

    def step(self, action):
        self.steps += 1
        for _ in range(self.presses * (self.steps == 100)):
            signal.raise_signal(signal.SIGINT)
        return super().step(action)


gym.register("Interrupting-v0", Interrupting, max_episode_steps=40)


@pytest.mark.parametrize(("presses", "steps"), [(1, 120), (2, 80)])
def test_ctrl_c_waits_for_the_round_unless_pressed_again(presses, steps, tmp_path, monkeypatch, capfd, request):
    request.addfinalizer(
        functools.partial(signal.signal, signal.SIGINT, signal.signal(signal.SIGINT, signal.default_int_handler))
    )
    monkeypatch.setattr(Interrupting, "presses", presses)
    with pytest.raises(SystemExit, match="130"):
        run(tmp_path / "stopped", *SWING_UP, "--env", "Interrupting-v0", "--model.evaluate_every=0")
    assert f"Interrupted after round {steps // 40}" in capfd.readouterr().err
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    assert header(tmp_path / "stopped")["env_steps"] == steps
    monkeypatch.setattr(Interrupting, "presses", 0)
    resumed = run(tmp_path / "resumed", "fit", "--ckpt_path", tmp_path / "stopped", "--steps", 200)
    assert torch.equal(resumed.weights, run(tmp_path / "whole", *SWING_UP, "--steps", 200).weights)


def test_a_file_never_chooses_a_module_to_import(tmp_path):
    run(tmp_path, *SWING_UP, "--env", "torchvfa:torchvfa/SwingUp-v0", "--steps", 40)
    assert "pass --env torchvfa:" in error_of("evaluate", tmp_path)
    assert "pass --env torchvfa:" in error_of("fit", "--ckpt_path", tmp_path)


def command(*arguments):
    return [sys.executable, "-m", "torchvfa", *map(str, arguments)]


@pytest.mark.parametrize("blow", [signal.SIGINT, signal.SIGKILL])
def test_a_stopped_process_resumes_to_the_same_weights(blow, tmp_path):
    arguments = command(*SWING_UP, "--steps", 200_000, "--logdir", tmp_path / "stopped")
    listen = functools.partial(signal.signal, signal.SIGINT, signal.SIG_DFL)  # a background job inherits "ignore"
    with subprocess.Popen(arguments, stderr=subprocess.PIPE, text=True, preexec_fn=listen) as process:
        while process.poll() is None and not list(tmp_path.rglob("last.ckpt")):
            time.sleep(0.05)
        process.send_signal(blow)
        errors = process.communicate(timeout=120)[1]
    assert process.returncode == (130 if blow == signal.SIGINT else -blow)
    assert ("Interrupted" in errors) == (blow == signal.SIGINT)
    assert "Traceback" not in errors
    steps = header(tmp_path / "stopped")["env_steps"] + 80
    resumed = run(tmp_path / "resumed", "fit", "--ckpt_path", tmp_path / "stopped", "--steps", steps)
    assert torch.equal(resumed.weights, run(tmp_path / "whole", *SWING_UP, "--steps", steps).weights)


def test_two_ranks_share_the_work(tmp_path):
    ranks = ["--trainer.devices", 2, "--trainer.strategy", "ddp", "--trainer.max_steps", 3]
    done = subprocess.run(command(*SWING_UP, *ranks, "--logdir", tmp_path), capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("Greedy return") == 1
    saved = header(tmp_path)
    assert saved["env_steps"] == 240
    assert saved["collectors"][0]["position"] != saved["collectors"][1]["position"]
    assert load(tmp_path).n_active > 0


@pytest.mark.parametrize(
    ("module", "absent"), [("__main__", {"torch"}), ("storage", {"lightning", "matplotlib"})], ids=["help", "library"]
)
def test_an_import_loads_only_what_it_needs(module, absent):
    script = f"import sys, torchvfa.{module}; print({absent} & sys.modules.keys())"
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout == "set()\n"


def test_a_missing_package_is_named_in_one_plain_line(tmp_path, monkeypatch):
    def unavailable():
        raise gym.error.DependencyNotInstalled('Run `pip install "gymnasium[mujoco]"`')

    monkeypatch.setitem(gym.registry, "Heavy-v0", gym.envs.registration.EnvSpec("Heavy-v0", unavailable))
    with pytest.raises(SystemExit, match=r"^torchvfa: error: Heavy-v0 needs another package\. Run .*mujoco\]\"`$"):
        main(["fit", "--env", "Heavy-v0"])
    monkeypatch.setitem(sys.modules, "duckdb", None)
    (table := tmp_path / "logs.csv").write_text("s,a,r\n0,0,0\n1,1,1\n")
    with pytest.raises(SystemExit, match=r"^torchvfa: error: (?!ImportError).*pip install .torchvfa\[tables\].$"):
        main(["fit", "--data", str(table), "--state", "s", "--action", "a", "--reward", "r"])
