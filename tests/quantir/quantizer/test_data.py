import json

import numpy as np
import onnx
import pytest
from onnx.numpy_helper import from_array
from PIL import Image

import quantir
from quantir import InputError
from quantir.quantizer import DataFolder, Ranges
from tests.support.float_networks import PLAIN, Net, branching_net, summarized


def model_of(*shape):
    net = Net(*shape)
    net("Neg", "y", "x")
    return net.model()


def plain(path, **options):
    return DataFolder(path, **{"mean": 0, "deviation": 1, **options})


def test_a_folder_of_arrays_gives_what_a_list_does(tmp_path, rng):
    arrays = rng.normal(size=(3, 2, 4)).astype(np.float32)
    (tmp_path / "café au lait").mkdir()
    np.savez(tmp_path / "a.npz", x=arrays[0])
    np.save(tmp_path / "b.npy", arrays[1].astype(">f4"))
    np.save(tmp_path / "café au lait" / "c.npy", np.asfortranarray(arrays[2]))
    for name in ("notes.txt", "._a.npz"):
        (tmp_path / name).write_text("not data")
    expected = quantir.calibrate(model_of(4), [{"x": x} for x in arrays], per_channel=True)
    with pytest.warns(UserWarning, match=r"skipped in .*: '\._a\.npz', 'notes\.txt'$"):
        assert quantir.calibrate(model_of(4), tmp_path, per_channel=True) == expected


@pytest.mark.filterwarnings("error")
def test_linked_folders_and_test_data_sets_are_each_read_once(tmp_path):
    data, elsewhere = tmp_path / "data", tmp_path / "elsewhere"
    for folder in (data / "test_data_set_0", elsewhere):
        folder.mkdir(parents=True)
    onnx.save_tensor(from_array(np.float32([[1]])), data / "test_data_set_0" / "input_0.pb")
    np.save(elsewhere / "a.npy", np.float32([[5]]))
    for link, target in (("one", elsewhere), ("two", elsewhere), ("one/back", data)):
        (data / link).symlink_to(target)
    assert quantir.calibrate(model_of(1), data, per_channel=True)["x"].mean == 3


@pytest.mark.parametrize("suffix", ["jfif", "pgm", "avif", "tga", "jp2"])
def test_whatever_pillow_reads_is_an_image(tmp_path, suffix):
    Image.new("L", (4, 4), 255).save(tmp_path / f"white.{suffix}")
    (tmp_path / "labels.h5").touch()
    with pytest.warns(UserWarning, match=r": 'labels\.h5'$"):
        assert quantir.calibrate(model_of(1, 4, 4), plain(tmp_path))["x"].high == 1


@pytest.mark.parametrize(
    ("shape", "axis", "size"), [((3, 4, 4), 1, None), ((4, 4, 3), 3, None), ((3, "h", "w"), 1, 4)]
)
def test_images_are_cropped_and_normalized(tmp_path, shape, axis, size):
    pixels = np.zeros((8, 40, 3), np.uint8)
    pixels[:, 10:30] = [255, 51, 0]  # the middle square, and what resampling reads around it
    Image.fromarray(pixels).save(tmp_path / "wide.PNG")
    folder = DataFolder(tmp_path, size=size, mean=[0.5, 0.1, 0.2], deviation=0.25)
    found = quantir.calibrate(model_of(*shape), folder, per_channel=True, channel_axis=axis)["x"]
    np.testing.assert_array_equal([found.low, found.high], np.float32([[2, 0.4, -0.8]] * 2))


@pytest.mark.parametrize("name", ["scan.png", "scan.ppm", "scan.tif"])
def test_sixteen_bit_gray_is_scaled_not_clipped(tmp_path, name):
    Image.fromarray(np.full((2, 2), 51 << 8, np.uint16)).save(tmp_path / name)
    assert quantir.calibrate(model_of(1, 2, 2), plain(tmp_path))["x"].high == np.float32(0.2)


@pytest.mark.parametrize(
    ("shape", "options", "message"),
    [
        ((4,), {}, r"a\.png' is an image, but input 'x' is float32\[batch, 4\]"),
        ((3, 4, 4), {"size": 5}, r"a\.png': input 'x' has shape \[1, 3, 5, 5\]"),
        ((3, 4, 4), {"size": (0, 4)}, "positive integers"),
        ((3, 4, 4), {"mean": [1, 2]}, "one for each of their 3 channels"),
        ((3, 4, 4), {"deviation": 0}, "must be positive"),
        ((3, 4, 4), {"mean": None}, "need the mean and the deviation"),
        ((3, 4, 4), {"deviation": None}, "need the mean and the deviation"),
    ],
)
def test_images_that_do_not_fit(tmp_path, shape, options, message):
    Image.new("RGB", (4, 4)).save(tmp_path / "a.png")
    with pytest.raises(InputError, match=message):
        quantir.calibrate(model_of(*shape), plain(tmp_path, **options))


