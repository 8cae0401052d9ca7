// Users' data, as samples for one model.
#pragma once

#include <filesystem>
#include <memory>
#include <vector>

#include "converter/numpy.h"
#include "evaluation/image.h"
#include "evaluation/samples.h"

namespace bitfold {

// Arrays by input name or, if all their names are empty, in the inputs' order. Each may lack its batch axis of 1.
using NamedSample = std::vector<NamedTensor>;

// A file or folder, or else samples in memory.
struct Data {
  std::filesystem::path path;
  std::vector<NamedSample> samples;

  bool empty() const { return path.empty() && samples.empty(); }
};

bool holds_images(const Data& data);

// Samples get the types and ranks of the graph's inputs. Fails at once if the first does not fit them.
// A sample's name is its file's path inside the folder, with "[index]" after it where the file holds several.
std::unique_ptr<SampleSource> open_data(const Data& data, const Graph& graph, const ImageOptions& images);

// One sample with the types and ranks of the graph's inputs, in their order.
std::vector<Tensor> fit_sample(const NamedSample& sample, const Graph& graph);

}  // namespace bitfold
