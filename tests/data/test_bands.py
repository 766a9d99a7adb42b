"""Files of over 8 bits or of many bands, against the values that were written."""

import json
from pathlib import Path

import imagecodecs
import numpy as np
import pydicom
import pytest
import tifffile
import torch
from helpers import summary
from PIL import Image, ImageOps

import fedssl
from fedssl import ImageData, UsageError
from fedssl.cli import main
from fedssl.data.decoding import decode, decoding
from fedssl.data.levels import Levels
from fedssl.models import Encoder
from fedssl.models.export import save_encoder
from fedssl.models.stored_start import encoder_from

SIDE = 40
RAMP = np.linspace(0, 1, SIDE**2).reshape(SIDE, SIDE)
BANDS = np.dstack([np.roll(RAMP, 3 * band, axis=0) for band in range(13)])
GREY, COLOUR = BANDS[..., [0, 0, 0]], BANDS[..., :3]


def scaled(values, high, dtype, low=0):
    raw = low + (high - low) * values
    return (raw if np.dtype(dtype).kind == "f" else np.rint(raw)).astype(dtype)


def notes_on_reading(data):
    """The test images here are copies of the training images, which earns a warning of its own."""
    return [note for note in data.notes if "near-copy" not in note]


def tiff(values, **options):
    return lambda path: tifffile.imwrite(f"{path}.tif", values, **options)


def png(values):
    return lambda path: Path(f"{path}.png").write_bytes(imagecodecs.png_encode(values.copy()))


def dicom(values, kind="MONOCHROME2", suffix=".dcm", **fields):
    def write(path):
        study = pydicom.Dataset()
        study.set_pixel_data(values, kind, 12)
        study.update({"SOPClassUID": pydicom.uid.CTImageStorage, **fields})
        study.save_as(f"{path}{suffix}", enforce_file_format=True)

    return write


def read(*writers, **options):
    """Two copies of each, in the writers' order, as H x W x C."""
    Path("set/train").mkdir(parents=True, exist_ok=True)
    Path("set/test").mkdir(exist_ok=True)
    writers[0]("set/test/0")
    for number, write in enumerate(writers * 2):
        write(f"set/train/{number}")
    data = ImageData("set", val_fraction=0, **options)
    return data.train.pixels[np.argsort(data.train.names)].permute(0, 2, 3, 1).numpy(), data


def is_close(pixels, shares):
    return pixels.shape == shares.shape and np.abs(pixels - 255 * shares).max() <= 1.01


PLAIN = {"photometric": "minisblack"}
CONTIGUOUS, PLANES = PLAIN | {"planarconfig": "contig"}, PLAIN | {"planarconfig": "separate"}
DIM_FOURTH = np.dstack([COLOUR, RAMP / 50])
FILES = {
    "RGB float32": (tiff(scaled(COLOUR, 1, "f4"), photometric="rgb"), COLOUR),
    "RGB int16": (tiff(scaled(COLOUR, 3000, "i2"), photometric="rgb"), COLOUR),
    "RGB uint16, LZW": (tiff(scaled(COLOUR, 4095, "u2"), compression="lzw", predictor=2), COLOUR),
    "grey float64": (tiff(scaled(RAMP, 310, "f8", low=270)), GREY),
    "a narrow range far from 0": (tiff(scaled(RAMP, 100_000.5, "f8", low=100_000)), GREY),
    "grey float16": (tiff(scaled(RAMP, 1, "f2")), GREY),
    "int8": (tiff(scaled(RAMP, 127, "i1", low=-128)), GREY),
    "int16": (tiff(scaled(RAMP, 3000, "i2")), GREY),
    "int16 below 0": (tiff(scaled(RAMP, 3000, "i2", low=-1)), GREY),
    "uint32": (tiff(scaled(RAMP, 4e9, "u4")), GREY),
    "true 12-bit": (tiff(scaled(RAMP, 4095, "u2"), bitspersample=12), GREY),
    "true 14-bit": (tiff(scaled(RAMP, 16383, "u2"), bitspersample=14), GREY),
    "white is zero": (tiff(scaled(1 - RAMP, 4095, "u2"), photometric="miniswhite"), GREY),
    "BigTIFF in tiles": (tiff(scaled(RAMP, 9, ">f4"), bigtiff=True, tile=(16, 16)), GREY),
    "three bands": (tiff(scaled(COLOUR, 255, "u1"), **CONTIGUOUS), COLOUR),
    "three planes": (tiff(scaled(COLOUR, 255, "u1").transpose(2, 0, 1), **PLANES), COLOUR),
    "thirteen bands": (tiff(scaled(BANDS, 10_000, "u2"), **CONTIGUOUS), COLOUR),
    "thirteen planes": (tiff(scaled(BANDS, 9, "f4").transpose(2, 0, 1), **PLANES), COLOUR),
    "thirteen bands, as an array": (tiff(scaled(BANDS, 10_000, "u2")), COLOUR),
    "a fourth band": (tiff(scaled(DIM_FOURTH, 255, "u1"), extrasamples=[0]), COLOUR),
    "a fourth band, called alpha by default": (tiff(scaled(DIM_FOURTH, 4095, "u2")), COLOUR),
    "12 bits in a grey PNG": (png(scaled(RAMP, 4095, "u2")), GREY),
    "12 bits in a colour PNG": (png(scaled(COLOUR, 4095, "u2")), COLOUR),
    "DICOM": (dicom(scaled(RAMP, 2000, "u2"), RescaleSlope=1, RescaleIntercept=-1024), GREY),
    "DICOM, negative": (dicom(scaled(1 - RAMP, 4095, "u2"), "MONOCHROME1", suffix=""), GREY),
}


