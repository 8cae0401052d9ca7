#include "converter/numpy.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <unistd.h>
#include <zip.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <charconv>
#include <cstdio>
#include <cstring>
#include <exception>
#include <mutex>
#include <optional>
#include <ostream>
#include <system_error>

#include "converter/import/unreadable.h"

namespace bitfold {
namespace {

constexpr std::string_view kNpyMagic = "\x93NUMPY";
constexpr size_t kNpyLongestHeader = 1 << 16;
// Room for any shape, so that a writer can fill the header in after the rows.
constexpr size_t kNpyWrittenHeader = 256;
// Deflate cannot shrink data further, so an entry that claims more is damaged.
constexpr uint64_t kDeflateBestRatio = 1040;

struct NpyType {
  std::string_view code;
  DType dtype;
  size_t width;
};
// Types that need no widening come first, for the writer.
constexpr std::array<NpyType, 12> kNpyTypes{{{"f4", DType::F32, 4},
                                             {"f8", DType::F64, 8},
                                             {"f2", DType::F16, 2},
                                             {"i8", DType::I64, 8},
                                             {"i4", DType::I32, 4},
                                             {"i1", DType::I8, 1},
                                             {"u1", DType::U8, 1},
                                             {"b1", DType::Bool, 1},
                                             {"i2", DType::I32, 2},
                                             {"u2", DType::I32, 2},
                                             {"u4", DType::I64, 4},
                                             {"u8", DType::I64, 8}}};

struct NpyHeader {
  std::string descr;
  const NpyType* type = nullptr;  // null for one that we cannot read
  bool fortran = false;
  Shape shape;
  uint64_t data_offset = 0;
};

struct NpyCloser {
  void operator()(std::FILE* file) const { std::fclose(file); }
};
using NpyStream = std::unique_ptr<std::FILE, NpyCloser>;
using NpyReadAt = std::function<void(uint64_t offset, std::span<std::byte>)>;

void check_npy_io(bool succeeded) {
  if (succeeded) return;
  throw std::system_error(errno, std::generic_category(),
                          "cannot write a temporary file under TMPDIR (/tmp by default)");
}

std::FILE* open_npy_scratch() {
  std::error_code error;
  std::string name = (std::filesystem::temp_directory_path(error) / "bitfold-XXXXXX").string();
  errno = error.value();
  check_npy_io(!error);
  const int descriptor = mkostemp(name.data(), O_CLOEXEC);
  check_npy_io(descriptor >= 0);
  unlink(name.c_str());
  return fdopen(descriptor, "w+b");
}

// Unlike a mapping, this leaves nothing of a large file in the process's memory.
NpyReadAt npy_file_reader(std::shared_ptr<std::FILE> file) {
  return [file = std::move(file)](uint64_t offset, std::span<std::byte> bytes) {
    while (!bytes.empty()) {
      const ssize_t count = pread(fileno(file.get()), bytes.data(), bytes.size(), static_cast<off_t>(offset));
      require(count > 0, "ends early, at byte {}; it may be cut off", offset);
      offset += static_cast<uint64_t>(count);
      bytes = bytes.subspan(static_cast<size_t>(count));
    }
  };
}

std::string_view npy_field(std::string_view header, std::string_view key) {
  const size_t colon = header.find(':', header.find(key));
  require(colon != std::string_view::npos, "its NumPy header has no '{}'", key);
  return header.substr(std::min(header.find_first_not_of(' ', colon + 1), header.size()));
}

Shape parse_npy_shape(std::string_view text) {
  require(text.starts_with('(') && text.find(')') != std::string_view::npos, "its NumPy header has no shape");
  text = text.substr(1, text.find(')') - 1);
  Shape shape;
  for (size_t at = 0; (at = text.find_first_not_of(", L", at)) != std::string_view::npos;) {
    const auto [end, error] = std::from_chars(text.data() + at, text.data() + text.size(), shape.emplace_back());
    require(error == std::errc(), "its NumPy header has the shape ({})", text.substr(0, 80));
    at = static_cast<size_t>(end - text.data());
  }
  element_count(shape);
  return shape;
}

NpyHeader parse_npy_header(const NpyReadAt& read, uint64_t size) {
  std::string text(std::min<uint64_t>(size, 12), '\0');
  read(0, std::as_writable_bytes(std::span(text)));
  require(text.size() == 12 && text.starts_with(kNpyMagic), "is not a NumPy array; save it with numpy.save");
  const size_t length_bytes = text[6] == 1 ? 2 : 4;
  uint32_t length = 0;
  std::memcpy(&length, &text[8], length_bytes);
  NpyHeader header{.data_offset = 8 + length_bytes + length};
  require(length <= kNpyLongestHeader && header.data_offset <= size, "its NumPy header is damaged or cut off");
  text.resize(length);
  read(8 + length_bytes, std::as_writable_bytes(std::span(text)));

  const std::string_view descr = npy_field(text, "descr");
  if (!descr.empty()) header.descr = descr.substr(1, std::min<size_t>(descr.find(descr[0], 1) - 1, 20));
  header.fortran = npy_field(text, "fortran_order").starts_with("True");
  header.shape = parse_npy_shape(npy_field(text, "shape"));
  for (const NpyType& type : kNpyTypes) {
    if (header.descr.size() == 3 && header.descr.ends_with(type.code)) header.type = &type;
  }
  const uint64_t needed = header.type ? static_cast<uint64_t>(element_count(header.shape)) * header.type->width : 0;
  require(needed <= size - header.data_offset, "an array of shape {} needs {} bytes and has {}; it may be cut off",
          to_string(header.shape), needed, size - header.data_offset);
  return header;
}

// Spreads `count` narrow integers from the start of `memory` over all of it.
template <class Narrow, class Wide>
void widen_npy_integers(std::byte* memory, int64_t count) {
  for (auto i = static_cast<size_t>(count); i-- > 0;) {
    Narrow narrow;
    std::memcpy(&narrow, memory + i * sizeof(Narrow), sizeof(Narrow));
    const Wide wide = narrow;
    std::memcpy(memory + i * sizeof(Wide), &wide, sizeof(Wide));
  }
}

Tensor read_npy_elements(const NpyHeader& header, const NpyReadAt& read, int64_t first, Shape shape) {
  require(header.type != nullptr,
          "holds elements of type '{}'; floats of up to 64 bits, integers and booleans are accepted", header.descr);
  const NpyType& type = *header.type;
  const Tensor tensor(type.dtype, std::move(shape));
  const auto stored = tensor.bytes().first(static_cast<size_t>(tensor.size()) * type.width);
  read(header.data_offset + static_cast<uint64_t>(first) * type.width, stored);
  if (header.descr[0] == '>') {
    for (size_t at = 0; at < stored.size(); at += type.width) std::ranges::reverse(stored.subspan(at, type.width));
  }
  if (type.code == "i2") widen_npy_integers<int16_t, int32_t>(stored.data(), tensor.size());
  if (type.code == "u2") widen_npy_integers<uint16_t, int32_t>(stored.data(), tensor.size());
  if (type.code == "u4") widen_npy_integers<uint32_t, int64_t>(stored.data(), tensor.size());
  if (type.code == "b1") {
    for (uint8_t& flag : tensor.values<uint8_t>()) flag = flag != 0;
  }
  return tensor;
}

Tensor from_fortran_order(const Tensor& stored) {
  const Tensor result(stored.dtype(), stored.shape());
  const Shape& shape = stored.shape();
  const Shape strides = strides_of(shape);
  const auto width = static_cast<int64_t>(size_of(stored.dtype()));
  Shape index(shape.size());
  for (int64_t from = 0, to = 0; from < stored.size(); ++from) {
    std::copy_n(stored.data<std::byte>() + from * width, width, result.data<std::byte>() + to * width);
    for (size_t axis = 0; axis < shape.size(); ++axis) {
      to += strides[axis];
      if (++index[axis] < shape[axis]) break;
      to -= strides[axis] * shape[axis];
      index[axis] = 0;
    }
  }
  return result;
}

// A function whose result is computed on the first call that succeeds.
template <class Result>
std::function<Result()> computed_once(std::function<Result()> compute) {
  const auto state = std::make_shared<std::pair<std::mutex, std::optional<Result>>>();
  return [state, compute = std::move(compute)] {
    const std::lock_guard lock(state->first);
    if (!state->second) state->second = compute();
    return *state->second;
  };
}

// `read_all` serves one pass from the start; `read_rows` serves any order.
NumpyArray make_numpy_array(std::string name, const NpyHeader& header, const NpyReadAt& read_all,
                            const NpyReadAt& read_rows) {
  const std::function<Tensor()> load = [header, read_all] {
    const Tensor stored = read_npy_elements(header, read_all, 0, header.shape);
    return header.fortran ? from_fortran_order(stored) : stored;
  };
  // A row in Fortran order is spread over the whole file.
  const auto reordered = computed_once(load);
  const auto row = [header, read_rows, reordered](int64_t index) {
    require(!header.shape.empty() && index < header.shape[0], "an array of shape {} has no row {}",
            to_string(header.shape), index);
    const Shape shape(header.shape.begin() + 1, header.shape.end());
    if (header.fortran) return reordered().rows(index, 1).reshaped(shape).clone();
    return read_npy_elements(header, read_rows, index * element_count(shape), shape);
  };
  return {std::move(name), Constant(header.type ? header.type->dtype : DType::U8, header.shape, load), row};
}

// libzip serves one thread at a time.
class NpzArchive {
 public:
  explicit NpzArchive(const std::filesystem::path& path) : zip_(zip_open(path.c_str(), ZIP_RDONLY, nullptr)) {
    require(zip_ != nullptr, "is not a whole .npz file; it may be cut off");
  }
  NpzArchive(const NpzArchive&) = delete;
  ~NpzArchive() { zip_discard(zip_); }

