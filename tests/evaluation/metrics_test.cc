#include <catch2/catch.hpp>
#include <cmath>

#include "evaluation/gates.h"
#include "evaluation/statistics.h"
#include "evaluation/task_metrics.h"
#include "evaluation/text.h"
#include "evaluation/tokens.h"
#include "tests/support/tensors.h"

namespace bitfold::test {
namespace {

Tensor row_of_scores(const std::vector<float>& scores) { return Tensor::of({1, std::ssize(scores)}, scores); }

// Four channels of coordinates, and one of scores.
Tensor boxes_and_scores() {
  const Tensor tensor = random_tensor({1, 5, 8, 8}, 1, 0, 300);
  for (float& score : tensor.values<float>().subspan(4 * 64)) score /= 300;
  return tensor;
}

}  // namespace

TEST_CASE("KL is the same from logits and from probabilities") {
  const double expected = 0.75 * std::log(1.5) + 0.25 * std::log(0.5);
  CHECK(*OutputStatistics(row_of_scores({0.75F, 0.25F}), row_of_scores({0.5F, 0.5F})).metrics("").kl ==
        Approx(expected));
  CHECK(*OutputStatistics(row_of_scores({2 + std::log(3.0F), 2}), row_of_scores({7, 7})).metrics("").kl ==
        Approx(expected));
}

TEST_CASE("figures are pooled over samples") {
  OutputStatistics total;
  total.add({row_of_scores({3, 4}), row_of_scores({3, 4}), {.label = 1}});
  total.add({row_of_scores({0, 0}), row_of_scores({0, 0.5F}), {.label = 0}});
  const OutputMetrics metrics = total.metrics("y");
  CHECK(*metrics.sqnr == Approx(20));
  CHECK(*metrics.cosine == Approx(5 / std::sqrt(25.25)));
  CHECK(metrics.agreement == 0.5);
  CHECK(metrics.top1->reference == 100);
  CHECK(metrics.top1->candidate == 50);
  CHECK(metrics.top1->change_low < -50);
  CHECK(metrics.top1->change_high > 0);
  CHECK(metrics.collapse.empty());
}

TEST_CASE("a dead channel is a collapse, however good the whole looks") {
  const Tensor reference = boxes_and_scores();
  const Tensor candidate = reference.clone();
  for (float& value : candidate.values<float>()) value *= 1.05F;
  CHECK(OutputStatistics(reference, candidate).collapse().empty());
  for (float& value : candidate.values<float>().subspan(4 * 64)) value = 0;
  const OutputMetrics metrics = OutputStatistics(reference, candidate).metrics("y");
  CHECK(*metrics.cosine > 0.9999);
  CHECK_THAT(metrics.collapse, Catch::Contains("channel 4 of axis 1"));
}

TEST_CASE("noise on a blank page is no collapse, but a NaN is") {
  const Tensor blank = random_tensor({1, 1, 8, 8}, 1, 0, 1e-4F);
  const Tensor other = random_tensor({1, 1, 8, 8}, 2, 0, 1e-3F);
  CHECK(OutputStatistics(blank, other).collapse().empty());
  blank.data<float>()[0] = other.data<float>()[0] = -INFINITY;
  CHECK(OutputStatistics(blank, other).collapse().empty());
  other.data<float>()[1] = NAN;
  CHECK_THAT(OutputStatistics(blank, other).collapse(), Catch::Contains("NaN"));
}

TEST_CASE("detections are matched by overlap, not by position") {
  const Tensor reference = Tensor::of<float>({2, 6}, {1, 0.9F, 0, 0, 10, 10, 2, 0.8F, 20, 20, 30, 30});
  const Tensor swapped = Tensor::of<float>({2, 6}, {2, 0.9F, 21, 20, 30, 30, 1, 0.8F, 0, 0, 10, 11});
  const auto kept = [&](const Tensor& candidate) {
    return OutputStatistics(reference, candidate, {.kind = OutputKind::Detections}).metrics("").agreement;
  };
  CHECK(kept(swapped) == 1);
  CHECK(kept(swapped.rows(0, 1)) == 0.5);
}

TEST_CASE("perplexity leaves padding out") {
  Graph graph;
  for (const char* name : {"input_ids", "attention_mask"}) graph.add_input(name, DType::I64, Shape{1, 3});
  const Tensor mask = Tensor::of<int64_t>({1, 3}, {1, 1, 0}).cast(GENERATE(DType::I64, DType::F32));
  const Tokens tokens(graph, {Tensor::of<int64_t>({1, 3}, {0, 1, 0}), mask});
  const Tensor reference = Tensor::of<float>({1, 3, 2}, {0, 0, 1, 2, 3, 4});
  const Tensor candidate = Tensor::of<float>({1, 3, 2}, {std::log(3.0F), 0, 1, 2, 90, -90});
  const std::vector<int64_t> next = tokens.next_tokens(reference);
  CHECK(next == std::vector<int64_t>{1, kNoLabel});
  const OutputMetrics metrics =
      OutputStatistics(tokens.without_padding(reference), tokens.without_padding(candidate), {.next_tokens = next})
          .metrics("");
  CHECK(metrics.perplexity->reference == Approx(2));
  CHECK(metrics.perplexity->candidate == Approx(4));
  CHECK(*metrics.kl == Approx(std::log(4.0 / 3) / 4));
}

TEST_CASE("masks and text are judged by what they say") {
  CHECK(
      MaskOverlap(Tensor::of<float>({1, 1, 2, 2}, {1, 1, 1, 0}), Tensor::of<float>({1, 1, 2, 2}, {0.4F, 1, 0, 1}), 0.3)
          .iou() == 0.5);
  const auto spell = [](const std::vector<int>& steps) {
    const Tensor scores = Tensor::zeros(DType::F32, {1, std::ssize(steps), 4});
    for (size_t i = 0; i < steps.size(); ++i) scores.values<float>()[4 * i + static_cast<size_t>(steps[i])] = 1;
    return scores;
  };
  CHECK(CharacterErrors(spell({1, 1, 0, 1, 2, 3}), spell({1, 0, 1, 2, 2, 3}), 0).rate() == 0);
  CHECK(CharacterErrors(spell({1, 1, 0, 1, 2, 3}), spell({1, 1, 1, 1, 2, 3}), 0).rate() == 0.25);
}

TEST_CASE("the worst output counts, and a gate replaces the test for collapse") {
  const Comparison comparison{.outputs = {{.name = "a", .sqnr = 40}, {.name = "b", .sqnr = 4, .collapse = "dead"}}};
  CHECK_FALSE(check_accuracy(comparison, {}).at(0).passed);
  CHECK(check_accuracy(comparison, {.min_sqnr = 4}).at(0).passed);
  CHECK_THAT(check_accuracy(comparison, {.min_sqnr = 30}).at(0).message, Catch::Contains("'b'"));
  CHECK_FALSE(check_accuracy(comparison, {.min_sqnr = 30}).at(0).passed);
  CHECK_THROWS_WITH(check_accuracy(comparison, {.max_top1_drop = 1}), Catch::Contains("needs labels"));
}

TEST_CASE("users' text stays text") {
  CHECK(printable("é\x1B[2J\xFF") == "é\\x1b[2J\\xff");
  CHECK(escape_markup("<a b=\"c\">&") == "&#60;a b=&#34;c&#34;&#62;&#38;");
  CHECK(escape_markdown("a|![b](c)\n") == R"(a\|\!\[b\](c)\\x0a)");
}

}  // namespace bitfold::test
