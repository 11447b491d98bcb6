"""How images stand among token ids."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lora_parity.core import resources
from lora_parity.core.engines import ENGINES
from lora_parity_harness.images.folding import Folded, media_tokens
from lora_parity_harness.images.parts import part_of
from lora_parity_harness.images.prompts import ImageChat, KnownChats, stand_in
from lora_parity_harness.images.sglang import read_in
from lora_parity_harness.requests import Media, Prompt

TOKEN = 9
CAT = Media("image/png", "Y2F0")
DOG = Media("image/png", "ZG9n")
CHAT = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "What?"}]}]


def scores_by_position(length):
    """Scores in which each token's logprob is minus its position."""
    return {"logprobs": [-float(at) for at in range(1, length)], "top": [[(at, -0.5)] for at in range(1, length)]}


def test_a_text_run_depends_on_no_code_for_images():
    for engine in ENGINES.values():
        files = resources._imported_by(resources.SERVER) | resources._imported_by(engine.module)
        assert not [file for file in files if "images" in file.relative_to(resources.HARNESS).parts]


@settings(derandomize=True, max_examples=50)
@given(st.lists(st.integers(1, 5), min_size=2, max_size=2), st.lists(st.integers(0, 8), min_size=1, max_size=4))
def test_any_number_of_image_tokens_folds_to_the_same_ids_and_each_token_keeps_its_score(lengths, text):
    read = [*text, *[TOKEN] * lengths[0], *text, *[TOKEN] * lengths[1], *text]
    folded = Folded.of(read, TOKEN, [CAT, DOG])
    assert folded.ids == [*text, stand_in(CAT), *text, stand_in(DOG), *text]
    assert folded.image_tokens == lengths
    item = folded.scores_of(folded.ids, scores_by_position(len(read)))
    assert item["unscored"] == [len(text) - 1, 2 * len(text)]
    scored = [-logprob for logprob in item["logprobs"] if logprob is not None]
    assert scored == [at for at, token in enumerate(read) if at and token != TOKEN]


def test_nothing_is_scored_from_where_the_model_has_read_other_ids():
    folded = Folded.of([1, TOKEN, TOKEN, 2, 7, 4], TOKEN, [CAT])
    item = folded.scores_of([1, stand_in(CAT), 2, 3, 4], scores_by_position(6))
    assert (item["logprobs"], item["unscored"]) == ([None, -3.0, None, None], [0, 2, 3])


def test_images_that_touch_share_a_stand_in_that_depends_on_both():
    ids = {tuple(Folded.of([1, TOKEN, TOKEN], TOKEN, media).ids) for media in ([CAT, DOG], [CAT, CAT], [DOG, CAT])}
    assert len(ids) == 3
    assert Folded.of([1, 2], TOKEN, [CAT]).ids == [1, 2]


def test_a_chat_comes_back_from_openais_form():
    chat = ImageChat({"messages": CHAT, "chat_template_kwargs": {"think": False}}, (CAT,))
    assert ImageChat.from_openai(chat.as_openai()) == chat
    assert ImageChat.from_openai([{"role": "user", "content": "hi"}]) is None


def test_ids_lead_to_their_own_images_although_the_text_is_the_same():
    chats = KnownChats(([1, stand_in(media), 2, 3], ImageChat(CHAT, (media,))) for media in (CAT, DOG))
    assert chats.prompt([1, stand_in(DOG), 2, 3, 4]).media == (DOG,)
    assert chats.prompt([1, stand_in(CAT), 2]).media == (CAT,)
    assert chats.prompt([1]) == Prompt([1])
    prefixes = [[1], [1, stand_in(CAT), 2], [1, stand_in(CAT), 2, 3]]
    assert [chats.can_be_continued(ids) for ids in prefixes] == [True, False, True]


def test_sglangs_zeros_are_an_image_only_where_the_text_has_none():
    reported = [5, 0, 6, 0, 0, 0, 7]
    meta_info = {"input_token_logprobs": [[-1.0, token] for token in reported], "input_top_logprobs": [[]] * 7}
    assert read_in({"meta_info": meta_info}, [5, 0, 6, TOKEN, 7], TOKEN)[0] == [5, 0, 6, TOKEN, TOKEN, TOKEN, 7]


def test_the_tokens_around_media_are_found_in_a_config():
    config = {"image_token_id": 1, "vision_start_token_id": 2, "boi_token_index": 3, "eos_token_id": 4}
    assert media_tokens(config) == {1, 2, 3}


@pytest.mark.parametrize(
    ("module", "part"),
    [
        ("model.visual.blocks.0.attn.qkv", "tower"),
        ("model.visual.merger.mlp.0", "projector"),
        ("model.visual.deepstack_merger_list.1.linear_fc1", "projector"),
        ("vision_tower.vision_model.encoder.layers.0.self_attn.q_proj", "tower"),
        ("model.multi_modal_projector.linear_1", "projector"),
        ("model.language_model.layers.0.self_attn.q_proj", None),
    ],
)
def test_a_key_tells_its_part_of_the_model(module, part):
    assert part_of(f"base_model.model.{module}.lora_B.weight") == part
