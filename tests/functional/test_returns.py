import pytest
import torch
from torch.testing import assert_close
from torchrl.objectives.value.functional import td_lambda_return_estimate

from torchvfa.functional import discounted_sums, eligibility_traces, lambda_returns, td_errors


@pytest.mark.parametrize("n", [1, 2, 7, 130])
@pytest.mark.parametrize("lam", [0.0, 0.75, 1.0])
def test_lambda_returns_match_torchrl(n, lam):
    reward, next_value = torch.randn(2, n, dtype=torch.float64)
    terminated, truncated = torch.rand(2, n) < 0.05
    done = terminated | truncated
    expected = td_lambda_return_estimate(
        0.875, lam, *(column[:, None] for column in (next_value, reward, done)), terminated=terminated[:, None]
    )
    discount, trace = 0.875 * (~terminated).double(), lam * (~done).double()
    assert_close(lambda_returns(reward=reward, discount=discount, next_value=next_value, trace=trace), expected[:, 0])


@pytest.mark.parametrize("n", [1, 5, 64, 65])
def test_sums_and_traces_solve_their_triangular_systems(n):
    values, carry = torch.randn(n, 3, dtype=torch.float64), 1.5 * torch.rand(n, dtype=torch.float64)
    carry[n // 2] = 0
    recursion = torch.eye(n) - carry[:-1].diag(1)
    assert_close(discounted_sums(values, carry), torch.linalg.solve(recursion, values))
    assert_close(eligibility_traces(values, carry), torch.linalg.solve(recursion.T, values))


def test_td_errors_follow_the_formula_and_never_broadcast():
    value, reward, discount, next_value = torch.tensor([[1.0, 1], [2, 2], [0.5, 0], [8, 8]])
    assert td_errors(value, reward=reward, discount=discount, next_value=next_value).tolist() == [5, 1]
    with pytest.raises(ValueError, match="reward must have shape"):
        td_errors(value, reward=reward[:, None], discount=discount, next_value=next_value)