@pytest.mark.parametrize("name", FILES)
def test_each_file_keeps_its_range(name, caplog):
    write, expected = FILES[name]
    assert is_close(read(write)[0][0], expected)
    assert not caplog.records


def test_a_low_fourth_band_that_its_writer_called_alpha_is_not():
    pixels, _ = read(tiff(scaled(DIM_FOURTH, 255, "u1")))
    assert is_close(pixels[0], COLOUR)


def test_one_bright_pixel_does_not_make_a_fourth_band_alpha():
    (glaring := scaled(DIM_FOURTH, 255, "u1"))[0, 0, 3] = 255
    pixels, data = read(tiff(scaled(DIM_FOURTH, 255, "u1")), tiff(glaring))
    assert is_close(pixels[1], COLOUR)
    assert data.spec().reading == {"alpha": False, "fit": "stretch"}


def test_a_true_alpha_holds_for_the_whole_set_even_in_a_file_that_is_nowhere_opaque():
    opaque, veiled = (scaled(np.dstack([COLOUR, 0 * RAMP + a]), 255, "u1") for a in (1, 0.2))
    pixels, _ = read(*[tiff(opaque)] * 4, tiff(veiled))
    assert is_close(pixels[4], 0.2 * COLOUR + 0.8)


def test_a_gap_in_8_bits_is_black_but_one_full_band_is_none():
    values = scaled(COLOUR, 250, "u1")
    values[:4], values[4:8, :, 0] = 255, 255
    pixels = read(tiff(values, extratags=[(42113, "s", 0, "255")]))[0][0]
    assert (pixels[:4].max(), np.array_equal(pixels[4:], values[4:])) == (0, True)


def test_a_fourth_band_without_a_tag_is_not_alpha():
    def write(path):
        tiff(scaled(DIM_FOURTH, 255, "u1"), byteorder="<")(path)
        file, extra_samples, unknown = Path(f"{path}.tif"), b"\x52\x01\x03\x00", b"\x51\x01\x03\x00"
        file.write_bytes(file.read_bytes().replace(extra_samples, unknown, 1))

    pixels, data = read(write)
    assert is_close(pixels[0], COLOUR)
    assert "--data.channels 4 reads all" in notes_on_reading(data)[0]


@pytest.mark.parametrize(
    ("dtype", "high", "gap"),
    [("f4", 1, "-9999"), ("f4", 50, "-3.40282e+38"), ("f4", 50, "nan"), ("u2", 3000, "65535")],
)
def test_a_gap_is_black_and_moves_nothing_else(dtype, high, gap):
    values, expected = scaled(RAMP, high, dtype), GREY.copy()
    values[20:24], expected[20:24] = np.finfo("f4").min if "e+" in gap else float(gap), 0
    assert is_close(read(tiff(values, extratags=[(42113, "s", 0, gap)]))[0][0], expected)


def test_all_images_share_one_scale_that_the_test_set_does_not_move():
    dim, bright = (scaled(RAMP, high, "i2") for high in (1000, 3000))
    Path("set/test").mkdir(parents=True)
    tiff(bright * 10)("set/test/glaring")
    pixels, data = read(tiff(dim), tiff(bright), png(scaled(RAMP, 100, "u1")))
    assert all(map(is_close, pixels, [GREY / 3, GREY, GREY * 100 / 255]))
    assert data.range == pytest.approx((0, 3000), abs=10)
    assert "--data.range" in notes_on_reading(data)[0]
    again = ImageData("set", val_fraction=0, range=data.made_with["range"])
    assert again.fingerprint() == data.fingerprint()


