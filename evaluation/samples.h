// Inputs for a model, pulled one sample at a time so that the data never has to fit in memory.
#pragma once

#include <string>
#include <utility>
#include <vector>

#include "graph/tensor.h"

namespace bitfold {

class SampleSource {
 public:
  virtual ~SampleSource() = default;

  virtual size_t size() const = 0;
  // One tensor per graph input, in the graph's order, batch axis included. Several threads may call it at once.
  // Sources that read users' data fail on NaN, naming the sample.
  virtual std::vector<Tensor> load(size_t index) const = 0;
  // For messages and reports, such as "cat.jpg" or "inputs.npz[12]".
  virtual std::string name(size_t index) const = 0;
};

class MemorySamples final : public SampleSource {
 public:
  explicit MemorySamples(std::vector<std::vector<Tensor>> samples) : samples_(std::move(samples)) {}

  size_t size() const override { return samples_.size(); }
  std::vector<Tensor> load(size_t index) const override { return samples_[index]; }
  std::string name(size_t index) const override { return "sample " + std::to_string(index); }

 private:
  std::vector<std::vector<Tensor>> samples_;
};

// Some samples of a source, which must outlive this.
class SampleSubset final : public SampleSource {
 public:
  SampleSubset(const SampleSource& source, std::vector<size_t> indices)
      : source_(source), indices_(std::move(indices)) {}

  size_t size() const override { return indices_.size(); }
  std::vector<Tensor> load(size_t index) const override { return source_.load(indices_[index]); }
  std::string name(size_t index) const override { return source_.name(indices_[index]); }

 private:
  const SampleSource& source_;
  std::vector<size_t> indices_;
};

// At most `count` rising indices below `total`, evenly apart: files often come sorted by class.
inline std::vector<size_t> spread_evenly(size_t total, size_t count) {
  std::vector<size_t> indices(count < total ? count : total);
  for (size_t i = 0; i < indices.size(); ++i) indices[i] = (2 * i + 1) * total / (2 * indices.size());
  return indices;
}

}  // namespace bitfold
