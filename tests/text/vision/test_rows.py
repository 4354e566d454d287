"""Images in rows: their layouts, their files, and the tokens that they become."""

import base64
import io
import json
import shutil
from pathlib import Path

import datasets
import PIL.Image
import pytest
import torch
from transformers import AutoProcessor
from transformers.image_utils import load_image

from tests.support.running import load
from tests.support.tiny_vision import shape
from trainer.data import hub
from trainer.data.images import Image
from trainer.data.rows import Row
from trainer.errors import InputError
from trainer.launch.machines import Machines, sizing_of
from trainer.launch.prepare import check
from trainer.pretrained import PretrainedSource
from trainer.spec.inputs import Inputs
from trainer.text.agents import completions_api, messages_api, responses_api
from trainer.text.agents.chat import RefusalError
from trainer.text.config.prompts import ImageToken, TokenSequence, image_places
from trainer.text.data.preview import Preview
from trainer.text.data.rendering import Renderer
from trainer.text.memory.architecture import Architecture
from trainer.text.tools.remote import content_of_result

RED, GREEN = "images/train0.png", "images/train1.png"
PLACE = {"type": "image"}


def says(role, *parts):
    return {
        "role": role,
        "content": [{"type": "text", "text": each} if isinstance(each, str) else each for each in parts],
    }


def url_of(file):
    return "data:image/png;base64," + base64.b64encode(Path(file).read_bytes()).decode()


def job_of(row, job="job.yaml", *overrides):
    Path("rows.jsonl").write_text(json.dumps({"completion": "red"} | row))
    return load(job, "data={train: rows.jsonl, val: null}", *overrides)


def outline(chat):
    """Return a chat's text, with R and G for the two images."""
    letters = {Image.of(RED): "R", Image.of(GREEN): "G"}
    parts = (
        each["content"] if isinstance(each["content"], list) else [{"text": each["content"]}] for each in chat
    )
    return "|".join("".join(letters.get(part.get("image")) or part["text"] for part in own) for own in parts)


def test_the_layouts_of_trl_verl_and_openai_put_each_image_at_its_place():
    inline = {"type": "image_url", "image_url": {"url": url_of(GREEN), "detail": "low"}}
    padded = [{"type": "text", "text": "a", "index": None}, {"type": "image", "text": None, "index": 0}]
    for row, expected in [
        ({"prompt": "a", "image": RED}, "Ra"),
        ({"prompt": [says("system", "s"), says("user", "a")], "images": [RED, GREEN]}, "s|RGa"),
        ({"prompt": [says("user", "a", PLACE, "b", PLACE)], "images": [GREEN, RED]}, "aGbR"),
        ({"prompt": [says("user", *padded)], "images": [{"path": RED, "bytes": None}]}, "aR"),
        ({"prompt": "a<image>b<image>", "images": [{"image": RED}, url_of(GREEN)]}, "aRbG"),
        ({"prompt": [says("user", inline, "a", {"type": "image", "path": RED})]}, "GaR"),
        ({"conversations": [{"from": "human", "value": "<image>\na"}], "image": "train0.png"}, "R\na"),
        ({"prompt": "a", "image": "/an/other/machine/images/train0.png"}, "Ra"),
    ]:
        assert outline(job_of(row).read_split("train")[0]["prompt"]) == expected


def test_pairs_may_have_their_images_in_the_prompt_or_in_both_whole_chats():
    chats = {side: [says("user", "a"), says("assistant", side)] for side in ("chosen", "rejected")}
    for row in (chats, chats | {"prompt": "a"}, {"prompt": "a", "chosen": "chosen", "rejected": "rejected"}):
        (pair,) = job_of(row | {"images": [RED]}, "dpo.yaml").read_split("train")
        assert [outline(pair[each]) for each in ("prompt", "chosen", "rejected")] == [
            "Ra",
            "chosen",
            "rejected",
        ]


