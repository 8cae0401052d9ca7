#include "encoder/mapped_stream.h"

namespace bitfold {
namespace {

// As the deleter, this travels with the weights wherever they are shared.
struct StreamSource {
  Constant stream;

  void operator()(const PackedWeights* weights) const { std::default_delete<const PackedWeights>()(weights); }
};

}  // namespace

std::shared_ptr<const PackedWeights> with_mapped_stream(PackedWeights weights, Constant stream) {
  weights.stream = stream.load();
  return {new PackedWeights(std::move(weights)), StreamSource{std::move(stream)}};
}

void release_mapped_stream(const std::shared_ptr<const PackedWeights>& weights) {
  // A mapped constant gives up its pages whenever a view of it is dropped.
  if (const auto* source = std::get_deleter<StreamSource>(weights)) source->stream.load();
}

}  // namespace bitfold
