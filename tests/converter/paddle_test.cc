#include <catch2/catch.hpp>
#include <cfloat>
#include <cmath>
#include <sstream>

#include "converter/converter.h"
#include "converter/export/export.h"
#include "converter/export/paddle/program_writer.h"
#include "converter/import/builder.h"
#include "converter/output_files.h"
#include "passes/passes.h"
#include "runtime_min/session.h"
#include "schemas/paddle.pb.h"
#include "tests/support/random_graph.h"
#include "tests/support/scratch_folder.h"
#include "tests/support/tensors.h"

namespace bitfold::paddle {
namespace {

using Catch::Contains;

// A program from x, of shape 1x2x1x2, to y.
struct ProgramFixture {
  test::ScratchFolder folder;
  ProgramWriter program;
  Var x = program.declare({"x", DType::F32, {1, 2, 1, 2}});
  Var y = program.declare({"y", DType::F32, {1, 2, 1, 2}});

  ProgramFixture() { program.feed(x); }

  Var stored(Shape shape, const std::vector<float>& values) {
    return program.parameter(Constant(Tensor::of(std::move(shape), values)));
  }
  Var like_x() { return program.temporary(x.dtype, x.shape); }

  std::filesystem::path save() {
    program.fetch(y);
    std::ostringstream text, parameters;
    program.write_program(text);
    program.write_parameters(parameters);
    folder.write("model.pdiparams", parameters.str());
    return folder.write("model.pdmodel", text.str());
  }

  std::filesystem::path save_as_release(int64_t release) {
    save();
    wire::Program message;
    message.ParseFromString(folder.read("model.pdmodel"));
    message.mutable_release()->set_number(release);
    return folder.write("model.pdmodel", message.SerializeAsString());
  }

