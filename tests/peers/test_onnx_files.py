"""Users' files and our reports, checked against Pillow, NumPy, a schema validator and a browser."""

import html
import json
import re
import shutil
import subprocess
from xml.etree import ElementTree

import jsonschema
import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper
from onnx_support import ROOT, attempt, bitfold
from PIL import Image, ImageOps

HOSTILE_NAMES = [
    "</td></table><script>document.title='taken'</script>",
    '"><img src=x onerror="document.title=\'taken\'">',
    "</title></svg><!-- & ]]> |`[a](b)",
]

# Runs in a copy of the page without its security policy, so the escaping alone has to hold.
PROBE = """<script>
const table = [...document.querySelectorAll("table")].find(t => t.tHead.textContent.includes("Accumulated"));
const names = () => [...table.tBodies[0].rows].filter(r => !r.hidden).map(r => r.cells[0].textContent);
const seen = {title: document.title, images: document.images.length, names: names()};
[...table.tHead.rows[0].cells].find(c => c.textContent === "Weights").click();
seen.sorted = names();
table.previousElementSibling.value = "ONERROR";
table.previousElementSibling.dispatchEvent(new Event("input"));
seen.filtered = names();
document.body.innerHTML = "<pre></pre>";
document.body.firstChild.textContent = JSON.stringify(seen);
</script>"""


def save_model(path, nodes, shape, weights=()):
    x = helper.make_tensor_value_info("x", TensorProto.FLOAT, shape)
    y = helper.make_tensor_value_info("y", TensorProto.FLOAT, None)
    graph = helper.make_graph(nodes, "test", [x], [y], weights)
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)]), path)
    return path


def seen_by_model(folder, shape, data, *options):
    model = save_model(folder / "identity.onnx", [helper.make_node("Identity", ["x"], ["y"])], shape)
    bitfold("run", model, "--data", data, "-o", folder / "seen.npz", *options)
    return np.load(folder / "seen.npz")["y"][:, 0]


def photo(width, height):
    return Image.fromarray(np.random.default_rng(width).integers(0, 256, (height, width, 3), dtype=np.uint8))


def test_images_match_pillow(tmp_path):
    folder = tmp_path / "my phötos"
    folder.mkdir()
    image = photo(83, 37)
    image.save(folder / "progressive.JPG", progressive=True)
    for mode, suffix in [("L", "jpg"), ("CMYK", "jpeg"), ("RGBA", "png"), ("P", "PNG"), ("1", "png"), ("RGB", "bmp")]:
        image.convert(mode).save(folder / f"{mode}.{suffix}")
    image.save(folder / "web.webp")
    photo(9, 211).save(folder / "tall.png")
    for orientation in range(1, 9):
        exif = Image.Exif()
        exif[0x0112] = orientation
        image.save(folder / f"turned {orientation}.jpg", exif=exif)
    upright = [ImageOps.exif_transpose(Image.open(path)).convert("RGB") for path in sorted(folder.iterdir())]
    (folder / "Thumbs.db").write_text("stray")
    for channels, mode in [(3, "RGB"), (1, "L")]:
        expected = [np.atleast_3d(one.convert(mode).resize((40, 50), Image.BILINEAR)) for one in upright]
        np.testing.assert_array_equal(seen_by_model(tmp_path, [1, 50, 40, channels], folder), expected)


def test_a_harmless_oddity_does_not_hide_that_a_jpeg_is_cut_off(tmp_path):
    path = tmp_path / "odd.jpg"
    photo(40, 50).save(path)
    expected = np.asarray(Image.open(path))
    odd = path.read_bytes().replace(b"\xff\xda", b"stray\xff\xda", 1)
    path.write_bytes(odd)
    np.testing.assert_array_equal(seen_by_model(tmp_path, [1, 50, 40, 3], path)[0], expected)
    path.write_bytes(odd[:-200])
    result = attempt("run", ROOT / "examples/fashion-mnist/model.onnx", "--data", path, "-o", tmp_path / "out.npz")
    assert result.returncode == 2
    assert "cut off" in result.stderr


