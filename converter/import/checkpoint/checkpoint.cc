#include "converter/import/checkpoint/checkpoint.h"

#include <zlib.h>

#include <algorithm>
#include <cstring>
#include <set>

#include "converter/import/paddle/paddle.h"
#include "converter/import/unreadable.h"
#include "converter/json_file.h"
#include "converter/numpy.h"

namespace bitfold {
namespace {

constexpr std::string_view kCutOff = "the file is cut off or damaged";

// Walks a protobuf message in place. The library would copy the weights, and stops at 2 GiB.
class WireFields {
 public:
  explicit WireFields(std::string_view message) : rest_(message) {}

  uint64_t number = 0;
  uint64_t integer = 0;
  std::string_view bytes;  // null for an integer

  bool next() {
    if (rest_.empty()) return false;
    const uint64_t key = varint(rest_);
    require(key % 8 == 0 || key % 8 == 2, "{}", kCutOff);
    number = key / 8;
    integer = varint(rest_);
    bytes = {};
    if (key % 8 == 0) return true;
    require(integer <= rest_.size(), "{}", kCutOff);
    bytes = rest_.substr(0, integer);
    rest_.remove_prefix(integer);
    return true;
  }

 private:
  static uint64_t varint(std::string_view& text) {
    uint64_t value = 0;
    for (int shift = 0;; shift += 7) {
      require(!text.empty() && shift < 64, "{}", kCutOff);
      const auto byte = static_cast<uint8_t>(text.front());
      text.remove_prefix(1);
      value |= uint64_t{byte & 0x7fU} << shift;
      if (byte < 0x80) return value;
    }
  }