def test_a_data_sets_image_feature_is_read_from_parquet_and_from_the_hub(monkeypatch):
    features = datasets.Features(
        {
            "prompt": datasets.Value("string"),
            "completion": datasets.Value("string"),
            "images": datasets.List(datasets.Image()),
        }
    )
    image = {"bytes": Path(RED).read_bytes(), "path": "elsewhere.png"}
    table = datasets.Dataset.from_dict({"prompt": ["a"], "completion": ["b"], "images": [[image]]}, features)
    table.to_parquet("rows.parquet")
    monkeypatch.setattr(hub, "load", lambda source: table)
    for source in ("rows.parquet", "{dataset: a/b}"):
        job = load("job.yaml", f"data={{train: {source}, image_folder: null}}")
        assert outline(job.read_split("train")[0]["prompt"]) == "Ra"


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"image": "images/none.png"}, "no such image in data.image_folder"),
        ({"image": "images/../outside.png"}, "no such image in data.image_folder"),
        ({"image": "images/text.png"}, "is damaged, or in none of the formats"),
        ({"image": "images/cut.png"}, "is damaged"),
        ({"image": "images/huge.png"}, "has over 67,108,864 pixels"),
        ({"image": "http://127.0.0.1:1/a.png"}, "rlk fetches no URL"),
        (
            {"prompt": [says("user", {"type": "image_url", "image_url": "http://127.0.0.1:1/a"})]},
            "fetches no URL",
        ),
        ({"prompt": "<image>", "images": [RED, GREEN]}, "has 2 images, but its messages have places for 1"),
        ({"prompt": [says("user", PLACE)]}, "has 0 images, but its messages have places for 1"),
        ({"prompt": [says("user", "a"), says("assistant", PLACE)], "image": RED}, "in an answer"),
    ],
)
def test_a_bad_image_is_refused_with_its_row(row, cause):
    shape("red").save("outside.png")
    Path("images/text.png").write_text("no image")
    Path("images/cut.png").write_bytes(Path(RED).read_bytes()[:60])
    if "huge" in str(row):
        PIL.Image.new("1", (9000, 9000)).save("images/huge.png")
    with pytest.raises(InputError, match=f"rows.jsonl:1: .*{cause}"):
        check(job_of({"prompt": "a"} | row))


def test_a_job_that_cannot_take_images_says_so(tiny_models):
    row = {"prompt": "a", "image": RED}
    with pytest.raises(InputError, match=r"set data\.image_folder"):
        check(job_of(row, "job.yaml", "data.image_folder=null"))
    Path("ppo.yaml").write_text(Path("sft.yaml").read_text().replace("sft", "ppo") + "rewards: [exact_match]")
    with pytest.raises(InputError, match="the method ppo trains on text alone"):
        check(job_of(row, "ppo.yaml"))
    with pytest.raises(InputError, match="reads no images"):
        Preview.of(job_of(row, "job.yaml", f"model.name={tiny_models / 'llama'}"), has_images=True)
    with pytest.raises(InputError, match="has no 'max_pixel'; did you mean 'max_pixels'"):
        Preview.of(job_of(row, "job.yaml", "model.processor.max_pixel=1"), has_images=True)


def test_a_size_that_the_processors_own_max_pixels_would_override_is_refused(vlm):
    file = shutil.copytree(vlm("qwen3_vl"), Path("model")) / "preprocessor_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"max_pixels": 4096}))
    with pytest.raises(InputError, match="set min_pixels and max_pixels"):
        Renderer(PretrainedSource("model"), processor={"size": {"shortest_edge": 64, "longest_edge": 256}})


def test_the_images_are_among_the_inputs_and_one_that_changes_is_not_read():
    shape("red", size=(17, 17)).save(RED)  # no other test holds its bytes
    before, image = Inputs(load("job.yaml")), Image.of(RED)
    assert Path(RED).absolute() in before.small_files().values()
    shape("blue").save(RED)
    changed = Inputs(load("job.yaml")).hashes().items() - before.hashes().items()
    assert [name for name, _ in changed] == ["data.image_folder"]
    with pytest.raises(InputError, match="has changed since it was first read"):
        image.open()


def test_rotation_transparency_and_grey_are_read_as_the_models_processor_reads_them(vlm):
    images = Renderer(PretrainedSource(str(vlm("idefics3"))), processor={}).images
    own, wide = AutoProcessor.from_pretrained(vlm("idefics3")), shape("red", size=(40, 16))
    (exif := PIL.Image.Exif())[274] = 6
    wide.save("turned.jpg", exif=exif)
    assert Image.of("turned.jpg").size == (16, 40)
    assert PIL.Image.open(
        io.BytesIO(base64.b64decode(Image.of("turned.jpg").upright_url().partition(",")[2]))
    ).size == (16, 40)
    clear = wide.convert("RGBA")
    clear.putalpha(90)
    others = [(each, each) for each in (clear, wide.convert("L"), wide.convert("P"), wide.convert("CMYK"))]
    for given, expected in [("turned.jpg", load_image("turned.jpg")), *others]:
        pixels = own(text="<image>", images=[expected], return_tensors="pt")["pixel_values"]
        assert torch.equal(images.inputs(Image.of(given))["pixel_values"], pixels)


