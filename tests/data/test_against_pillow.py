"""Seeded PNG and JPEG files of every form give Pillow's values."""

import random
import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from tests.data.probe import NO_HOLDOUT, read, refusal

# By colour type: the values in a pixel, and the depths that they may have.
FORMS = {
    0: (1, [1, 2, 4, 8, 16]),
    2: (3, [8, 16]),
    3: (1, [1, 2, 4, 8]),
    4: (2, [8, 16]),
    6: (4, [8, 16]),
}
ADAM7 = [
    (0, 0, 8, 8),
    (4, 0, 8, 8),
    (0, 4, 4, 8),
    (2, 0, 4, 4),
    (0, 2, 2, 4),
    (1, 0, 2, 2),
    (0, 1, 1, 2),
]


def chunk(kind, data):
    return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))


def packed(row, depth):
    bits = (row.reshape(-1, 1) >> np.arange(depth - 1, -1, -1)) & 1
    return np.packbits(bits.astype(np.uint8).ravel()).tobytes()


def png(chance, colour, depth, width, height):
    values = np.random.default_rng(chance.getrandbits(32)).integers(
        0, 2**depth, (height, width, FORMS[colour][0])
    )
    interlaced = chance.random() < 0.5
    passes = [values[y::dy, x::dx] for x, y, dx, dy in ADAM7] if interlaced else [values]
    rows = b"".join(b"\0" + packed(row, depth) for part in passes if part.size for row in part)
    extras = [
        chunk(b"gAMA", struct.pack(">I", chance.choice([100000, 45455, 220000]))),
        chunk(b"sRGB", b"\0"),
        chunk(b"sBIT", bytes([max(1, depth // 2)] * (3 if colour == 3 else FORMS[colour][0]))),
        chunk(b"tEXt", b"Comment\0made for a test"),
        chunk(b"prVt", b"of a private kind"),
    ]
    body = b"".join(chance.sample(extras, chance.randint(0, 3)))
    if colour == 3:
        body += chunk(b"PLTE", chance.randbytes(3 * 2**depth))
    if colour in (0, 2, 3) and chance.random() < 0.5:
        clear = b"\0" if colour == 3 else values[0, 0].astype(">u2").tobytes()
        body += chunk(b"tRNS", clear)
    data = zlib.compress(rows)
    cut = chance.randrange(len(data))
    head = chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, depth, colour, 0, 0, interlaced))
    tail = chunk(b"IDAT", data[:cut]) + chunk(b"IDAT", data[cut:]) + chunk(b"IEND", b"")
    return b"\x89PNG\r\n\x1a\n" + head + body + tail


def values_of(path, grayscale):
    with Image.open(path) as image:
        # Its conversion would clip these.
        if image.mode.startswith("I"):
            return np.repeat(np.asarray(image)[None] / 65535, 1 if grayscale else 3, 0).ravel()
        converted = np.atleast_3d(image.convert("RGB").convert("L" if grayscale else "RGB"))
    return converted.transpose(2, 0, 1).ravel() / 255


def compare(folder, grayscale, tolerance):
    source = {"path": "set", "grayscale": grayscale}
    found = read(folder, image_folder=source, job=NO_HOLDOUT)
    files = sorted((folder / "set").glob("*/*"))
    for path, inputs in zip(files, found.train.inputs, strict=True):
        np.testing.assert_allclose(
            inputs, values_of(path, grayscale), atol=tolerance, err_msg=path.name
        )


def folders(tmp_path):
    made = [tmp_path / "set" / name for name in "ab"]
    for folder in made:
        folder.mkdir(parents=True)
    return made


@pytest.mark.filterwarnings("ignore:Palette images with Transparency")
@pytest.mark.parametrize("seed", range(12))
def test_every_png_gives_its_stored_values(tmp_path, seed):
    chance = random.Random(seed)
    width, height = chance.randint(1, 13), chance.randint(1, 13)
    for folder in folders(tmp_path):
        for colour, (_, depths) in FORMS.items():
            for depth in depths:
                (folder / f"{colour}-{depth}.png").write_bytes(
                    png(chance, colour, depth, width, height)
                )
    compare(tmp_path, grayscale=seed % 2 == 0, tolerance=1e-7)


@pytest.mark.parametrize("seed", range(4))
def test_a_jpeg_gives_what_pillow_decodes(tmp_path, seed):
    chance = random.Random(seed)
    size = chance.randint(8, 30), chance.randint(8, 30)
    for folder in folders(tmp_path):
        for i, mode in enumerate(["RGB", "L", "CMYK", "RGB"]):
            noise = Image.frombytes("RGB", (3, 3), chance.randbytes(27))
            options = {"progressive": chance.random() < 0.5, "subsampling": chance.choice([0, 2])}
            ending = chance.choice(["jpg", "JPEG", "jfif"])
            noise.resize(size).convert(mode).save(folder / f"{i}.{ending}", "JPEG", **options)
    compare(tmp_path, grayscale=seed % 2 == 0, tolerance=1.01 / 255)


def test_a_png_that_is_cut_short_is_named(tmp_path):
    whole = png(random.Random(0), 2, 8, 9, 9)
    first, second = folders(tmp_path)
    (first / "whole.png").write_bytes(whole)
    for size in range(4, len(whole) - 40, 29):
        (second / "cut.png").write_bytes(whole[:size])
        assert "cut.png: it cannot be decoded" in refusal(tmp_path, image_folder={"path": "set"})
