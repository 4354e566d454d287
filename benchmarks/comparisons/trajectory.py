"""The Trajectory Transformer's planning beside ways to act that only imitate."""

import numpy as np

from comparisons.trial import evaluated, picked

LIKELY = {"horizon": 1, "beam_width": 1, "n_expand": 1, "cdf_act": 0.6}
SAMPLING = {
    "plain sampling": LIKELY | {"cdf_act": None},
    "sampling of likely actions": LIKELY,
    "the likeliest action": LIKELY | {"k_act": 1},
}


def sampled_from(result, settings=None):
    """Return the returns of each way to draw one action from a run's model, without looking ahead."""
    return {
        name: picked(evaluated(result, "val", (settings or {}) | {"planning": planning}), "return")
        for name, planning in SAMPLING.items()
    }


def template(trial):
    """The template, whose logs come from a scripted controller under noise."""
    result = trial.train("run", "trajectory", {"train.eval_every": None})
    return {"trained": picked(result.metrics["val"]["after"], "return")} | sampled_from(result)


def save(file, log, episodes):
    """Write some of a log's episodes as an NPZ file."""
    rows = np.r_[tuple(log.episodes()[number] for number in episodes)]
    columns = {name: getattr(log, name)[rows] for name in ("observations", "actions", "rewards")}
    np.savez(file, **columns, terminals=np.zeros(len(rows)), timeouts=np.isin(rows + 1, log.ends))
    return str(file)


def controller_return(seed, episodes):
    """Return what a scripted controller, which knows the physics, earns from the evaluation's starts."""
    import gymnasium

    from trainer.engine import randomness
    from trainer.methods.trajectory.method import swing_up

    total, environment = 0.0, gymnasium.make("Pendulum-v1")
    for number in range(episodes):
        observation, _ = environment.reset(seed=randomness.seed_for(seed, "episode", number))
        for _ in range(environment.spec.max_episode_steps):
            observation, reward, *_ = environment.step([swing_up(observation)])
            total += float(reward)
    return total / episodes


def mixed_logs(trial):
    """d3rlpy's 500 random Pendulum episodes, with every fifth of its learning agent's."""
    from trainer.methods.trajectory import logs

    folder, episodes = trial.data / "pendulum-d3rlpy", 40
    log = logs.read([folder / "pendulum_random_v1.1.0.h5", folder / "pendulum_v1.1.0.h5"], None)
    mixed = np.r_[:500, 500:1000:5]
    best = mixed[np.argsort(-log.returns()[mixed])[: len(mixed) // 10]]
    files = {
        name: trial.once(name, lambda name=name, own=own: save(trial.folder / f"{name}.npz", log, own))
        for name, own in (("mixed", mixed), ("best", best))
    }
    # Playing is slow, so only the finished models play.
    untested = {"environment": None, "train.eval_every": None, "train.steps": 2000}
    playing = {"environment": {"id": "Pendulum-v1", "episodes": episodes}, "planning.batch_size": episodes}
    planner = trial.train("run", "trajectory", untested | {"data.train": files["mixed"]})
    clone = trial.train("clone", "trajectory", untested | {"data.train": files["best"]})
    return {
        "planning": picked(evaluated(planner, "val", playing), "return"),
        **sampled_from(planner, playing),
        **{f"the best tenth, by {name}": found for name, found in sampled_from(clone, playing).items()},
        "the logs": {"return": float(log.returns()[mixed].mean())},
        "a scripted controller": {"return": controller_return(trial.seed, episodes)},
    }