  std::vector<zip_stat_t> entries() const {
    std::vector<zip_stat_t> entries(static_cast<size_t>(zip_get_num_entries(zip_, 0)));
    for (size_t i = 0; i < entries.size(); ++i) {
      require(zip_stat_index(zip_, i, 0, &entries[i]) == 0 && entries[i].name != nullptr, "is a damaged .npz file");
    }
    return entries;
  }

  // Hands bytes [offset, offset + length) of an entry to `take`, piece by piece.
  void stream(const zip_stat_t& entry, uint64_t offset, uint64_t length,
              const std::function<void(std::span<const std::byte>)>& take) {
    const std::lock_guard lock(mutex_);
    const std::unique_ptr<zip_file_t, decltype(&zip_fclose)> file(zip_fopen_index(zip_, entry.index, 0), zip_fclose);
    require(file != nullptr, "array '{}' cannot be read: {}", entry.name, zip_strerror(zip_));
    const bool seeks = entry.comp_method == ZIP_CM_STORE && offset > kNpyLongestHeader;
    uint64_t at = seeks && zip_fseek(file.get(), static_cast<zip_int64_t>(offset), SEEK_SET) == 0 ? offset : 0;
    std::array<std::byte, 1 << 16> piece;
    while (at < offset + length) {
      const uint64_t wanted = std::min<uint64_t>(piece.size(), (at < offset ? offset : offset + length) - at);
      const zip_int64_t count = zip_fread(file.get(), piece.data(), wanted);
      require(count > 0, "array '{}' is damaged or cut off", entry.name);
      if (at >= offset) take(std::span(piece).first(static_cast<size_t>(count)));
      at += static_cast<uint64_t>(count);
    }
    // The checksum is tested by the read that finds the end.
    require(at < entry.size || zip_fread(file.get(), piece.data(), 1) == 0, "array '{}' is damaged", entry.name);
  }

