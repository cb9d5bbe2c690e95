import pytest
import torch
from torch.testing import assert_close
from torchrl.objectives.value.functional import td_lambda_return_estimate

from torchvfa.functional import (
    advantage_learning,
    discounted_sums,
    eligibility_traces,
    lambda_returns,
    retrace,
    td_errors,
    tree_backup,
    undo_advantage_learning,
    watkins_q_lambda,
)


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


@pytest.mark.parametrize("rule", ["watkins", "tree backup", "retrace"])
def test_off_policy_returns_follow_their_recursions(rule):
    n = 40
    next_q, reward, behavior = torch.randn(n, 3).double(), torch.randn(n).double(), torch.rand(n).double()
    action, probs, mask = torch.randint(3, (n,)), torch.rand(n, 3).double().softmax(1), torch.rand(n, 3) < 0.7
    mask[:, 0] = True
    discount, trace = 0.9 * (torch.rand(n) < 0.9).double(), 0.8 * (torch.rand(n) < 0.9).double()
    columns = {"action": action, "reward": reward, "discount": discount, "trace": trace}
    if rule == "watkins":
        probs = torch.eye(3).double()[next_q.masked_fill(~mask, -9e9).argmax(1)]
        found = watkins_q_lambda(next_q, next_mask=mask, **columns)
    elif rule == "tree backup":
        found = tree_backup(next_q, next_probs=probs, **columns)
    else:
        found = retrace(next_q, next_probs=probs, action_probability=behavior, **columns)
    expected = reward + discount * (probs * next_q).sum(1)
    for t in reversed(range(n - 1)):
        a = action[t + 1]
        cut = min(probs[t, a] / behavior[t + 1], 1) if rule == "retrace" else probs[t, a]
        expected[t] += discount[t] * trace[t] * cut * (expected[t + 1] - next_q[t, a])
    assert_close(found, expected)


def test_advantage_learning_widens_the_gaps_and_keeps_the_value():
    reward, q = torch.tensor([3.0, 1.0]), torch.zeros(2)
    for _ in range(200):
        q = advantage_learning(reward, q.expand(2, 2), action=torch.arange(2), gap=0.8)
    assert_close(q, torch.tensor([3.0, 3 - 2 * 5]))


def test_a_limit_on_the_widening_spares_small_gaps_and_can_be_undone():
    reward, q = torch.tensor([3.0, 2.9, 1.0]), torch.zeros(3)
    for _ in range(200):
        q = advantage_learning(reward, q.expand(3, 3), action=torch.arange(3), gap=0.8, limit=1.0)
    assert_close(q, torch.tensor([3.0, 3 - 0.1 * 5, 1.0 - 1.0]))
    assert_close(undo_advantage_learning(q, q.max(), gap=0.8, limit=1.0), reward)
