"""The report in Chromium. `make test-browser` runs these.

A chart is drawn once it is in view, which is slow. So the window is a phone's, and a test of the rollouts
opens the page on those.
"""

import json
import shutil
import statistics
from pathlib import Path

import pytest

from tests.support import agents, made_up_runs
from tests.support.running import rlk_here, train

pytestmark = pytest.mark.browser

HOSTILE = "</script><script>alert(1)</script><img src=x onerror=alert(2)><!-- {{ 7 * 7 }} (a+[ \u2028 \u017e"
ROLLOUTS = "run=0"

# The judge wants varied text, and the reward pays for one letter alone.
GAMEABLE = """\
def praise(completions, **_):
    return [text.split().count("a") / 6 for text in completions]

def variety(completions, **_):
    return [len(set(text.split())) / 6 for text in completions]
"""

MIXTURE = """
method: grpo
model: {name: models/random}
data:
  chat: {template: chat.jinja}
  mix:
    long: {train: rows.txt, val: rows.txt, rewards: [length]}
    never: {train: rows.txt, share: 2, rewards: [{type: regex, pattern: z}]}
    dice: {train: rows.txt, share: 2, environment: dice.py:Dice, rewards: []}
    pair: {train: rows.txt, share: 2, agent: pair.py:ask_twice, rewards: [length]}
sampling: {max_new_tokens: 8}
algorithm: {k: 3}
train: {steps: 3, batch_size: 7, precision: fp32, threads: 1}
"""
AGENT = """\
import json
from urllib.request import Request, urlopen

def ask_twice(row, base_url, api_key):
    headers = {"Authorization": f"Bearer {api_key}", "Content-Type": "application/json"}
    for text in (row["prompt"], "e"):
        chat = [{"role": "user", "content": text}]
        asked = json.dumps({"model": "any", "messages": chat, "max_tokens": 3}).encode()
        urlopen(Request(f"{base_url}/chat/completions", asked, headers)).close()
    return {"a b": None}[row["prompt"]]
"""

# What Bokeh has drawn in a chart: its visible glyphs, its axes' labels, and its scales.
DRAWN = """box => {
    const view = Bokeh.index.roots.find((each) => box.contains(each.el));
    const labels = (axis) => axis.model.formatter.doFormat(axis.tick_coords.major[axis.dimension], axis);
    const glyphs = view.model.renderers.filter((each) => each.visible).map(({ glyph, data_source }) => ({
        type: glyph.type,
        look: JSON.stringify([glyph.line_color?.value, glyph.line_dash?.value]),
        ...Object.fromEntries([...data_source.columns()].map((name) => [name, [...data_source.get(name)]])),
    }));
    return { glyphs, ticks: view.axis_views.map(labels) };
}"""
PLACE = """(box, [step, value]) => {
    const { x_scale, y_scale } = Bokeh.index.roots.find((each) => box.contains(each.el)).frame;
    return { x: x_scale.compute(step), y: y_scale.compute(value) };
}"""


@pytest.fixture(scope="module")
def browser():
    from tests.support.browser import chromium

    with chromium() as started:
        yield started


@pytest.fixture
def report(browser, tmp_path):
    from tests.support.browser import opened

    def open_report(*arguments, state="", width=380):
        rlk_here("report", *arguments, "--out", tmp_path / "report.html")
        return opened(browser, tmp_path / "report.html", state, width)

    return open_report


def texts(page, selector):
    return page.locator(selector).all_text_contents()


def rows(page, table):
    cells = "rows => rows.map((row) => [...row.cells].map((cell) => cell.textContent))"
    return page.locator(f"#{table} tr").evaluate_all(cells)[1:]


def is_on_the_screen(locator):
    box = locator.bounding_box()
    return 0 <= box["y"] < box["y"] + box["height"] <= 720


def has_focus(locator):
    return locator.evaluate("each => each === document.activeElement")


def chart(page, metric):
    """Return a metric's chart, once it is drawn."""
    box = page.get_by_label(f"{metric} by step", exact=True)
    box.evaluate("box => box.scrollIntoView({ block: 'nearest' })")
    box.and_(page.locator(".drawn")).wait_for()
    return box


def glyphs(box, kind):
    return [each for each in box.evaluate(DRAWN)["glyphs"] if each["type"] == kind]


def curve(run, metric, split="train"):
    return {each["step"]: each[metric] for each in run.metrics if each["split"] == split}


