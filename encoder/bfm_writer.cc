#include <map>
#include <ostream>
#include <stdexcept>
#include <unordered_map>

#include "encoder/bfm.h"
#include "encoder/bfm_layout.h"
#include "encoder/mapped_stream.h"
#include "schemas/model_generated.h"

namespace bitfold {
namespace {

using flatbuffers::Offset;
template <class T>
using VectorOffset = Offset<flatbuffers::Vector<T>>;

// Smaller tensors are aligned only for their type: padding them all would add a percent to a small 4-bit model.
constexpr int64_t kFullyAlignedFromBytes = 4096;

// The bytes that a constant takes in the data, and the multiple that its offset must be.
struct Footprint {
  int64_t size = 0;
  int64_t alignment = 1;
};

Footprint footprint_of(const Value& value) {
  if (const auto& packed = value.packed) {
    const auto width = static_cast<int64_t>(size_of(stored_scale_type(*packed)));
    return {(std::ssize(packed->scales) + std::ssize(packed->offsets)) * width + packed->stream.size(), width};
  }
  const auto width = static_cast<int64_t>(size_of(value.constant->dtype()));
  const int64_t size = value.constant->size() * width;
  return {size, size >= kFullyAlignedFromBytes ? BfmPreamble::kDataAlignment : width};
}

// Builds the header, and with it the place of every constant. Equal strings, shapes and attributes are stored once.
class BfmHeader {
 public:
  explicit BfmHeader(const Graph& graph) : offsets_(graph.values.size()) {
    std::vector<bool> is_public(graph.values.size());
    for (const ValueId id : graph.inputs) is_public[id] = true;
    for (const ValueId id : graph.outputs) is_public[id] = true;
    std::vector<Offset<bfm::Value>> values;
    for (size_t id = 0; id < graph.values.size(); ++id) {
      if (graph.values[id].is_constant()) offsets_[id] = place(footprint_of(graph.values[id]));
      values.push_back(add_value(graph.values[id], offsets_[id], is_public[id]));
    }
    const auto value_list = add_list(values);
    const auto nodes = add_nodes(graph.nodes);
    const auto inputs = add_list(graph.inputs);
    const auto outputs = add_list(graph.outputs);
    builder_.Finish(bfm::CreateModel(builder_, value_list, nodes, inputs, outputs));
  }

  std::span<const std::byte> bytes() const {
    return std::as_bytes(std::span(builder_.GetBufferPointer(), builder_.GetSize()));
  }
  uint64_t offset(size_t id) const { return offsets_[id]; }
  BfmPreamble preamble() const {
    BfmPreamble preamble{.header_size = builder_.GetSize()};
    preamble.file_size = preamble.data_start() + static_cast<uint64_t>(data_size_);
    return preamble;
  }

 private:
  uint64_t place(Footprint footprint) {
    const int64_t offset = round_up(data_size_, footprint.alignment);
    data_size_ = offset + footprint.size;
    return static_cast<uint64_t>(offset);
  }

  template <class T>
  VectorOffset<T> add_list(const std::vector<T>& items) {
    return items.empty() ? 0 : builder_.CreateVector(items);
  }

  Offset<flatbuffers::String> add_string(const std::string& text) {
    auto& known = strings_[text];
    if (known.IsNull()) known = builder_.CreateString(text);
    return known;
  }

  Offset<flatbuffers::String> add_unless_empty(const std::string& text) { return text.empty() ? 0 : add_string(text); }

  VectorOffset<int64_t> add_shape(const Shape& shape) {
    auto& known = shapes_[shape];
    if (known.IsNull()) known = builder_.CreateVector(shape);
    return known;
  }

  Offset<void> add_attributes(const op::OpUnion& attributes) {
    scratch_.Clear();
    scratch_.Finish(attributes.Pack(scratch_));
    auto& known =
        attributes_[static_cast<char>(attributes.type) +
                    std::string(reinterpret_cast<const char*>(scratch_.GetBufferPointer()), scratch_.GetSize())];
    if (known.IsNull()) known = attributes.Pack(builder_);
    return known;
  }

  Offset<bfm::Quantization> add_quantization(const std::optional<Quantization>& quantization) {
    if (!quantization) return 0;
    const auto scales = builder_.CreateVector(quantization->scales);
    const auto zero_points = builder_.CreateVector(quantization->zero_points);
    return bfm::CreateQuantization(builder_, scales, zero_points, quantization->axis);
  }

  VectorOffset<const bfm::Range*> add_ranges(const std::vector<Range>& ranges) {
    std::vector<bfm::Range> stored;
    for (const Range& range : ranges) stored.emplace_back(range.min, range.max);
    return stored.empty() ? 0 : builder_.CreateVectorOfStructs(stored);
  }

