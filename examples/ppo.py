"""Proximal policy optimisation learns to swing a pendulum up, with too weak a motor to lift it.

    python examples/ppo.py

The environment is array code too, so a rollout of all the pendulums is one compiled loop.
"""

import argparse
import math

import rabbet as rb
from rabbet import nn, optim
from rabbet.distributions import Independent, Normal, kl_divergence

PENDULUMS, STEPS, TICK = 64, 100, 0.05
DISCOUNT, TRACE_DECAY, CLIP = 0.95, 0.9, 0.2
EPOCHS, BATCH = 4, 800


def swing(angle, speed, action):
    """One step. The angle is 0 at the top, and the reward is at most 0."""
    torque = rb.clip(2 * action[:, 0], -2, 2)
    speed = rb.clip(speed + (15 * rb.sin(angle) + 3 * torque) * TICK, -8, 8)
    angle = (angle + speed * TICK + math.pi) % math.tau - math.pi
    return angle, speed, -(angle**2 + 0.1 * speed**2 + 0.001 * torque**2) / 10


def observe(angle, speed):
    return rb.stack([rb.cos(angle), rb.sin(angle), speed / 4], -1)


def network():
    return nn.Sequential(
        nn.Linear(3, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 1)
    )


class Agent(nn.Module):
    def __init__(self):
        super().__init__()
        self.actor, self.critic = network(), network()
        self.log_scale = nn.Parameter(rb.zeros(1, dtype=rb.float32))

    def policy(self, seen):
        return Independent(Normal(self.actor(seen), rb.exp(self.log_scale)), 1)

    def value(self, seen):
        return self.critic(seen)[..., 0]


def rollout(agent):
    """Experience as rows, and the share of the pendulums that end upright."""

    def step(state, _):
        action = agent.policy(seen := observe(*state)).sample()
        angle, speed, reward = swing(*state, action)
        return (angle, speed), (seen, action, reward)

    def estimate(later, error):
        advantage = error + DISCOUNT * TRACE_DECAY * later
        return advantage, advantage

    start = tuple(rb.random.uniform(-most, most, PENDULUMS, rb.float32) for most in (math.pi, 1))
    end, (seen, actions, rewards) = rb.scan(step, start, length=STEPS)
    values = agent.value(rb.concat([seen, observe(*end)[None]]))
    errors = rewards + DISCOUNT * values[1:] - values[:-1]
    _, advantages = rb.scan(estimate, rb.zeros_like(errors[0]), errors, reverse=True)
    standard = (advantages - advantages.mean()) / advantages.std()
    rows = [
        x.reshape(-1, *x.shape[2:]) for x in (seen, actions, standard, advantages + values[:-1])
    ]
    return (agent.policy(rows[0]), *rows), (abs(end[0]) < 0.3).mean()


def loss(agent, old_policy, seen, actions, advantages, returns):
    ratio = rb.exp(agent.policy(seen).log_prob(actions) - old_policy.log_prob(actions))
    gain = rb.minimum(ratio * advantages, rb.clip(ratio, 1 - CLIP, 1 + CLIP) * advantages)
    return ((agent.value(seen) - returns) ** 2 - gain).mean()


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=40)
    options = parser.parse_args(argv)

    rb.random.seed(0)
    agent = Agent()
    adam = optim.Adam(agent, lr=3e-3)
    collect = rb.jit(rollout)

    @rb.jit
    def update(experience, rows):
        adam.step(rb.grad(loss)(agent, *rb.tree.map(lambda x: x[rows], experience)))

    shares = []
    for number in range(1, options.rounds + 1):
        experience, upright = collect(agent)
        shares.append(float(upright))
        for _ in range(EPOCHS):
            for rows in rb.random.permutation(PENDULUMS * STEPS).reshape(-1, BATCH):
                update(experience, rows)
        if number % 10 == 0:
            moved = kl_divergence(experience[0], agent.policy(experience[1])).mean()
            print(
                f"round {number}: {shares[-1]:.0%} end upright, KL of the step {float(moved):.4f}"
            )
    return shares


if __name__ == "__main__":
    main()
