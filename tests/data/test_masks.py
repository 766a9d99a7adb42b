"""Masks as people store them."""

from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageFilter
from shapes import save, scene, write_parts, write_scenes

from fedssl import ImageData, UsageError
from fedssl.data.mask_files import nearest
from fedssl.data.tiling import covering

SCENES = [scene(np.random.default_rng(seed), 48, 48) for seed in range(3)]
COLOURS = np.uint8([[0, 0, 0], [0, 128, 0], [255, 0, 0]])
WHOLE = {"val_fraction": 0, "test_fraction": 0, "group": "none"}


def read(source="set", **options):
    """Returns the data, and each training image's classes under its file's stem."""
    data = ImageData(source, **WHOLE | {"image_size": 48} | options)
    codes = zip(data.train.names, data.train.values[:, 0].tolist(), strict=True)
    return data, {Path(n).stem: data.masks.classes_in(int(c)).numpy() for n, c in codes if c == c}


def write(stored, image="images/{}.png", mask="masks/{}.png"):
    for number, (picture, classes) in enumerate(SCENES):
        save(f"set/{image.format(number)}", picture)
        save(f"set/{mask.format(number)}", stored(classes, number))


def with_palette(classes, order=(0, 1, 2)):
    image = Image.fromarray(np.uint8(np.argsort(order))[classes])
    image.putpalette(COLOURS[list(order)].tobytes())
    return image


@pytest.mark.parametrize(
    ("stored", "names"),
    [
        (lambda c, _: c, "0 1 2"),
        (lambda c, _: np.uint8([0, 128, 255])[c], "0 128 255"),
        (lambda c, _: np.uint16([0, 300, 9000])[c], "0 300 9000"),
        (lambda c, _: np.uint8([0, 128, 255])[c, None].repeat(3, 2), "0 128 255"),
        (lambda c, _: COLOURS[c], "0 #008000 #ff0000"),
        (lambda c, _: np.dstack([COLOURS[c], 255 * (c > 0).astype("u1")]), "0 #008000 #ff0000"),
        (lambda c, _: with_palette(c), "0 1 2"),
        (lambda c, k: with_palette(c, (0, 2, 1) if k else (0, 1, 2)), "0 #008000 #ff0000"),
        (lambda c, k: with_palette(c) if k else COLOURS[c], "0 #008000 #ff0000"),
        (lambda c, k: with_palette(c) if k else c, "0 1 2"),
    ],
)
def test_every_way_to_store_three_classes_gives_the_same_masks(stored, names):
    write(stored)
    data, masks = read()
    assert data.classes == names.split()
    for number, (_, classes) in enumerate(SCENES):
        np.testing.assert_array_equal(masks[str(number)], classes)


@pytest.mark.parametrize(
    "stored",
    [
        lambda c, _: np.uint8(c > 0),
        lambda c, _: c > 0,
        lambda c, k: np.uint8(c > 0) * (255 if k else 1),
        lambda c, _: np.uint8(np.dstack([0 * c, 0 * c, 0 * c, 255 * (c > 0)])),
    ],
)
@pytest.mark.parametrize("classes", [None, ["back=0", "disc=255"]])
def test_every_way_to_store_two_classes_gives_the_same_masks(stored, classes):
    write(stored)
    for name, mask in read(classes=classes)[1].items():
        np.testing.assert_array_equal(mask, SCENES[int(name)][1] > 0)


