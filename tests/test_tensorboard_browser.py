"""TensorBoard over real runs of each loop, in headless Chromium. Run it with ``pytest -m browser``.

Screenshots go to logs/screenshots.
"""

import shutil
from pathlib import Path

import pytest
from tensorboard.program import TensorBoard

from torchvfa.__main__ import main

pytestmark = pytest.mark.browser

SCREENSHOTS = Path(__file__).parents[1] / "logs" / "screenshots"
RUNS = [
    ["--config=eg_td_swing_up"],
    ["--env=CartPole-v1", "--steps=3000"],
    ["--config=lars_td_noisy_chain"],
    ["--config=kernel_model_two_rooms"],
]
# What each dashboard must draw, and some of the labels on it.
DASHBOARDS = {
    "scalars": ("tf-scalar-card svg path", ["policy/return", "value/bellman_error", "basis/n_active", "solver/steps"]),
    "images": ("tf-image-loader img", ["value/function", "greedy_action", "value/reward_error", "solver/path"]),
    "histograms": ("vz-histogram-timeseries svg", ["basis/weights", "value/values"]),
    "hparams": ("tf-hparams-table-view vaadin-grid", ["method.gamma", "policy/return", "EquiGradientTD"]),
}


@pytest.fixture(scope="module")
def address(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    for arguments in RUNS:
        main(["fit", *arguments, f"--logdir={folder}"])
    server = TensorBoard()
    server.configure(
        logdir=str(folder), host="127.0.0.1", port=0, load_fast="false", reload_task="blocking", reload_interval=0
    )
    return server.launch()


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"))


@pytest.mark.parametrize("name", DASHBOARDS)
def test_the_dashboard_shows_labelled_content(name, address, browser):
    drawing, labels = DASHBOARDS[name]
    page = browser.new_page(viewport={"width": 1900, "height": 1500})
    page.route(lambda url: not url.startswith(address), lambda route: route.abort())
    page.goto(f"{address}#{name}" + ("" if name == "hparams" else "&tagFilter=.%2B"))
    page.locator(drawing).first.wait_for(timeout=60_000)
    page.wait_for_load_state("networkidle")
    page.screenshot(path=SCREENSHOTS / f"{name}.png")
    for label in labels:
        assert page.get_by_text(label).count(), label