@pytest.mark.parametrize(
    ("array", "message"),
    [
        ([[1, np.nan]], "tensor 'x' holds NaN"),
        ([[-np.inf, 1]], "tensor 'x' holds infinity"),
        ([[1, 2, 3]], r"input 'x' has shape \[1, 3\]; expected float32\[batch, 2\]"),
    ],
)
def test_a_bad_batch_is_named_by_file_and_tensor(tmp_path, array, message):
    np.save(tmp_path / "a.npy", np.ones((1, 2), np.float32))
    np.save(tmp_path / "b.npy", np.float32(array))
    with pytest.raises(InputError, match=rf"b\.npy': {message}"):
        quantir.calibrate(model_of(2), tmp_path)


@pytest.mark.parametrize("name", ["cut.npz", "cut.jpg"])
def test_a_damaged_file_is_named(tmp_path, name):
    (tmp_path / name).write_bytes(b"PK\x03\x04")
    with pytest.raises(InputError, match=f"cannot read '.*{name}'"):
        quantir.calibrate(model_of(3, 4, 4), tmp_path)


def test_options_for_images_must_have_an_effect(tmp_path):
    net = Net(3, 4, 4)
    net("Cast", "y", "x", to=onnx.TensorProto.FLOAT)
    raw = net.model()
    raw.graph.input[0].type.tensor_type.elem_type = onnx.TensorProto.UINT8
    np.save(tmp_path / "a.npy", np.zeros((1, 3, 4, 4), np.uint8))
    with pytest.raises(InputError, match="has no images"):
        quantir.calibrate(raw, DataFolder(tmp_path, size=4))
    Image.new("RGB", (4, 4), (7, 7, 7)).save(tmp_path / "b.png")
    assert quantir.calibrate(raw, tmp_path)["y"].high == 7
    with pytest.raises(InputError, match="takes raw pixels"):
        quantir.calibrate(raw, plain(tmp_path))


def test_no_data(tmp_path):
    for data in ([], iter([]), tmp_path, tmp_path / "typo", [{"x": np.zeros((0, 2), np.float32)}]):
        with pytest.raises(InputError, match="there is no calibration data"):
            quantir.calibrate(model_of(2), data)
    with pytest.raises(InputError, match="iterable of dicts"):
        quantir.calibrate(model_of(2), 3)


@pytest.mark.parametrize("per_channel", [False, True])
def test_saved_ranges_give_the_same_model(tmp_path, per_channel):
    net, path = branching_net(), tmp_path / "ranges.json"
    model, batches = net.model(), net.batches()
    ranges = quantir.calibrate(model, batches, per_channel=per_channel)
    ranges.save(path)
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    assert Ranges.load(path) == ranges
    expected = quantir.quantize(model, batches, **PLAIN)
    assert quantir.quantize(model, ranges=path) == expected


@pytest.mark.parametrize(
    "options", [{}, {"per_channel_activations": True}, {"equalize": True}, {"align": "output"}]
)
def test_the_ranges_that_were_chosen_give_the_same_model(tmp_path, options):
    net, path = branching_net(), tmp_path / "ranges.json"
    expected, summary = summarized(net.model(), net.batches(), **options)
    summary.ranges.save(path)
    assert any(entry.ratios is not None for entry in Ranges.load(path).values())
    assert quantir.quantize(net.model(), ranges=path, **options) == expected


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 3}, "version 3"),
        ({"format": "other"}, "not a file of ranges"),
        ({"tensors": {"x": {"low": 1, "high": 0}}}, "tensor 'x'.*must not exceed"),
        ({"tensors": {"x": {"low": 0, "high": 1e99}}}, "tensor 'x'.*finite"),
        ({"tensors": {"x": {"low": [0], "high": [1]}}}, "tensor 'x'.*'axis'"),
        ({"tensors": {"x": {"low": 0, "high": 1, "ratios": [1, 0]}}}, "'ratios' must be above 0"),
        ({"tensors": {"x": {"low": 0, "high": 1, "extremes": [1, 0]}}}, "'extremes' must be"),
        ({"tensors": {"x": [0, 1]}}, "tensor 'x'"),
    ],
)
def test_bad_files_of_ranges(tmp_path, change, message):
    path = tmp_path / "ranges.json"
    path.write_text(json.dumps({"format": "quantir-ranges", "version": 1, "tensors": {}, **change}))
    with pytest.raises(InputError, match=f"ranges.json': .*{message}"):
        Ranges.load(path)


def test_ranges_that_were_edited(tmp_path):
    path, entry = tmp_path / "ranges.json", '"x": {"low": [0], "high": [1], "axis": -1.0}'
    template = '{"format": "quantir-ranges", "version": 1.0, "tensors": {%s}}'
    path.write_text(template % entry)
    assert repr(Ranges.load(path)["x"].axis) == "-1"
    for entries, message in ((f"{entry}, {entry}", "'x' twice"), (f"{entry},", "not valid JSON")):
        path.write_text(template % entries)
        with pytest.raises(InputError, match=message):
            Ranges.load(path)
