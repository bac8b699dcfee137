import pytest
from support.examples import example


def test_a_round_of_ppo_runs_from_a_policy_that_seldom_ends_upright():
    (share,) = example("ppo", "--rounds", 1)
    assert 0 <= share < 0.3


@pytest.mark.full
def test_ppo_learns_to_swing_the_pendulum_up():
    shares = example("ppo")
    assert shares[0] < 0.3 and min(shares[-5:]) > 0.9