@pytest.mark.parametrize("given", ["-1000,1000", "-1e3, 1e3", [-1000, 1000], (-1000.0, 1000.0)])
def test_a_given_range_is_black_to_white(given):
    assert is_close(
        read(tiff(scaled(RAMP, 2000, "i2")), range=given)[0][0], (GREY + 0.5).clip(0, 1)
    )


def test_a_range_within_8_bits_applies_to_8_bit_files():
    values = scaled(COLOUR, 51, "u1")
    assert np.array_equal(read(png(values), range="0,51")[0][0], 5 * values)


@pytest.mark.parametrize("write", [tiff, png])
def test_full_16_bit_colour_keeps_the_pixels_that_pillow_gives(write):
    pixels, data = read(write(scaled(COLOUR, 65_535, "u2")))
    assert np.array_equal(pixels[0], Image.open(data.train.names[0]))


@pytest.mark.parametrize("orientation", range(1, 9))
def test_bands_are_turned_upright_as_pictures_are(orientation):
    picture = Image.fromarray(scaled(COLOUR, 255, "u1"))
    picture.getexif()[274] = orientation
    write = tiff(scaled(COLOUR, 1, "f4"), photometric="rgb", extratags=[(274, "H", 1, orientation)])
    assert is_close(read(write)[0][0], np.asarray(ImageOps.exif_transpose(picture)) / 255)


@pytest.mark.parametrize("cache", [False, True])
@pytest.mark.parametrize(
    ("channels", "bands"),
    [(13, range(13)), (2, [0, 1]), (1, [0]), ("4,3,2", [3, 2, 1]), ([8], [7])],
)
@pytest.mark.parametrize("options", [PLANES, PLAIN], ids=["planes", "pages"])
def test_channels_choose_the_bands(channels, bands, options, cache):
    write = tiff(scaled(BANDS, 10_000, "u2").transpose(2, 0, 1), **options)
    pixels, data = read(write, channels=channels, cache=cache)
    assert is_close(pixels[0], BANDS[..., bands])
    assert data.spec().channels == len(bands)


def test_the_cache_follows_the_range_and_keeps_the_notices():
    _, first = read(FILES["thirteen bands"][0], cache=True)
    again, other = (ImageData("set", val_fraction=0, cache=True, range=r) for r in (None, "0,2e4"))
    assert (again.fingerprint(), len(notes_on_reading(again))) == (first.fingerprint(), 2)
    assert other.train.pixels.max() == 128


def test_pictures_give_grey_or_their_bands():
    write = png(values := scaled(DIM_FOURTH, 255, "u1"))
    assert np.array_equal(read(write, channels=4)[0][0], values)
    grey = read(png(values[..., :3]), channels=1)[0][0]
    assert is_close(grey, values[..., :3] @ [[0.299], [0.587], [0.114]] / 255)


@pytest.mark.parametrize("order", [(0, 1, 2), (2, 0, 1)])
@pytest.mark.parametrize(("high", "dtype"), [(255, "u1"), (1, "f4"), (3000, "i2"), (255, "i8")])
@pytest.mark.parametrize(("whole", "channels"), [(DIM_FOURTH, 3), (DIM_FOURTH, 4), (BANDS, 13)])
def test_arrays_give_their_bands(order, high, dtype, whole, channels):
    images = [torch.from_numpy(scaled(whole, high, dtype).transpose(order))] * 3
    pixels = ImageData(images, channels=channels).train.pixels
    assert is_close(pixels[0].permute(1, 2, 0).numpy(), whole[..., :channels])


def test_a_picture_is_resized_as_its_bands_are():
    png(scaled(COLOUR, 255, "u1"))("a")
    with decoding():
        picture, bands = (decode("a", "a.png", 16, Levels(c)) for c in (3, (1, 2, 3)))
    assert np.array_equal(picture, bands)


@pytest.mark.parametrize(("bands", "channels"), [(3, 4), (2, 3), (4, "5,1")])
def test_too_few_bands_are_refused_by_name(bands, channels):
    write = tiff(scaled(BANDS[..., :bands], 1, "f4"), **CONTIGUOUS)
    with pytest.raises(UsageError, match=rf"tif has too few bands.*set it to {bands}"):
        read(write, channels=channels, skip_corrupt=True)