  static std::vector<float> run(const Graph& graph, const std::vector<float>& input) {
    return Session(graph).run({Tensor::of({1, 2, 1, 2}, input)})[0].to_floats();
  }
};

// The graph as it reads back from an export.
Graph exported(Graph graph, const std::filesystem::path& path) {
  optimize(graph, target_for(path));
  OutputFiles files;
  write_model(graph, path, target_for(path), files);
  files.commit();
  return read_model(path);
}

TEST_CASE_METHOD(ProgramFixture, "A Paddle operand lands at its axis, and a name stands for its latest write") {
  program.add("elementwise_add", {{"X", {x}}, {"Y", {stored({2}, {10, 20})}}}, {{"Out", {y}}}, {{"axis", int64_t{1}}});
  program.apply("scale", y, y, {{"scale", 2.0F}, {"bias", 1.0F}, {"bias_after_scale", false}});
  save();
  CHECK(run(read_model(folder.path()), {1, 2, 3, 4}) == std::vector<float>{24, 26, 48, 50});
}

TEST_CASE_METHOD(ProgramFixture, "PaddleSlim's simulated rounding keeps its scales") {
  const Var rounded = like_x();
  const Var weights = program.temporary(DType::F32, {2, 2, 1, 1});
  program.add("fake_quantize_dequantize_moving_average_abs_max", {{"X", {x}}, {"InScale", {stored({1}, {127})}}},
              {{"Out", {rounded}}});
  program.apply("fake_channel_wise_quantize_dequantize_abs_max", stored({2, 2, 1, 1}, {127, 0.6F, 0, -254}), weights);
  program.add("conv2d", {{"Input", {rounded}}, {"Filter", {weights}}}, {{"Output", {y}}});
  const Graph graph = read_model(save());
  CHECK(run(graph, {1.2F, -300, 2.7F, 0}) == std::vector<float>{130, -127 * 127, -762, 0});
  CHECK(graph[graph.find(rounded.name)].quantization->scale() == 1);
  CHECK(graph[graph.find(weights.name)].trained_ranges.at(1).max == 254);
}

TEST_CASE_METHOD(ProgramFixture, "A frozen PaddleSlim layer computes on codes") {
  const Var codes = like_x();
  const Var sums = like_x();
  const Var scale = stored({1}, {63.5F});
  program.add("fake_quantize_moving_average_abs_max", {{"X", {x}}, {"InScale", {scale}}},
              {{"Out", {codes}}, {"OutScale", {scale}}});
  program.add("conv2d", {{"Input", {codes}}, {"Filter", {stored({2, 2, 1, 1}, {1, 0, 0, 2})}}}, {{"Output", {sums}}});
  program.add("fake_channel_wise_dequantize_max_abs", {{"X", {sums}}, {"Scales", {stored({2}, {127, 254}), scale}}},
              {{"Out", {y}}}, {{"quant_bits", std::vector<int64_t>{8, 8}}});
  CHECK_THAT(run(read_model(save()), {1.1F, 2.4F, 3, -1}), Catch::Approx(std::vector<float>{1, 2.5F, 12, -4}));
}

TEST_CASE_METHOD(ProgramFixture, "PaddleSlim's weight-only layers carry their own steps") {
  const Var codes = program.parameter(Constant(Tensor::of<int8_t>({2, 2}, {1, 2, 3, 4})));
  program.add("matmul_v2", {{"X", {x}}, {"Y", {codes}}}, {{"Out", {y}}},
              {{codes.name + "_quant_scale", std::vector<float>{1, 0.5F}}});
  CHECK(run(read_model(save()), {1, 0, 0, 1}) == std::vector<float>{1, 1, 3, 2});
}

TEST_CASE_METHOD(ProgramFixture, "Every unsupported Paddle operator is named at once, and still listed") {
  program.apply("while", program.apply("deformable_conv", x, like_x()), y);
  const auto path = save();
  CHECK_THROWS_WITH(read_model(path), Contains("deformable_conv") && Contains("while"));
  CHECK_THROWS_AS(read_model(path), UnsupportedError);
  CHECK(list_model(path).operators.at("while") == 1);
}

TEST_CASE_METHOD(ProgramFixture, "Paddle parameters come from their own files, a checkpoint or nowhere") {
  program.stem = GENERATE("scales", "../scales");
  const Var scales = stored({2}, {2, 3});
  program.add("elementwise_mul", {{"X", {x}}, {"Y", {scales}}}, {{"Out", {y}}});
  const auto path = save();
  std::filesystem::rename(folder / "model.pdiparams", folder / "other.pdiparams");
  if (program.stem.starts_with("..")) {
    CHECK_THROWS_WITH(read_model(path), Contains("inside the model's folder"));
    return;
  }
  const Graph bare = read_model(path);
  CHECK(bare[bare.find(scales.name)].constant->is_missing());
  CHECK(run(read_model(path, {.checkpoint = folder / "other.pdiparams"}), {1, 1, 1, 1}) ==
        std::vector<float>{2, 3, 2, 3});
  std::filesystem::rename(folder / "other.pdiparams", folder / scales.name);
  CHECK(run(read_model(path), {1, 1, 1, 1}) == std::vector<float>{2, 3, 2, 3});
  CHECK(model_files(path).size() == 2);
}

TEST_CASE_METHOD(ProgramFixture, "A Paddle file that is cut off is named") {
  program.add("elementwise_mul", {{"X", {x}}, {"Y", {stored({2}, {2, 3})}}}, {{"Out", {y}}});
  const auto path = save();
  const std::string name = GENERATE("model.pdmodel", "model.pdiparams");
  const std::string contents = folder.read(name);
  // The program ends in its release number, which nothing needs.
  for (size_t size = 0; size + 8 < contents.size(); size += 3) {
    folder.write(name, contents.substr(0, size));
    CHECK_THROWS_WITH(read_model(path), Contains(name));
  }
}

TEST_CASE("A JSON program gives attributes as operands, and lists as values") {
  const std::string type = R"("TT": {"#": "0.t_dtensor", "D": [{"#": "0.t_f32"}, [2]]})";
  const std::string program =
      R"({"base_code": {"magic": "pir", "version": 1}, "program": {"regions": [{"blocks": [{"ops": [
    {"#": "1.data", "A": [{"N": "name", "AT": {"#": "0.a_str", "D": "x"}}], "O": [{"%": 1, )" +
      type + R"(}]},
    {"#": "1.full", "A": [{"N": "value", "AT": {"#": "0.a_f64", "D": 2.5}}], "O": [{"%": 2, )" +
      type + R"(}]},
    {"#": "1.scale_", "I": [{"%": 1}, {"%": 2}], "O": [{"%": 3, )" +
      type + R"(}]},
    {"#": "0.combine", "I": [{"%": 3}, {"%": 1}], "O": [{"%": 4}]},
    {"#": "1.concat", "I": [{"%": 4}, {"%": 0}], "O": [{"%": 5, )" +
      type + R"(}]},
    {"#": "1.fetch", "A": [{"N": "name", "AT": {"#": "0.a_str", "D": "y"}}], "I": [{"%": 5}]}]}]}]}})";
  const test::ScratchFolder folder;
  const Graph graph = read_model(folder.write("model.json", program));
  CHECK(graph[graph.outputs[0]].name == "y");
  CHECK(Session(graph).run({Tensor::of<float>({2, 4})})[0].to_floats() == std::vector<float>{5, 10, 2, 4});
}

TEST_CASE("A Paddle export reads back with the same float result") {
  const test::ScratchFolder folder;
  const auto path = folder / "model.pdmodel";
  for (uint32_t seed = 0; seed < 30; ++seed) {
    CAPTURE(seed);
    const Graph original = test::random_graph(seed);
    CHECK(test::worst_sqnr(original, exported(original, path)) > 80);
  }
}

TEST_CASE("A Paddle export names the node that it refuses, whatever follows it") {
  test::GraphMaker maker;
  const ValueId x = maker.input({2, 3});
  const ValueId places = maker.transpose(maker.add(op::NonZeroT{}, {x}), {1, 0});
  const Graph graph = maker.finish({maker.relu(maker.reshape(maker.add(op::GatherNdT{}, {x, places}), {-1, 1}))});
  CHECK_THROWS_WITH(check_exportable(graph, target_for("a.pdmodel")), Contains("NonZero") && Contains("'layer0'"));
}

TEST_CASE_METHOD(ProgramFixture, "A backward slice of Paddle 2 ends at -1, and is written as a forward one") {
  program.add("strided_slice", {{"Input", {x}}}, {{"Out", {y}}},
              {{"axes", Shape{3}}, {"starts", Shape{1}}, {"ends", Shape{-1}}, {"strides", Shape{-1}}});
  const Graph graph = read_model(save());
  CHECK(run(graph, {1, 2, 3, 4}) == std::vector<float>{2, 1, 4, 3});

  const auto path = folder / "again.pdmodel";
  CHECK(run(exported(graph, path), {1, 2, 3, 4}) == std::vector<float>{2, 1, 4, 3});
  CHECK_FALSE(list_model(path).operators.contains("strided_slice"));
}

TEST_CASE_METHOD(ProgramFixture, "A backward slice follows the release that wrote it") {
  const auto [release, start, end, expected] = GENERATE(table<int64_t, int64_t, int64_t, std::vector<float>>({
      {2'002'000, 1, -3, {2, 1, 4, 3}},
      {2'006'002, 1, -9, {2, 4}},
      {2'006'002, -9, -1, {1, 3}},
      {3'000'000, 1, -9, {2, 1, 4, 3}},
      {3'000'000, 1, -1, {}},
      {3'000'000, -9, -9, {}},
  }));
  program.add("strided_slice", {{"Input", {x}}}, {{"Out", {y}}},
              {{"axes", Shape{3}}, {"starts", Shape{start}}, {"ends", Shape{end}}, {"strides", Shape{-1}}});
  CHECK(run(read_model(save_as_release(release)), {1, 2, 3, 4}) == expected);
}

TEST_CASE("A backward slice with computed bounds is written as a forward one") {
  Builder b;
  const ValueId x = b.add_input("x", DType::F32, Shape{4});
  const ValueId start = b.add_input("start", DType::I64, Shape{1});
  const ValueId end = b.add_input("end", DType::I64, Shape{1});
  b.add_output("y", b.add(op::SliceT{}, {x, start, end, b.ints({0}), b.ints({-1})}));
  const Graph original = b.finish();
  const test::ScratchFolder folder;
  const Graph written = exported(original, folder / "model.pdmodel");
  for (const int64_t from : Shape{3, -2, 9, -9}) {
    for (const int64_t to : Shape{0, -1, -5, INT64_MIN}) {
      const std::vector inputs{Tensor::of<float>({1, 2, 3, 4}), Tensor::of(Shape{from}), Tensor::of(Shape{to})};
      CHECK(Session(written).run(inputs)[0].to_floats() == Session(original).run(inputs)[0].to_floats());
    }
  }
}

TEST_CASE_METHOD(ProgramFixture, "Paddle rounds ties as the release that wrote the file, and so does its export") {
  const int64_t release = GENERATE(0, 3'000'000, 3'001'000);
  program.apply("round", x, y);
  const Graph graph = read_model(save_as_release(release));
  const std::vector<float> input{0.5F, -2.5F, 1.5F, 0.49999997F};
  const auto expected = release < 3'001'000 ? std::vector<float>{1, -3, 2, 0} : std::vector<float>{0, -2, 2, 0};
  CHECK(run(graph, input) == expected);
  CHECK(run(exported(graph, folder / "again.pdmodel"), input) == expected);
}

TEST_CASE_METHOD(ProgramFixture, "Paddle's ceil mode keeps a window that starts past the input") {
  const std::string type = GENERATE("max", "avg");
  const int64_t stride = GENERATE(2, 3);
  program.apply("pool2d", x, y,
                {{"pooling_type", type}, {"ksize", Shape{1, 1}}, {"strides", Shape{1, stride}}, {"ceil_mode", true}});
  const std::vector<float> result = run(read_model(save()), {1, 2, 3, 4});
  REQUIRE(result.size() == 4);
  CHECK(result[2] == 3);
  CHECK((type == "max" ? result[3] == -FLT_MAX : stride == 2 ? std::isnan(result[3]) : result[3] == 0));
}

TEST_CASE_METHOD(ProgramFixture, "Paddle's mean of windows that fit in uncounted padding is refused") {
  program.apply("pool2d", x, y,
                {{"pooling_type", std::string("avg")}, {"ksize", Shape{1, 2}}, {"paddings", Shape{0, 2}}});
  CHECK_THROWS_WITH(read_model(save()), Contains("pool2d: a mean") && Contains("node 'y'"));
}

TEST_CASE_METHOD(ProgramFixture, "Paddle's any of nothing is false, and its all is true") {
  const std::string type = GENERATE("reduce_any", "reduce_all");
  const Var none = program.parameter(Constant(Tensor::zeros(DType::Bool, {0})));
  program.apply(type, none, y, {{"reduce_all", true}});
  CHECK(run(read_model(save()), {1, 2, 3, 4}) == std::vector<float>{type == "reduce_all" ? 1.0F : 0.0F});
}

TEST_CASE_METHOD(ProgramFixture, "Paddle's bicubic resize to one cell samples before the first") {
  program.apply("bicubic_interp_v2", x, y = program.declare({"cell", DType::F32, {1, 2, 1, 1}}),
                {{"out_h", int64_t{1}}, {"out_w", int64_t{1}}, {"align_corners", false}});
  CHECK(run(read_model(save()), {0, 32, 5, 5}) == std::vector<float>{-3, 5});
}

TEST_CASE_METHOD(ProgramFixture, "A permutation's negative axes are resolved, since ONNX takes none") {
  program.apply("transpose2", x, y, {{"axis", Shape{0, -1, -2, 1}}});
  CHECK(read_model(save()).nodes.at(0).as<op::TransposeT>()->perm == Shape{0, 3, 2, 1});
}

TEST_CASE_METHOD(ProgramFixture, "Paddle's mean over uneven padding is refused") {
  program.apply("pool2d", x, y,
                {{"pooling_type", std::string("avg")},
                 {"ksize", Shape{1, 2}},
                 {"strides", Shape{1, 1}},
                 {"padding_algorithm", std::string("SAME")},
                 {"exclusive", false}});
  CHECK_THROWS_WITH(read_model(save()), Contains("pool2d: uneven padding"));
}

TEST_CASE("A resize to one centred cell is not written for Paddle") {
  test::GraphMaker maker;
  const op::ResizeT linear{.interpolation = op::Interpolation::Linear};
  const Graph graph =
      maker.finish({maker.add(linear, {maker.input({1, 2, 4, 4}), kNoValue, maker.ints({1, 2, 1, 3})})});
  CHECK_THROWS_WITH(check_exportable(graph, target_for("a.pdmodel")), Contains("Resize with an output of one cell"));
}

}  // namespace
}  // namespace bitfold::paddle
