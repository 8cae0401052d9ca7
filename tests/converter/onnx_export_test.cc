#include <catch2/catch.hpp>

#include "converter/converter.h"
#include "converter/export/export.h"
#include "converter/output_files.h"
#include "passes/passes.h"
#include "tests/support/random_graph.h"
#include "tests/support/scratch_folder.h"

namespace bitfold {
namespace {

Graph through_onnx(const Graph& graph) {
  const test::ScratchFolder folder;
  OutputFiles files;
  write_model(graph, folder / "model.onnx", target_for("model.onnx"), files);
  files.commit();
  return read_model(folder / "model.onnx");
}

std::vector<std::string> names_of(const Graph& graph, const std::vector<ValueId>& ids) {
  std::vector<std::string> names;
  for (const ValueId id : ids) names.push_back(graph[id].name);
  return names;
}

TEST_CASE("random graphs keep their float result through ONNX") {
  const auto seed = GENERATE(range(1U, 41U));
  CAPTURE(seed);
  const Graph original = test::random_graph(seed);
  // Fusing for our own runtime leaves the most for the exporter to take apart.
  for (const Target* target : {&native_target(), &target_for("model.onnx")}) {
    Graph graph = original;
    optimize(graph, *target);
    const Graph again = through_onnx(graph);
    CHECK(test::worst_sqnr(original, again) > 80);
    CHECK(names_of(again, again.inputs) == names_of(original, original.inputs));
    CHECK(names_of(again, again.outputs) == names_of(original, original.outputs));
  }
}

TEST_CASE("operators that ONNX lacks are written as their formulas") {
  test::GraphMaker maker;
  const ValueId x = maker.input({kFreeDim, 4, 7, 10});
  const ValueId keys = maker.input({kFreeDim, 2, 5, 10});
  const op::ConvT to_size{
      .form = op::ConvForm::Transposed, .groups = 2, .strides = {2, 2}, .pads = {1, 0}, .output_size = {14, 22}};
  Graph graph = maker.finish({
      maker.add(op::PoolT{.kind = op::PoolKind::Average, .extent = op::PoolExtent::Adaptive, .kernel = {3, 4}}, {x}),
      maker.add(op::PoolT{.extent = op::PoolExtent::Adaptive, .kernel = {1, 5}}, {x}),
      maker.add(op::AttentionT{.scale = 0.3F}, {x, keys, keys, maker.weights({7, 5})}),
      maker.add(op::RotaryT{}, {x, maker.weights({7, 10}), maker.weights({7, 10})}),
      maker.add(op::LayerNormT{.axis = 2}, {x, maker.weights({4, 1, 1}), maker.weights({4, 1, 1})}),
      maker.add(op::LayerNormT{.rms = true}, {x, maker.weights({10})}),
      maker.binary(op::BinaryKind::Mod, x, maker.scalar(-0.3F)),
      maker.conv(x, {6, 2, 3, 3}, to_size),
  });
  annotate_types(graph);
  CHECK(test::worst_sqnr(graph, through_onnx(graph)) > 90);
}

TEST_CASE("targets are chosen by extension and name") {
  CHECK(target_for("a.ONNX").name == "onnxruntime");
  CHECK(target_for("a.onnx").dense_code_limit == 64);
  CHECK(target_for("a.onnx", "tensorrt").symmetric_activations);
  CHECK(target_for("a.bfm", "openvino") == native_target());
  CHECK_THROWS_WITH(target_for("a.onnx", "ort"), Catch::Contains("onnxruntime-vnni"));
  CHECK_THROWS_WITH(target_for("a.tflite"), Catch::Contains(".onnx"));
}

TEST_CASE("what an ONNX target cannot hold is refused beforehand") {
  const Graph graph = test::random_graph(1);
  const ExportPlan hybrid{.quantized = true, .arithmetic = op::Arithmetic::Hybrid};
  CHECK_NOTHROW(check_exportable(graph, target_for("a.onnx"), hybrid));
  CHECK_THROWS_WITH(check_exportable(graph, target_for("a.onnx", "tensorrt"), hybrid), Catch::Contains("weight-only"));
  const ExportPlan blocks{.quantized = true, .arithmetic = op::Arithmetic::Static, .block = 32};
  CHECK_THROWS_WITH(check_exportable(graph, target_for("a.onnx"), blocks), Catch::Contains("--block"));
}

}  // namespace
}  // namespace bitfold