  std::string_view rest_;
};

// By MindSpore's name for it, or by safetensors'.
std::optional<DType> checkpoint_dtype(std::string_view name) {
  static const std::map<std::string_view, DType> kTypes{
      {"Float32", DType::F32}, {"Float16", DType::F16}, {"BFloat16", DType::BF16}, {"Float64", DType::F64},
      {"Int64", DType::I64},   {"Int32", DType::I32},   {"Int8", DType::I8},       {"UInt8", DType::U8},
      {"Bool", DType::Bool},   {"F32", DType::F32},     {"F16", DType::F16},       {"BF16", DType::BF16},
      {"F64", DType::F64},     {"I64", DType::I64},     {"I32", DType::I32},       {"I8", DType::I8},
      {"U8", DType::U8},       {"BOOL", DType::Bool}};
  const auto found = kTypes.find(name);
  return found == kTypes.end() ? std::nullopt : std::optional(found->second);
}

// A tensor of over 512 MiB is split among consecutive entries of one name.
struct CkptTensor {
  std::string_view name;
  std::string_view type;
  Shape shape;
  std::vector<std::string_view> parts;
};

CkptTensor parse_ckpt_entry(std::string_view message) {
  CkptTensor tensor;
  for (WireFields entry(message); entry.next();) {
    if (entry.number == 1) tensor.name = entry.bytes;
    if (entry.number != 2) continue;
    for (WireFields field(entry.bytes); field.next();) {
      if (field.number == 1) tensor.shape.push_back(static_cast<int64_t>(field.integer));
      if (field.number == 2) tensor.type = field.bytes;
      if (field.number == 3 && !field.bytes.empty()) tensor.parts.push_back(field.bytes);
    }
  }
  return tensor;
}

Constant ckpt_values(const MappedFile& file, const CkptTensor& tensor, DType dtype) {
  size_t length = 0;
  for (const std::string_view part : tensor.parts) length += part.size();
  // Before release 2.3, a scalar had the shape [0].
  const Shape shape = tensor.shape == Shape{0} && length == size_of(dtype) ? Shape() : tensor.shape;
  require(length == static_cast<size_t>(element_count(shape)) * size_of(dtype),
          "{} bytes do not fill the shape {}; the file may be cut off", length, to_string(shape));
  if (tensor.parts.size() == 1) {
    return file.constant(static_cast<uint64_t>(tensor.parts[0].data() - file.text().data()), dtype, shape);
  }
  return {dtype, shape, [file, parts = tensor.parts, dtype, shape] {
            Tensor joined(dtype, shape);
            char* next = joined.data<char>();
            for (const std::string_view part : parts) next = std::ranges::copy(part, next).out;
            return joined;
          }};
}

// The optional trailer is "crc_num" and a 10-byte big-endian CRC-32 of all before it.
std::string_view without_checked_trailer(std::string_view text) {
  constexpr size_t kTrailer = 17;
  if (text.size() < kTrailer || !text.substr(text.size() - kTrailer).starts_with("crc_num")) return text;
  uint32_t stored = 0;
  for (const char byte : text.substr(text.size() - sizeof stored)) stored = stored << 8U | static_cast<uint8_t>(byte);
  text.remove_suffix(kTrailer);
  require(stored == crc32_z(0, reinterpret_cast<const Bytef*>(text.data()), text.size()),
          "the contents do not match their checksum; the file is damaged");
  return text;
}

// Its encrypted graphs open alike.
bool is_encrypted_by_mindspore(std::string_view text) {
  return text.size() >= 4 && text.substr(1, 3) == "\x5e\x3a\x7f" && (text[0] & 0xfc) == 0xd8;
}

Checkpoint parse_ckpt(const MappedFile& file) {
  require(!is_encrypted_by_mindspore(file.text()),
          "the file is encrypted by MindSpore; load it there with its key, and save it again without one");
  std::vector<CkptTensor> tensors;
  for (WireFields field(without_checked_trailer(file.text())); field.next();) {
    require(field.number == 1 && !field.bytes.empty(),
            "this is no checkpoint of weights; it may be a parallel strategy");
    CkptTensor tensor = parse_ckpt_entry(field.bytes);
    if (tensors.empty() || tensors.back().name != tensor.name) {
      tensors.push_back(std::move(tensor));
    } else {
      tensors.back().parts.insert(tensors.back().parts.end(), tensor.parts.begin(), tensor.parts.end());
    }
  }
  Checkpoint checkpoint{.format = "MindSpore checkpoint"};
  for (const CkptTensor& tensor : tensors) {
    const std::string name(tensor.name);
    if (const std::optional<DType> dtype = checkpoint_dtype(tensor.type)) {
      const Constant values = in_context(name, [&] { return ckpt_values(file, tensor, *dtype); });
      checkpoint.entries.push_back({name, values, MatrixLayout::OutputsFirst});
    } else {
      checkpoint.unreadable.push_back({name, std::string(tensor.type), tensor.shape});
    }
  }
  return checkpoint;
}

Checkpoint parse_safetensors(const MappedFile& file) {
  uint64_t header_size = 0;
  require(file.size() > sizeof header_size, "{}", kCutOff);
  std::memcpy(&header_size, file.bytes().data(), sizeof header_size);
  require(header_size <= file.size() - sizeof header_size, "{}", kCutOff);
  const uint64_t data_start = sizeof header_size + header_size;
  const JsonValue header = parse_json(file.text().substr(sizeof header_size, header_size));

  Checkpoint checkpoint{.format = "safetensors", .in_layer_order = false};
  for (const JsonValue& tensor : header.as_object()) {
    if (tensor.key == "__metadata__") continue;
    Shape shape;
    for (const JsonValue& dim : tensor.at("shape").as_array()) shape.push_back(dim.as_int(0));
    const std::optional<DType> dtype = checkpoint_dtype(tensor.at("dtype").as_string());
    if (!dtype) {
      checkpoint.unreadable.push_back({tensor.key, tensor.at("dtype").text, shape});
      continue;
    }
    in_context(tensor.key, [&] {
      const std::vector<JsonValue>& span = tensor.at("data_offsets").as_array();
      require(
          span.size() == 2 && span[1].as_int(0) - span[0].as_int(0) == element_count(shape) * int64_t(size_of(*dtype)),
          "the data offsets do not fit the shape {}", to_string(shape));
      const uint64_t offset = data_start + static_cast<uint64_t>(span[0].as_int());
      checkpoint.entries.push_back({tensor.key, file.constant(offset, *dtype, shape)});
    });
  }
  return checkpoint;
}

Checkpoint parse_npz(const std::filesystem::path& path) {
  Checkpoint checkpoint{.format = "NumPy archive"};
  for (const NumpyArray& array : read_numpy(path)) checkpoint.entries.push_back({array.name, array.whole});
  return checkpoint;
}

enum class CheckpointFormat : uint8_t { None, Ckpt, Safetensors, Npz, Paddle };

CheckpointFormat checkpoint_format(const ModelFile& file) {
  const std::string_view text = file.contents.text();
  const std::string_view opening = text.substr(0, 1024);
  if (text.size() > 8 && text[8] == '{' && text[7] == 0) return CheckpointFormat::Safetensors;
  if (text.starts_with("PK") && opening.find(".npy") != std::string_view::npos) return CheckpointFormat::Npz;
  if (text.size() > 20 && text.find_first_not_of('\0') == 16 && text[20] == '\x08') return CheckpointFormat::Paddle;
  const bool is_named_ckpt = extension_of(file.path) == ".ckpt" && (text.starts_with('\n') || text.starts_with('\x08'));
  const bool names_a_type = text.starts_with('\n') && opening.find(
                                                          "\x12\x07"
                                                          "Float32\x1a") != std::string_view::npos;
  return is_named_ckpt || names_a_type || is_encrypted_by_mindspore(text) ? CheckpointFormat::Ckpt
                                                                          : CheckpointFormat::None;
}

Checkpoint parse_checkpoint(const ModelFile& file, const std::filesystem::path& model) {
  switch (checkpoint_format(file)) {
    case CheckpointFormat::Ckpt: return parse_ckpt(file.contents);
    case CheckpointFormat::Safetensors: return parse_safetensors(file.contents);
    case CheckpointFormat::Npz: return parse_npz(file.path);
    case CheckpointFormat::Paddle: {
      const std::filesystem::path beside = paddle_program_beside(file.path);
      return read_paddle_parameters(file.contents, beside.empty() ? model : beside);
    }
    case CheckpointFormat::None: break;
  }
  const std::string_view text = file.contents.text();
  if (text.empty() || text.starts_with("PK") || text.starts_with('\x80')) refuse_unrecognized(file);
  fail("the file is cut off, or no checkpoint that bitfold reads: MindSpore's .ckpt, safetensors, .npz or .pdiparams");
}

ModelListing list_checkpoint(const ModelFile& file) {
  const Checkpoint checkpoint = parse_checkpoint(file, {});
  ModelListing listing{.format = checkpoint.format};
  for (const CheckpointEntry& entry : checkpoint.entries) {
    listing.parameters.push_back({entry.name, std::string(to_string(entry.values.dtype())), entry.values.shape()});
  }
  listing.parameters.insert(listing.parameters.end(), checkpoint.unreadable.begin(), checkpoint.unreadable.end());
  return listing;
}

Graph refuse_checkpoint(const ModelFile& file, const ReadOptions& /*options*/) {
  fail(
      "this {} file holds weights but no graph; give it with --checkpoint, and as the model a graph or a JSON "
      "description (docs/checkpoints.md)",
      parse_checkpoint(file, {}).format);
}

Checkpoint read_checkpoint_file(const std::filesystem::path& path, const std::filesystem::path& model) {
  const ModelFile file{path, MappedFile(path)};
  refuse_placeholder(file.contents);
  return parse_checkpoint(file, model);
}

bool has_checkpoint_name(const std::filesystem::path& path) {
  return std::set<std::string>{".ckpt", ".safetensors", ".pdiparams"}.contains(extension_of(path));
}

// One checkpoint, or the shards of a safetensors one.
Checkpoint read_checkpoint_folder(const std::filesystem::path& folder, const std::filesystem::path& model) {
  std::set<std::filesystem::path> paths;
  std::error_code error;
  for (const auto& entry : std::filesystem::directory_iterator(folder, error)) {
    if (has_checkpoint_name(entry.path()) && !entry.path().filename().string().starts_with('.'))
      paths.insert(entry.path());
  }
  const auto is_shard = [](const std::filesystem::path& path) { return extension_of(path) == ".safetensors"; };
  require(paths.size() == 1 || (!paths.empty() && std::ranges::all_of(paths, is_shard)),
          "the folder holds {} checkpoints; name one file", paths.size());
  Checkpoint whole;
  for (const std::filesystem::path& path : paths) {
    Checkpoint shard = in_context(path.filename().string(), [&] { return read_checkpoint_file(path, model); });
    shard.entries.insert(shard.entries.begin(), whole.entries.begin(), whole.entries.end());
    whole = std::move(shard);
  }
  return whole;
}

}  // namespace

Checkpoint read_checkpoint(const std::filesystem::path& path, const std::filesystem::path& model) {
  return in_context(path.string(), [&] {
    std::error_code ignored;
    Checkpoint checkpoint = std::filesystem::is_directory(path, ignored) ? read_checkpoint_folder(path, model)
                                                                         : read_checkpoint_file(path, model);
    std::set<std::string_view> names;
    for (const CheckpointEntry& entry : checkpoint.entries) {
      require(names.insert(entry.name).second, "two tensors are named '{}'", entry.name);
    }
    return checkpoint;
  });
}

const Importer& checkpoint_importer() {
  static const Importer importer{
      .format = "checkpoint",
      .is_main_file = has_checkpoint_name,
      .recognizes = [](const ModelFile& file) { return checkpoint_format(file) != CheckpointFormat::None; },
      .read = refuse_checkpoint,
      .list = list_checkpoint};
  return importer;
}

}  // namespace bitfold
