#include "pipeline/options.h"

#include <catch2/catch.hpp>

#include "pipeline/parsing.h"
#include "pipeline/recipe.h"
#include "tests/support/scratch_folder.h"

namespace bitfold::test {

using Catch::Contains;

TEST_CASE("a job is built from JSON, with paths from its folder") {
  const Job job = job_from_json(Command::Quantize, parse_json(R"({
    "model": "models\\a.onnx", "output": ["a.bfm", "/b.onnx"], "mean": [1, 2, 3], "std": 255, "bgr": true, "bits": 4,
    "input_shape": {"x": [1, 3, null, 8]}, "max-size": "1.5MB", "labels": null, "recipe": {"block": 32}})"),
                                "zoo");
  CHECK(job.model == "zoo/models/a.onnx");
  CHECK(job.outputs == std::vector<std::filesystem::path>{"zoo/a.bfm", "/b.onnx"});
  CHECK(job.images.mean[2] == 3);
  CHECK(job.images.deviation[1] == 255);
  CHECK(job.images.bgr);
  CHECK(job.input_shapes.at(0).second == Shape{1, 3, kFreeDim, 8});
  CHECK(job.gates.max_size == 1'500'000U);
  CHECK(job.recipe_json == R"({"block":32})");
  CHECK(parse_size("2GiB") == uint64_t{2} << 30);
}

TEST_CASE("a bad option is named, with what is accepted") {
  Job job;
  CHECK_THROWS_WITH(set_option(job, "bits", "9"), Contains("--bits") && Contains("from 2 to 8"));
  CHECK_THROWS_WITH(set_option(job, "min-agreement", "99"), Contains("from 0 to 1"));
  CHECK_THROWS_WITH(set_option(job, "max-kl", "nan"), Contains("expected a number"));
  CHECK_THROWS_WITH(set_option(job, "std", "1,0,1"), Contains("divided by 0"));
  CHECK_THROWS_WITH(set_option(job, "calibraton", "x"), Contains("did you mean 'calibration'"));
}

TEST_CASE("a recipe of version 1 keeps its meaning, and is written back the same") {
  const Settings settings = parse_recipe(parse_json(R"({"version": 1, "mode": "weight-only", "bits": 4, "block": 32,
    "effort": "max", "layers": [{"name": ["a", "b*"], "mode": "float"}, {"type": "Gemm", "symmetric": false}]})"))
                                .settings;
  CHECK(settings.precision.mode == Mode::WeightOnly);
  CHECK(settings.precision.bits == 4);
  CHECK(settings.effort == Effort::Max);
  REQUIRE(settings.rules.size() == 3);
  CHECK(settings.rules[1].name == "b*");
  CHECK(settings.rules[1].precision.mode == Mode::Float);
  const Settings again = parse_recipe(parse_json(recipe_to_json(settings))).settings;
  CHECK(again.precision.block == 32);
  CHECK(again.rules.at(2).type == "Gemm");
  CHECK(again.rules.at(2).precision.symmetric == false);
}

TEST_CASE("a recipe's faults are given with their line") {
  const auto read = [](const char* text) { parse_recipe(parse_json(text)); };
  CHECK_THROWS_WITH(read("{\n\"layers\": [\n{\"name\": \"a\", \"bitz\": 4}]}"),
                    Contains("line 3") && Contains("'bits'"));
  CHECK_THROWS_WITH(read("{\"bits\": 4,\n\"bits\": 8}"), Contains("line 2") && Contains("twice"));
  CHECK_THROWS_WITH(read("{\"bits\": 4,\n}"), Contains("line 2") && Contains("comma"));
  CHECK_THROWS_WITH(read("{\n\"bits\": 1\n}"), Contains("line 2") && Contains("from 2 to 8"));
  CHECK_THROWS_WITH(read(R"({"layers": [{"bits": 4}]})"), Contains("needs a \"name\""));
  CHECK_THROWS_WITH(read(R"({"version": 2, "new": 1})"), Contains("later release"));
  CHECK_THROWS_WITH(parse_json(std::string(100000, '[')), Contains("nested"));
}

TEST_CASE("JSON is read as Windows editors save it") {
  const ScratchFolder folder;
  const std::string text = "// mine\r\n{\"bits\": 3}\r\n";
  std::string wide = "\xFF\xFE";
  for (const char letter : text) wide += {letter, '\0'};
  for (const std::string& file : {"\xEF\xBB\xBF" + text, wide}) {
    CHECK(parse_recipe(read_json_file(folder.write("recipe.json", file))).settings.precision.bits == 3);
  }
}

TEST_CASE("saved ranges come back exactly") {
  const auto ranges = parse_ranges(parse_json(
      ranges_to_json({{.name = "a\"", .ranges = {{-0.1F, 1e-7F}}}, {.name = "b", .ranges = {{0, 1}, {0, 2}}}})));
  CHECK(ranges.at("a\"").at(0).min == -0.1F);
  CHECK(ranges.at("a\"").at(0).max == 1e-7F);
  CHECK(ranges.at("b").at(1).max == 2);
  CHECK_THROWS_WITH(parse_ranges(parse_json(R"({"version": 1, "ranges": {"x": [2, 1]}})")), Contains("\"x\""));
}

}  // namespace bitfold::test
