#include "pipeline/batch.h"

#include <catch2/catch.hpp>

#include "converter/json_file.h"
#include "graph/error.h"
#include "tests/support/scratch_folder.h"

namespace bitfold {
namespace {

using Catch::Contains;
using BatchResult = BatchOutcome::Status;

struct BatchFolder : test::ScratchFolder {
  BatchFolder() { std::filesystem::copy_file("examples/fashion-mnist/model.onnx", *this / "model.onnx"); }

  std::vector<BatchOutcome> run(const std::string& manifest, BatchOptions options = {}) const {
    options.manifest = write("zoo.json", manifest);
    return run_batch(options);
  }
};

// A letter per job: passed, unchanged, gate, input or fault.
std::string batch_letters(const std::vector<BatchOutcome>& outcomes) {
  std::string letters;
  for (const BatchOutcome& outcome : outcomes) {
    letters += outcome.unchanged ? 'u' : "pgif"[static_cast<size_t>(outcome.status)];
  }
  return letters;
}

std::string converting(const std::string& jobs) {
  return R"({"defaults": {"command": "convert", "model": "model.onnx", "bits": 4}, "jobs": [)" + jobs + "]}";
}

TEST_CASE("A batch goes on past failures, and exits with the worst") {
  const BatchFolder folder;
  const auto outcomes = folder.run(converting(R"(
      {"output": "a.bfm", "model": "missing.onnx"},
      {"output": "b.bfm", "inptu-shape": "x=1"},
      {"output": "c.bfm", "command": "quantize", "max-size": 10},
      {"output": "d.bfm"})"));
  CHECK(batch_letters(outcomes) == "iigp");
  CHECK_THAT(outcomes[0].message, Contains("missing.onnx"));
  CHECK_THAT(outcomes[1].message, Contains("line 3") && Contains("input-shape"));
  CHECK(batch_exit_code(outcomes) == 2);
  CHECK(!exists(folder / "c.bfm"));
  CHECK(exists(folder / "d.bfm"));
}

TEST_CASE("A job is skipped only while its settings, inputs and outputs are unchanged") {
  const BatchFolder folder;
  const std::string manifest = converting(R"({"output": "a.bfm"}, {"output": "b.bfm", "model": "a.bfm"})");
  CHECK(batch_letters(folder.run(manifest)) == "pp");
  CHECK(batch_letters(folder.run(manifest)) == "uu");
  CHECK(batch_letters(folder.run(manifest, {.force = true})) == "pp");
  folder.write("b.bfm", "damaged");
  CHECK(batch_letters(folder.run(manifest)) == "up");
  remove(folder / "a.bfm");
  CHECK(batch_letters(folder.run(manifest)) == "pu");
  CHECK(batch_letters(folder.run(converting(
            R"({"output": "a.bfm", "command": "quantize"}, {"model": "a.bfm", "output": "b.bfm"})"))) == "pp");
}

TEST_CASE("A job does not take a stale file for the output of a job that failed") {
  const BatchFolder folder;
  const std::string second = R"({"output": "b.bfm", "model": "./a.bfm"})";
  folder.run(converting(R"({"output": "a.bfm"},)" + second));
  for (const std::string first : {R"({"output": "a.bfm", "model": "gone"},)", R"({"output": "a.bfm", "typo": 1},)"}) {
    const auto outcomes = folder.run(converting(first + second));
    CHECK(batch_letters(outcomes) == "ii");
    CHECK_THAT(outcomes[1].message, Contains("needs 'a.bfm'"));
  }
}

TEST_CASE("Shards keep linked jobs together, and collecting sums them up") {
  const BatchFolder folder;
  const std::string manifest = converting(R"({"output": "a.bfm"}, {"output": "b.bfm", "model": "a.bfm"},
                                             {"output": "c.bfm"}, {"output": "d.bfm"})");
  CHECK(batch_letters(folder.run(manifest, {.shard = 1, .shards = 2})) == "ppp");
  CHECK(batch_letters(folder.run(manifest, {.collect = true})) == "ppfp");
  CHECK(batch_letters(folder.run(manifest, {.shard = 2, .shards = 2})) == "p");
  CHECK(batch_letters(folder.run(manifest, {.collect = true})) == "pppp");
  CHECK_THROWS_AS(folder.run(manifest, {.shard = 0, .shards = 2}), InputError);
}

TEST_CASE("A manifest whose jobs would spoil each other is refused whole") {
  const BatchFolder folder;
  CHECK_THROWS_WITH(folder.run(converting(R"({"output": "a.bfm"}, {"output": "x/../a.bfm"})")), Contains("both write"));
  CHECK_THROWS_WITH(folder.run(converting(R"({"output": "a.bfm"}, {"output": "model.onnx", "model": "a.bfm"})")),
                    Contains("earlier job"));
  CHECK_THROWS_WITH(folder.run(converting(R"({"output": "zoo.json"})")), Contains("the manifest"));
  CHECK_THROWS_WITH(folder.run(converting(R"({"output": "a.bfm", "name": "x"}, {"output": "b.bfm", "name": "x"})")),
                    Contains("named 'x'"));
  CHECK_THROWS_WITH(folder.run(R"({"defaults": {"bitz": 4}, "jobs": [{}]})"), Contains("'bits'"));
  CHECK_THROWS_WITH(folder.run(R"({"version": 2, "jobs": [{}]})"), Contains("up to version 1"));
  CHECK_THROWS_AS(folder.run(converting(R"({"output": "a.bfm"})"), {.reports = {folder / "zoo.json"}}), InputError);
  CHECK(!exists(folder / "a.bfm"));
}

TEST_CASE("Batch summaries show names as text") {
  const std::vector<BatchOutcome> outcomes = {
      {"<b>|\"x\"", BatchResult::MissedGate, false, "<i>\n", {{"a.bfm", 1000, 30.5, 0.01, -0.5}}}};
  for (const char* name : {"s.html", "s.xml", "s.md"}) {
    CHECK_THAT(render_batch_report(outcomes, name), !Contains("<b>|") && !Contains("<i>"));
  }
  const JsonValue document = parse_json(render_batch_report(outcomes, "s.json"));
  CHECK(!document.at("passed").as_bool());
  CHECK(batch_summary({batch_outcome_from_json(document.at("jobs").as_array().at(0))}) == batch_summary(outcomes));
}

}  // namespace
}  // namespace bitfold
