import re
import tomllib

import pytest

import quantir

HEAD = "version = 1\n[primitives]\n"
NEW = HEAD.replace("1", "2")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "lacks the key 'version'"),
        ("version = 1", "lacks the key 'primitives'"),
        ("version = 3\nnew = 1", "has version 3; expected the number 1 or 2"),
        ("version = true", "has version True"),
        ("version = 1\n[primitive]", "unknown key 'primitive': did you mean primitives?"),
        ("version = 1\nprimitives = ['add', 3]", "unknown primitive 3"),
        ("version = 1\nprimitives = 'add'", "expected a table of primitives"),
        ('{"version": 1}', "is not TOML in UTF-8: Invalid statement (at line 1"),
        (HEAD + "add = {}\nadd = {}\n", "line 4"),
        (HEAD + "MatMulInteger = {}", "primitive 'MatMulInteger': did you mean matmul_integer"),
        (HEAD + "zzz = {}", "'quantir show MODEL' prints"),
        (HEAD + "relu = {}", "'relu': primitives are not ONNX's operators"),
        ("rounding = 'single'\n" + NEW + "requantize = {}", "ends in rescale, not in requantize"),
        (NEW + "rescale.attributes.rounding = ['singel']", "did you mean single?"),
        (NEW + "conv.scales.w = 'per-tensor'", "conv takes no codes"),
        (HEAD + "conv_any_kernel.attributes.kernel = [[3]]", "'kernel': expected group"),
        (HEAD + "add = false", "at primitives.add: expected a table"),
        (HEAD + "add.type = ['int8']", "unknown key 'type': did you mean types?"),
        (HEAD + "add.types = ['unit8']", "unknown type 'unit8': did you mean uint8"),
        (HEAD + "add.types = []", "an empty list allows nothing"),
        (HEAD + "conv.types.weights = 'int8'", "operand 'weights': expected x, w, bias, y"),
        (HEAD + "conv.attributes.stride = [[1]]", "attribute 'stride': did you mean strides?"),
        (HEAD + "add.attributes.axis = 1", "unknown attribute 'axis': expected none"),
        (HEAD + "conv.attributes.kernel = [3, 3]", "kernel: each value is itself a list"),
        (HEAD + "conv.attributes.kernel = [['3']]", "'3' is not a whole number"),
        (HEAD + "conv.attributes.group = 'depthwize'", "did you mean depthwise?"),
        (HEAD + "max_pool.attributes.ceil_mode = 0", "0 is not true or false"),
        (HEAD + "reduce.attributes.kind = 'summ'", "unknown value 'summ': did you mean sum?"),
        (HEAD + "cast.attributes.dtype = 'float'", "unknown type 'float': did you mean float"),
        (HEAD + "conv.stored = ['w']", "the key 'stored' needs version = 2"),
        (HEAD + "conv.attributes.kernel = { max = 7 }", "a range needs version = 2"),
        ("rounding = 'singel'\n" + NEW, "unknown rounding 'singel': did you mean single?"),
        ("layout = 'NHWC'\n" + NEW, "did you mean nhwc"),
        ("tensors.ranks = 4\n" + NEW, "at tensors: unknown key 'ranks': did you mean rank?"),
        (NEW + "conv_nhwc = {}", "unknown primitive 'conv_nhwc'"),
        (
            NEW + "conv = [{}, { store = ['w'] }]",
            "(entry 2): unknown key 'store': did you mean sto",
        ),
        (NEW + "conv.stored = ['weights']", "conv.stored: unknown value 'weights': expected x, w"),
        (NEW + "conv.attributes.kernel = { maxi = 7 }", "unknown key 'maxi': did you mean max?"),
        (NEW + "conv.attributes.kernel = { max = '7' }", "kernel: max cannot be '7'"),
        (NEW + "conv.rank = { min = 4, max = 3 }", "the range allows nothing"),
        (NEW + "conv.rank = { mx = 3 }", "unknown operand 'mx': did you mean max"),
        (NEW + "conv.shape.x = [1, 3]", "each value is itself a list"),
        (NEW + "conv_integer.values = 0", "applies to no operand"),
        (NEW + "conv_integer.values.w_zero = 0", "did you mean w_zero_point"),
        (NEW + "conv_integer.scales.w = 'channel'", "did you mean per-channel"),
        (NEW + "add.scales = 'per-tensor'", "applies to no operand"),
    ],
)
def test_a_fault_is_named(text, message, tmp_path):
    (tmp_path / "chip.toml").write_text(text)
    with pytest.raises(quantir.InputError, match=f"chip.toml.*{re.escape(message)}"):
        quantir.Target.load(tmp_path / "chip.toml")


def test_a_file_from_windows_reads_as_its_mapping_does(tmp_path):
    text, path = HEAD + "add.types = ['int8']  # µ\n", tmp_path / "chip.toml"
    path.write_text(text, "utf-8-sig", newline="\r\n")
    assert quantir.Target.load(path) == quantir.Target.load(tomllib.loads(text))
    assert quantir.Target.load(path) != quantir.Target.load(tomllib.loads(HEAD + "add = {}"))
    path.write_text(text, "utf-16")
    with pytest.raises(quantir.InputError, match="not TOML in UTF-8"):
        quantir.Target.load(path)


@pytest.mark.parametrize("source", ["absent.toml", ".", "a\0b", b"version = 1", ["add"]])
def test_what_is_no_target(source):
    with pytest.raises(quantir.InputError, match=r"cannot read target|a path or a mapping"):
        quantir.Target.load(source)
