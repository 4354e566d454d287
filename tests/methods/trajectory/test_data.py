"""From files to windows of tokens."""

import json
import tracemalloc
from pathlib import Path

import h5py
import numpy as np
import pytest
from hypothesis import given, settings, strategies as st

from tests.support.running import build, load
from trainer.errors import InputError
from trainer.launch.prepare import check
from trainer.methods.trajectory import logs
from trainer.methods.trajectory.environment import GymEnvironment
from trainer.methods.trajectory.logs import UNKNOWN, Windows, columns_of
from trainer.methods.trajectory.model import fit_bins
from trainer.methods.trajectory.settings import EnvironmentSettings


def arrays(**changes):
    """A terminal after 3 steps, a timeout after 3 more, and 2 steps that the log cuts off."""
    made = {
        "observations": np.arange(24.0).reshape(8, 3),
        "actions": np.linspace(-1, 1, 8)[:, None],
        "rewards": np.array([1.0, 2, 3, 1, 2, 3, 5, 6]),
        "terminals": np.arange(8) == 2,
        "timeouts": np.arange(8) == 5,
    }
    return {name: value for name, value in (made | changes).items() if value is not None}


def write_hdf5(path, content):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    with h5py.File(path, "w") as file:
        file.update(content)


def write_minari(folder, spec):
    flat, content = arrays(), {}
    for name, rows in (("episode_2", slice(0, 3)), ("episode_10", slice(3, 6)), ("episode_11", slice(6, 8))):
        content[f"{name}/observations"] = np.vstack([flat["observations"][rows], np.zeros(3)])
        for ours, theirs in (
            ("terminals", "terminations"),
            ("timeouts", "truncations"),
            ("actions",) * 2,
            ("rewards",) * 2,
        ):
            content[f"{name}/{theirs}"] = flat[ours][rows]
    write_hdf5(f"{folder}/data/main_data.hdf5", content)
    metadata = {"env_spec": json.dumps(spec), "ref_min_score": -10, "ref_max_score": 30}
    Path(folder, "data/metadata.json").write_text(json.dumps(metadata))


def test_reward_to_go_leaves_out_the_current_reward_and_follows_the_penalty():
    *_, rewards, values = columns_of(logs.from_arrays(arrays(), "", None), 0.5, -100)
    assert rewards.tolist() == [1, 2, -100, 1, 2, 3, 5, 6]
    assert values.tolist() == [-48, -100, 0, 3.5, 3, 0, 6, 0]


def test_every_format_gives_the_same_episodes(project, monkeypatch):
    np.savez("log.npz", **arrays())
    write_hdf5(
        "d4rl.hdf5", arrays(rewards=arrays()["rewards"][:, None], terminals=arrays()["terminals"][:, None])
    )
    write_hdf5("d3rlpy.h5", arrays(timeouts=None, episode_terminals=np.isin(np.arange(8), [2, 5]) * 1.0))
    write_minari("store/mine/swing-v0", {"id": "Pendulum-v1"})
    monkeypatch.setenv("MINARI_DATASETS_PATH", "store")
    names = ["log.npz", "d4rl.hdf5", "d3rlpy.h5", "store/mine/swing-v0", "mine/swing-v0"]
    first, *others = (load("trajectory.yaml", f"data.train={name}").read_data()["train"] for name in names)
    assert [row["terminated"] for row in first] == [True, False, False]
    assert all(other == first for other in others)
    assert load("trajectory.yaml", "data.train=[log.npz, d3rlpy.h5]").read_data()["train"] == first * 2
    with pytest.raises(InputError, match="run `minari download mine/swing-v1`"):
        load("trajectory.yaml", "data.train=mine/swing-v1")


def test_minari_names_the_environment_but_never_code(project):
    write_minari("plain", {"id": "Pendulum-v1", "entry_point": "absent:Env", "kwargs": {"g": 3.0}})
    source = logs.read([Path("plain")], None).source
    environment = GymEnvironment.of(EnvironmentSettings(), source, None)
    assert environment.make().unwrapped.g == 3 and environment.normalised(0) == 25
    write_minari("importing", {"id": "rewards:Pendulum-v1"})
    with pytest.raises(InputError, match=r"environment\.id is needed"):
        check(load("trajectory.yaml", "data.train=importing", "environment.id=null"))


def test_real_files(shared):
    door = logs.read([shared / "data/minari-door-human"], None)
    assert (len(door.ends), len(door.rewards), door.sizes) == (25, 6729, (39, 28))
    assert door.returns().mean() == pytest.approx(802.8, abs=0.1) and door.source["id"] == "AdroitHandDoor-v1"
    pendulum = logs.read([shared / "data/pendulum-d3rlpy/pendulum_v1.1.0.h5"], None)
    assert (len(pendulum.ends), len(pendulum.rewards), pendulum.terminated.any()) == (500, 99500, False)


def test_the_normalised_score_is_in_percent():
    environment = GymEnvironment.of(EnvironmentSettings(id="HalfCheetah-v4"), {}, None)
    assert environment.normalised(5596.24) == pytest.approx(47.33, abs=0.005)


