import pytest
from support.examples import example


def test_a_few_users_ratings_are_learnt_nearly_down_to_their_noise():
    assert 0.3 < example("recommender", "--users", 2000, "--items", 50, "--batch", 500) < 0.4


@pytest.mark.full
def test_a_million_users_ratings_are_too():
    assert 0.3 < example("recommender") < 0.4
