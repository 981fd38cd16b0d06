import io

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import torch
import transformers
from helpers import write_image_model, write_pictures
from PIL import Image, ImageOps

from fewfed.common.backends.torch import batches
from fewfed.common.backends.torch.build import build_classifier
from fewfed.common.backends.torch.image.views import viewed
from fewfed.common.data import pictures
from fewfed.common.data.cells import cell_text
from fewfed.common.data.inputs import stored_inputs
from fewfed.common.data.pictures import noise_picture, stored_picture, thumbnail_of
from fewfed.common.data.table import read_table
from fewfed.common.models.features import Features
from fewfed.common.models.source import find_model
from fewfed.common.portable.reading import Reading
from fewfed.common.recipe.schema import NETWORKS, Task, Tune

TASK = Task(inputs=["image"], kind="image", labels={"a": ["a"], "b": ["b"]})
DARK_ON_TOP = np.repeat([[0], [255]], 300, axis=0).repeat(900, axis=1).astype(np.uint8)


def pixels_of(stored, side):
    return pictures.pixels_of(stored, side, Reading(resize=side))


def turned():
    exif = Image.Exif()
    exif[0x0112] = 6  # to be shown a quarter turn clockwise
    exif[0x0131] = "an editor"
    return Image.fromarray(DARK_ON_TOP).rotate(90, expand=True), {"exif": exif}


def see_through():
    black = np.zeros((*DARK_ON_TOP.shape, 3), np.uint8)
    return Image.fromarray(np.dstack([black, 255 - DARK_ON_TOP])), {}


@pytest.mark.parametrize(
    ("name", "make"),
    [
        ("grey.png", lambda: (Image.fromarray(DARK_ON_TOP), {})),
        ("print.jpg", lambda: (Image.fromarray(DARK_ON_TOP).convert("CMYK"), {})),
        ("palette.gif", lambda: (Image.fromarray(DARK_ON_TOP).convert("P"), {})),
        ("deep.png", lambda: (Image.fromarray(DARK_ON_TOP.astype(np.uint16) * 256 + 255), {})),
        ("float.tif", lambda: (Image.fromarray(DARK_ON_TOP / np.float32(255)), {})),
        ("wide.tif", lambda: (Image.fromarray(DARK_ON_TOP.astype(np.int32)), {})),
        ("~draft.png", lambda: (Image.fromarray(DARK_ON_TOP), {})),
        ("turned.JPG", turned),
        ("turned.tif", turned),
        ("alpha.png", see_through),
    ],
)
def test_ordinary_photographs_come_out_upright_and_small(tmp_path, name, make):
    image, options = make()
    image.save(tmp_path / name, **options)
    stored = stored_picture(name, tmp_path)
    pixels = pixels_of(stored, 32)
    assert len(stored) < 40_000 and pixels.shape == (32, 32, 3)
    assert pixels[:14].max() < 10 and pixels[18:].min() > 245
    with Image.open(io.BytesIO((tmp_path / name).read_bytes())) as opened:
        given = pixels_of(stored_picture(cell_text(opened), tmp_path), 32)
    assert abs(given.astype(int) - pixels).mean() < 2


def test_a_cameras_stale_or_mistyped_tags_do_no_harm(tmp_path):
    image, options = turned()
    options["exif"][0x0100] = 4000  # the width before it was scaled down
    mistyped = options["exif"].tobytes().replace(b"\x01\x31\x00\x02", b"\x01\x1a\x00\x02")
    image.save(tmp_path / "a.jpg", exif=mistyped)
    with Image.open(tmp_path / "a.jpg") as opened:
        for cell in ("a.jpg", cell_text(opened)):
            assert pixels_of(stored_picture(cell, tmp_path), 32)[:14].max() < 10


def test_a_folder_a_table_of_paths_and_encoded_images_agree(tmp_path):
    files = sorted(write_pictures(tmp_path / "photos", 3).rglob("*.png"))
    (tmp_path / "photos" / "Thumbs.db").write_text("not an image")
    (tmp_path / "paths.csv").write_text(
        "Image\n" + "\n".join(str(file.relative_to(tmp_path)) for file in files)
    )
    contents = [file.read_bytes() for file in files]
    for name, cells in {
        "plain": contents,
        "hub": [{"bytes": each, "path": None} for each in contents],
    }.items():
        pyarrow.parquet.write_table(pyarrow.table({"image": cells}), tmp_path / f"{name}.parquet")
    names = ["photos", "paths.csv", "plain.parquet", "hub.parquet"]
    tables = [read_table(str(tmp_path / name), ["image"]) for name in names]
    first, *others = (stored_inputs(table, TASK) for table in tables)
    assert len(first[0]) == 3 and others == [first] * 3


