"""Draws the images of the built-in cases anew. They are kept as files, since PNG's bytes differ between libraries."""

from pathlib import Path

from PIL import Image, ImageDraw

FOLDER = Path(__file__).resolve().parent.parent / "matrix/lora_parity/spec/drawn"


def house():
    image = Image.new("RGB", (640, 480), "skyblue")
    pen = ImageDraw.Draw(image)
    pen.rectangle((0, 360, 640, 480), "forestgreen")
    pen.ellipse((500, 30, 600, 130), "gold")
    pen.rectangle((120, 220, 340, 400), "wheat", "black", 3)
    pen.polygon([(95, 220), (230, 100), (365, 220)], "firebrick")
    pen.rectangle((150, 300, 200, 400), "saddlebrown")
    pen.rectangle((245, 260, 310, 320), "white", "black", 3)
    return image


def boat():
    image = Image.new("RGB", (640, 480), "midnightblue")
    pen = ImageDraw.Draw(image)
    pen.rectangle((0, 340, 640, 480), "teal")
    pen.ellipse((50, 40, 130, 120), "ivory")
    pen.polygon([(250, 320), (560, 320), (510, 390), (300, 390)], "darkorange")
    pen.line((400, 320, 400, 90), "tan", 6)
    pen.polygon([(408, 95), (540, 300), (408, 300)], "white")
    return image


def bars():
    image = Image.new("RGB", (300, 410), "white")
    pen = ImageDraw.Draw(image)
    for y in range(50, 390, 40):
        pen.line((20, y, 280, y), "lightgrey")
    for number, (height, colour) in enumerate([(120, "crimson"), (300, "royalblue"), (70, "gold"), (210, "purple")]):
        left = 40 + 60 * number
        pen.rectangle((left, 380 - height, left + 40, 380), colour)
    pen.line([(20, 20), (20, 380), (280, 380)], "black", 2)
    return image


if __name__ == "__main__":
    for draw in (house, boat, bars):
        draw().save(FOLDER / f"{draw.__name__}.png", optimize=True)