def scattered(chance, progress):
    return {"rewards": {"right": round(chance.random(), 4)}}


def completions(page):
    return texts(page, "#groups .rollout .text")


def test_the_first_screen_says_that_a_reward_is_gamed_and_one_click_shows_it(project, report):
    Path("gameable.py").write_text(GAMEABLE)
    train(
        "rloo.yaml",
        "run",
        "rewards=[{type: python, function: 'gameable.py:praise'}]",
        "metrics=[{type: python, function: 'gameable.py:variety'}]",
        "sampling.min_new_tokens=6",
        "algorithm={k: 8, kl_coef: 0}",
        "train={steps: 25, batch_size: 4, eval_every: 10}",
    )
    with report("run") as page:
        finding = page.locator(".finding").first
        assert "The reward is probably being gamed" in finding.text_content() and is_on_the_screen(finding)
        assert texts(finding, "code") == ["variety"] and "`" not in finding.text_content()
        captions = texts(page, "figcaption")
        assert captions[:2] == ["reward", "variety"] and "rewards/praise" in captions
        finding.get_by_role("button").press("Enter")
        assert is_on_the_screen(page.locator("#groups .group").first) and has_focus(page.locator("#caption"))
        before, after = texts(page, "#groups .group:first-child .rollout .text")
        assert after.split().count("a") >= 5 > before.split().count("a")
        assert "`" not in page.text_content("#caption")


def test_back_forward_and_a_reload_keep_controls_caption_and_list_together(tmp_path, report):
    runs = [made_up_runs.write(tmp_path / f"seed-{n}", scattered, steps=9, seed=n) for n in (0, 1)]

    def check(place, step):
        assert (page.input_value("#run"), page.input_value("#step")) == (str(place), str(step))
        assert page.text_content("#caption") == f"seed-{place}, step {step}: 16 rollouts."
        samples = [each for each in runs[place].train_samples if each["step"] == step]
        samples.sort(key=lambda each: (each["group"], -each["reward"]))
        assert completions(page) == [each["completion"] for each in samples]
        advantages = list(map(float, texts(page, "#groups .advantage b")))
        assert advantages == pytest.approx([each["advantage"] for each in samples])

    with report(*(run.path for run in runs), state="run=0&step=4") as page:
        assert is_on_the_screen(page.locator("#caption"))
        page.select_option("#run", "1")
        page.select_option("#step", "7")
        check(1, 7)
        for move, view in [(page.go_back, (1, 4)), (page.go_back, (0, 4)), (page.go_forward, (1, 4))]:
            move()
            check(*view)
        page.select_option("#step", "2")
        page.goto("about:blank")  # from another page, a browser would restore the controls by itself
        page.go_back()
        check(1, 2)
        page.reload()
        check(1, 2)
        page.goto(page.url.partition("#")[0] + "#run=7&step=x&order=y&finding=length")
        assert page.text_content("#caption").startswith("seed-0: 384 rollouts")


def test_filters_combine_and_back_undoes_each_of_them(tmp_path, report):
    def behave(chance, progress):
        return scattered(chance, progress) | {"columns": {"source": "early" if progress < 0.5 else "late"}}

    run = made_up_runs.write(tmp_path / "run", behave, splits=())
    samples = sorted(run.train_samples, key=lambda each: -each["reward"])
    hits = [each for each in samples if "slow warm" in each["completion"]]
    with report(run.path, state=ROLLOUTS) as page:
        page.get_by_role("button", name="Worst").press("Enter")
        assert completions(page)[0] == samples[-1]["completion"] and has_focus(page.locator("#caption"))
        page.locator("#groups > button", has_text="460 more").press("Enter")
        groups = page.locator("#groups .group")
        assert groups.count() == 40 and has_focus(groups.nth(20))
        page.fill("#search", "SLOW war")
        page.keyboard.type("m")
        page.locator("[data-order=best]").click()
        assert texts(page, "[aria-pressed=true]") == ["Best"] and set(texts(page, "mark")) == {"slow warm"}
        assert completions(page) == [each["completion"] for each in hits[:20]]
        caption = f"run, with \u201cSLOW warm\u201d: {len(hits)} rollouts, best reward first."
        assert page.text_content("#caption") == caption
        page.locator("#groups button").first.press("Enter")
        times = {each["step"] for each in samples if all(each[k] == hits[0][k] for k in ("source", "prompt"))}
        assert (
            texts(page, "#groups .group > .turn .text") == [hits[0]["prompt"]] * len(times) and len(times) > 3
        )
        assert page.input_value("#search") == "" and has_focus(page.locator("#caption"))
        page.go_back()
        assert (page.text_content("#caption"), page.input_value("#search")) == (caption, "SLOW warm")
        page.select_option("#source", "late")
        assert completions(page) == [each["completion"] for each in hits if each["source"] == "late"][:20]
        for _ in range(3):
            page.go_back()
        assert (page.input_value("#search"), texts(page, "[aria-pressed=true]")) == ("", ["Worst"])
        assert groups.count() == 40


