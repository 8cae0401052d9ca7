#include "evaluation/data.h"

#include <catch2/catch.hpp>
#include <cmath>
#include <sstream>

#include "evaluation/labels.h"
#include "tests/support/scratch_folder.h"
#include "tests/support/tensors.h"

namespace bitfold::test {
namespace {

using Catch::Contains;

Graph graph_taking(const Shape& shape, DType dtype = DType::F32) {
  Graph graph;
  graph.add_input("x", dtype, shape);
  return graph;
}

std::string npz_bytes(const NamedSample& arrays) {
  std::ostringstream bytes;
  write_npz(arrays, bytes);
  return bytes.str();
}

std::string npy_bytes(const std::string& header, const std::string& data) {
  return std::string("\x93NUMPY\x01\0", 8) + static_cast<char>(header.size()) + '\0' + header + data;
}

// Every pixel is red 10, green 20, blue 30.
std::string plain_ppm(int width, int height) {
  std::string file = fmt::format("P6 {} {} 255\n", width, height);
  for (int i = 0; i < width * height; ++i) file += "\x0A\x14\x1E";
  return file;
}

Tensor load_plain_image(int width, int height, const Shape& input, const ImageOptions& options) {
  const std::string file = plain_ppm(width, height);
  return ImageInput(graph_taking(input).values[0], options).load(std::as_bytes(std::span(file)));
}

}  // namespace

TEST_CASE("NumPy arrays come in row-major order and our byte order") {
  const ScratchFolder folder;
  const auto path = folder.write("a.npy", npy_bytes("{'descr': '>i2', 'fortran_order': True, 'shape': (2, 3), }",
                                                    std::string("\0\1\0\4\0\2\0\5\0\3\xFF\xFA", 12)));
  const NumpyArray array = read_numpy(path).at(0);
  CHECK(array.whole.load().to_ints() == std::vector<int64_t>{1, 2, 3, 4, 5, -6});
  CHECK(array.row(1).to_ints() == std::vector<int64_t>{4, 5, -6});
}

TEST_CASE("a cut-off NumPy file is refused at every length") {
  const ScratchFolder folder;
  const std::string npy = npy_bytes("{'descr': '<f4', 'fortran_order': False, 'shape': (2,), }", std::string(8, '\0'));
  for (const std::string& whole : {npy, npz_bytes({{"x", random_tensor({4}, 1)}})}) {
    for (size_t length = 0; length < whole.size(); length += 3) {
      CHECK_THROWS_AS(read_numpy(folder.write("cut", whole.substr(0, length))), InputError);
    }
  }
}

TEST_CASE("samples may come with or without their batch axis") {
  const ScratchFolder folder;
  const Tensor rows = random_tensor({3, 200, 100}, 1);
  folder.write("data/b.npz", npz_bytes({{"labels", Tensor::scalar(1)}, {"x", rows.reshaped({3, 1, 200, 100})}}));
  folder.write("data/a.NPZ", npz_bytes({{"arr_0", rows}}));
  folder.write("data/c.npz", npz_bytes({{"x", random_tensor({200, 7}, 2)}}));
  folder.write("data/notes.txt", "stray");
  folder.write("data/._a.npz", "stray");
  const auto samples = open_data({folder / "data"}, graph_taking({kFreeDim, 200, kFreeDim}), {});
  REQUIRE(samples->size() == 7);
  CHECK(samples->name(4) == "b.npz[1]");
  for (const size_t index : {2, 5}) CHECK(samples->load(index)[0].to_floats() == rows.rows(2, 1).to_floats());
  CHECK(samples->load(6)[0].shape() == Shape{1, 200, 7});
}

TEST_CASE("a folder with images and arrays passes over stray files, and never over samples") {
  const ScratchFolder folder;
  const auto image = [&](const std::string& name) { folder.write("data/" + name, plain_ppm(2, 2)); };
  const auto array = [&](const std::string& name, const Shape& shape) {
    folder.write("data/" + name, npz_bytes({{"x", random_tensor(shape, 1)}}));
  };
  const auto count = [&](const Shape& input = {1, 3, 2, 2}) {
    return open_data({folder / "data"}, graph_taking(input), {})->size();
  };
  SECTION("labels, a mean image and arrays that do not fit") {
    for (const char* name : {"a.ppm", "b.ppm"}) image(name);
    array("train_labels.npz", {2});
    array("mean.npz", {3, 2, 2});
    array("boxes.npz", {2, 4});
    folder.write("data/notes.npy", "stray");
    CHECK(count() == 2);
  }
  SECTION("a preview beside one file of samples") {
    array("all.npz", {5, 3, 2, 2});
    image("Preview.ppm");
    CHECK(count() == 5);
    CHECK_FALSE(holds_images({folder / "data"}));
  }
  SECTION("any image, if the model takes none") {
    for (const char* name : {"a.npz", "b.npz"}) array(name, {3, 7});
    image("cat.ppm");
    CHECK(count({1, 7}) == 6);
  }
  SECTION("samples among images, whatever their name") {
    for (const char* name : {"a.ppm", "b.ppm"}) image(name);
    array("images_and_labels.npz", {5, 3, 2, 2});
    CHECK_THROWS_WITH(count(), Contains("both images and arrays") && Contains("'images_and_labels.npz'"));
  }
  SECTION("an image among arrays") {
    for (const char* name : {"a.npz", "b.npz"}) array(name, {3, 2, 2});
    image("cat.ppm");
    CHECK_THROWS_WITH(count(), Contains("'a.npz' and 'cat.ppm'"));
  }
  SECTION("too many to be strays") {
    array("a.npz", {3, 2, 2});
    for (int i = 0; i < 5; ++i) image("plot" + std::to_string(i) + ".ppm");
    CHECK_THROWS_WITH(count(), Contains("both images and arrays"));
  }
}

TEST_CASE("data that does not suit the model is refused by name") {
  const auto open = [](const Tensor& tensor, const Graph& graph) {
    open_data({.samples = {{{"x", tensor}}}}, graph, {});
  };
  CHECK_THROWS_WITH(open(Tensor::of<float>({1, NAN}), graph_taking({1, 2})), Contains("sample 0") && Contains("NaN"));
  CHECK_THROWS_WITH(open(Tensor::of<float>({1, 2, 3}), graph_taking({1, 2})), Contains("takes shape 1x2"));
  CHECK_THROWS_WITH(open(Tensor::of<float>({1, 2.5F}), graph_taking({1, 2}, DType::I64)), Contains("int64"));
  CHECK_NOTHROW(open(Tensor::of<float>({1, 2}), graph_taking({1, 2}, DType::I64)));
}

TEST_CASE("images follow the input's layout and channel order") {
  const ImageOptions options{.mean = {0, 10, 0}, .deviation = {2, 1, 1}, .bgr = true};
  CHECK(load_plain_image(4, 4, {1, 3, 1, 2}, options).to_floats() == std::vector<float>{15, 15, 10, 10, 10, 10});
  CHECK(load_plain_image(4, 4, {1, 2, 1, 3}, options).to_floats() == std::vector<float>{15, 10, 10, 15, 10, 10});
  CHECK(load_plain_image(4, 4, {1, 1, 1, 1}, {}).to_floats() == std::vector<float>{18});
  CHECK(load_plain_image(8, 4, {1, 1, 4, 4}, {.letterbox = true}).to_floats() ==
        std::vector<float>{114, 114, 114, 114, 18, 18, 18, 18, 18, 18, 18, 18, 114, 114, 114, 114});
  CHECK_THROWS_WITH(load_plain_image(4, 4, {1, 5, 4, 4}, {}), Contains("1 or 3 channels"));
}

TEST_CASE("free sizes keep the aspect ratio") {
  const Shape any{kFreeDim, 3, kFreeDim, kFreeDim};
  CHECK(load_plain_image(100, 50, any, {}).shape() == Shape{1, 3, 50, 100});
  CHECK(load_plain_image(100, 50, any, {.max_side = 400}).shape() == Shape{1, 3, 50, 100});
  CHECK(load_plain_image(200, 70, any, {.max_side = 120, .multiple_of = 32}).shape() == Shape{1, 3, 32, 96});
  CHECK(load_plain_image(100, 50, any, {.height = 10}).shape() == Shape{1, 3, 10, 20});
  CHECK(load_plain_image(100, 50, {1, 3, 48, kFreeDim}, {}).shape() == Shape{1, 3, 48, 96});
}

TEST_CASE("label lists are read as people save them") {
  const ScratchFolder folder;
  for (const char* name : {"images/b 2.PPM", "images/a,é.ppm"}) folder.write(name, plain_ppm(1, 1));
  const auto samples = open_data({folder / "images"}, graph_taking({1, 3, 1, 1}), {});
  const auto read = [&](const std::string& text) { return read_labels(folder.write("labels.txt", text), *samples); };
  for (const char* text : {"b 2.PPM 7\na,é.ppm 3\nother.jpg 9",
                           "\xEF\xBB\xBF"
                           "file,class\r\n\"a,é.ppm\",3\r\n\r\n\"b 2.PPM\",7,\r\n",
                           "Labels 2024\nC:\\val\\a,é.ppm\t3\rb 2.ppm;7.0", "3 a,é\n7 b 2.PPM", "class\n3\n7\n",
                           "0,b 2.PPM,7,cat\nA,E\u0301.ppm 3"}) {
    CHECK(read(text) == std::vector<int64_t>{3, 7});
  }
  CHECK_THROWS_WITH(read("a,é.ppm 3\n"), Contains("no class for 'b 2.PPM'"));
  CHECK_THROWS_WITH(read("a,é.ppm 3\nb 2.PPM 7\nb 2.PPM 8"), Contains("more than one class"));
  CHECK_THROWS_WITH(read("a,é.ppm,3,1\nb 2.PPM,7,1\n"), Contains("beside one whole number"));
  CHECK_THROWS_WITH(read("a,\xE9.ppm 3\nb 2.PPM 7\n"), Contains("not UTF-8"));
  CHECK_THROWS_WITH(read("1\n2\n3\n"), Contains("3 classes for 2 samples"));
}

TEST_CASE("names with dots match without their extension, or before further words") {
  const ScratchFolder folder;
  for (const char* name : {"images/scan.001.ppm", "images/scan.002.ppm"}) folder.write(name, plain_ppm(1, 1));
  const auto samples = open_data({folder / "images"}, graph_taking({1, 3, 1, 1}), {});
  for (const char* text : {"scan.002 7\nscan.001 3", "scan.002.ppm 7 dog\nscan.001.ppm cat 3"}) {
    CHECK(read_labels(folder.write("labels.txt", text), *samples) == std::vector<int64_t>{3, 7});
  }
}

TEST_CASE("a Git LFS pointer in place of data or labels is called one") {
  const ScratchFolder folder;
  const std::string pointer = "version https://git-lfs.github.com/spec/v1\nsize 7\n";
  const Graph graph = graph_taking({1, 3, 1, 1});
  for (const char* name : {"a.png", "a.npz"}) {
    CHECK_THROWS_WITH(open_data({folder.write(name, pointer)}, graph, {}), Contains("git lfs pull"));
  }
  const auto samples = open_data({folder.write("b.ppm", plain_ppm(1, 1))}, graph, {});
  CHECK_THROWS_WITH(read_labels(folder.write("labels.csv", pointer), *samples), Contains("git lfs pull"));
}

TEST_CASE("class subfolders are labels") {
  const ScratchFolder folder;
  const auto labels = [&](const std::string& root, const std::vector<std::string>& classes) {
    for (const std::string& name : classes) folder.write(root + "/" + name + "/0.ppm", plain_ppm(1, 1));
    return labels_from_folders(*open_data({folder / root}, graph_taking({1, 3, 1, 1}), {}));
  };
  CHECK(labels("words", {"dog", "cat"}) == std::vector<int64_t>{0, 1});
  CHECK(labels("numbers", {"2", "10"}) == std::vector<int64_t>{10, 2});
  CHECK(labels("none", {"images"}).empty());
}

}  // namespace bitfold::test