def test_a_spelt_image_token_is_text_and_no_cut_splits_an_image(vlm):
    renderer = Renderer(PretrainedSource(str(vlm("qwen3_vl"))), processor={})
    image = Image.of(RED)
    row = Row({"prompt": [says("user", PLACE | {"image": image}, f"<image>\ufdd0{image}\ufdd1")]}, "row")
    (ids,) = renderer.tokenize_prompts([row])
    ((token, places),) = image_places(ids)
    assert list(map(int, ids)).count(int(token)) == len(places) == 4
    assert "<eoi><image>" in renderer.tokenizer.decode(ids)
    with pytest.raises(InputError, match="would cut an image"):
        renderer.truncated(row, ids, len(ids) - places[1], "left")
    assert TokenSequence.of([[1], [2], ids], 1 + places[2]).completion == [2, *ids[: places[0]]]
    job = job_of({"prompt": "a", "image": RED}, "sft.yaml", "algorithm.loss_on=all")
    (learned,) = job.encode_answers(renderer, job.read_split("train")[0])
    assert (
        [type(each) is not ImageToken for each in learned.completion]
        == learned.scored
        != [True] * len(learned.scored)
    )


def test_the_planner_counts_the_tower_and_the_images_tokens():
    text = {"vocab_size": 152064, "hidden_size": 3584, "num_hidden_layers": 28, "num_attention_heads": 28}
    vision = {"depth": 32, "hidden_size": 1280, "intermediate_size": 3420, "patch_size": 14}
    model = Architecture.of(
        text | {"vision_config": vision | {"spatial_merge_size": 2, "hidden_act": "silu"}}
    )
    assert model.tower.weights == pytest.approx(676.6e6, rel=0.01)  # Qwen2.5-VL-7B's
    shape("red", size=(1120, 1120)).save("images/large.png")

    def sizing(row, *overrides):
        job = job_of({"prompt": "a"} | row, "job.yaml", "train.precision=bf16", *overrides)
        return sizing_of(job, model, Machines(1, 1, 80), job.read_split("train"))

    blind, frozen = sizing({}), sizing(row := {"image": "large.png"})
    assert 1600 <= frozen.longest - blind.longest < 1700
    assert frozen.need(1).state - blind.need(1).state == 2 * model.tower.weights
    assert sizing(row, "model.processor.max_pixels=78400").longest == frozen.longest - 1500
    assert sizing(row, "model.freeze_towers=false").trained == frozen.trained + model.tower.weights


def test_agents_and_mcp_servers_send_images_in_their_own_forms_and_never_as_a_file():
    url, data = url_of(RED), url_of(RED).partition(",")[2]
    block = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data}}
    result = {"type": "tool_result", "tool_use_id": "1", "content": [block, {"type": "text", "text": "a"}]}
    for api, body in [
        (
            completions_api,
            {"messages": [says("user", {"type": "image_url", "image_url": {"url": url}}, "a")]},
        ),
        (responses_api, {"input": [says("user", {"type": "input_image", "image_url": url}, "a")]}),
        (messages_api, {"messages": [says("user", block, "a")]}),
        (messages_api, {"messages": [says("user", result)]}),
    ]:
        assert outline(api.read(body, None).messages) == "Ra"
    with pytest.raises(RefusalError, match="it names a file"):
        completions_api.read({"messages": [says("user", {"type": "image_url", "image_url": RED})]}, None)
    (part,) = content_of_result(
        {"content": [{"type": "image", "data": data, "mimeType": "image/png"}]}, print
    )
    assert Image.of(part) == Image.of(RED)


@pytest.mark.parametrize(
    ("kind", "placeholder"), [("gemma3", "<boi>"), ("idefics3", "<image>"), ("qwen3_vl", "<image>")]
)
def test_a_server_gets_the_ids_that_its_own_processor_would_start_from(vlm, kind, placeholder):
    renderer = Renderer(PretrainedSource(str(vlm(kind))), processor={})
    renderer.tokenizer.add_tokens(["\n\n", "\n\n\n", "\n\n\n\n"])
    text = "a\n{0}{0}\nb"
    ids = renderer.images.encode(text.format(f"\ufdd0{(image := Image.of(RED))}\ufdd1"))
    assert [token.image for token, _ in image_places(ids)] == [image] * 2
    assert renderer.images.collapsed(ids) == renderer.tokenizer.encode(text.format(placeholder))
