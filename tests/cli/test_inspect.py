import re

import pytest
from helpers import write_classes

from fedssl import load_encoder
from fedssl.cli import main
from fedssl.storage import RunRecord


def size_shown_by_inspect(capsys, *flags):
    capsys.readouterr()
    assert main(["inspect", "--traffic=false", *flags]) == 0
    return int(re.search(r"(\d+) ?(pixels|px|x)", capsys.readouterr().out)[1])


@pytest.mark.parametrize(("start", "size"), [("tiny_vit", 20), ("first", 16)])
def test_inspect_shows_the_size_at_which_the_encoder_would_get_the_images(
    start, size, train, tiny, unmeasured, tmp_path, capsys
):
    if start == "first":
        assert load_encoder(train("--rounds=1", out="first")).image_size == 16
    flags = [f"--data.source={write_classes(tmp_path / 'odd', 2, 12, size=21)}"]
    assert size_shown_by_inspect(capsys, *tiny, *flags) == 21
    flags.append(f"--encoder={start}")
    assert RunRecord(train("--rounds=1", *flags)).config["data.image_size"] == size
    assert size_shown_by_inspect(capsys, *tiny, *flags) == size
