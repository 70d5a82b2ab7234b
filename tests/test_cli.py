import numpy as np
import pytest
from PIL import Image

from agla_vllm import make_view
from agla_vllm.cli import main
from benchmarks.tiny_models import make_damaged_pngs, make_test_image


def test_view_command_writes_the_result_of_make_view(tmp_path, tiny_siglip):
    input_path, output_path = tmp_path / "image.png", tmp_path / "view.png"
    make_test_image(0).save(input_path)
    main(
        [
            "view",
            str(input_path),
            "w1",
            "-o",
            str(output_path),
            "--matcher",
            tiny_siglip,
            "--ratio",
            "0.4",
        ]
    )
    expected = make_view(make_test_image(0), "w1", tiny_siglip, ratio=0.4)
    assert Image.open(output_path).tobytes() == expected.tobytes() != make_test_image(0).tobytes()


def test_view_command_warns_about_an_unreadable_query(tmp_path, tiny_siglip):
    input_path, output_path = tmp_path / "image.png", tmp_path / "view.png"
    make_test_image(0).save(input_path)
    with pytest.warns(UserWarning, match="only Latin script.*siglip2"):
        main(["view", str(input_path), "勺子", "-o", str(output_path), "--matcher", tiny_siglip])
    assert Image.open(output_path).tobytes() == make_test_image(0).tobytes()


def test_explain_writes_the_image_the_heat_map_and_the_view(tmp_path, tiny_siglip):
    image = make_test_image(0, (96, 64))
    input_path, output_path = tmp_path / "image.png", tmp_path / "view.png"
    image.save(input_path)
    main(
        [
            "view",
            str(input_path),
            "w1",
            "-o",
            str(output_path),
            "--matcher",
            tiny_siglip,
            "--explain",
        ]
    )
    canvas = np.asarray(Image.open(output_path)).astype(int)
    image_panel, heat_panel, view_panel = (canvas[:, start : start + 96] for start in (0, 104, 208))
    view = np.asarray(make_view(image, "w1", tiny_siglip))
    assert (image_panel == np.asarray(image)).all() and (view_panel == view).all()
    red_minus_blue, is_masked = heat_panel[..., 0] - heat_panel[..., 2], ~view.any(2)
    assert red_minus_blue[is_masked].max() < np.median(red_minus_blue[~is_masked])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["missing.png", "w1", "-o", "out.png"], "missing.png"),
        *(
            ([name, "w1", "-o", "out.png"], f"{name} is not an image")
            for name in make_damaged_pngs()
        ),
        (["image.png", "w1", "-o", "image.png"], "--out image.png is the input image"),
        (["image.png", "w1", "-o", "out.xyz"], "out.xyz has no image extension"),
        (["image.png", "w1", "-o", "nowhere/out.png"], "directory nowhere does not exist"),
        (["image.png", "w1", "-o", "out.png", "--matcher", "none"], "view requires a matcher"),
        (["image.png", "w1", "-o", "out.png", "--ratio", "2"], "ratio must be at least 0"),
        (["image.png", "w1", "-o", "out.png", "--matcher", "."], "Cannot load the AGLA matcher"),
    ],
)
def test_invalid_argument_prints_a_one_line_error(
    arguments, message, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    make_test_image(0).save("image.png")
    for name, content in make_damaged_pngs().items():
        (tmp_path / name).write_bytes(content)
    with pytest.raises(SystemExit, match="1"):
        main(["view", *arguments])
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
