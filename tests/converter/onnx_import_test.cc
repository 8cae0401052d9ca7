#include <catch2/catch.hpp>

#include "converter/converter.h"
#include "converter/export/onnx/onnx.h"
#include "converter/export/onnx/writer.h"
#include "converter/import/importer.h"
#include "converter/output_files.h"
#include "runtime_min/session.h"
#include "tests/support/scratch_folder.h"
#include "tests/support/tensors.h"

namespace bitfold {
namespace {

namespace fs = std::filesystem;
using Catch::Contains;

// Saves a model from the input "x" [2, 32] to the result that `body` names.
fs::path save_onnx(const fs::path& path, const std::function<std::string(OnnxWriter&)>& body,
                   uint64_t inline_limit = INT_MAX) {
  OnnxWriter writer;
  writer.start_layer("layer");
  writer.declare_input("x", {.shape = Shape{2, 32}});
  writer.declare_output(body(writer), {});
  OutputFiles files;
  writer.write(path, files, inline_limit);
  files.commit();
  return path;
}

std::string onnx_product(OnnxWriter& writer) {
  return writer.add("MatMul", {"x", writer.constant(test::random_tensor({32, 64}, 1), "weights")});
}

Tensor run_on_random_input(const fs::path& model) {
  return Session(read_model(model)).run({test::random_tensor({2, 32}, 2)})[0];
}

TEST_CASE("one message lists every unsupported operator and attribute") {
  const test::ScratchFolder folder;
  const fs::path model = save_onnx(folder / "model.onnx", [](OnnxWriter& writer) {
    const std::string twice = writer.add("Det", {writer.add("Det", {"x"})});
    const std::string padded = writer.add("Pad", {twice, writer.ints({0, 0})}, {{"mode", "spiral"}});
    return writer.add("com.microsoft.Novel", {writer.add("Relu", {padded}, {{"ceiling", 6.0F}})});
  });
  CHECK_THROWS_WITH(read_model(model), Contains("model.onnx") && Contains("Det (2 nodes") &&
                                           Contains("Pad: mode = 'spiral'") && Contains("Relu: attribute 'ceiling'") &&
                                           Contains("com.microsoft.Novel"));
  CHECK(list_model(model).operators.at("Det") == 2);
}

TEST_CASE("a head that cannot be read can be cut off") {
  const test::ScratchFolder folder;
  const fs::path model = save_onnx(folder / "model.onnx", [](OnnxWriter& writer) {
    return writer.add("Det", {writer.add("Sin", {writer.add("Relu", {"x"})})});
  });
  const Graph graph = read_model(model, {.outputs = {"layer/Relu"}});
  CHECK(graph.nodes.size() == 1);
  CHECK(graph[graph.outputs.at(0)].name == "layer/Relu");
  CHECK(read_model(model, {.outputs = {"layer/Relu,layer/Sin"}}).outputs.size() == 2);
}

TEST_CASE("a node that reads an unknown name is named") {
  const test::ScratchFolder folder;
  const fs::path model = save_onnx(folder / "model.onnx", [](OnnxWriter& writer) { return writer.add("Relu", {"y"}); });
  CHECK_THROWS_WITH(read_model(model), Contains("'layer/Relu'") && Contains("'y'"));
}

TEST_CASE("an ONNX file that is cut off is refused at any length") {
  const test::ScratchFolder folder;
  save_onnx(folder / "whole.onnx", onnx_product);
  const std::string whole = folder.read("whole.onnx");
  for (size_t length = 0; length < whole.size(); length += length < 200 ? 1 : 397) {
    CAPTURE(length);
    CHECK_THROWS_WITH(read_model(folder.write("cut.onnx", whole.substr(0, length))),
                      Contains("cut.onnx") && Contains("cut off"));
  }
}

TEST_CASE("files that are no model are told apart") {
  const test::ScratchFolder folder;
  const Tensor noise = test::random_tensor({1000}, 3, 0, 256).cast(DType::U8);
  const auto [contents, advice] = GENERATE_REF(table<std::string, std::string>({
      {"version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "git lfs pull"},
      {"<!DOCTYPE html><html>", "web page"},
      {"\x80\x02\x8a\x0al\xfc\x9c", "torch.onnx.export"},
      {"PK\x03\x04 archive/data.pkl", "torch.onnx.export"},
      {std::string(noise.data<char>(), 1000), "encrypted"},
  }));
  CHECK_THROWS_WITH(read_model(folder.write("model.onnx", contents)), Contains("model.onnx") && Contains(advice));
}

TEST_CASE("a folder stands for the one model in it") {
  const test::ScratchFolder folder;
  CHECK_THROWS_WITH(read_model(folder.path()), Contains("no model"));
  save_onnx(folder / "A.ONNX", onnx_product);
  CHECK(model_files(folder.path()) == std::vector{folder / "A.ONNX"});
  save_onnx(folder / "b.onnx", onnx_product);
  CHECK_THROWS_WITH(read_model(folder.path()), Contains("A.ONNX, b.onnx"));
}

TEST_CASE("external data is written past the limit, and read from the model's folder only") {
  const test::ScratchFolder folder;
  const Tensor expected = run_on_random_input(save_onnx(folder / "inline.onnx", onnx_product));
  const fs::path model = save_onnx(folder / "blobs/model.onnx", onnx_product, 1000);
  const fs::path data = folder / "blobs/model.onnx.data";
  CHECK(model_files(model) == std::vector{model, data});
  CHECK(fs::file_size(model) < 1000);
  CHECK(test::sqnr(expected, run_on_random_input(model)) > 200);

  fs::create_directory(folder / "snapshot");
  SECTION("the links of a Hugging Face cache work") {
    fs::rename(data, folder / "blobs/hash");
    fs::create_symlink("../blobs/model.onnx", folder / "snapshot/model.onnx");
    fs::create_symlink("../blobs/hash", folder / "snapshot/model.onnx.data");
    CHECK(test::sqnr(expected, run_on_random_input(folder / "snapshot/model.onnx")) > 200);
  }
  SECTION("any other link out of the folder does not") {
    fs::copy(model, folder / "snapshot/model.onnx");
    fs::create_symlink(data, folder / "snapshot/model.onnx.data");
    CHECK_THROWS_WITH(read_model(folder / "snapshot/model.onnx"), Contains("leads out of the model's folder"));
  }
  SECTION("nor does a name that leaves it") {
    for (const std::string& name : {std::string("../inline.onnx"), std::string("a/../../inline.onnx"), data.string()}) {
      CHECK_THROWS_WITH(confined_path(model, name), Contains("inside the model's folder"));
    }
  }
  SECTION("data that is missing or short is named") {
    fs::resize_file(data, 500);
    CHECK_THROWS_WITH(read_model(model), Contains("model.onnx.data") && Contains("cut off"));
    fs::remove(data);
    CHECK_THROWS_WITH(read_model(model), Contains("model.onnx.data") && Contains("cannot be read"));
  }
}

TEST_CASE("a QDQ layer is read as a Static one") {
  const test::ScratchFolder folder;
  const Graph graph = read_model(save_onnx(folder / "model.onnx", [](OnnxWriter& writer) {
    const std::string scale = writer.constant(Tensor::scalar(0.01F), "scale");
    const std::string zero = writer.constant(Tensor::scalar<int8_t>(-3), "zero");
    const std::string codes = writer.constant(test::random_tensor({32, 8}, 1, -99, 99).cast(DType::I8), "codes");
    const std::string x =
        writer.add("DequantizeLinear", {writer.add("QuantizeLinear", {"x", scale, zero}), scale, zero});
    return writer.add("MatMul", {x, writer.add("DequantizeLinear", {codes, scale})});
  }));
  REQUIRE(graph.nodes.size() == 2);
  CHECK(graph[graph.nodes[0].outputs[0]].quantization == Quantization{{0.01F}, {125}});
  CHECK(graph.nodes[1].as<op::ConvT>()->arithmetic == op::Arithmetic::Static);
  CHECK(graph[graph.nodes[1].input(kConvWeights)].packed->shape == Shape{8, 32});
}

TEST_CASE("a chain of 100,000 nodes is read and written", "[slow]") {
  const test::ScratchFolder folder;
  const Graph graph = read_model(save_onnx(folder / "chain.onnx", [](OnnxWriter& writer) {
    std::string x = "x";
    for (int index = 0; index < 100'000; ++index) x = writer.add("Sin", {x});
    return x;
  }));
  OutputFiles files;
  write_model(graph, folder / "again.onnx", target_for("again.onnx"), files);
  files.commit();
  CHECK(list_model(folder / "again.onnx").operators.at("Sin") == 100'000);
}

}  // namespace
}  // namespace bitfold
