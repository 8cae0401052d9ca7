#include "converter/output_files.h"

#include <fcntl.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <csignal>
#include <cstdio>
#include <cstring>
#include <map>
#include <mutex>
#include <random>
#include <set>
#include <system_error>
#include <utility>

#include "graph/error.h"

namespace bitfold {
namespace {

using Path = std::filesystem::path;

[[noreturn]] void throw_write_error(const Path& path) {
  throw std::system_error(errno, std::generic_category(), "cannot write " + path.string());
}

// Links are written through, as other tools do.
Path resolved_destination(const Path& path) {
  std::error_code error;
  Path resolved = std::filesystem::weakly_canonical(std::filesystem::absolute(path, error), error);
  // A ".." after a folder that does not exist may have led back to a link.
  if (!error) resolved = std::filesystem::weakly_canonical(resolved, error);
  return error ? path : resolved;
}

Path nearest_existing_folder(const Path& file) {
  std::error_code ignored;
  Path folder = file.parent_path();
  while (folder.has_relative_path() && !std::filesystem::exists(folder, ignored)) folder = folder.parent_path();
  return folder;
}

// A pipe or a device, which is written in place because a rename would destroy it.
bool is_special_file(const Path& path) {
  std::error_code ignored;
  return std::filesystem::is_other(path, ignored);
}

Path temporary_name_in(const Path& folder) {
  std::random_device random;
  return folder / fmt::format(".bitfold-{:08x}{:08x}.tmp", random(), random());
}

std::string descriptor_link(int descriptor) { return fmt::format("/proc/self/fd/{}", descriptor); }

// Holds back the signals that would end the process between two renames, whichever thread they reach.
class DeferredSignals {
 public:
  DeferredSignals() {
    struct sigaction defer {};
    defer.sa_handler = [](int signal) { pending_ = signal; };
    defer.sa_flags = SA_RESTART;
    pending_ = 0;
    for (size_t i = 0; i < kSignals.size(); ++i) sigaction(kSignals[i], &defer, &previous_[i]);
  }
  DeferredSignals(const DeferredSignals&) = delete;
  DeferredSignals& operator=(const DeferredSignals&) = delete;
  ~DeferredSignals() {
    for (size_t i = 0; i < kSignals.size(); ++i) sigaction(kSignals[i], &previous_[i], nullptr);
    if (pending_ != 0) std::raise(pending_);
  }

 private:
  static constexpr std::array kSignals = {SIGINT, SIGTERM, SIGHUP, SIGQUIT};
  static inline std::mutex one_at_a_time_;
  static inline volatile std::sig_atomic_t pending_ = 0;

  std::lock_guard<std::mutex> lock_{one_at_a_time_};
  std::array<struct sigaction, kSignals.size()> previous_{};
};

ino_t inode_of(const Path& path) {
  struct stat status {};
  return stat(path.c_str(), &status) == 0 ? status.st_ino : 0;
}

}  // namespace

// One output. Where the file system allows, it has no name until it is whole, so that even a kill leaves no litter.
class OutputFiles::File : private std::streambuf {
 public:
  explicit File(const Path& path)
      : path_(path), destination_(resolved_destination(path)), in_place_(is_special_file(path)) {
    const int descriptor = in_place_ ? ::open(path.c_str(), O_WRONLY | O_CLOEXEC) : create_temporary();
    if (descriptor < 0 || (file_ = fdopen(descriptor, "wb")) == nullptr) throw_write_error(path_);
    if (struct stat earlier{}; !in_place_ && stat(destination_.c_str(), &earlier) == 0) {
      fchmod(descriptor, earlier.st_mode & ACCESSPERMS);
    }
    stream_.exceptions(std::ios::badbit);
  }
  File(const File&) = delete;
  File& operator=(const File&) = delete;
  ~File() override {
    if (file_ != nullptr) std::fclose(file_);
    if (!temporary_.empty()) unlink(temporary_.c_str());
  }

