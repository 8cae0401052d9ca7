#include "evaluation/data.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <deque>
#include <mutex>

#include "converter/import/unreadable.h"
#include "evaluation/data_files.h"
#include "evaluation/text.h"
#include "graph/mapped_file.h"

namespace bitfold {
namespace {

namespace fs = std::filesystem;

std::string name_inside(const fs::path& file, const fs::path& data) {
  return (file == data ? file.filename() : file.lexically_relative(data)).string();
}

std::vector<Value> input_values(const Graph& graph) {
  std::vector<Value> inputs;
  for (const ValueId id : graph.inputs) inputs.push_back(graph[id]);
  return inputs;
}

template <class Named>
std::string quoted_names(const std::vector<Named>& items) {
  std::vector<std::string> names;
  for (const Named& item : items) names.push_back("'" + item.name + "'");
  return fmt::to_string(fmt::join(names, ", "));
}

// The array for each input. Others, such as labels that were saved with them, are left alone.
template <class Array>
std::vector<Array> arrays_for_inputs(const std::vector<Array>& arrays, const std::vector<Value>& inputs) {
  if (std::ranges::all_of(arrays, [](const Array& array) { return array.name.empty(); })) {
    require(arrays.size() == inputs.size(),
            "the model has the inputs {}; give one array for each, by name, as in a .npz", quoted_names(inputs));
    return arrays;
  }
  if (arrays.size() == 1 && inputs.size() == 1) return arrays;
  std::vector<Array> chosen;
  for (const Value& input : inputs) {
    const auto found = std::ranges::find(arrays, input.name, &Array::name);
    if (found == arrays.end()) fail("has no array for input '{}', only {}", input.name, quoted_names(arrays));
    chosen.push_back(*found);
  }
  return chosen;
}

// The shape with its batch axis of 1 added or dropped, if it then suits the input.
std::optional<Shape> shape_for_input(Shape shape, const Value& input) {
  if (!input.shape) return shape;
  const Shape& wanted = *input.shape;
  if (shape.size() + 1 == wanted.size()) shape.insert(shape.begin(), 1);
  if (shape.size() == wanted.size() + 1 && shape[0] == 1) shape.erase(shape.begin());
  const auto suits = [](int64_t dim, int64_t declared) { return declared == kFreeDim || dim == declared; };
  return std::ranges::equal(shape, wanted, suits) ? std::optional(shape) : std::nullopt;
}

// Whether every array suits its input once its first `skipped` axes are taken off.
bool arrays_suit(const std::vector<NumpyArray>& arrays, const std::vector<Value>& inputs, ptrdiff_t skipped) {
  return std::ranges::equal(arrays, inputs, [&](const NumpyArray& array, const Value& input) {
    const Shape& shape = array.whole.shape();
    return std::ssize(shape) >= skipped && shape_for_input({shape.begin() + skipped, shape.end()}, input);
  });
}

Tensor fit_tensor(const Tensor& given, const Value& input) {
  const std::optional<Shape> shape = shape_for_input(given.shape(), input);
  if (!shape) {
    fail("input '{}' takes shape {}, with or without a batch axis of 1, and the sample has {}", input.name,
         to_string(*input.shape), to_string(given.shape()));
  }
  const Tensor tensor = given.reshaped(*shape).cast(input.dtype);
  if (input.dtype == DType::F32) {
    require(std::ranges::none_of(tensor.values<float>(), [](float value) { return std::isnan(value); }),
            "the data for input '{}' holds NaN", input.name);
  } else if (given.dtype() != input.dtype) {
    require(std::ranges::equal(tensor.cast(DType::F64).values<double>(), given.cast(DType::F64).values<double>()),
            "input '{}' takes {}, which cannot hold the sample's {} values", input.name, to_string(input.dtype),
            to_string(given.dtype()));
  }
  return tensor;
}

std::vector<Tensor> fit_arrays(const NamedSample& sample, const std::vector<Value>& inputs) {
  std::vector<Tensor> tensors;
  for (const NamedTensor& array : arrays_for_inputs(sample, inputs)) {
    tensors.push_back(fit_tensor(array.tensor, inputs[tensors.size()]));
  }
  return tensors;
}

class GivenSamples final : public SampleSource {
 public:
  GivenSamples(std::vector<NamedSample> samples, std::vector<Value> inputs)
      : samples_(std::move(samples)), inputs_(std::move(inputs)) {}