def test_sixteen_bits_and_centre_crop(tmp_path):
    grey = photo(90, 61).convert("L")
    Image.fromarray(np.asarray(grey).astype(np.uint16) * 257).save(tmp_path / "deep.png")
    expected = np.asarray(grey.resize((59, 40), Image.BILINEAR))[4:36, 14:46]
    seen = seen_by_model(tmp_path, [1, 1, 32, 32], tmp_path / "deep.png", "--resize", 40, "--mean", 128, "--std", 2)
    np.testing.assert_array_equal(seen[0, 0], (expected - 128.0) / 2)


@pytest.mark.parametrize("dtype", ["<f8", ">f4", "f2", "u1", ">u2", "i8"])
def test_numpy_files(tmp_path, dtype):
    rows = np.random.default_rng(0).integers(0, 200, (5, 3, 90, 70)).astype(dtype)
    np.save(tmp_path / "plain.npy", rows)
    np.savez_compressed(tmp_path / "small.npz", x=rows, names=np.array(["a", "b"]))
    np.savez(tmp_path / "fortran.npz", x=np.asfortranarray(rows))
    for name in ["plain.npy", "small.npz", "fortran.npz"]:
        np.testing.assert_array_equal(seen_by_model(tmp_path, ["n", 3, 90, 70], tmp_path / name), rows)


@pytest.fixture(scope="module")
def reports(tmp_path_factory):
    folder = tmp_path_factory.mktemp("reports")
    random = np.random.default_rng(0)
    sizes, tensors = [8, 16, 60, 10], ["x", "a", "b", "y"]
    nodes, weights = [], []
    for i, name in enumerate(HOSTILE_NAMES):
        weights.append(numpy_helper.from_array(random.normal(size=sizes[i : i + 2]).astype("f4") / 4, f"w{i}"))
        nodes.append(helper.make_node("MatMul", [tensors[i], f"w{i}"], [f"product{i}"], name=name))
        nodes.append(helper.make_node("Relu", [f"product{i}"], [tensors[i + 1]]))
    model = save_model(folder / "<b>.onnx", nodes, [1, 8], weights)
    np.save(folder / "x.npy", random.normal(size=(64, 8)))
    np.save(folder / "labels.npy", random.integers(0, 10, 64))
    options = ["--calibration", folder / "x.npy", "--labels", folder / "labels.npy"]
    options += ["--save-recipe", folder / "recipe.json", "--save-ranges", folder / "ranges.json"]
    options += [f"--report={folder}/report.{suffix}" for suffix in ["json", "xml", "html"]]
    bitfold("quantize", model, "-o", folder / "small.bfm", *options)
    return folder


@pytest.mark.parametrize("name", ["report", "recipe", "ranges"])
def test_json_follows_its_schema(reports, name):
    schema = json.loads((ROOT / f"schemas/{name}.schema.json").read_text())
    jsonschema.validate(json.loads((reports / f"{name}.json").read_text()), schema)


def test_junit_is_well_formed(reports):
    suite = ElementTree.parse(reports / "report.xml").find("testsuite")
    assert suite.find("testcase").get("name") == "collapse"
    assert HOSTILE_NAMES[2] in suite.find("system-out").text


def rendered(page):
    offline = ["--disable-background-networking", "--disable-component-update", "--host-resolver-rules=MAP * ~NOTFOUND"]
    options = ["--headless", "--no-sandbox", "--disable-gpu", f"--user-data-dir={page.parent}/profile", "--dump-dom"]
    return subprocess.check_output(["chromium", *offline, *options, page.as_uri()], text=True, timeout=200)


@pytest.mark.skipif(not shutil.which("chromium"), reason="Chromium is not installed")
def test_page_sorts_filters_and_shows_names_as_text(reports):
    assert '<th tabindex="0">' in rendered(reports / "report.html"), "the policy must let the page's own script run"
    page = (reports / "report.html").read_text()
    assert not re.search(r"https?:|url\(|@import", page)
    (reports / "probed.html").write_text(re.sub("<meta http-equiv.*?>", "", page).replace("</body>", PROBE))
    seen = json.loads(html.unescape(re.search("<pre>(.*)</pre>", rendered(reports / "probed.html"))[1]))
    assert seen["title"].endswith("<b>.onnx")
    assert seen["images"] == 0
    assert seen["names"][-3:] == HOSTILE_NAMES
    assert seen["sorted"][:3] == [HOSTILE_NAMES[0], HOSTILE_NAMES[2], HOSTILE_NAMES[1]]
    assert seen["filtered"] == [HOSTILE_NAMES[1]]
