"""Labels, alignment, the environment and the search."""

import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from hypothesis import given, settings, strategies as st

from trainer.errors import InputError
from trainer.methods.gec import alignment, labels
from trainer.methods.gec.alignment import distance, started
from trainer.methods.gec.corpus import Sentence
from trainer.methods.gec.environment import CorrectionEnv
from trainer.methods.gec.labels import DELETE, KEEP, UNKNOWN, Vocabulary
from trainer.methods.gec.reinforce import baselines, helpful, returns_of, search
from trainer.methods.gec.settings import ReinforceSettings, SentenceFilter
from trainer.methods.gec.training import filtered, is_solvable

WORDS = ["a", "A", "b", "bs", "go", "goes", "went", "a-b", "ab", "."]
ALL = Vocabulary(
    [*labels.WORDLESS, *(kind + word for kind in (labels.APPEND, labels.REPLACE) for word in WORDS)]
)
SENTENCES = st.lists(st.sampled_from(WORDS), min_size=1, max_size=7)
QUICK = settings(max_examples=150, derandomize=True, deadline=None)


def environment(text, *references, **options):
    made = CorrectionEnv([Sentence.of(text, references)], ALL, ReinforceSettings(**options))
    made.reset(seed=0)
    return made


def step(made, **at):
    """Labels by place, as in `_2="$DELETE"`. Returns the reward, terminated and truncated."""
    return made.step([ALL.numbers[at.get(f"_{place}", KEEP)] for place in range(20)])[1:4]


def test_labels_apply_from_right_to_left():
    chosen = [KEEP, "$TRANSFORM_CASE_CAPITAL", "$REPLACE_have", DELETE, "$REPLACE_an", "$APPEND_."]
    result = labels.apply(started(["i", "has", "a", "a", "apple"]), chosen)
    assert " ".join(result) == "$START I have an apple ."


@pytest.mark.parametrize(
    ("text", "label", "result"),
    [
        ("Paris", "$TRANSFORM_CASE_LOWER", "paris"),
        ("usa", "$TRANSFORM_CASE_UPPER", "USA"),
        ("iphone", "$TRANSFORM_CASE_CAPITAL_1", "iPhone"),
        ("cat", "$TRANSFORM_AGREEMENT_PLURAL", "cats"),
        ("cats", "$TRANSFORM_AGREEMENT_SINGULAR", "cat"),
        ("ice-cream", "$TRANSFORM_SPLIT_HYPHEN", "ice cream"),
        ("some one", "$MERGE_SPACE", "someone"),
        ("well known", "$MERGE_HYPHEN", "well-known"),
        ("go", "$TRANSFORM_VERB_VB_VBZ", "goes"),
        ("went", "$TRANSFORM_VERB_VBD_VBN", "gone"),
        ("running", "$TRANSFORM_VERB_VBG_VBD", "ran"),
    ],
)
def test_a_transform_is_applied_and_found_again(text, label, result):
    assert labels.apply(started(text.split()), [KEEP, label]) == started(result.split())
    assert alignment.target_labels(text.split(), result.split(), ALL)[:2] == [KEEP, label]


def test_a_label_that_does_not_fit_changes_nothing():
    for label in set(ALL.labels) - {f"$APPEND_{word}" for word in WORDS}:
        assert labels.apply(["$START", "a"], [label]) == ["$START", "a"]
    for word, label in (
        ("sofa", "$TRANSFORM_VERB_VB_VBZ"),
        ("goes", "$TRANSFORM_VERB_VBD_VB"),
        ("a", "$MERGE_SPACE"),
    ):
        assert labels.apply(["$START", word], [KEEP, label]) == ["$START", word]


def test_a_word_gets_its_first_edit_and_an_unlisted_one_is_unknown():
    assert alignment.target_labels(["b", "x"], ["a", "go", "b", "y"], ALL) == ["$APPEND_a", KEEP, UNKNOWN]


