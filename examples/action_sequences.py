"""Search for a whole learning-rate schedule at once: each episode is a single step."""

import gymnasium as gym

from lrpilot.wrappers import ActionSequence

DECISIONS = 5


def main(trials: int = 10) -> None:
    env = gym.make("LRPilot-v0", architecture="mlp", max_steps=DECISIONS, update_freq=4)
    env = ActionSequence(env, DECISIONS)
    env.action_space.seed(0)

    results = []
    for _ in range(trials):
        env.reset(seed=0)
        actions = env.action_space.sample()  # [DECISIONS, 1]
        *_, info = env.step(actions)
        results.append((info["val_loss"], [round(float(a), 2) for a in actions.ravel()]))
    env.close()

    for loss, sequence in sorted(results):
        print(f"validation loss {loss:.3f} after {sequence}")


if __name__ == "__main__":
    main()