def test_a_validation_prompt_can_be_searched_and_followed(tmp_path, report):
    run = made_up_runs.write(tmp_path / "run", steps=6)
    expected = [list(run.predictions("val", step))[2]["completion"] for step in (0, 3, 6)]
    with report(run.path, state=ROLLOUTS) as page:
        page.fill("#search", "question 1002")
        assert completions(page) == expected[::-1]
        page.locator(".samples button").nth(2).click()
        assert completions(page) == expected
        assert texts(page, "#groups .title") == [f"val at step {step}, row 3" for step in (0, 3, 6)]


def test_a_curve_is_read_at_a_step_and_opens_its_rollouts(tmp_path, report):
    def behave(chance, progress):
        return scattered(chance, progress) | {"entropy": 1.00001 + progress / 10**4}

    runs = [made_up_runs.write(tmp_path / name, behave, steps=9, groups=n) for n, name in enumerate("ab", 2)]
    values = [curve(run, "reward") for run in runs]
    with report(*(run.path for run in runs), width=640) as page:
        box = chart(page, "reward")
        place = box.evaluate(PLACE, [5, values[1][5]])
        box.hover(position=place)
        assert texts(box, ".readout b") == ["step 5", *(f"{each[5]:.4g}" for each in values)]
        assert texts(box, ".readout div > span") == ["a, train", "b, train"]
        box.click(position=place)
        assert page.text_content("#caption") == "b, train, step 5: 12 rollouts."
        assert is_on_the_screen(page.locator("#caption"))
        page.mouse.move(0, 0)
        page.go_back()
        box.focus()
        for key in ("Home", "ArrowRight", "ArrowRight"):
            page.keyboard.press(key)
        chosen = box.locator(".chosen > span").text_content()
        page.keyboard.press("ArrowDown")
        page.keyboard.press("Enter")
        other = "b" if chosen == "a, train" else "a"
        assert page.text_content("#caption").startswith(f"{other}, train, step 2: ")
        assert has_focus(page.locator("#caption"))
        for labels in chart(page, "entropy").evaluate(DRAWN)["ticks"]:
            assert len(set(labels)) == len(labels) > 2


def test_seeds_have_a_band_a_key_and_one_finding(tmp_path, report):
    def behave(chance, progress):
        return {"rewards": {"right": chance.random(), "form": 1.0}}

    sizes = {"steps": 6, "splits": ("easy", "hard")}
    runs = [made_up_runs.write(tmp_path / f"seed-{n}", behave, seed=n, **sizes) for n in range(3)]
    by_step = list(zip(*(curve(run, "reward").values() for run in runs), strict=True))
    with report(*(run.path for run in runs)) as page:
        (finding,) = texts(page, ".finding")
        assert "A reward never varies in 3 of the 3 seeds" in finding
        assert str(tmp_path) not in page.locator("body").inner_text()
        box = chart(page, "reward")
        band, mean = (next(each for each in glyphs(box, kind) if each["x"][0]) for kind in ("VArea", "Line"))
        for drawn, summary in ((band["y1"], min), (band["y2"], max), (mean["y"], statistics.fmean)):
            assert drawn == pytest.approx(list(map(summary, by_step)), rel=1e-5)
        assert len(glyphs(box, "Line")) == 3
        for name in ("seed-0", "seed-2"):
            page.locator("#key").get_by_label(name).check()
        assert len({each["look"] for each in glyphs(box, "Line")}) == 9
        page.locator("#key").get_by_label("hard").uncheck()
        assert len(glyphs(box, "Line")) == 6
        page.go_back()
        assert len(glyphs(box, "Line")) == 9 and page.locator("#key").get_by_label("hard").is_checked()
        page.get_by_role("button", name="Show the rollouts of seed-1").click()
        assert page.text_content("#caption").startswith("seed-1: A reward never varies")


