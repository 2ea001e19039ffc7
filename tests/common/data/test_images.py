import cv2
import numpy as np
import pytest
import tifffile
from PIL import Image, ImageOps

from common.data.decoding import UnreadableImage, read_header
from common.data.images import read_image, resize, write_image
from tests.helpers import make, texture


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".tif", ".webp"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_rotation_is_applied_to_pixels_and_size(orientation, suffix, tmp_path):
    exif, image = Image.Exif(), Image.fromarray(texture(0))
    exif[274] = orientation
    image.save(
        path := tmp_path / f"a{suffix}", exif=exif, quality=100, subsampling=0, lossless=True
    ) if suffix != ".tif" else image.save(path := tmp_path / "a.tif", exif=exif)
    image.info["exif"] = exif.tobytes()
    upright = np.asarray(ImageOps.exif_transpose(image))
    assert read_header(path).size == upright.shape[:2] and np.abs(read_image(path) - upright.astype(int)).mean() < 2


@pytest.mark.parametrize(
    "name", ["L.png", "P.png", "RGBA.png", "LA.png", "1.png", "RGB.BMP", "P.bmp", "RGB.TIFF", "CMYK.jpg"]
)
def test_every_mode_becomes_rgb(name, tmp_path):
    Image.fromarray(texture(0)).convert(name.partition(".")[0]).save(tmp_path / name)
    assert np.abs(read_image(tmp_path / name) - np.asarray(Image.open(tmp_path / name).convert("RGB"), int)).max() <= 2


@pytest.mark.parametrize("suffix", [".png", ".tif"])
@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("bits", [8, 12, 16])
def test_sixteen_bit_files_keep_their_contrast(bits, channels, suffix, tmp_path):
    pixels = texture(0)[..., :channels]
    make(tmp_path, {f"a{suffix}": pixels.astype(np.uint16) << (bits - 8)})
    assert (read_image(tmp_path / f"a{suffix}") == pixels[..., ::-1]).all()


@pytest.mark.parametrize(
    ("arrange", "options"),
    [
        (lambda rgb: rgb.transpose(2, 0, 1), {"photometric": "rgb", "planarconfig": "separate"}),
        (lambda rgb: np.dstack([rgb, 0 * rgb[..., 0]]), {"photometric": "rgb", "extrasamples": ["unassalpha"]}),
        (lambda rgb: ~rgb[..., 0], {"photometric": "miniswhite"}),
        (lambda rgb: rgb, {"photometric": "rgb", "compression": "lzw", "tile": (16, 16), "byteorder": ">"}),
    ],
)
@pytest.mark.parametrize("kind", [np.uint8, np.uint16])
def test_tiffs_of_any_arrangement_give_the_same_pixels(arrange, options, kind, tmp_path):
    grey = texture(0)[..., :1].repeat(3, 2)
    pixels = grey if options["photometric"] == "miniswhite" else texture(0)
    tifffile.imwrite(tmp_path / "a.tif", arrange(pixels.astype(kind) * (np.iinfo(kind).max // 255)), **options)
    assert (read_image(tmp_path / "a.tif") == pixels).all()


@pytest.mark.parametrize("seed", range(40))
def test_a_jpeg_with_its_middle_missing_is_an_error(seed, tmp_path):
    flags = [cv2.IMWRITE_JPEG_PROGRESSIVE, seed % 2, cv2.IMWRITE_JPEG_RST_INTERVAL, seed % 3]
    content = cv2.imencode(".jpg", texture(seed, (200, 200)), flags)[1].tobytes()
    start = int(np.random.default_rng(seed).uniform(0.2, 0.5) * len(content))
    with pytest.raises(UnreadableImage, match=r"gap\.jpg"):
        read_image(make(tmp_path, {"gap.jpg": content[:start] + content[start + len(content) // 3 :]}) / "gap.jpg")


def test_a_jpeg_that_a_webcam_has_padded_is_sound(tmp_path):
    content = cv2.imencode(".jpg", texture(0))[1].tobytes()
    make(tmp_path, {"clean.jpg": content, "padded.jpg": content[:-2] + bytes(20) + content[-2:] + bytes(99)})
    assert (read_image(tmp_path / "padded.jpg") == read_image(tmp_path / "clean.jpg")).all()


def test_any_unicode_path_is_written_and_read(tmp_path):
    write_image(path := tmp_path / "数据 é🔩" / "缺陷0001.png", texture(0))
    assert (read_image(path) == texture(0)).all()


@pytest.mark.parametrize("suffix", [".jpg", ".png"])
def test_a_truncated_file_is_named_and_left_as_it_is(suffix, tmp_path):
    content = cv2.imencode(suffix, texture(0, (200, 200)))[1].tobytes()[:-2000]
    with pytest.raises(UnreadableImage, match=f"cut{suffix}"):
        read_image(make(tmp_path, {f"cut{suffix}": content}) / f"cut{suffix}")
    assert (tmp_path / f"cut{suffix}").read_bytes() == content


def test_a_hairline_survives_when_one_side_shrinks_and_the_other_grows():
    for column in range(100, 110):
        image = np.zeros((20, 640, 3), np.uint8)
        image[:, column] = 250
        assert resize(image, (64, 64)).max() == 25