  Offset<bfm::Value> add_value(const Value& value, uint64_t offset, bool is_public) {
    std::vector<Offset<flatbuffers::String>> dim_names;
    if (is_public) {
      for (const std::string& name : value.dim_names) dim_names.push_back(add_string(name));
    }
    const auto dim_name_list = add_list(dim_names);
    const auto name = add_unless_empty(value.name);
    const auto shape = value.shape && (is_public || value.is_constant()) ? add_shape(*value.shape) : 0;
    const auto quantization = add_quantization(value.quantization);
    const auto ranges = add_ranges(value.trained_ranges);

    // Widest fields first, which leaves no padding.
    bfm::ValueBuilder table(builder_);
    const PackedWeights* packed = value.packed.get();
    table.add_offset(offset);
    if (packed != nullptr) {
      table.add_stream_size(static_cast<uint64_t>(packed->stream.size()));
      table.add_block(packed->block);
    }
    table.add_name(name);
    table.add_shape(shape);
    table.add_dim_names(dim_name_list);
    table.add_quantization(quantization);
    table.add_trained_ranges(ranges);
    table.add_dtype(value.dtype);
    if (value.is_constant()) table.add_storage(packed != nullptr ? bfm::Storage::Packed : bfm::Storage::Raw);
    if (packed != nullptr) {
      table.add_bits(static_cast<uint8_t>(packed->bits));
      table.add_asymmetric(!packed->symmetric());
      table.add_half_scales(packed->half_scales);
      table.add_sparse(packed->sparse);
    }
    return table.Finish();
  }

  Offset<bfm::Node> add_node(const Node& node) {
    std::vector<Offset<bfm::Block>> blocks;
    for (const Block& block : node.blocks) {
      const auto nodes = add_nodes(block.nodes);
      blocks.push_back(bfm::CreateBlock(builder_, nodes, add_list(block.outputs)));
    }
    std::vector<Offset<flatbuffers::String>> origins;
    for (const Origin& origin : node.origins)
      origins.insert(origins.end(), {add_string(origin.name), add_string(origin.type)});
    // Named, since the order in which arguments are evaluated would change the file between compilers.
    const auto attributes = add_attributes(node.op);
    const auto inputs = add_list(node.inputs);
    const auto outputs = add_list(node.outputs);
    const auto origin_list = add_list(origins);
    const auto note = add_unless_empty(node.note);
    return bfm::CreateNode(builder_, node.op.type, attributes, inputs, outputs, origin_list, note, add_list(blocks));
  }

  VectorOffset<Offset<bfm::Node>> add_nodes(const std::vector<Node>& nodes) {
    std::vector<Offset<bfm::Node>> added;
    for (const Node& node : nodes) added.push_back(add_node(node));
    return add_list(added);
  }

  flatbuffers::FlatBufferBuilder builder_;
  flatbuffers::FlatBufferBuilder scratch_;
  std::unordered_map<std::string_view, Offset<flatbuffers::String>> strings_;
  std::unordered_map<std::string, Offset<void>> attributes_;
  std::map<Shape, VectorOffset<int64_t>> shapes_;
  std::vector<uint64_t> offsets_;
  int64_t data_size_ = 0;
};

class PositionedStream {
 public:
  explicit PositionedStream(std::ostream& out) : out_(out) {}

  void write(std::span<const std::byte> bytes) {
    out_.write(reinterpret_cast<const char*>(bytes.data()), std::ssize(bytes));
    position_ += bytes.size();
  }
  void pad_to(uint64_t position) {
    if (position < position_) throw std::logic_error("a constant is larger than its declared shape");
    for (; position_ < position; ++position_) out_.put(0);
  }

 private:
  std::ostream& out_;
  uint64_t position_ = 0;
};

void write_constant(const Value& value, PositionedStream& out) {
  if (const auto& packed = value.packed) {
    out.write(Tensor::of(packed->scales).cast(stored_scale_type(*packed)).bytes());
    out.write(Tensor::of(packed->offsets).cast(stored_scale_type(*packed)).bytes());
    out.write(packed->stream.bytes());
    release_mapped_stream(packed);
  } else {
    out.write(value.constant->load().bytes());
  }
}

}  // namespace

void write_bfm(const Graph& graph, std::ostream& out) {
  const BfmHeader header(graph);
  const BfmPreamble preamble = header.preamble();
  PositionedStream stream(out);
  stream.write(std::as_bytes(std::span(&preamble, 1)));
  stream.write(header.bytes());
  for (size_t id = 0; id < graph.values.size(); ++id) {
    if (!graph.values[id].is_constant()) continue;
    stream.pad_to(preamble.data_start() + header.offset(id));
    write_constant(graph.values[id], stream);
  }
  stream.pad_to(preamble.file_size);
  if (!out) throw std::runtime_error("the model could not be written");
}

uint64_t bfm_size(const Graph& graph) { return BfmHeader(graph).preamble().file_size; }

}  // namespace bitfold