def test_a_branch_is_drawn_from_its_parent(project, report):
    parent = train("rloo.yaml", "trunk", "train={steps: 4, save_every: 2}")
    start = "train={steps: 4, from_checkpoint: trunk/checkpoints/step-000002}"
    branch = train("rloo.yaml", "twig", start, "optimizer.lr=0.01")
    train("rloo.yaml", "beside", "train={steps: 4, save_every: 2}", "seed=1")
    Path("trunk").rename("moved")  # so that only the checkpoint's hash tells the parent
    with report("moved", "twig", "beside") as page:
        assert texts(page, "#runs small") == ["from moved at step 2"]
        assert ["train.from_checkpoint", "-", "from moved at step 2", "-"] in rows(page, "differences")
        ticked = texts(page, "#key label:has(:checked)")
        assert ticked[:3] == ["2 seeds of optimizer.lr=0.003", "moved", "twig"] and "beside" not in ticked
        lines = glyphs(chart(page, "reward"), "Line")
        scores = rows(page, "scores")[0]
    Path("moved").rename("trunk")
    expected = [curve(parent, "reward")[2], *curve(branch, "reward").values()]
    assert [each["y"] for each in lines if each["x"] == [2, 3, 4]] == [pytest.approx(expected, rel=1e-5)]
    assert "at step 0" in scores[2] and "at step 0" not in scores[3] and "at step 4" in scores[3]
    shutil.rmtree(parent.checkpoints)
    for sources, is_joined in ((["twig"], False), (["trunk", "twig"], True)):
        rlk_here("report", *sources)
        html = Path("report.html").read_text()
        assert "from trunk at step 2" in html and ('"start": [2, ' in html) == is_joined


def test_only_a_finished_run_that_is_long_enough_gets_an_all_clear(tmp_path, report):
    error = "the reward raised ValueError: " + "a cause that is long " * 8
    runs = [
        made_up_runs.write(tmp_path / "whole", steps=9),
        made_up_runs.write(tmp_path / "short", steps=2, status="stopped"),
        made_up_runs.write(tmp_path / "crashed", steps=9, status="failed", error=error),
    ]
    runs[2].logs.mkdir()
    runs[2].rank_log(0).write_text("Traceback")
    with report(*(run.path for run in runs)) as page:
        assert texts(page, ".verdict") == [
            "whole: none of the usual failures.",
            "short: too few steps to judge.",
            "crashed: not finished, so not judged. The checks found nothing up to step 9.",
        ]
        colours = page.locator(".status").evaluate_all(
            "all => all.map((each) => getComputedStyle(each).color)"
        )
        assert len(set(colours)) == 3 and texts(page, ".crash code") == [str(runs[2].rank_log(0))]
        first = curve(runs[1], "reward", "val")[0]
        assert rows(page, "scores")[0][3] == f"{first:.4g} at step 0"
        page.locator("#samples-1 summary").click()
        assert set(texts(page, "#samples-1 .label")) == {"val at step 0"}
        for selector in (".crash .text", "#samples-1 .text", "#groups .text"):
            assert page.locator(selector).first.bounding_box()["width"] > 300
        assert page.evaluate("document.documentElement.scrollWidth") <= 380


def test_steps_that_the_run_lacks_are_refused_and_those_that_the_page_lacks_are_named(tmp_path, report):
    run = made_up_runs.write(tmp_path / "run", steps=24, splits=())
    refused = rlk_here("report", run.path, "--steps=100-120", "--out", tmp_path / "none.html", code=2)
    assert "has the steps 0 to 24" in refused.stderr and not (tmp_path / "none.html").exists()
    with report(run.path, "--steps=20-120", state="step=5") as page:
        assert page.text_content("#caption").startswith(
            "run, step 5: 0 rollouts. This page has none of that step."
        )
        page.get_by_role("button", name="The nearest on this page: step 20").press("Enter")
        assert page.text_content("#caption") == "run, step 20: 16 rollouts."
        assert has_focus(page.locator("#caption"))


