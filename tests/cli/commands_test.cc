#include "cli/commands.h"

#include <catch2/catch.hpp>
#include <cmath>
#include <sstream>

#include "converter/json_file.h"
#include "converter/numpy.h"
#include "encoder/bfm.h"
#include "evaluation/text.h"
#include "runtime_min/threads.h"
#include "tests/support/random_graph.h"
#include "tests/support/scratch_folder.h"
#include "tests/support/tensors.h"

namespace bitfold::test {
namespace {

using Catch::Contains;

// A folder with model.bfm, a small classifier whose convolutions are layer0, layer2 and layer4, and data.npz.
struct CommandFolder : ScratchFolder {
  CommandFolder() {
    GraphMaker maker;
    ValueId x = maker.input({1, 4, 8, 8});
    x = maker.relu(maker.conv(x, {16, 4, 3, 3}));
    x = maker.relu(maker.conv(x, {16, 16, 3, 3}));
    std::ofstream model(path() / "model.bfm", std::ios::binary);
    write_bfm(maker.finish({maker.conv(x, {10, 16, 4, 4})}), model);
    std::ofstream data(path() / "data.npz", std::ios::binary);
    write_npz({{"x", random_tensor({40, 4, 8, 8}, 7)}}, data);
  }
  ~CommandFolder() { set_thread_count(0); }

  // A word that starts with @ is a path in the folder.
  int run(const std::string& line, const std::vector<std::string>& more = {}) {
    std::vector<std::string> words = split_text(line, " ");
    for (std::string& word : words) word = word.starts_with('@') ? (path() / word.substr(1)).string() : word;
    words.insert(words.end(), more.begin(), more.end());
    std::ostringstream results;
    std::ostringstream messages;
    const int code = run_command_line(words, results, messages);
    out = results.str();
    err = messages.str();
    UNSCOPED_INFO(line << '\n' << out << err);
    return code;
  }
  int quantize(const std::string& options) { return run("quantize @model.bfm --calibration @data.npz " + options); }
  bool has(const char* name) const { return std::filesystem::exists(path() / name); }
  JsonValue candidate(const char* report) const { return parse_json(read(report)).at("candidates").children.at(0); }