@pytest.mark.parametrize("mask", ["masks/{}.jpg", "masks/{}.png"])
def test_the_stray_values_of_jpeg_and_of_soft_edges_are_no_classes(mask):
    blur = ImageFilter.GaussianBlur(0.5 * mask.endswith("png"))
    write(lambda c, _: Image.fromarray(255 * np.uint8(c > 0)).filter(blur), mask=mask)
    data, masks = read()
    assert data.classes == ["0", "255"]
    for name, found in masks.items():
        assert (found == (SCENES[int(name)][1] > 0))[found >= 0].all()
        assert (found >= 0).mean() > 0.9


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([0, 1, 2, 20], "0 1 2 20"),
        ([0, 17, 18, 53, 54], "0 17 18 53 54"),
        ([0, 1, 2, 65535], "0 1 2 65535"),
        ([0, 15, 20, 255], "0 15 20"),
    ],
)
def test_clean_masks_lose_no_class_however_close_their_values_are(values, expected):
    write(lambda c, _: np.uint16(values)[np.arange(48) * len(values) // 48 + 0 * c])
    assert read()[0].classes == expected.split()


def test_a_thin_line_in_a_clean_mask_is_a_class():
    write(lambda c, _: np.where(np.eye(48), 255, 128 * (c > 0)).astype("u1"))
    assert read()[0].classes == ["0", "128", "255"]


def test_masks_of_ones_stay_outlined_beside_soft_ones_of_255():
    blur = ImageFilter.GaussianBlur(0.5)
    write(
        lambda c, k: Image.fromarray(255 * np.uint8(c > 0)).filter(blur) if k else np.uint8(c > 0)
    )
    np.testing.assert_array_equal(read()[1]["0"], SCENES[0][1] > 0)


def test_faint_strokes_count_and_blank_masks_are_refused():
    write(lambda c, _: np.dstack([COLOURS[c], np.uint8([0, 128, 100])[c]]))
    np.testing.assert_array_equal(read()[1]["0"], SCENES[0][1])
    write(lambda c, _: 0 * c)
    with pytest.raises(UsageError, match="all 3 masks are blank"):
        read()


def test_colours_survive_jpeg():
    write(lambda c, _: COLOURS[c].repeat(4, 0).repeat(4, 1), mask="masks/{}.jpg")
    for number, (picture, _) in enumerate(SCENES):
        save(f"set/images/{number}.png", picture.repeat(4, 0).repeat(4, 1))
    data, masks = read()
    assert len(data.classes) == 3
    assert (masks["0"] == SCENES[0][1]).mean() > 0.9


def test_a_mask_beside_no_image_is_no_image_itself():
    write(lambda c, _: c, "{}.png", "{}_label.png")
    Path("set/1.png").unlink()
    with pytest.raises(UsageError, match=r"1_label\.png has no image"):
        read()


def test_a_split_of_defects_alone_keeps_its_labels():
    write_parts("set/train/good", 2, 0)
    write_parts("set/val/crack", 2, 1)
    assert ImageData("set", good="good", **WHOLE).val.labels.tolist() == [1, 1]


def test_a_thin_rare_index_is_a_class():
    write(lambda c, _: np.where(np.eye(48) * (np.arange(48) < 9), 3, c).astype("u1"))
    assert read()[0].classes == ["0", "1", "2", "3"]


@pytest.mark.parametrize(("value", "options"), [(255, {}), (3, {"ignore": ["3"]})])
def test_pixels_can_be_not_labelled(value, options):
    write(lambda c, _: np.where(np.arange(48) < 5, value, c).astype("u1"))
    data, masks = read(**options)
    assert data.classes == ["0", "1", "2"]
    assert all((mask[:, :5] == -1).all() and (mask[:, 5:] >= 0).all() for mask in masks.values())
    assert f"{value} (10.42%) not labelled" in data.readings[0]


@given(st.integers(1, 90), st.integers(1, 90), st.integers(8, 70))
def test_scaling_takes_the_nearest_pixel_and_blends_none(height, width, side):
    values = np.arange(height * width).reshape(height, width)
    rows, columns = np.divmod(nearest(values, side), width)
    centres = (np.arange(side) + 0.5) / side
    assert (abs(rows[:, 0] + 0.5 - centres * height) <= 0.5 + 1e-9).all()
    assert (abs(columns[0] + 0.5 - centres * width) <= 0.5 + 1e-9).all()


@pytest.mark.parametrize(
    ("image", "mask"),
    [
        ("images/{}.png", "masks/{}_mask.png"),
        ("Images/{}.PNG", "Masks/{}.tif"),
        ("images/{}.png", "labels/mask_{}.png"),
        ("images/train/{}.png", "annotations/train/{}.png"),
        ("JPEGImages/{}.png", "SegmentationClass/{}.png"),
        ("{}.png", "{}_mask.png"),
    ],
)
def test_usual_layouts_are_paired(image, mask):
    write(lambda c, _: c, image, mask)
    save(f"set/{image.format('new')}", SCENES[0][0])
    data, masks = read()
    assert (len(data.train), sorted(masks)) == (4, ["0", "1", "2"])
    assert all((masks[str(k)] == SCENES[k][1]).all() for k in range(3))


def test_a_test_folder_beside_the_images_is_held_out():
    write_scenes("set", 3)
    write_scenes("set/test", 2, seed=1)
    data, _ = read()
    assert (len(data.train), len(data.test)) == (3, 2)


def test_a_column_names_the_masks_and_another_the_patients():
    write(lambda c, _: c, "a/{}.png", "b/x{}.png")
    Path("set/t.csv").write_text(
        "file;Mask;patient\na/0.png;b/x0.png;7\na/1.png;;7\na/2.png;b\\X2.png;8"
    )
    data, masks = read("set/t.csv", group=None)
    assert (sorted(masks), len(set(data.train.groups))) == (["0", "2"], 2)
    Path("set/b/x0.png").unlink()
    with pytest.raises(UsageError, match=r"line 2.*b/x0\.png"):
        read("set/t.csv")


def test_within_classes_masks_are_read_on_request_and_several_lie_on_each_other():
    for name, (picture, classes) in zip(("ill", "well"), SCENES, strict=False):
        save(f"set/{name}/{name}.png", picture)
        save(f"set/{name}/{name}_mask.png", classes == 1)
        save(f"set/{name}/{name}_mask_1.png", classes == 2)
    assert ImageData("set", **WHOLE).classes == ["ill", "well"]
    np.testing.assert_array_equal(read(masks=True)[1]["ill"], SCENES[0][1] > 0)


def test_a_mask_is_drawn_on_the_upright_image():
    write_scenes("set", 2)
    (before, masks), tags = read(), Image.Exif()
    tags[274] = 6
    Image.open("set/images/0-0.png").rotate(90, expand=True).save("set/images/0-0.png", exif=tags)
    after, turned_masks = read()
    assert torch.equal(after.train.pixels, before.train.pixels)
    np.testing.assert_equal(turned_masks, masks)


@pytest.mark.parametrize(
    ("file", "values", "message"),
    [
        ("masks/7.png", np.zeros((40, 48), "u1"), r"masks/7\.png has no image"),
        ("masks/0-1.png", np.zeros((20, 48), "u1"), r"masks/0-1\.png has 48 x 20 .* 48 x 40"),
        ("masks/0-1.png", None, r"cannot decode set/masks/0-1\.png"),
        ("masks/0-1.png", np.uint8(np.arange(40 * 48).reshape(40, 48) // 20), "2 to 64 classes"),
    ],
)
def test_a_faulty_mask_stops_the_run_and_is_named(file, values, message):
    write_scenes("set", 3, values=(0, 1, 2))
    Path("set", file).write_text("x") if values is None else save(f"set/{file}", values)
    with pytest.raises(UsageError, match=message):
        read()


def test_masks_whose_names_match_no_image_do_not_become_a_class():
    write(lambda c, _: c, "images/a{}.png", "masks/b{}.png")
    with pytest.raises(UsageError, match=r"b0\.png has no image"):
        read()


def test_a_changed_mask_changes_the_fingerprint():
    write_scenes("set", 3)
    before = read()[0].fingerprint()
    save("set/masks/0-0.png", np.asarray(Image.open("set/masks/0-0.png"))[::-1].copy())
    assert read()[0].fingerprint() != before


@given(st.integers(1, 300), st.integers(1, 300), st.integers(16, 99))
def test_tiles_cover_every_pixel(width, height, side):
    covered = np.zeros((height, width), bool)
    for left, top, right, bottom in covering(width, height, side):
        assert (right - left, bottom - top) == (min(side, width), min(side, height))
        covered[top:bottom, left:right] = True
    assert covered.all()


def test_a_large_image_and_its_mask_are_cut_alike_and_stay_one_group():
    write_scenes("set", 2, height=60, width=60)
    data = ImageData("set", tile=32, image_size=32, **WHOLE)
    assert (len(data.train), len(set(data.train.groups))) == (8, 2)
    row = data.train.names.index("set/images/0-1.png#4")
    picture, mask = (
        np.array(Image.open(f"set/{k}/0-1.png"))[28:, 28:] for k in ("images", "masks")
    )
    assert torch.equal(data.train.pixels[row], torch.from_numpy(picture).permute(2, 0, 1))
    np.testing.assert_array_equal(data.masks.classes_in(int(data.train.values[row])), mask // 127)


@pytest.mark.parametrize("train", ["train/good", "Good"])
def test_every_class_but_the_good_one_is_a_defect(train):
    for seed, folder in enumerate([train, "test/good", "test/crack", "test/hole"]):
        write_parts(f"set/{folder}", 2, seed)
    if train == "train/good":  # as in MVTec AD
        save("set/ground_truth/crack/2-0_mask.png", np.zeros((32, 32), "u1"))
    data = ImageData("set", good="good", **WHOLE)
    assert data.classes == ["good", "defect"]
    assert (data.train.labels.tolist(), sorted(data.test.labels.tolist())) == (
        [0, 0],
        [0, 0, 1, 1, 1, 1],
    )
    with pytest.raises(UsageError, match="no image is of the class ok"):
        ImageData("set", good="ok")