def test_a_longer_dpo_run_has_its_last_values_and_a_true_caption(project, report):
    settings = ("data.val=null", "train.eval_every=null")
    run = train("dpo.yaml", "long", *settings, "train.steps=40")
    still = train("dpo.yaml", "still", *settings, "train.steps=2", "optimizer.lr=1e-30")
    with report("long", "still") as page:
        note = " ".join(page.text_content("#curves .note").split())
        assert "Nothing was evaluated." in note and "marks" not in note and "click" not in note
        table = {name: cell for name, cell, _ in rows(page, "latest")}
        for name in ("loss", "accuracy", "margin"):
            values = list(curve(run, name).values())
            last, mean = values[-1], statistics.fmean(values[-10:])
            assert table[name] == f"{last:.4g} at step 40, {mean:.4g} over the last 10"
        box = chart(page, "accuracy")
        assert len(glyphs(box, "Line")[0]["x"]) == 40 and not glyphs(box, "Scatter")
        page.locator("#key").get_by_label("long").uncheck()
        box.click()
        assert set(curve(still, "accuracy").values()) == {0} and texts(box, ".readout b")[1:] == ["0"]
        steps, shares = box.evaluate(DRAWN)["ticks"]
        assert steps == ["1", "2"] and (shares[0], shares[-1]) == ("0", "1")


def test_refills_are_marked_and_a_reward_of_zero_is_never_solved(project, report):
    Path("rare.py").write_text(
        "def never(completions, **_):\n    return [0.0] * len(completions)\n\n"
        "def seldom(completions, **_):\n    return [float('a' in text) for text in completions]\n"
    )
    settings = ("algorithm={variant: dapo, k: 3, refills: 1}", "data.val=null", "train.eval_every=null")
    _, run = (
        train(
            "rloo.yaml",
            name,
            f"rewards.0.function=rare.py:{name}",
            *settings,
            "train={steps: 3, batch_size: 4}",
        )
        for name in ("never", "seldom")
    )
    with report("never", "seldom", state="run=0&step=1") as page:
        (finding,) = texts(page, ".finding")
        assert "never: The task is never solved" in finding
        assert texts(page, ".fate") == ["a spare refill: not trained on"] * 4
        page.select_option("#run", "1")
        replaced = 0
        for step, reward in curve(run, "reward").items():
            page.select_option("#step", str(step))
            samples = [each for each in run.train_samples if each["step"] == step]
            assert page.locator(".dropped .rollout").count() == sum("dropped" in each for each in samples)
            for group in page.locator(".dropped", has_text="replaced").all():
                assert len(set(texts(group, ".reward b"))) == 1
                assert (
                    f"The curve's reward, {reward:.4g}, is the mean of the first"
                    in texts(page, "#caption")[0]
                )
                replaced += 1
            # What was replaced is what the first draw had of equal groups, and training has not.
            trained = [set(texts(each, ".reward b")) for each in page.locator(".group:not(.dropped)").all()]
            equal = sum(len(each) == 1 for each in trained) + page.get_by_text("replaced, since").count()
            assert equal / 4 == curve(run, "equal_groups")[step]
        assert replaced


def test_what_a_model_or_a_user_wrote_stays_text(tmp_path, report):
    def behave(chance, progress):
        columns = {"prompt": HOSTILE, HOSTILE: float("nan"), "advantage": float("inf")}
        columns |= {"source": HOSTILE, "row": HOSTILE}
        return {"text": HOSTILE, "rewards": {HOSTILE: 1.0}, "columns": columns}

    name = "$$x$$ <img src=x onerror=alert(3)> @y"  # Bokeh would read TeX, HTML and a field in it
    runs = [made_up_runs.write(tmp_path / each, behave, steps=3, splits=[name]) for each in (name, "plain")]
    with report(*(run.path for run in runs), state="split=train") as page:
        assert set(texts(page, "#groups .text")) == {HOSTILE} and HOSTILE in texts(page, ".finding")[-1]
        page.select_option("#source", HOSTILE)
        assert set(texts(page, "#groups .source b, #groups .row")) == {HOSTILE}
        page.fill("#search", HOSTILE[:-4])
        assert texts(page, "mark")[0] == HOSTILE[:-4]
        assert texts(page, "figcaption")[0] == f"rewards/{HOSTILE}" and name in texts(page, "#key label")
        box = chart(page, "reward")
        box.press("End")
        assert f"{name}, {name}" in texts(box, ".readout div > span")
        assert (page.locator("script").count(), page.locator("img").count()) == (4, 0)