def test_a_broken_file_is_named_and_skipped(tmp_path):
    Image.fromarray(DARK_ON_TOP).save(whole := io.BytesIO(), "JPEG")
    for name, content in {
        "a.jpg": whole.getvalue(),
        "cut.jpg": whole.getvalue()[:900],
        "c.heic": b"?",
    }.items():
        (tmp_path / name).write_bytes(content)
    usable, faults = stored_inputs(read_table(str(tmp_path), ["image"]), TASK)
    assert list(usable) == [0]
    assert "'c.heic'" in faults[0] and "'cut.jpg': it is damaged" in faults[1]


def test_views_are_seeded_and_digits_are_never_mirrored():
    ramps = np.broadcast_to(np.arange(0, 256, 8, np.uint8)[:, None], (64, 32, 32, 3))

    def view(name, seed=0, flip=True):
        return viewed(ramps, name, np.random.default_rng(seed), flip=flip).astype(int)

    assert np.array_equal(view("strong"), view("strong")) and not np.array_equal(
        view("strong"), view("strong", 1)
    )
    assert abs(view("strong") - view("weak")).mean() > 20
    for flip, rising in [(False, {True}), (True, {True, False})]:
        assert {bool(image[0, 20, 0] > image[0, 10, 0]) for image in view("weak", flip=flip)} == rising


@pytest.mark.parametrize(("name", "millions"), [("lenet", 0.06), ("wrn-28-2", 1.47), ("wrn-28-8", 23.35)])
def test_networks_have_their_published_size(name, millions):
    assert name in NETWORKS
    assert (
        round(build_classifier(find_model(name), TASK, Tune(rule="all")).weights().size / 1e6, 2) == millions
    )


def test_batch_norm_is_static():
    network = build_classifier(find_model("lenet"), TASK, Tune(rule="all"))
    features = Features(network, [(noise_picture(),)])
    batch = batches.batch(features, [batches.prepared(features, 0)] * 64, "strong", np.random.default_rng(0))
    before = network.loaded()["statistics"]
    in_training = network(*batch)[0]
    assert np.array_equal(network.loaded()["statistics"], before)
    with torch.no_grad():
        assert not torch.allclose(network(*batch)[0], in_training, atol=1e-3)
        network.measure(batch)
        assert torch.allclose(network(*batch)[0], in_training, atol=1e-3)


@pytest.mark.parametrize("family", ["dinov2", "vit", "resnet"])
@pytest.mark.parametrize("layers", [1, "all"])
def test_a_pretrained_models_features_are_its_stock_ones(tmp_path, family, layers):
    ours = build_classifier(find_model(str(write_image_model(tmp_path, family))), TASK, Tune(layers=layers))
    features = Features(ours, [ours.noise()])
    pixels = torch.tensor(pixels_of(noise_picture(), 32)).permute(2, 0, 1)[None] / 255
    stock = transformers.AutoModel.from_pretrained(tmp_path)((pixels - 0.5) / 0.25)
    expected = stock.pooler_output.flatten(1) if family == "resnet" else stock.last_hidden_state[:, 0]
    assert np.allclose(next(features.outputs()).features[:, :32], expected.detach(), atol=1e-4)
    assert ours.cut == (2 if layers == 1 else 0)
    strong = ours(
        *batches.batch(features, [batches.prepared(features, 0)], "strong", np.random.default_rng(0))
    )[1]
    assert not torch.allclose(strong[:, :32], expected, atol=1e-4)


@pytest.mark.parametrize(
    ("name", "low", "step", "kind"),
    [("a.png", 29_000, 2, np.uint16), ("a.tif", -20.5, 0.01, np.float32), ("a.tif", 3000, 1, np.int32)],
)
def test_deep_frames_keep_their_contrast_and_their_level(tmp_path, name, low, step, kind):
    def read(base, reading):
        ramp = (base + step * np.arange(32)).astype(kind)[:, None].repeat(32, axis=1)
        ramp[5, 5] = 0 if kind is np.uint16 else ramp[5, 5]  # a dead pixel
        Image.fromarray(ramp).save(tmp_path / name)
        with Image.open(tmp_path / name) as opened:
            assert stored_picture(cell_text(opened), tmp_path) == stored_picture(name, tmp_path)
        return pictures.pixels_of(stored_picture(name, tmp_path), 32, reading).astype(int)

    now = find_model("lenet").reading
    assert read(low, now)[[0, -1], 0, 0].tolist() == [0, 255]
    assert read(low + 9000, now).mean() > read(low, now).mean() + 5
    assert np.ptp(read(low, Reading())[:, 0]) <= 1  # as a model of format 1 knows them


def test_a_model_of_format_1_reads_the_same_middle_square(tmp_path):
    photo = Image.fromarray(np.random.default_rng(0).integers(256, size=(600, 900, 3), dtype=np.uint8))
    photo.save(tmp_path / "a.png")
    ImageOps.fit(photo, (256, 256)).save(before := io.BytesIO(), "JPEG", quality=95)
    stored, old = stored_picture("a.png", tmp_path), pictures.embedded(before.getvalue())
    assert thumbnail_of(stored) == old
    assert np.array_equal(*(pictures.pixels_of(each, 224, Reading()) for each in (stored, old)))
