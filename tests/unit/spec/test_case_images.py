"""Images in case files, as users keep them."""

import base64
import json
import struct
import zlib

import pyarrow
import pyarrow.parquet
import pytest
from PIL import Image

from lora_parity.core.errors import InputError
from lora_parity.spec import case_images, images
from lora_parity.spec.case_file import read_cases
from lora_parity.spec.load import load_spec
from lora_parity.spec.schema import CasesSection
from support.images import address, picture, plain, saved, turned_photo

RED = plain("red")
BLUE = plain("blue")
IMAGE = {"type": "image"}
QUESTION = {"type": "text", "text": "What?"}
PLACED = [{"role": "user", "content": [IMAGE, QUESTION]}]


def user(*parts):
    return [{"role": "user", "content": list(parts)}]


def contents(case):
    return [base64.b64decode(image.content.media.base64) for image in case.images]


@pytest.fixture
def read(tmp_path):
    (tmp_path / "my photos").mkdir()
    (tmp_path / "my photos/red.png").write_bytes(RED)
    (tmp_path / "blue.png").write_bytes(BLUE)

    def call(*rows, **section):
        (tmp_path / "cases.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        return read_cases(tmp_path / "cases.jsonl", CasesSection(path="cases.jsonl", **section))

    return call


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "What?", "image": "my photos/red.png"},
        {"question": "What?", "Images": [" my photos\\red.png "]},
        {"prompt": "What?", "image": base64.b64encode(RED).decode()},
        {"prompt": "What?", "image": {"bytes": None, "path": "./my photos/red.png"}},
        {"conversations": [{"from": "human", "value": "<image>What?"}], "image": "my photos/red.png"},
        {"messages": user({"type": "image", "text": None, "index": 0}, QUESTION), "images": [address(RED)]},
        {"messages": user({"type": "image", "image": "my photos/red.png"}, QUESTION)},
        {"messages": user({"type": "image", "url": "file://my%20photos/red.png"}, QUESTION)},
        {"messages": user({"image": "my photos/red.png"}, {"text": "What?"})},
        {"messages": user({"type": "image_url", "image_url": {"url": address(RED), "detail": "auto"}}, QUESTION)},
        {"messages": user({"type": "input_image", "image_url": address(RED, "image/jpeg")}, QUESTION)},
    ],
)
def test_every_way_of_writing_an_image_gives_the_same_case(read, row):
    (case,) = read(row)
    assert (case.prompt, contents(case)) == (PLACED, [RED])
    assert case.sent == user({"type": "image_url", "image_url": {"url": address(RED)}}, QUESTION)


def test_images_go_to_their_marks_in_order_and_the_answer_stays_text(read):
    turns = [{"role": "user", "content": "Is <image> like <image>?"}, {"role": "assistant", "content": "No"}]
    (case,) = read({"messages": turns, "images": ["blue.png", "my photos/red.png"]})
    texts = [{"type": "text", "text": text} for text in ("Is ", " like ", "?")]
    assert case.prompt == user(texts[0], IMAGE, texts[1], IMAGE, texts[2])
    assert contents(case) == [BLUE, RED]


def test_a_row_without_an_image_stays_as_it_is_and_its_mark_stays_text(read):
    cases = read({"prompt": "<image> is a tag", "image": None}, {"prompt": "b", "images": [{"bytes": None}]})
    assert [(case.prompt, case.images) for case in cases] == [("<image> is a tag", ()), ("b", ())]


def test_a_column_can_be_named_or_left_unread(read):
    row = {"prompt": "What?", "Photo": "blue.png", "image": "https://example.org/a.png"}
    assert contents(*read(row, columns={"images": "photo"})) == [BLUE]
    assert [(case.prompt, case.images) for case in read(row, images="none")] == [("What?", ())]


@pytest.mark.parametrize(
    "column",
    [
        {"image": [{"bytes": RED, "path": "elsewhere.png"}]},
        {"images": [[{"bytes": RED, "path": None}]]},
        {"image": [RED]},
    ],
)
def test_parquet_holds_images_as_datasets_writes_them(tmp_path, column):
    pyarrow.parquet.write_table(pyarrow.table({"prompt": ["What?"], **column}), tmp_path / "cases.parquet")
    (case,) = read_cases(tmp_path / "cases.parquet")
    assert (case.prompt, contents(case)) == (PLACED, [RED])


@pytest.mark.parametrize("cell", ["blue.png", "\"['blue.png']\"", '"[""blue.png""]"'])
def test_a_table_names_one_image_or_a_list(read, tmp_path, cell):
    (tmp_path / "cases.csv").write_text(f"\ufeffprompt,images\r\nWhat?,{cell}\r\nAnd?,\r\n")
    assert [contents(case) for case in read_cases(tmp_path / "cases.csv")] == [[BLUE], []]