@QUICK
@given(SENTENCES, SENTENCES)
def test_target_labels_lead_to_the_reference(source, reference):
    words = started(source)
    for _ in range(15):
        words = labels.apply(words, alignment.target_labels(words[1:], reference, ALL))
    assert words == started(reference)


def test_the_vocabulary_takes_the_commonest_word_labels_or_a_gector_file(tmp_path):
    sentences = [Sentence.of("x y", [reference]) for reference in ("x y .", "x the y .", "X z")]
    assert alignment.vocabulary_for(sentences, 2).labels == [*labels.WORDLESS, "$APPEND_.", "$APPEND_the"]
    file = tmp_path / "labels.txt"
    file.write_text("$DELETE\n$KEEP\n$APPEND_,\n$MERGE_SWAP\n@@UNKNOWN@@\n@@PADDING@@\n")
    assert Vocabulary.read(file).labels == [KEEP, DELETE, "$APPEND_,", "$MERGE_SWAP", UNKNOWN]
    file.write_text("$KEEP\n$APEND_a\n")
    with pytest.raises(InputError, match=r"labels\.txt:2: '\$APEND_a' is not an edit label"):
        Vocabulary.read(file)


def test_the_reward_table():
    wrong, right = "He go to school", "He goes to school ."
    assert distance(wrong.split(), right.split()) == 3
    made = environment(wrong, right)
    assert [step(made, _2="$REPLACE_goes", _4="$APPEND_."), step(made)] == [
        (3, False, False),
        (10, True, False),
    ]
    assert returns_of([3, 10], 0.95) == [12.5, 10]
    assert step(environment(wrong, right)) == step(environment(right, right), _1=UNKNOWN) == (0, True, False)
    assert step(environment(wrong, right, reward={"fn_penalty": -1, "scale": 2})) == (-2, True, False)
    assert step(environment("a b", right), _1=DELETE) == (-10, True, False)
    grown = {f"_{place}": "$APPEND_a" for place in range(5)}
    assert step(environment(wrong, right), **grown) == (-10, True, False)
    assert step(environment(wrong, "He went to school", "He to school"), _2=DELETE) == (1, False, False)


def test_a_cut_off_is_truncated_and_not_terminated():
    made = environment("a b b", "b b b")
    ends = [step(made, _1=label)[1:] for label in ["$REPLACE_go", "$REPLACE_a"] * 2 + ["$REPLACE_go"]]
    assert ends == [(False, False)] * 4 + [(False, True)]


def test_the_environment_passes_gymnasiums_check_and_draws_shuffled_passes():
    sentences = [Sentence.of(f"a b {word}", ["a b .", "A b ."]) for word in WORDS]
    made = CorrectionEnv(sentences, ALL, ReinforceSettings())
    check_env(made, skip_render_check=True)
    drawn = [made.reset(seed=1)[0][-1]] + [made.reset()[0][-1] for _ in range(19)]
    assert sorted(drawn[:10]) == sorted(drawn[10:]) == sorted(WORDS) and drawn[:10] != drawn[10:]


def test_marks():
    found = alignment.marks(started(["x", "a", "b", "y", "c"]), started(["w", "x", "b", "z", "c", "d"]))
    assert found == ["insert", "equal", "delete", "equal", "replace", "insert"]


@QUICK
@given(SENTENCES, SENTENCES, st.integers(0, 99), st.booleans())
def test_a_searched_action_never_moves_away_and_misses_no_helpful_label(source, reference, seed, may_keep):
    words, goal, generator = started(source), started(reference), np.random.default_rng(seed)
    marks, log_probs = alignment.marks(words, goal), 5 * generator.normal(size=(len(words), len(ALL)))
    action = search(words, marks, goal, log_probs, ALL, generator, may_keep=may_keep)
    after = distance(labels.apply(words, [ALL.labels[number] for number in action]), goal)
    assert after <= distance(words, goal) - (words != goal and not may_keep)
    for place in (place for place, mark in enumerate(marks) if mark == "replace"):
        closer = {
            each
            for each in ALL.labels
            if distance(labels.apply_one(words, place, each), goal) < distance(words, goal)
        }
        assert set(helpful(words, place, "replace", goal, ALL)) == closer


