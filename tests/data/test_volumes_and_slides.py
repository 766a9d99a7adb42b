import gzip
import itertools
from pathlib import Path

import nibabel
import numpy as np
import pytest
import torch
from shapes import write_slide, write_volume

from fedssl import ImageData, UsageError
from fedssl.data import slides, volumes

WHOLE = {"val_fraction": 0, "test_fraction": 0, "image_size": 16}
PINK, BLUE = (210, 120, 170), (90, 80, 190)


def by_name(data):
    return {
        Path(n).name: pixels for n, pixels in zip(data.train.names, data.train.pixels, strict=True)
    }


def test_a_volume_is_a_group_of_slices_with_their_masks():
    masks = [write_volume("set", name, seed) for seed, name in enumerate("ab")]
    data = ImageData("set", **WHOLE | {"image_size": 120})
    assert (len(data.train), len(set(data.train.groups)), data.classes) == (12, 2, ["0", "1"])
    row = data.train.names.index("set/images/b.nii.gz#4")
    found = data.masks.classes_in(int(data.train.values[row]))
    # The patient's front is at the top, and their right on the left.
    np.testing.assert_array_equal(found[2::5, 3::6], masks[1][::-1, ::-1, 3].T)
    assert ((data.train.pixels[row, 0] > 128) == found).float().mean() > 0.98


def test_tiles_are_refused_for_a_volume():
    write_volume("set", "a", 0)
    with pytest.raises(UsageError, match="cannot cut the slices"):
        ImageData("set", **WHOLE, tile=16)


def test_a_volume_looks_the_same_at_any_scale_of_intensity():
    write_volume("set", "a")
    write_volume("set", "b", scale=1024.0)
    pixels = by_name(ImageData("set/images", group="none", **WHOLE))
    assert torch.equal(pixels["a.nii.gz#3"], pixels["b.nii.gz#3"])
    assert pixels["a.nii.gz#3"].max() > 200


@pytest.mark.parametrize("axes", list(itertools.permutations(range(3))))
def test_however_a_volume_is_stored_it_gives_the_same_slices_and_gets_them_back(axes):
    turn = np.array([[0.8, 0.1, 0, -9], [-0.1, 0.8, 0, 4], [0, 0, 1, 2], [0, 0, 0, 1]])
    write_volume("set", "a", affine=turn)
    stored = nibabel.load("set/masks/a.nii.gz").as_reoriented(np.c_[axes, [-1, 1, -1]])
    nibabel.save(stored, "b.nii")
    first, second = (
        np.stack([volumes.read_slice(f, k).values[..., 0] for k in range(volumes.count_slices(f))])
        for f in ("set/masks/a.nii.gz", "b.nii")
    )
    np.testing.assert_array_equal(first, second)
    volumes.check_same_grid("set/images/a.nii.gz", "b.nii")
    volumes.write_like("b.nii", first.astype("u1"), Path("c.nii.gz"))
    written = nibabel.load("c.nii.gz")
    np.testing.assert_array_equal(written.get_fdata(), stored.get_fdata())
    np.testing.assert_array_equal(written.affine, nibabel.load("b.nii").affine)


def test_thick_slices_are_read_as_they_were_scanned():
    write_volume("set", "a", affine=np.diag([4.0, 1, 1, 1]))
    assert volumes.count_slices("set/images/a.nii.gz") == 20


@pytest.mark.parametrize(
    ("other", "message"),
    [({"shape": (20, 24, 7)}, "voxels"), ({"affine": np.diag([-1.0, 1, 1, 1])}, "elsewhere")],
)
def test_a_mask_on_another_grid_is_refused(other, message):
    write_volume("set", "a")
    write_volume("other", "a", **other)
    Path("other/masks/a.nii.gz").replace("set/masks/a.nii.gz")
    with pytest.raises(UsageError, match=rf"masks/a\.nii\.gz.*{message}"):
        ImageData("set", **WHOLE)


@pytest.mark.parametrize("name", ["a.nii.gz", "a.svs"])
def test_a_broken_file_is_named(name):
    Path("set").mkdir()
    Path("set", name).write_text("x")
    with pytest.raises(UsageError, match=f"cannot decode set/{name}"):
        ImageData("set", **WHOLE)


@pytest.mark.parametrize("name", ["cut.nii.gz", "cut.nii"])
def test_a_truncated_volume_counts_as_one_corrupt_file(name):
    write_volume("set", "a")
    volume, cut = nibabel.load("set/images/a.nii.gz"), Path("set/images", name)
    nibabel.save(volume, cut)
    cut.write_bytes(cut.read_bytes()[:-500])
    # Bytes after the last voxel do no harm.
    Path("set/images/padded.nii.gz").write_bytes(gzip.compress(volume.to_bytes() + bytes(9)))
    data = ImageData("set/images", skip_corrupt=True, group="none", **WHOLE)
    assert len(data.train) == 12
    assert data.notes[-1] == f"1 corrupt images are skipped: {cut}"


def test_a_table_labels_volumes_by_their_names():
    for seed, name in enumerate("ab"):
        write_volume("set", name, seed)
    Path("t.csv").write_text("id,label\na,ill\nb.nii.gz,well\n")
    data = ImageData("set", labels="t.csv", **WHOLE)
    assert (data.train.labels.bincount().tolist(), data.is_in_parts) == ([6, 6], True)


@pytest.mark.parametrize("name", ["a.svs", "a.tif"])
def test_a_slide_is_a_group_of_its_tiles_of_tissue(name):
    write_slide(f"set/{name}", {(128, 256, 384, 384): PINK, (640, 0, 768, 128): BLUE})
    data = ImageData("set", tile=128, **WHOLE)
    assert len(set(data.train.groups)) == 1
    colours = [pixels.float().mean((1, 2)).numpy() for _, pixels in sorted(by_name(data).items())]
    np.testing.assert_allclose(colours, [BLUE, PINK, PINK], atol=3)


def test_tiles_cover_the_same_microns_on_any_scanner():
    write_slide("a.svs", {(256, 512, 512, 768): PINK}, microns=0.25)
    assert slides.tissue_boxes("a.svs", 128) == [(256, 512, 512, 768)]


def test_a_slide_of_bare_glass_is_refused():
    write_slide("set/a.svs", {})
    with pytest.raises(UsageError, match=r"a\.svs shows no stained tissue"):
        ImageData("set")