  size_t size() const override { return samples_.size(); }
  std::string name(size_t index) const override { return fmt::format("sample {}", index); }
  std::vector<Tensor> load(size_t index) const override {
    return in_context(name(index), [&] { return fit_arrays(samples_[index], inputs_); });
  }

 private:
  std::vector<NamedSample> samples_;
  std::vector<Value> inputs_;
};

class ImageSamples final : public SampleSource {
 public:
  ImageSamples(fs::path root, std::vector<fs::path> files, ImageInput input)
      : root_(std::move(root)), files_(std::move(files)), input_(std::move(input)) {}

  size_t size() const override { return files_.size(); }
  std::string name(size_t index) const override { return name_inside(files_[index], root_); }
  std::vector<Tensor> load(size_t index) const override {
    return {in_context(files_[index].string(), [&] {
      const MappedFile file(files_[index]);
      refuse_placeholder(file);
      return input_.load(file.bytes());
    })};
  }

 private:
  fs::path root_;
  std::vector<fs::path> files_;
  ImageInput input_;
};

class NumpySamples final : public SampleSource {
 public:
  NumpySamples(fs::path root, std::vector<fs::path> files, std::vector<Value> inputs)
      : root_(std::move(root)), files_(std::move(files)), inputs_(std::move(inputs)) {
    for (size_t file = 0; file < files_.size(); ++file) starts_.push_back(starts_.back() + open(file)->count);
  }

  size_t size() const override { return starts_.back(); }

  std::string name(size_t index) const override {
    const size_t file = file_of(index);
    return name_inside(files_[file], root_) + position(file, index);
  }

  std::vector<Tensor> load(size_t index) const override {
    const size_t file = file_of(index);
    const auto opened = open(file);
    return in_context(files_[file].string() + position(file, index), [&] {
      std::vector<Tensor> tensors;
      for (const NumpyArray& array : opened->arrays) {
        const Tensor given =
            opened->stacked ? array.row(static_cast<int64_t>(index - starts_[file])) : array.whole.load();
        tensors.push_back(fit_tensor(given, inputs_[tensors.size()]));
      }
      return tensors;
    });
  }

 private:
  // A folder may hold more files than a process may keep open.
  static constexpr size_t kOpenFiles = 32;

  struct File {
    size_t index = 0;
    std::vector<NumpyArray> arrays;
    bool stacked = true;  // false for one sample that was saved with no axis to count it
    size_t count = 1;
  };

  size_t file_of(size_t index) const {
    return static_cast<size_t>(std::ranges::upper_bound(starts_, index) - starts_.begin()) - 1;
  }

  std::string position(size_t file, size_t index) const {
    return starts_[file + 1] - starts_[file] > 1 ? fmt::format("[{}]", index - starts_[file]) : "";
  }

  File read(size_t index) const {
    File file{.index = index, .arrays = arrays_for_inputs(read_numpy(files_[index]), inputs_)};
    file.stacked = arrays_suit(file.arrays, inputs_, 1) || !arrays_suit(file.arrays, inputs_, 0);
    if (!file.stacked || file.arrays.empty()) return file;
    for (const NumpyArray& array : file.arrays) {
      const Shape& shape = array.whole.shape();
      const Shape& first = file.arrays[0].whole.shape();
      require(!shape.empty(),
              "holds a single value or a pickled object where an array of samples belongs; save arrays by name with "
              "numpy.savez");
      require(shape[0] == first[0], "the first axis counts samples, but array '{}' has shape {} and '{}' has {}",
              array.name, to_string(shape), file.arrays[0].name, to_string(first));
      file.count = static_cast<size_t>(shape[0]);
    }
    return file;
  }