 private:
  zip_t* zip_;
  std::mutex mutex_;
};

NumpyArray read_npz_entry(const std::shared_ptr<NpzArchive>& archive, const zip_stat_t& entry, std::string name) {
  const NpyReadAt read = [archive, entry](uint64_t offset, std::span<std::byte> bytes) {
    archive->stream(entry, offset, bytes.size(), [&](std::span<const std::byte> piece) {
      std::ranges::copy(piece, bytes.begin());
      bytes = bytes.subspan(piece.size());
    });
  };
  // A compressed stream cannot be entered in the middle, so rows come from a copy that is inflated once.
  const auto inflated = computed_once<NpyReadAt>([archive, entry] {
    NpyStream scratch(open_npy_scratch());
    archive->stream(entry, 0, entry.size, [&](std::span<const std::byte> piece) {
      check_npy_io(std::fwrite(piece.data(), 1, piece.size(), scratch.get()) == piece.size());
    });
    check_npy_io(std::fflush(scratch.get()) == 0);
    return npy_file_reader(std::move(scratch));
  });
  const NpyReadAt read_inflated = [inflated](uint64_t offset, std::span<std::byte> bytes) {
    inflated()(offset, bytes);
  };
  const NpyHeader header = in_context("array '" + name + "'", [&] { return parse_npy_header(read, entry.size); });
  return make_numpy_array(std::move(name), header, read, entry.comp_method == ZIP_CM_STORE ? read : read_inflated);
}

std::vector<NumpyArray> read_npz(const std::filesystem::path& path, uint64_t file_size) {
  const auto archive = std::make_shared<NpzArchive>(path);
  std::vector<NumpyArray> arrays;
  for (const zip_stat_t& entry : archive->entries()) {
    const std::string_view name = entry.name;
    if (!name.ends_with(".npy") || name.starts_with("__MACOSX/")) continue;
    require(entry.size <= file_size * (entry.comp_method == ZIP_CM_STORE ? 1 : kDeflateBestRatio),
            "array '{}' claims {} bytes, more than the file can hold", name, entry.size);
    arrays.push_back(read_npz_entry(archive, entry, std::string(name.substr(0, name.size() - 4))));
  }
  require(!arrays.empty(), "is a zip file with no NumPy array in it; save arrays with numpy.savez");
  return arrays;
}

std::string npy_header_for(DType dtype, const Shape& shape) {
  const auto type = std::ranges::find(kNpyTypes, dtype, &NpyType::dtype);
  require(type != kNpyTypes.end(), "NumPy has no type for {}", to_string(dtype));
  std::string header(kNpyMagic);
  header += {1, 0, static_cast<char>(kNpyWrittenHeader - 10), 0};
  header += fmt::format("{{'descr': '{}{}', 'fortran_order': False, 'shape': ({}{}), }}", type->width > 1 ? '<' : '|',
                        type->code, fmt::join(shape, ", "), shape.size() == 1 ? "," : "");
  header.resize(kNpyWrittenHeader - 1, ' ');
  return header + '\n';
}

struct ZipOutput {
  std::ostream& stream;
  std::exception_ptr failure;  // kept, since it cannot pass through libzip
};

// Presents a stream to libzip as an empty archive.
zip_int64_t serve_zip_output(void* output, void* data, zip_uint64_t length, zip_source_cmd_t command) try {
  std::ostream& out = static_cast<ZipOutput*>(output)->stream;
  switch (command) {
    case ZIP_SOURCE_SUPPORTS: return ZIP_SOURCE_SUPPORTS_WRITABLE;
    case ZIP_SOURCE_STAT: return sizeof(zip_stat_t);
    case ZIP_SOURCE_TELL_WRITE: return out.tellp();
    // libzip seeks only to positions that it was told.
    case ZIP_SOURCE_SEEK_WRITE: return out.seekp(static_cast<zip_source_args_seek_t*>(data)->offset) ? 0 : -1;
    case ZIP_SOURCE_WRITE:
      return out.write(static_cast<char*>(data), static_cast<std::streamsize>(length))
                 ? static_cast<zip_int64_t>(length)
                 : -1;
    case ZIP_SOURCE_ERROR: {
      const std::array<int, 2> codes{ZIP_ER_WRITE, errno};
      std::memcpy(data, codes.data(), sizeof(codes));
      return sizeof(codes);
    }
    default: return 0;
  }
} catch (const std::exception&) {
  if (auto& failure = static_cast<ZipOutput*>(output)->failure; !failure) failure = std::current_exception();
  return -1;
}

}  // namespace

std::vector<NumpyArray> read_numpy(const std::filesystem::path& path) {
  std::error_code error;
  const uint64_t size = std::filesystem::file_size(path, error);
  require(!error, "cannot be read as a file: {}", error.message());
  NpyStream file(std::fopen(path.c_str(), "rbe"));
  if (!file) fail("cannot be opened: {}", std::strerror(errno));
  const int first = std::fgetc(file.get());
  if (first == 'P' && std::fgetc(file.get()) == 'K') return read_npz(path, size);
  if (static_cast<char>(first) != kNpyMagic[0]) refuse_placeholder(MappedFile(path));
  const NpyReadAt read = npy_file_reader(std::move(file));
  return {make_numpy_array("", parse_npy_header(read, size), read, read)};
}

struct NpzWriter::Array {
  std::string name;
  DType dtype = DType::F32;
  Shape shape;
  std::shared_ptr<std::FILE> file;