  std::string out;
  std::string err;
};

}  // namespace

TEST_CASE_METHOD(CommandFolder, "help shows examples, and bad usage exits 2") {
  CHECK(run("quantize --help") == kExitDone);
  CHECK_THAT(out, Contains("Examples") && Contains("--max-kl"));
  for (const char* line :
       {"", "quantise", "quantize @model.bfm", "convert @absent.onnx -o @a.bfm", "convert @model.bfm -o @a.txt",
        "quantize @model.bfm -o @a.bfm --max-kl 1", "quantize @model.bfm -o @a.bfm --report @a.pdf",
        "quantize @model.bfm -o @a.bfm --target openvino", "compare @model.bfm @model.bfm",
        "quantize @model.bfm -o @a.bfm --symmetric --asymmetric", "bench @model.bfm --jsn"}) {
    CHECK(run(line) == kExitBadInput);
    CHECK(out.empty());
  }
  CHECK_FALSE(has("a.bfm"));
}

TEST_CASE_METHOD(CommandFolder, "an output never overwrites an input") {
  const std::string before = read("model.bfm") + read("data.npz");
  write("recipe.json", "{}");
  CHECK(quantize("-o @./model.bfm") == kExitBadInput);
  CHECK(quantize("-o @a.bfm --recipe @recipe.json --report @recipe.json") == kExitBadInput);
  CHECK(run("run @model.bfm --data @data.npz -o @data.npz") == kExitBadInput);
  CHECK(read("model.bfm") + read("data.npz") == before);
}

TEST_CASE_METHOD(CommandFolder, "run writes one array per output, or one file per sample") {
  REQUIRE(run("run @model.bfm --data @data.npz -o @out.npz") == kExitDone);
  REQUIRE(run("run @model.bfm --data @data.npz -o @out") == kExitDone);
  const NumpyArray all = read_numpy(path() / "out.npz").at(0);
  CHECK(all.name == "value4");
  CHECK(all.whole.shape() == Shape{40, 1, 10, 1, 1});
  CHECK(read_numpy(path() / "out/data_00012.npz").at(0).whole.load().to_floats() == all.row(12).to_floats());
  for (const std::string cut : {"@model.bfm --outputs value1,value3", "@model.bfm --outputs value1 value3",
                                "--outputs value1 --outputs value3 @model.bfm"}) {
    REQUIRE(run("run " + cut + " --data @data.npz -o @two.npz") == kExitDone);
    CHECK(read_numpy(path() / "two.npz").at(1).name == "value3");
  }
  REQUIRE(run("run @model.bfm --outputs value1 --data @data.npz -o @middle.npz") == kExitDone);
  REQUIRE(run("run @model.bfm --inputs value1 --data @middle.npz -o @end.npz") == kExitDone);
  CHECK(sqnr(all.whole.load(), read_numpy(path() / "end.npz").at(0).whole.load()) > 100);
}

TEST_CASE_METHOD(CommandFolder, "the same input gives the same bytes and figures on any number of threads") {
  REQUIRE(quantize("-o @a.bfm --threads 1 --report @a.json") == kExitDone);
  CHECK_THAT(out, Contains("5 calibration samples held back"));
  REQUIRE(quantize("-o @b.bfm --threads 4 --report @b.json") == kExitDone);
  CHECK(read("a.bfm") == read("b.bfm"));
  CHECK(candidate("a.json").at("outputs").dump() == candidate("b.json").at("outputs").dump());
  REQUIRE(run("inspect @a.bfm --json") == kExitDone);
  CHECK(parse_json(out).at("layers").children.at(1).at("bits").as_int() == 8);
  REQUIRE(run("bench @a.bfm --json --runs 1") == kExitDone);
  CHECK(parse_json(out).at("median_ms").as_number() > 0);
}

TEST_CASE_METHOD(CommandFolder, "without data, the summary says that accuracy was not measured") {
  CHECK(run("quantize @model.bfm -o @a.bfm") == kExitDone);
  CHECK_THAT(out, Contains("not measured") && Contains("hybrid"));
}

TEST_CASE_METHOD(CommandFolder, "a layer that magnifies its rounding gets float arithmetic, unless the mode is given") {
  // The first layer cancels what all its inputs share, which is most of their range.
  GraphMaker maker;
  const ValueId x = maker.input({1, 2, 8, 8});
  const ValueId difference =
      maker.add(op::ConvT{}, {x, maker.graph.add_constant(Tensor::of<float>({2, 2, 1, 1}, {1, -1, -1, 1}))});
  const Graph graph = maker.finish({maker.conv(maker.relu(difference), {8, 2, 3, 3})});
  const Tensor samples = random_tensor({48, 2, 8, 8}, 3);
  const Tensor shared = random_tensor({48, 64}, 4, -60, 60);
  for (int64_t i = 0; i < samples.size(); ++i) samples.data<float>()[i] += shared.data<float>()[i / 128 * 64 + i % 64];
  {
    std::ofstream model(path() / "model.bfm", std::ios::binary);
    write_bfm(graph, model);
    std::ofstream data(path() / "data.npz", std::ios::binary);
    write_npz({{"x", samples}}, data);
  }
  CHECK(quantize("-o @static.bfm --min-sqnr 25 --mode static") == kExitMissedGate);
  REQUIRE(quantize("-o @a.bfm --min-sqnr 25 --save-recipe @recipe.json") == kExitDone);
  CHECK_THAT(out, Contains("1 layer weight-only") && Contains("1 layer static"));
  CHECK(quantize("-o @b.bfm --min-sqnr 25 --recipe @recipe.json") == kExitDone);
}

TEST_CASE_METHOD(CommandFolder, "a model that stays mostly float is warned of") {
  GraphMaker maker;
  const ValueId x = maker.input({300, 2});
  {
    std::ofstream model(path() / "model.bfm", std::ios::binary);
    write_bfm(maker.finish({maker.add(op::MatMulT{}, {maker.weights({300, 300}), x})}), model);
  }
  CHECK(run("quantize @model.bfm -o @a.bfm") == kExitDone);
  CHECK_THAT(err, Contains("100% of the model's constants stay in float") && Contains("300x300"));
}

TEST_CASE_METHOD(CommandFolder, "infinity in the calibration data is warned of") {
  const Tensor samples = random_tensor({2, 4, 8, 8}, 7);
  samples.values<float>()[0] = INFINITY;
  std::ostringstream bytes;
  write_npz({{"x", samples}}, bytes);
  write("infinite.npz", bytes.str());
  CHECK(run("quantize @model.bfm -o @a.bfm --calibration @infinite.npz --eval @data.npz") == kExitDone);
  CHECK_THAT(err, Contains("look for infinity"));
}

TEST_CASE_METHOD(CommandFolder, "a full disk exits 3 and names the output") {
  std::filesystem::create_symlink("/dev/full", path() / "full.npz");
  CHECK(run("run @model.bfm --data @data.npz -o @full.npz") == kExitFault);
  CHECK_THAT(err, Contains("full.npz"));
}

TEST_CASE_METHOD(CommandFolder, "a missed gate writes the reports and no model, and names a fix that works") {
  write("bad.json", R"({"layers": [{"name": "layer2", "bits": 2}]})");
  write("a.bfm", "earlier");
  REQUIRE(quantize("-o @a.bfm --recipe @bad.json --min-sqnr 25 --report @r.json --report @r.xml --report @r.md") ==
          kExitMissedGate);
  CHECK(read("a.bfm") == "earlier");
  CHECK_THAT(err, Contains("'layer2'"));
  CHECK_THAT(read("r.xml"), Contains("failures=\"1\""));
  CHECK_THAT(read("r.md"), Contains("FAILED"));
  const JsonValue worst = candidate("r.json").at("worst_layers").children.at(0);
  CHECK(worst.at("weight_sqnr").as_number() < worst.at("activation_sqnr").as_number() - 10);
  write("fixed.json", R"({"layers": [{"name": "layer2", "bits": 2}, )" + worst.at("fix").dump() + "]}");
  CHECK(quantize("-o @a.bfm --recipe @fixed.json --min-sqnr 25") == kExitDone);
  CHECK(quantize("-o @b.bfm --max-size 100") == kExitMissedGate);
  CHECK_FALSE(has("b.bfm"));
}

TEST_CASE_METHOD(CommandFolder, "an earlier report catches a regression") {
  REQUIRE(quantize("-o @a.bfm --eval @data.npz --report @earlier.json") == kExitDone);
  CHECK(run("compare @model.bfm @a.bfm --data @data.npz --baseline @earlier.json") == kExitDone);
  CHECK(quantize("-o @a.bfm --eval @data.npz --bits 3 --baseline @earlier.json") == kExitMissedGate);
  CHECK_THAT(err, Contains("SQNR went from"));
}

TEST_CASE_METHOD(CommandFolder, "the user's command is given both models' outputs") {
  const std::string line = "compare @model.bfm @model.bfm --data @data.npz --metric-command";
  const std::string count = R"(count() { find "$@" -name '*.npz' | wc -l; }; count)";
  CHECK(run(line, {count, "--min-metric", "80"}) == kExitDone);
  CHECK(run(line, {count, "--max-metric", "79"}) == kExitMissedGate);
  CHECK(run(line, {"false"}) == kExitBadInput);
}

TEST_CASE_METHOD(CommandFolder, "saved ranges stand in for calibration data, and a saved recipe for options") {
  REQUIRE(quantize("-o @a.bfm --bits 6 --save-ranges @ranges.json --save-recipe @recipe.json") == kExitDone);
  CHECK(run("quantize @model.bfm -o @b.bfm --ranges @ranges.json --eval @data.npz --min-sqnr 25") == kExitDone);
  CHECK_THAT(out, Contains("static"));
  REQUIRE(quantize("-o @c.bfm --recipe @recipe.json") == kExitDone);
  CHECK(read("a.bfm") == read("c.bfm"));
}

TEST_CASE_METHOD(CommandFolder, "weight-only outputs share one fit, and each is measured") {
  REQUIRE(quantize("-o @a.bfm -o @a.onnx -o @a.mnn --mode weight-only --bits 4 --report @r.json") == kExitDone);
  const JsonValue report = parse_json(read("r.json"));
  const auto sqnr_in = [](const JsonValue& model) { return model.at("outputs").children.at(0).at("sqnr").as_number(); };
  REQUIRE(report.at("candidates").children.size() == 3);
  for (const JsonValue& model : report.at("candidates").children) {
    CHECK(sqnr_in(model) == Approx(sqnr_in(candidate("r.json"))).margin(0.01));
    CHECK(std::filesystem::file_size(model.at("path").text) == static_cast<uint64_t>(model.at("bytes").as_int()));
  }
}

}  // namespace bitfold::test