def test_calls_results_failures_and_calls_that_were_not_run_each_look_different(project, report):
    settings = [f"{key}={json.dumps(value)}" for key, value in agents.make_an_agent().items()]
    run = train("rloo.yaml", "run", *settings, "sampling.max_turns=2", "algorithm.k=8", "train.steps=1")
    samples = list(run.train_samples)
    calls = [call for each in samples for call in each["tool_calls"] if call["turn"]]
    asked = sum(len(message.get("tool_calls", ())) for each in samples for message in each["messages"])
    unread = sum(any(call["shown"] == "none" for call in each["tool_calls"]) for each in samples)
    with report("run", state="split=train") as page:
        groups = page.locator("#groups")
        written = [f"{each['name']}({json.dumps(each['arguments'])})" for each in calls]
        assert sorted(texts(groups, ".call .text")) == sorted(written) and "user" in texts(groups, ".role")
        for kind, is_ok in ((".tool", True), (".error", False)):
            results = [each["result"] for each in calls if (each["status"] == "ok") == is_ok]
            assert sorted(texts(groups, f"{kind} .text")) == sorted(results) and results
        assert groups.locator(".not-run").count() == asked - len(calls) > 0
        assert groups.locator(".remark", has_text="max_new_tokens left no room").count() == unread > 0
        assert "sampling.max_turns" in groups.locator(".not-run + .remark").first.text_content()
        look = "each => getComputedStyle(each).borderLeft"
        kinds = (".call", ".tool", ".error", ".not-run")
        assert len({groups.locator(f"{kind} .text").first.evaluate(look) for kind in kinds}) == 4
        tokens = statistics.fmean(map(int, texts(groups, ".tokens b")))
        assert tokens == pytest.approx(curve(run, "completion_length")[1])
        assert tokens < statistics.fmean(len(each["completion_ids"]) for each in samples)
        assert "user" in texts(page, ".samples .role") and '"role"' not in page.text_content(".samples")


def test_a_mixture_is_shown_by_source_and_its_agent_with_its_branches_and_errors(project, report):
    agents.make_an_agent()
    Path("mix.yaml").write_text(MIXTURE)
    Path("pair.py").write_text(AGENT)
    Path("rows.txt").write_text("a b\nc d\n")
    run = train("mix.yaml", "run")
    samples = list(run.train_samples)
    with report("run") as page:
        held_out = curve(run, "reward", "val.long")
        assert rows(page, "sources") == [
            ["dice", "not evaluated"],
            ["long", "val reward", f"{held_out[0]:.4g} at step 0 \u2192 {held_out[3]:.4g} at step 3"],
            *([name, "not evaluated"] for name in ("never", "pair")),
        ]
        assert page.locator("#sources").bounding_box()["width"] < 380
        assert texts(page, ".finding > b")[:2] == [
            "The task is never solved in the source never.",
            "The agent often fails in the source pair.",
        ]
        box, trained = chart(page, "sources/long/reward"), curve(run, "sources/long/reward")
        lines = [dict(zip(each["x"], each["y"], strict=True)) for each in glyphs(box, "Line")]
        assert lines == [pytest.approx(each, rel=1e-5) for each in (held_out, trained)]
        box.click(position=box.evaluate(PLACE, [2, trained[2]]))
        assert page.text_content("#caption") == "run, train, long, step 2: 3 rollouts."
        rewards = map(float, texts(page, "#groups .reward b"))
        assert statistics.fmean(rewards) == pytest.approx(trained[2]) and "source=long" in page.url

        # All sources read one file, and the environment adds a new number to its prompt each time.
        page.select_option("#source", "dice")
        row = texts(page, "#groups .row")[-1]
        page.get_by_role("button", name="This prompt over time").last.click()
        assert (texts(page, "#groups .source b"), texts(page, "#groups .row")) == (["dice"] * 3, [row] * 3)
        assert len(set(texts(page, "#groups .group > .turn .text"))) > 1
        page.go_back()
        assert page.input_value("#source") == "dice"
        page.go_back()
        assert (page.input_value("#source"), texts(page, "#groups .source b")) == ("long", ["long"])
        page.go_forward()

        page.select_option("#source", "pair")
        own = [each for each in samples if (each["source"], each["step"]) == ("pair", 2)]
        tokens = statistics.fmean(map(int, texts(page, "#groups .tokens b")))
        assert tokens == pytest.approx(curve(run, "sources/pair/completion_length")[2])
        page.fill("#search", "crashed")
        (error,) = {each["error"] for each in own if each["status"] == "crash"}
        assert texts(page, "#groups .failure") == ["the agent crashed"] * 3 and "KeyError" in error
        rollout = page.locator("#groups .rollout").first
        assert texts(rollout, ".role") == ["user", "assistant", "branch", "assistant", "error"]
        assert texts(rollout, ".text")[::4] == ["e", error]
