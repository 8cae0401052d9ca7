#include <cstring>

#include "encoder/bfm.h"
#include "encoder/bfm_layout.h"
#include "encoder/idst.h"
#include "encoder/mapped_stream.h"
#include "graph/limits.h"
#include "graph/validate.h"
#include "schemas/model_generated.h"

namespace bitfold {
namespace {

BfmPreamble read_preamble(const MappedFile& file) {
  require(is_bfm(file.text()), "is not a .bfm model: it does not start with that format's signature");
  BfmPreamble preamble;
  require(file.size() >= sizeof(preamble), "has only {} bytes; it may be cut off", file.size());
  std::memcpy(&preamble, file.bytes().data(), sizeof(preamble));
  require(preamble.version >= 1 && preamble.version <= BfmPreamble::kVersion,
          "is a .bfm of version {}, and this release reads up to version {}; use a newer bitfold", preamble.version,
          BfmPreamble::kVersion);
  require(preamble.file_size == file.size(), "has {} bytes, but was written with {}; it may be cut off or damaged",
          file.size(), preamble.file_size);
  require(preamble.header_size < FLATBUFFERS_MAX_BUFFER_SIZE && preamble.data_start() <= file.size(),
          "is damaged: its header of {} bytes does not fit in it", preamble.header_size);
  return preamble;
}

const bfm::Model& verified_header(const MappedFile& file, const BfmPreamble& preamble) {
  const auto* header = reinterpret_cast<const uint8_t*>(file.bytes().data()) + sizeof(preamble);
  const flatbuffers::Verifier::Options options{.max_depth = 2 * limits::kBlockNesting + 8,
                                               .max_tables = static_cast<uint32_t>(preamble.header_size / 4)};
  flatbuffers::Verifier verifier(header, preamble.header_size, options);
  require(bfm::VerifyModelBuffer(verifier), "is damaged: its header fails verification");
  return *bfm::GetModel(header);
}

// FlatBuffers' verifier holds every list to 4-byte alignment only.
void check_alignment(const flatbuffers::Vector<int64_t>* list) {
  require(list == nullptr || list->size() == 0 || reinterpret_cast<uintptr_t>(list->Data()) % sizeof(int64_t) == 0,
          "is damaged: a list in its header is misaligned");
}

void check_attribute_alignment(const bfm::Node& node) {
  const flatbuffers::TypeTable& operators = *op::OpTypeTable();
  const flatbuffers::TypeTable& fields =
      *operators.type_refs[operators.type_codes[static_cast<size_t>(node.op_type())].sequence_ref]();
  for (flatbuffers::voffset_t i = 0; i < fields.num_elems; ++i) {
    if (fields.type_codes[i].is_repeating == 0 || fields.type_codes[i].base_type != flatbuffers::ET_LONG) continue;
    check_alignment(static_cast<const flatbuffers::Table*>(node.op())->GetPointer<const flatbuffers::Vector<int64_t>*>(
        flatbuffers::FieldIndexToOffset(i)));
  }
}

class BfmReader {
 public:
  explicit BfmReader(const MappedFile& file)
      : file_(file), preamble_(read_preamble(file)), budget_(kMostExpansion * preamble_.header_size) {}

  Graph read() {
    const bfm::Model& model = verified_header(file_, preamble_);
    Graph graph{.nodes = read_nodes(model.nodes()), .inputs = list(model.inputs()), .outputs = list(model.outputs())};
    for_each(model.values(), [&](const bfm::Value& stored) {
      const ValueId id = graph.add_value(text(stored.name()));
      try {
        read_value(stored, graph, id);
      } catch (const InputError& error) {
        fail("tensor '{}': {}", graph[id].name, error.what());
      }
    });
    validate(graph);
    return graph;
  }

 private:
  // Parts of a header may be shared, so that a small one could otherwise ask for any amount of memory.
  static constexpr uint64_t kMostExpansion = 256;

  void spend(uint64_t bytes) {
    require(bytes <= budget_, "is damaged: its header repeats its own contents without bound");
    budget_ -= bytes;
  }

  template <class Items, class Visit>
  static void for_each(const Items* items, const Visit& visit) {
    if (items == nullptr) return;
    for (const auto* item : *items) visit(*item);
  }

  template <class T>
  std::vector<T> list(const flatbuffers::Vector<T>* stored) {
    if (stored == nullptr) return {};
    spend(stored->size() * sizeof(T));
    return {stored->begin(), stored->end()};
  }

  std::string text(const flatbuffers::String* stored) {
    if (stored == nullptr) return {};
    spend(stored->size() + sizeof(uint32_t));
    return stored->str();
  }