@pytest.mark.parametrize(
    ("settings", "source", "borrows"),
    [
        ({"id": "Hopper-v4"}, {}, False),
        ({"id": "Hopper-v5"}, {}, True),
        ({"id": "Hopper-v4", "kwargs": {"healthy_reward": 2}}, {}, True),
        ({}, {"id": "Hopper-v4"}, True),
        ({}, {"id": "Hopper-v5", "reference_scores": [0, 1]}, False),
        ({"id": "Hopper-v5", "reference_scores": [0, 1]}, {}, False),
        ({"id": "Pendulum-v1"}, {}, False),
    ],
)
def test_d4rls_scores_are_known_to_be_borrowed_anywhere_else(settings, source, borrows):
    assert GymEnvironment.of(EnvironmentSettings(**settings), source, None).borrows_scores == borrows


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"rewards": np.array([0, 1, np.nan, 3, 4, 5, 6, 7])}, "'rewards' is nan at row 2"),
        ({"actions": np.full((8, 1), 1e300)}, "'actions' is inf at row 0"),
        ({"actions": np.array([[0], [0, 1]], object)}, "'actions' is ragged"),
        ({"actions": np.zeros((7, 1))}, "'actions' has 7 rows, but 'rewards' has 8"),
        ({"rewards": np.zeros((8, 2))}, "'rewards' has 2 values a step"),
        ({"terminals": None}, "has no 'terminals', only observations, actions"),
        ({"discrete_action": True}, "its actions are discrete"),
        (
            {"observations": np.zeros((8, 11))},
            "has 11 observation and 1 action values a step, but Pendulum-v1 has 3",
        ),
    ],
)
def test_bad_data_is_named(project, changes, message):
    np.savez("log.npz", **arrays(**changes))
    with pytest.raises(InputError, match=f"log.npz: {message}"):
        check(load("trajectory.yaml", "data.train=log.npz"))


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("data.train=torn.h5", "torn.h5: cannot be read"),
        ("data.train=torn.npz", "torn.npz: cannot be read"),
        ("data.train=val.txt", "expected a Minari data set"),
        ("environment.id=Pendulun-v1", "Did you mean: `Pendulum`"),
        ("environment.id=CartPole-v1", "only vectors of numbers"),
        ("planning.max_context_transitions=4", "above the model's window, 3"),
    ],
)
def test_bad_jobs_are_refused_before_training(project, setting, message):
    for name in ("torn.h5", "torn.npz"):
        Path(name).write_bytes(b"PK\x03\x04 half a file")
    with pytest.raises(InputError, match=message):
        check(load("trajectory.yaml", setting))


def test_windows_stay_in_their_episode_and_only_a_terminal_teaches_stopping():
    log, rows, stop = logs.from_arrays(arrays(), "", None), np.arange(8)[:, None], 99
    assert Windows(log, rows, 3, 1, stop)[range(5)].tolist() == [
        [0, 1, 2],
        [1, 2, stop],
        [3, 4, 5],
        [4, 5, UNKNOWN],
        [6, 7, UNKNOWN],
    ]
    strided = Windows(log, rows, 2, 2, stop)
    assert len(strided) == 5 and strided[[0, 1, 4]].tolist() == [[0, 2], [1, stop], [6, UNKNOWN]]


def test_quantile_bins_hold_equal_counts():
    numbers = np.random.default_rng(0).normal(size=1050)
    counts = np.bincount(fit_bins(numbers, 100, "quantile").encode(numbers))
    assert len(counts) == 100 and set(counts) == {10, 11}


def test_uniform_bins_decode_to_midpoints_and_take_outliers_at_the_ends():
    fitted = fit_bins(np.array([0.0, 1, 8]), 4, "uniform")
    assert fitted.values[fitted.encode(np.array([-5, 1.9, 2.1, 8, 50]))].tolist() == [1, 1, 3, 7, 7]


@pytest.mark.parametrize("binning", ["quantile", "uniform"])
def test_the_penalty_has_a_bin_to_itself(binning):
    rewards = np.append(np.linspace(0, 1, 1000), -100).astype(np.float32)
    fitted = fit_bins(rewards, 10, binning, outlier=-100)
    decoded = fitted.values[fitted.encode(rewards)]
    assert len(fitted.values) == 10 and decoded[-1] == -100 and np.abs(decoded - rewards).max() < 0.06


@settings(max_examples=100, derandomize=True, deadline=None)
@given(st.lists(st.integers(-5, 20), min_size=1, max_size=60), st.integers(3, 12))
def test_ties_leave_no_empty_bin_and_a_common_value_decodes_exactly(given_numbers, count):
    numbers = np.array(given_numbers, np.float32)
    fitted = fit_bins(numbers, count, "quantile")
    assert set(fitted.encode(numbers)) == set(range(len(fitted.values))) and len(fitted.values) <= count
    for value in set(given_numbers):
        if given_numbers.count(value) > 2 * len(numbers) / count + 1:
            assert fitted.values[fitted.encode(np.array(value))] == value


def test_windows_are_not_copies(project):
    rows = 100_000
    big = {
        name: np.zeros((rows, size), np.float32)
        for name, size in (("observations", 3), ("actions", 1), ("rewards", 1))
    }
    np.savez("big.npz", **big, terminals=np.arange(rows) % 1000 == 999)
    method = build("trajectory.yaml", "algorithm.window=100")
    tracemalloc.start()
    windows = method.task.windows(logs.read([Path("big.npz")], None))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(windows) == rows - 100 and peak < 4 * Path("big.npz").stat().st_size