  const Path& path() const { return path_; }
  const Path& destination() const { return destination_; }
  std::ostream& stream() { return stream_; }
  uint64_t size() const { return size_; }

  bool descriptors_run_short() const {
    rlimit limit{};
    return getrlimit(RLIMIT_NOFILE, &limit) == 0 && static_cast<rlim_t>(fileno(file_)) > limit.rlim_cur / 2;
  }

  void flush_to_disk() {
    if (file_ == nullptr) return;
    if (std::fflush(file_) != 0 || (!in_place_ && fsync(fileno(file_)) != 0)) throw_write_error(path_);
  }

  void name_and_close() {
    if (file_ == nullptr) return;
    if (!in_place_ && temporary_.empty()) {
      temporary_ = temporary_name_in(nearest_existing_folder(destination_));
      const std::string link = descriptor_link(fileno(file_));
      if (linkat(AT_FDCWD, link.c_str(), AT_FDCWD, temporary_.c_str(), AT_SYMLINK_FOLLOW) != 0)
        throw_write_error(path_);
    }
    if (std::fclose(std::exchange(file_, nullptr)) != 0) throw_write_error(path_);
  }

  void set_earlier_aside() {
    if (in_place_ || !std::filesystem::is_regular_file(destination_)) return;
    const Path aside = temporary_name_in(destination_.parent_path());
    if (std::rename(destination_.c_str(), aside.c_str()) != 0) throw_write_error(path_);
    earlier_ = aside;
  }

  void place() {
    if (in_place_) return;
    std::filesystem::create_directories(destination_.parent_path());
    if (std::rename(temporary_.c_str(), destination_.c_str()) != 0) throw_write_error(path_);
    temporary_.clear();
    placed_ = true;
  }

  void withdraw() const {
    if (placed_) unlink(destination_.c_str());
  }

  void restore_earlier() const {
    if (!earlier_.empty()) std::rename(earlier_.c_str(), destination_.c_str());
  }

  void remove_earlier() const {
    if (!earlier_.empty()) unlink(earlier_.c_str());
  }

 private:
  int create_temporary() {
    const Path folder = nearest_existing_folder(destination_);
    const int unnamed = ::open(folder.c_str(), O_TMPFILE | O_WRONLY | O_CLOEXEC, DEFFILEMODE);
    if (unnamed >= 0 && access(descriptor_link(unnamed).c_str(), F_OK) == 0) return unnamed;
    if (unnamed >= 0) close(unnamed);
    temporary_ = temporary_name_in(folder);
    return ::open(temporary_.c_str(), O_CREAT | O_EXCL | O_WRONLY | O_CLOEXEC, DEFFILEMODE);
  }

  std::streamsize xsputn(const char* bytes, std::streamsize count) override {
    if (count > 0 && std::fwrite(bytes, static_cast<size_t>(count), 1, file_) != 1) throw_write_error(path_);
    position_ += static_cast<uint64_t>(count);
    size_ = std::max(size_, position_);
    return count;
  }

  int_type overflow(int_type character) override {
    const char byte = traits_type::to_char_type(character);
    if (character != traits_type::eof()) xsputn(&byte, 1);
    return traits_type::not_eof(character);
  }

  pos_type seekoff(off_type offset, std::ios::seekdir from, std::ios::openmode which) override {
    const uint64_t base = from == std::ios::beg ? 0 : from == std::ios::cur ? position_ : size_;
    return seekpos(static_cast<off_type>(base) + offset, which);
  }

  pos_type seekpos(pos_type position, std::ios::openmode /*which*/) override {
    const auto target = static_cast<uint64_t>(position);
    if (target != position_ && fseeko(file_, position, SEEK_SET) != 0) throw_write_error(path_);
    position_ = target;
    return position;
  }