def test_an_images_content_and_not_its_name_tells_two_cases_apart(read, tmp_path):
    (tmp_path / "copy.png").write_bytes(BLUE)
    rows = [{"prompt": "What?", "image": name} for name in ("blue.png", "copy.png", "my photos/red.png")]
    blue, copy, red = (case.identity for case in read(*rows))
    assert blue == copy != red


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"prompt": "a", "image": "https://example.org/a.png"}, "on the network.*Download it"),
        ({"messages": user({"type": "image_url", "image_url": {"url": "s3://b/a.png"}})}, "on the network"),
        ({"prompt": "a", "image": 5}, "must be given as a path"),
        ({"prompt": "a", "image": "data:image/svg+xml,<svg/>"}, "must be in base64"),
        ({"messages": PLACED}, "marks the place of an image, and the row has no `images`"),
        ({"prompt": "<image><image>", "image": "blue.png"}, "has 1 image, and its chat 2 places"),
        ({"messages": user({"type": "image", "image": "blue.png", "max_pixels": 9})}, "`max_pixels`"),
        ({"messages": user({"type": "video", "video": "a.mp4"})}, "sends only text and images"),
    ],
)
def test_a_row_that_cannot_be_read_is_named_with_the_cause(read, row, message):
    with pytest.raises(InputError, match=rf"cases\.jsonl:2: .*{message}"):
        read({"prompt": "first"}, row)


def claiming_size(width, height):
    """A small PNG file whose header says that it is very large."""
    header = b"IHDR" + struct.pack(">II", width, height) + RED[24:29]
    return RED[:12] + header + struct.pack(">I", zlib.crc32(header)) + RED[33:]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "is not there"),
        (b"", "not in a format that this tool reads"),
        (b"<svg/>", "Save it as PNG"),
        (saved(picture())[:400], "is damaged"),
        (claiming_size(8000, 7000), "more than 50 million pixels"),
        (claiming_size(90_000, 90_000), "more than 50 million pixels"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_image_that_cannot_be_used_is_named_with_the_cause(read, tmp_path, content, message):
    if content is not None:
        (tmp_path / "bad.png").write_bytes(content)
    with pytest.raises(InputError, match=rf"cases\.jsonl:1: the image .*bad\.png .*{message}"):
        case_images.read_images(read({"prompt": "a", "image": "bad.png"}))


def test_the_limits_on_bytes_hold_for_one_image_and_for_all(read, monkeypatch):
    rows = [{"prompt": "a", "image": name} for name in ("blue.png", address(RED))]
    monkeypatch.setattr(case_images, "MOST_BYTES_IN_ALL", len(BLUE) + 10)
    with pytest.raises(InputError, match=r"cases\.jsonl:2: the images have more than"):
        case_images.read_images(read(*rows))
    monkeypatch.setattr(images, "MOST_BYTES", 10)
    for row in rows:
        with pytest.raises(InputError, match="which is the limit"):
            case_images.read_images(read(row))


@pytest.mark.parametrize("file_format", ["PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF"])
def test_a_format_is_told_by_the_content(read, tmp_path, file_format):
    (tmp_path / "image.dat").write_bytes(saved(picture(), file_format))
    ((image,),) = (case.images for case in read({"prompt": "a", "image": "image.dat"}))
    assert image.content.media.mime_type == f"image/{file_format.lower()}"


def test_a_thumbnail_is_small_and_upright_and_has_no_tags(read, tmp_path):
    ((image,),) = (case.images for case in read({"prompt": "a", "image": address(turned_photo())}))
    (tmp_path / "small.jpg").write_bytes(base64.b64decode(image.thumbnail.partition(",")[2]))
    with Image.open(tmp_path / "small.jpg") as small:
        assert (small.size, dict(small.getexif())) == ((64, 96), {})


@pytest.fixture
def load(read, tmp_path):
    def call(rows, **keys):
        read(*rows)
        (tmp_path / "matrix.yaml").write_text(json.dumps({"model": "org/model", "cases": "cases.jsonl"} | keys))
        return load_spec(tmp_path / "matrix.yaml")

    return call


def test_cases_with_images_come_first_and_bring_their_check(load):
    spec = load([{"id": "a", "prompt": "a"}, {"id": "b", "prompt": "b", "image": "blue.png"}], checks=["base"])
    assert ([case.id for case in spec.cases], spec.checks) == (["b", "a"], ["image", "base"])


def test_the_drawn_images_are_added_only_where_the_file_has_none(load):
    cases = {"path": "cases.jsonl", "images": "drawn"}
    house, boat, _, own = load([{"prompt": "a"}], cases=cases).cases
    assert (house.prompt, own.prompt) == (boat.prompt, "a")
    assert house.identity != boat.identity
    assert len(load([{"prompt": "a", "image": "blue.png"}], cases=cases).cases) == 1


def test_text_alone_has_no_image_check(load):
    assert "image" not in load([{"prompt": "a"}]).checks
    with pytest.raises(InputError, match="needs cases with images"):
        load([{"prompt": "a"}], checks=["image"])


def test_only_the_images_of_the_cases_that_are_used_are_opened(load):
    rows = [{"prompt": f"case {number}", "image": "blue.png"} for number in range(4)]
    (used,) = load(rows, max_cases=1).cases
    rows = [
        row if row["prompt"] == used.prompt[0]["content"][1]["text"] else row | {"image": "lost.png"} for row in rows
    ]
    assert len(load(rows, max_cases=1).cases) == 1
    with pytest.raises(InputError, match="is not there"):
        load(rows)


@pytest.mark.parametrize(("on_disk", "in_row"), [("caf\xe9", "cafe\u0301"), ("cafe\u0301", "caf\xe9")])
def test_an_accent_in_a_files_name_may_be_spelled_either_way(read, tmp_path, on_disk, in_row):
    (tmp_path / f"{on_disk}.png").write_bytes(RED)
    (case,) = read({"prompt": "What?", "image": f"{in_row}.png"})
    assert contents(case) == [RED]


def test_a_column_of_images_is_not_taken_for_a_misspelled_prompt(read):
    with pytest.raises(InputError, match="This one has `image`"):
        read({"image": "blue.png"})
