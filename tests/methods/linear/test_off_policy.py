import pytest
import torch

from tests.methods.contract import changed
from tests.methods.tabular import Chain, mostly_right, one_hot
from torchvfa.methods import LARSTD, LSTD, estimate_return

CHAIN = Chain(4, (1, 2), gamma=0.8)
TRUTH = float(CHAIN.values(mostly_right).mean())


def lstd(n_actions=2):
    return LSTD(one_hot(4), gamma=0.8, n_actions=n_actions)


def test_the_interval_covers_the_true_return_about_as_often_as_it_says():
    estimates = [
        estimate_return(lstd(), CHAIN.walk(20, 15), mostly_right, confidence=0.8, resamples=40) for _ in range(40)
    ]
    assert 24 <= sum(estimate.low <= TRUTH <= estimate.high for estimate in estimates) <= 38
    assert abs(sum(estimate.value for estimate in estimates) / 40 - TRUTH) < 0.05
    assert abs(float(CHAIN.values(lambda state: torch.full((4, 2), 0.5)).mean()) - TRUTH) > 0.3


@pytest.mark.parametrize("n_actions", [None, 2])
def test_exact_data_give_the_exact_return(n_actions):
    estimate = estimate_return(lstd(n_actions), CHAIN.data, mostly_right, start_states=[0, 1, 2, 3], resamples=20)
    assert estimate.value == pytest.approx(TRUTH, rel=1e-7)
    assert estimate.low < estimate.value < estimate.high


def test_resampled_sums_agree_with_refitting():
    data, refitted = CHAIN.walk(30, 20), LARSTD(one_hot(4), gamma=0.8, n_actions=2, penalty=0)
    first, second = (estimate_return(method, data, mostly_right, resamples=60) for method in (lstd(), refitted))
    assert first.value == pytest.approx(second.value)
    assert float(first.resamples.std()) == pytest.approx(float(second.resamples.std()), rel=0.35)


def test_episodes_may_be_interleaved_but_not_shuffled():
    data = CHAIN.walk(12, 10)
    interleaved = data[torch.arange(120).view(12, 10).T.flatten()]
    first, second = (estimate_return(lstd(), rows, mostly_right, resamples=5) for rows in (data, interleaved))
    assert (first.value, first.low) == (second.value, second.low)
    for unknown in (data[torch.randperm(120)], changed(data, episode=None)):
        with pytest.raises(ValueError, match="Pass start_states"):
            estimate_return(lstd(), unknown, mostly_right)


def test_an_action_that_the_data_lack_is_refused():
    method = lstd()
    with pytest.raises(ValueError, match="takes action 1"):
        estimate_return(method, CHAIN.data[CHAIN.data.action == 0], mostly_right, start_states=[0])
    assert method.spaces is None