@pytest.mark.parametrize(
    "flag",
    [
        *(f"--data.range={text}" for text in ("5", "5,5", "9,1", "0,inf", "nan,1", "a,b", "1,2,3")),
        *(f"--data.channels={text}" for text in ("0", "1.5", "0,1", "513", "red", "inf")),
    ],
)
def test_a_bad_option_is_one_line(flag, refused):
    assert flag.partition("=")[0] in refused(flag)


@pytest.fixture
def scenes():
    """Five bands of 12 bits. Only the last tells the classes apart."""
    rng = np.random.default_rng(0)
    for number in range(60):
        values = rng.integers(0, 2000, (16, 16, 5), dtype=np.uint16)
        values[..., 4] += 2000 * (number % 2)
        (folder := Path("scenes", str(number % 2))).mkdir(parents=True, exist_ok=True)
        tifffile.imwrite(folder / f"{number}.tif", values, **CONTIGUOUS)
    return "--data.source=scenes"


@pytest.mark.slow
def test_bands_train_resume_and_are_read_alike_afterwards(scenes, train, refused_command):
    run = train(scenes, "--data.channels=5", "--stop_after=1", "--views.turn=1")
    assert main(["train", "--resume", str(run)]) == 0
    assert summary(run)["probe/accuracy"] == 1
    encoder = fedssl.load_encoder(run)
    assert encoder.reading == {
        "channels": 5,
        "fit": "stretch",
        "range": pytest.approx([2, 3980], abs=10),
    }
    for source in ("scenes", "scenes/0"):  # alone, the dim class would get another range
        assert main(["embed", str(run), f"--data.source={source}", f"--out={source}.npz"]) == 0
    np.testing.assert_allclose(
        np.load("scenes/0.npz")["features"], np.load("scenes.npz")["features"][:30], atol=1e-5
    )
    assert "takes 5 bands" in refused_command("embed", run, "--data.channels=3")
    assert main(["evaluate", str(run), "--shots=1", "--out=figures.json"]) == 0
    assert json.loads(Path("figures.json").read_text())["probe/accuracy"] == 1


@pytest.mark.parametrize("architecture", ["tiny_cnn", "tiny_vit", "timm/test_resnet"])
@pytest.mark.parametrize("channels", [1, 2, 5])
def test_a_widened_encoder_sees_grey_as_it_did(architecture, channels):
    save_encoder(narrow := Encoder(architecture, image_size=16).eval(), "encoder.safetensors")
    wide, grey = encoder_from("encoder.safetensors", 16, channels).eval(), torch.rand(2, 1, 16, 16)
    expected = narrow(grey.expand(-1, 3, -1, -1))
    torch.testing.assert_close(wide(grey.expand(-1, channels, -1, -1)), expected, atol=1e-4, rtol=0)


def test_turns_and_flips_give_the_eight_symmetries_and_bands_keep_their_ratios():
    image = torch.randint(50, 100, (1, 5, 8, 8), dtype=torch.uint8)
    still = {"crop_min": 1, "flip": 0, "jitter": 0, "grey": 1}
    turns = [image.rot90(k, dims=(2, 3)) for k in range(4)]
    for options, expected in [
        ({"vertical_flip": 1}, [image.flip(2)]),
        ({"turn": 1}, turns),
        ({"turn": 1, "vertical_flip": 0.5}, turns + [turned.flip(2) for turned in turns]),
    ]:
        views = fedssl.Views(**still | options)(
            image.expand(99, -1, -1, -1), np.random.default_rng(0)
        )
        assert torch.equal((255 * views).round().unique(dim=0), torch.cat(expected).unique(dim=0))


def test_a_sideways_uncompressed_tiff_that_is_not_square_is_not_scrambled():
    upright = scaled(np.pad(RAMP, [(0, 0), (8, 8)]), 255, "u1")
    sideways = tiff(np.rot90(upright), extratags=[(274, "H", 1, 6)])
    assert is_close(read(sideways, fit="crop")[0][0], GREY)


def test_stretching_keeps_the_sides_that_cropping_loses():
    wide = png(np.pad(np.zeros((SIDE, 60), np.uint8), [(0, 0), (30, 30)], constant_values=255))
    assert read(wide, fit="crop")[0].max() == 0
    pixels, data = read(wide)
    assert (pixels[0, 0, :, 0] > 127).tolist() == [True] * 10 + [False] * 20 + [True] * 10
    assert data.spec().reading == {"fit": "stretch"}