  Constant take_data(DType dtype, Shape shape) {
    Constant constant = file_.constant(preamble_.data_start() + next_data_, dtype, std::move(shape));
    next_data_ += static_cast<uint64_t>(constant.size()) * size_of(dtype);
    return constant;
  }

  std::shared_ptr<const PackedWeights> read_packed(const bfm::Value& stored, const Shape& shape) {
    PackedWeights weights{
        {.shape = shape, .bits = stored.bits(), .block = stored.block(), .half_scales = stored.half_scales()}};
    require(shape.size() >= 2 && element_count(shape) > 0, "packed weights cannot have shape {}", to_string(shape));
    const Shape blocks{weights.rows(), weights.blocks()};
    weights.scales = take_data(stored_scale_type(weights), blocks).load().to_floats();
    if (stored.asymmetric()) weights.offsets = take_data(stored_scale_type(weights), blocks).load().to_floats();
    weights.sparse = stored.sparse();
    auto packed =
        with_mapped_stream(std::move(weights), take_data(DType::U8, {static_cast<int64_t>(stored.stream_size())}));
    validate(*packed);
    return packed;
  }

  void read_value(const bfm::Value& stored, Graph& graph, ValueId id) {
    Value& value = graph[id];
    require(stored.dtype() <= DType::MAX && stored.storage() <= bfm::Storage::MAX,
            "its type is unknown to this release; use a newer bitfold");
    value.dtype = stored.dtype();
    check_alignment(stored.shape());
    if (stored.shape() != nullptr) value.shape = list(stored.shape());
    for_each(stored.dim_names(), [&](const flatbuffers::String& name) { value.dim_names.push_back(text(&name)); });
    for_each(stored.trained_ranges(), [&](const bfm::Range& range) {
      spend(sizeof(range));
      value.trained_ranges.push_back({range.min(), range.max()});
    });
    if (const auto* rounding = stored.quantization()) {
      value.quantization = Quantization{list(rounding->scales()), list(rounding->zero_points()), rounding->axis()};
    }
    if (stored.storage() == bfm::Storage::Computed) return;

    require(value.shape.has_value(), "a constant has no shape");
    require(stored.offset() >= next_data_ && stored.offset() <= file_.size(),
            "its data, at offset {}, overlaps another tensor's or lies outside the file", stored.offset());
    next_data_ = stored.offset();
    if (stored.storage() == bfm::Storage::Raw) {
      graph.set_constant(id, take_data(value.dtype, *value.shape));
    } else {
      graph.set_packed(id, read_packed(stored, *value.shape));
    }
  }

  Node read_node(const bfm::Node& stored) {
    require(stored.op() != nullptr && stored.op_type() != op::Op::NONE && stored.op_type() <= op::Op::MAX,
            "operator {} is unknown to this release; use a newer bitfold", static_cast<int>(stored.op_type()));
    Node node{.inputs = list(stored.inputs()), .outputs = list(stored.outputs()), .note = text(stored.note())};
    check_attribute_alignment(stored);
    node.op.type = stored.op_type();
    node.op.value = op::OpUnion::UnPack(stored.op(), stored.op_type(), nullptr);
    scratch_.Clear();
    node.op.Pack(scratch_);
    spend(scratch_.GetSize());
    if (const auto* origins = stored.origins()) {
      for (uint32_t i = 0; i + 1 < origins->size(); i += 2) {
        node.origins.push_back({text(origins->Get(i)), text(origins->Get(i + 1))});
      }
    }
    for_each(stored.blocks(), [&](const bfm::Block& block) {
      node.blocks.push_back({read_nodes(block.nodes()), list(block.outputs())});
    });
    return node;
  }

  std::vector<Node> read_nodes(const flatbuffers::Vector<flatbuffers::Offset<bfm::Node>>* stored) {
    std::vector<Node> nodes;
    for_each(stored, [&](const bfm::Node& node) {
      require(++node_count_ <= limits::kNodes, "has more than the limit of {} nodes", limits::kNodes);
      nodes.push_back(read_node(node));
    });
    return nodes;
  }

  const MappedFile& file_;
  BfmPreamble preamble_;
  uint64_t budget_;
  uint64_t next_data_ = 0;
  size_t node_count_ = 0;
  flatbuffers::FlatBufferBuilder scratch_;  // measures attributes
};

}  // namespace

bool is_bfm(std::string_view contents) {
  return contents.starts_with(std::string_view(BfmPreamble::kMagic.data(), BfmPreamble::kMagic.size()));
}

Graph read_bfm(const MappedFile& file) { return BfmReader(file).read(); }

Graph read_bfm(const std::filesystem::path& path) {
  return in_context(path.string(), [&] { return read_bfm(MappedFile(path)); });
}

}  // namespace bitfold