  Path path_;
  Path destination_;
  Path temporary_;
  Path earlier_;
  bool in_place_;
  bool placed_ = false;
  std::FILE* file_ = nullptr;
  uint64_t position_ = 0;
  uint64_t size_ = 0;
  std::ostream stream_{this};
};

struct OutputFiles::State {
  // By inode, so that thousands of outputs are not each compared with thousands of inputs.
  std::map<ino_t, std::vector<Path>> inputs;
  std::vector<std::unique_ptr<File>> files;
  std::set<Path> destinations;
};

void check_destination(const Path& path, std::span<const Path> inputs) {
  require(!path.empty(), "an output's name is empty");
  const auto refuse = [&](std::string_view cause) { fail("{}: cannot be written: {}", path.string(), cause); };
  std::error_code error;
  const Path destination = resolved_destination(path);
  const auto status = std::filesystem::status(destination, error);
  if (std::filesystem::is_directory(status) || !path.has_filename()) refuse("it is a folder; give a file's name");
  if (std::filesystem::exists(status)) {
    for (const Path& input : inputs) {
      if (std::filesystem::equivalent(destination, input, error)) refuse("it is also an input; choose another name");
    }
    if (access(destination.c_str(), W_OK) != 0) refuse(std::strerror(errno));
  } else if (error != std::errc::no_such_file_or_directory) {
    refuse(error.message());
  }
  if (is_special_file(path)) return;
  // Permissions alone do not tell: some folders, such as /proc, take no files even from root.
  const Path probe = temporary_name_in(nearest_existing_folder(destination));
  const int descriptor = ::open(probe.c_str(), O_CREAT | O_EXCL | O_WRONLY | O_CLOEXEC, S_IRUSR);
  if (descriptor < 0 && (errno == ENOSPC || errno == EDQUOT)) throw_write_error(path);
  if (descriptor < 0) refuse(std::strerror(errno));
  unlink(probe.c_str());
  close(descriptor);
}

OutputFiles::OutputFiles(std::vector<Path> inputs) : state_(std::make_unique<State>()) {
  for (Path& input : inputs) state_->inputs[inode_of(input)].push_back(std::move(input));
}
OutputFiles::OutputFiles(OutputFiles&&) noexcept = default;
OutputFiles& OutputFiles::operator=(OutputFiles&&) noexcept = default;
OutputFiles::~OutputFiles() = default;

OutputFiles::File& OutputFiles::add(const Path& path) {
  check_destination(path, state_->inputs[inode_of(resolved_destination(path))]);
  auto file = std::make_unique<File>(path);
  require(state_->destinations.insert(file->destination()).second, "{}: two outputs have this name", path.string());
  return *state_->files.emplace_back(std::move(file));
}

std::ostream& OutputFiles::open(const Path& path) { return add(path).stream(); }

void OutputFiles::write(const Path& path, std::string_view contents) {
  File& file = add(path);
  file.stream().write(contents.data(), std::ssize(contents));
  if (!file.descriptors_run_short()) return;
  file.flush_to_disk();
  file.name_and_close();
}

std::vector<Path> OutputFiles::paths() const {
  std::vector<Path> paths;
  for (const auto& file : state_->files) paths.push_back(file->path());
  return paths;
}

uint64_t OutputFiles::size() const {
  uint64_t total = 0;
  for (const auto& file : state_->files) total += file->size();
  return total;
}

void OutputFiles::commit() {
  const auto& files = state_->files;
  for (const auto& file : files) file->flush_to_disk();
  const DeferredSignals deferred;
  for (const auto& file : files) file->name_and_close();
  try {
    // SIGKILL cannot be held back. All earlier files go before any new one comes, so that it may leave some missing,
    // but never one run's graph with another's weights. A lone file is replaced in one step.
    if (files.size() > 1) {
      for (const auto& file : files) file->set_earlier_aside();
    }
    for (const auto& file : files) file->place();
  } catch (...) {
    for (const auto& file : files) file->withdraw();
    for (const auto& file : files) file->restore_earlier();
    throw;
  }
  for (const auto& file : files) file->remove_earlier();
}

}  // namespace bitfold