def test_a_sentence_that_any_annotator_accepts_is_kept():
    made, generator = environment("a b .", "A b .", "a b ."), np.random.default_rng(0)
    for seed in range(8):
        words, info = made.reset(seed=seed)
        log_probs = generator.normal(size=(4, len(ALL)))
        assert (
            search(words, info["marks"], info["reference"], log_probs, ALL, generator, may_keep=False)
            == [0] * 4
        )


def test_the_search_draws_by_the_policy_among_its_candidates():
    words, goal, generator = started(["a"]), started(["a", "b"]), np.random.default_rng(0)
    log_probs = np.zeros((2, len(ALL)))
    log_probs[1, ALL.numbers[KEEP]] = np.log(3)
    drawn = [
        search(words, ["equal", "insert"], goal, log_probs, ALL, generator, may_keep=True)[1]
        for _ in range(1000)
    ]
    assert set(drawn) == {0, ALL.numbers["$APPEND_b"]} and drawn.count(0) == pytest.approx(750, abs=45)


@pytest.mark.parametrize(("only_closest", "label"), [(False, "$DELETE"), (True, "$REPLACE_b")])
def test_a_policy_that_likes_to_delete_is_made_to_mend_by_the_closest_edits(only_closest, label):
    words, goal, generator = started(["a"]), started(["b"]), np.random.default_rng(0)
    log_probs = np.zeros((2, len(ALL)))
    log_probs[1, ALL.numbers["$DELETE"]] = 50
    seen = (words, alignment.marks(words, goal), goal, log_probs, ALL, generator)
    assert ALL.labels[search(*seen, may_keep=False, only_closest=only_closest)[1]] == label


def test_the_baseline_leaves_an_episodes_own_returns_out():
    assert baselines([[1, 3], [8], [2]]) == [5, 2, 4]


@pytest.mark.parametrize(
    ("progress", "reward"),
    # The distance falls from 2 to 0. Before, 2 of 3 words and none of the 3 longer n-grams are right.
    [("distance", 2), ("gaussian", 1 - np.exp(-4 / 8)), ("gleu", 1 - 2 / 6)],
)
def test_each_measure_of_progress(progress, reward):
    made = environment("a go .", "a goes .", reward={"progress": progress})
    assert step(made, _2="$REPLACE_goes") == (pytest.approx(reward), False, False)


def test_stopping_early_can_cost_the_distance_that_is_left():
    assert step(environment("a go .", "a goes .", "b b b", reward={"distance_penalty": 0.5})) == (
        -1,
        True,
        False,
    )


def test_a_sentence_is_solvable_if_rounds_of_known_labels_reach_a_reference():
    def solvable(text, *references):
        return is_solvable(Sentence.of(text, references), ALL)

    assert solvable("a .", "a b go ab .") and solvable("a", "a") and solvable("a", "zebra", "b")
    assert not solvable("a .", "a b zebra .")


def test_filters_of_length_similarity_and_correct_sentences():
    wrong = [
        Sentence.of(*each)
        for each in (("a", ["b"]), ("a b c d", ["a b c e"]), ("a b", ["c d"]), ("a b c d e", ["a"]))
    ]
    correct = [Sentence.of(f"a {n}", [f"a {n}"]) for n in range(10)]
    settings = SentenceFilter(min_words=2, max_words=4, min_similarity=0.8, correct_examples_percent=30)
    first, *others = filtered(wrong + correct, settings)
    assert first == wrong[1] and len(set(others) & set(correct)) == len(others) == 3
    assert filtered(wrong + correct, SentenceFilter()) == wrong + correct