  std::shared_ptr<const File> open(size_t index) const {
    const std::lock_guard lock(mutex_);
    for (const auto& file : recent_) {
      if (file->index == index) return file;
    }
    if (recent_.size() == kOpenFiles) recent_.pop_front();
    return recent_.emplace_back(
        std::make_shared<File>(in_context(files_[index].string(), [&] { return read(index); })));
  }

  fs::path root_;
  std::vector<fs::path> files_;
  std::vector<Value> inputs_;
  std::vector<size_t> starts_{0};
  mutable std::mutex mutex_;
  mutable std::deque<std::shared_ptr<const File>> recent_;
};

// How many samples the file would give, going by shapes alone.
int64_t samples_in_file(const fs::path& file, const std::vector<Value>& inputs) {
  try {
    if (is_image_file(file)) {
      if (inputs.size() != 1) return 0;
      const ImageInput takes_images(inputs[0], {});
      return 1;
    }
    const std::vector<NumpyArray> arrays = arrays_for_inputs(read_numpy(file), inputs);
    if (!arrays.empty() && arrays_suit(arrays, inputs, 1)) return arrays[0].whole.shape()[0];
    return arrays_suit(arrays, inputs, 0) ? 1 : 0;
  } catch (const InputError&) {
    return 0;
  }
}

// A mean image or a preview fits the model as well as a sample does, so a few are let pass by their names.
void refuse_mixed_samples(const fs::path& path, const DataListing& listing, const std::vector<Value>& inputs) {
  constexpr int kMostSideFiles = 4;
  int side_files = 0;
  for (const fs::path& file : listing.others) {
    const int64_t count = samples_in_file(file, inputs);
    if (count == 0 || (count == 1 && has_side_file_name(file) && ++side_files <= kMostSideFiles)) continue;
    const auto plain = std::ranges::find_if_not(listing.files, has_side_file_name);
    const std::string chosen = name_inside(plain != listing.files.end() ? *plain : listing.files[0], path);
    fail(
        "{}: the folder holds both images and arrays, such as '{}' and '{}', and it is unclear which are the samples; "
        "move one kind out, or name one file",
        path.string(), chosen, name_inside(file, path));
  }
}

std::unique_ptr<SampleSource> open_data_files(const fs::path& path, const Graph& graph, const ImageOptions& images) {
  DataListing listing = list_data(path);
  refuse_mixed_samples(path, listing, input_values(graph));
  std::vector<fs::path>& files = listing.files;
  if (!is_image_file(files[0])) return std::make_unique<NumpySamples>(path, std::move(files), input_values(graph));
  ImageInput input = in_context(path.string(), [&] {
    require(graph.inputs.size() == 1, "images serve a model with one input, and this one has {}; use .npz data",
            quoted_names(input_values(graph)));
    return ImageInput(graph[graph.inputs[0]], images);
  });
  return std::make_unique<ImageSamples>(path, std::move(files), std::move(input));
}

}  // namespace

bool holds_images(const Data& data) { return !data.path.empty() && is_image_file(list_data(data.path).files[0]); }

std::unique_ptr<SampleSource> open_data(const Data& data, const Graph& graph, const ImageOptions& images) {
  auto samples = data.path.empty() ? std::make_unique<GivenSamples>(data.samples, input_values(graph))
                                   : open_data_files(data.path, graph, images);
  require(samples->size() > 0, "{}: holds no samples", data.path.empty() ? "the data" : data.path.string());
  samples->load(0);
  return samples;
}

std::vector<Tensor> fit_sample(const NamedSample& sample, const Graph& graph) {
  return fit_arrays(sample, input_values(graph));
}

}  // namespace bitfold
