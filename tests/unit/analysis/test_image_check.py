"""The `image` check, and the causes of differences after an image, on made-up records."""

import base64
import dataclasses

import pytest

from lora_parity.analysis.causes import altered_images, images
from lora_parity.analysis.causes.evidence import Evidence
from lora_parity.analysis.records.questions import answered
from lora_parity.analysis.records.score_table import ScoreTable
from lora_parity.analysis.records.sides import Side
from lora_parity.analysis.scores.calibration import Calibration
from lora_parity.analysis.scores.comparison import Comparison
from lora_parity.analysis.verdicts.diagnosis import diagnose
from lora_parity.analysis.verdicts.ladder import climb
from lora_parity.analysis.verdicts.tower import unseen_tower
from lora_parity_harness.images.prompts import CAUSAL_IMAGES, PROCESSOR_CHANGES, ImageChat, KnownChats, stand_in
from lora_parity_harness.protocol import Record
from lora_parity_harness.requests import Media
from support.images import plain, turned_photo, with_transparency
from support.records import diagnosed, without_questions

CHAT = [{"role": "user", "content": [{"type": "image"}]}]


def media_of(content):
    return Media("image/png", base64.b64encode(content).decode())


PLAIN = media_of(plain("orange"))
PHOTO = media_of(turned_photo())
LOGO = media_of(with_transparency())


def scored(media, before=-1.0, after=-2.0):
    return {"ids": [1, 2, stand_in(media), 3, 4], "logprobs": [before, None, after, after], "unscored": [1]}


def side(media=PLAIN, *, tokens=24, size=(168, 112), effect=0.5, dropped=False, **scores):
    ids = [1, 2, 3, 4] if dropped else scored(media)["ids"]
    read = [] if dropped else [{"tokens": tokens, "size": size and list(size)}]
    items = {
        "prompt_ids": [{"ids": ids, "spell": str(ids)}],
        "images": [{"ids": [5], "top": [[[5, -1.0]]], "images": read}],
        "other_images": [{"ids": [5], "top": [[[5, -1.0 - effect]]], "images": read}],
        "base_scores": [scored(media, **scores)],
        "adapter_scores": [scored(media, after=-3.0)],
    }
    records = {name: Record("ok", value, loaded={"dtype": "float32"}) for name, value in items.items()}
    chats = KnownChats([(ids, ImageChat(CHAT, (media,)))])
    return Side(records, "float32", {"max_new_tokens": 1}, chats=chats)


def judged(left, right, checks=("tokens", "image", "base")):
    comparison = Comparison(left, right, ["a"])
    findings = diagnosed(comparison, climb(comparison, checks))
    return {check: (finding.status, finding.cause and finding.cause.code) for check, finding in findings.items()}


@pytest.mark.parametrize(
    ("media", "changes", "code"),
    [
        (PLAIN, {"tokens": 6, "size": None}, "image_resized"),
        (PLAIN, {"size": (112, 168)}, "image_resized"),
        (PHOTO, {"size": (112, 168)}, "image_unturned"),
        (PLAIN, {"effect": 0}, "image_ignored"),
    ],
)
def test_a_difference_in_an_image_is_named_and_the_scores_follow_from_it(media, changes, code):
    findings = judged(side(media), side(media, after=-2.5, **changes))
    assert findings == {"tokens": ("agree", None), "image": ("differs", code), "base": ("differs", "follows")}


def test_a_dropped_image_is_the_cause_of_the_other_ids_too():
    findings = judged(side(), side(dropped=True), ["tokens", "image"])
    assert set(findings.values()) == {("differs", "image_dropped")}


def test_a_server_that_tells_no_size_can_agree():
    assert judged(side(), side(size=None))["image"] == ("agree", None)


def test_nothing_is_cleared_where_the_reference_does_not_look_at_the_image():
    assert judged(side(effect=0), side(effect=0))["image"] == ("inconclusive", "image_idle")


def test_cases_that_differ_only_in_their_image_both_count():
    table = ScoreTable.of([scored(PLAIN), scored(PHOTO), scored(PHOTO)])
    assert table.is_new.reshape(3, 4).sum(axis=1).tolist() == [4, 3, 0]


def base_cause(media, is_the_cells_way, **scores):
    """The cause at `base`, where the reference scores as the cell does for just the prompts that the function picks."""
    reference = side(media)
    cell = side(media, **({"after": -2.5} | scores))
    comparison = Comparison(reference, cell, ["a"], Calibration(reference))

    def answer(question):
        (prompt,) = question.request.inputs
        return (cell if is_the_cells_way(prompt) else reference).records["base_scores"]

    return answered(diagnose(Evidence(comparison, climb(comparison, ["image", "base"]))), answer)["base"].cause


def trial_keys(prompt):
    return prompt.chat if isinstance(prompt.chat, dict) else {}


@pytest.mark.parametrize(
    ("media", "is_the_cells_way", "words"),
    [
        (PHOTO, lambda prompt: prompt.media == (altered_images.unturned(PHOTO),), "EXIF tag"),
        (LOGO, lambda prompt: prompt.media == (altered_images.on_background("black")(LOGO),), "on black"),
        (PLAIN, lambda prompt: prompt.media == (altered_images.in_bgr(PLAIN),), "as BGR"),
        (PLAIN, lambda prompt: trial_keys(prompt).get(PROCESSOR_CHANGES) == {"resample": 0}, "the nearest pixel"),
        (PLAIN, lambda prompt: CAUSAL_IMAGES in trial_keys(prompt), "attend only to earlier ones"),
    ],
)
def test_a_habit_is_named_only_if_its_trial_scores_like_the_cell(media, is_the_cells_way, words):
    assert words in base_cause(media, is_the_cells_way).text


def test_images_are_blamed_without_a_proof_only_if_enough_text_agrees(monkeypatch):
    assert base_cause(PLAIN, lambda _: False).code == "unknown"
    monkeypatch.setattr(images, "LEAST_TEXT_TOKENS", 1)
    assert base_cause(PLAIN, lambda _: False).code == "image_features"


def test_images_are_not_blamed_where_the_text_before_them_differs_too():
    assert base_cause(PLAIN, lambda _: pytest.fail("it makes a trial"), before=-1.5).code == "unknown"


def test_an_alteration_that_would_change_nothing_is_not_tried():
    assert altered_images.unturned(PLAIN) is None
    assert altered_images.on_background("white")(PLAIN) is None


@pytest.mark.parametrize(
    ("with_images", "without_tower", "code"),
    [(False, -2.0, "tower_unmeasured"), (True, -3.0001, "tower_too_weak"), (True, -2.0, None)],
)
def test_a_tower_is_cleared_only_by_cases_that_would_show_its_loss(with_images, without_tower, code):
    reference = dataclasses.replace(side(), image_modules={"tower": ["visual.blocks.*.attn.qkv"]})
    if not with_images:
        reference = dataclasses.replace(reference, chats=KnownChats())

    def trial(changes):
        assert list(changes) == ["without_tensors_tower"]
        yield from ()
        return dataclasses.replace(
            reference, records={"adapter_scores": Record("ok", [scored(PLAIN, after=without_tower)])}
        )

    comparison = Comparison(reference, reference, ["a"], Calibration(reference))
    finding = without_questions(unseen_tower(Evidence(comparison, {}, trial)))
    assert (finding and finding.cause.code) == code