  void append(const Tensor& tensor) const {
    const auto bytes = tensor.bytes();
    check_npy_io(bytes.empty() || std::fwrite(bytes.data(), 1, bytes.size(), file.get()) == bytes.size());
  }
};

NpzWriter::NpzWriter() = default;
NpzWriter::~NpzWriter() = default;

NpzWriter::Array& NpzWriter::array_named(const std::string& name) {
  for (const auto& array : arrays_) {
    if (array->name == name) return *array;
  }
  Array& array = *arrays_.emplace_back(new Array{.name = name, .file = NpyStream(open_npy_scratch())});
  check_npy_io(std::fseek(array.file.get(), kNpyWrittenHeader, SEEK_SET) == 0);
  return array;
}

void NpzWriter::add(const std::string& name, const Tensor& tensor) {
  Array& array = array_named(name);
  array.dtype = tensor.dtype();
  array.shape = tensor.shape();
  array.append(tensor);
}

void NpzWriter::append_row(const std::string& name, const Tensor& row) {
  Array& array = array_named(name);
  if (array.shape.empty()) {
    array.dtype = row.dtype();
    array.shape = row.shape();
    array.shape.insert(array.shape.begin(), 0);
  }
  const Shape expected(array.shape.begin() + 1, array.shape.end());
  if (row.shape() != expected || row.dtype() != array.dtype) {
    fail("'{}' has shape {} here and {} in earlier samples, so they cannot share one array", name,
         to_string(row.shape()), to_string(expected));
  }
  ++array.shape[0];
  array.append(row);
}

void NpzWriter::write(std::ostream& out) {
  ZipOutput output{out, nullptr};
  std::unique_ptr<zip_t, decltype(&zip_discard)> zip(
      zip_open_from_source(zip_source_function_create(serve_zip_output, &output, nullptr), ZIP_TRUNCATE, nullptr),
      zip_discard);
  const auto check = [&](bool succeeded) {
    if (!succeeded && output.failure) std::rethrow_exception(output.failure);
    if (!succeeded)
      throw std::runtime_error(fmt::format("cannot write a .npz: {}", zip ? zip_strerror(zip.get()) : ""));
  };
  check(zip != nullptr);
  for (const auto& array : arrays_) {
    const std::string header = npy_header_for(array->dtype, array->shape);
    check_npy_io(std::fseek(array->file.get(), 0, SEEK_SET) == 0 &&
                 std::fwrite(header.data(), 1, header.size(), array->file.get()) == header.size() &&
                 std::fseek(array->file.get(), 0, SEEK_SET) == 0);
    // libzip closes the stream that it is given.
    zip_source_t* source = zip_source_filep(zip.get(), fdopen(dup(fileno(array->file.get())), "rb"), 0, -1);
    const zip_int64_t index = zip_file_add(zip.get(), (array->name + ".npy").c_str(), source, ZIP_FL_ENC_GUESS);
    if (index < 0) zip_source_free(source);
    check(index >= 0);
    zip_set_file_compression(zip.get(), static_cast<zip_uint64_t>(index), ZIP_CM_STORE, 0);
    // A fixed date (1 January 1980), so that the same arrays give the same bytes.
    zip_file_set_dostime(zip.get(), static_cast<zip_uint64_t>(index), 0, (1 << 5) | 1, 0);
  }
  check(zip_close(zip.get()) == 0);
  static_cast<void>(zip.release());
}

void write_npz(const std::vector<NamedTensor>& arrays, std::ostream& out) {
  NpzWriter writer;
  for (const NamedTensor& array : arrays) writer.add(array.name, array.tensor);
  writer.write(out);
}

}  // namespace bitfold
