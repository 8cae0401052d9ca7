#include "graph/mapped_file.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>
#include <system_error>

namespace bitfold {
namespace {

constexpr size_t kReleasedFromBytes = size_t{1} << 20;

void release_pages(std::byte* first, size_t size) {
  const size_t into_page = reinterpret_cast<uintptr_t>(first) % static_cast<size_t>(getpagesize());
  madvise(first - into_page, size + into_page, MADV_DONTNEED);
}

}  // namespace

MappedFile::MappedFile(const std::filesystem::path& path) : on_disk_(true) {
  std::error_code error;
  size_ = std::filesystem::file_size(path, error);
  require(!error, "cannot be read as a file: {}", error.message());
  const int descriptor = open(path.c_str(), O_RDONLY | O_CLOEXEC);
  if (descriptor < 0) fail("cannot be opened: {}", std::strerror(errno));

  // The file is laid over a longer run of zero pages, which supplies the slack after its last tensor.
  const size_t reserved = size_ + kTensorSlack;
  void* address = mmap(nullptr, reserved, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (address != MAP_FAILED) {
    memory_.reset(static_cast<std::byte*>(address), [reserved](std::byte* first) { munmap(first, reserved); });
    if (size_ > 0) address = mmap(address, size_, PROT_READ, MAP_PRIVATE | MAP_FIXED, descriptor, 0);
  }
  const int cause = errno;
  close(descriptor);
  if (address == MAP_FAILED) throw std::system_error(cause, std::generic_category(), "cannot map " + path.string());
}

MappedFile MappedFile::copy_of(std::string_view contents) {
  const auto owner =
      std::make_shared<Tensor>(Tensor::copy_of(DType::U8, {std::ssize(contents)}, std::as_bytes(std::span(contents))));
  MappedFile file;
  file.memory_ = {owner, owner->data<std::byte>()};
  file.size_ = contents.size();
  return file;
}

Constant MappedFile::constant(uint64_t offset, DType dtype, Shape shape) const {
  const size_t length = static_cast<size_t>(element_count(shape)) * size_of(dtype);
  require(offset <= size_ && length <= size_ - offset,
          "{} bytes of data at offset {} pass the end of the file, which has {} bytes; it may be cut off", length,
          offset, size_);
  const bool release = on_disk_ && length >= kReleasedFromBytes;
  return {dtype, shape, [mapping = memory_, offset, dtype, shape, length, release] {
            std::shared_ptr<std::byte> memory(mapping.get() + offset, [mapping, length, release](std::byte* first) {
              if (release) release_pages(first, length);
            });
            if (offset % size_of(dtype) != 0) return Tensor::copy_of(dtype, shape, {memory.get(), length});
            return Tensor(dtype, shape, std::move(memory));
          }};
}

}  // namespace bitfold
