#include "converter/output_files.h"

#include <sys/inotify.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <catch2/catch.hpp>
#include <csignal>
#include <functional>

#include "graph/error.h"
#include "tests/support/scratch_folder.h"

namespace bitfold {
namespace {

int64_t entries_in(const test::ScratchFolder& folder) {
  return std::distance(std::filesystem::directory_iterator(folder.path()), {});
}

// Gives the wait status of a process that runs `work`: 0 if it returns true.
int status_of_child(const std::function<bool()>& work) {
  const pid_t child = fork();
  if (child == 0) _exit([&]() noexcept { return work() ? 0 : 1; }());
  int status = 0;
  waitpid(child, &status, 0);
  return status;
}

}  // namespace

TEST_CASE("outputs appear together on commit, and not before") {
  const test::ScratchFolder folder;
  const auto owner_only = std::filesystem::perms::owner_read | std::filesystem::perms::owner_write;
  std::filesystem::permissions(folder.write("model", "old"), owner_only);
  OutputFiles files;
  (files.open(folder / "model") << "?ew model").seekp(0) << 'n';
  files.write(folder / "new/folder/data", "weights");
  CHECK(files.size() == 16);
  CHECK(folder.read("model") == "old");
  CHECK(!std::filesystem::exists(folder / "new"));

  files.commit();

  CHECK(folder.read("model") == "new model");
  CHECK(folder.read("new/folder/data") == "weights");
  CHECK(std::filesystem::status(folder / "model").permissions() == owner_only);
  CHECK(entries_in(folder) == 2);
}

TEST_CASE("earlier outputs outlast a run that does not finish") {
  const test::ScratchFolder folder;
  folder.write("model", "old");
  const auto start = [&] {
    OutputFiles files;
    files.write(folder / "model", "new");
    return files;
  };
  SECTION("abandoned") { start(); }
  SECTION("out of space") {
    CHECK(status_of_child([&] {
            std::signal(SIGXFSZ, SIG_IGN);
            const rlimit limit{10, 10};
            setrlimit(RLIMIT_FSIZE, &limit);
            try {
              OutputFiles files = start();
              files.write(folder / "data", std::string(100, 'x'));
              files.commit();
            } catch (const std::system_error&) {
              return true;
            }
            return false;
          }) == 0);
  }
  SECTION("a later file cannot be placed") {
    OutputFiles files = start();
    files.write(folder / "data", "new");
    folder.write("data/in the way", "");
    CHECK_THROWS_AS(files.commit(), std::system_error);
    std::filesystem::remove_all(folder / "data");
  }
  CHECK(folder.read("model") == "old");
  CHECK(entries_in(folder) == 1);
}

TEST_CASE("a kill leaves the earlier output whole") {
  const test::ScratchFolder folder;
  folder.write("model", "old");
  const int status = status_of_child([&] {
    OutputFiles files;
    files.write(folder / "model", std::string(1 << 20, 'x'));
    return std::raise(SIGKILL) == 0;
  });
  CHECK(WIFSIGNALED(status));
  CHECK(folder.read("model") == "old");
}

TEST_CASE("no moment has old and new files side by side, nor lacks a lone output") {
  const test::ScratchFolder folder;
  const auto renames = [&](const std::vector<std::string>& names) {
    OutputFiles files;
    for (const std::string& name : names) {
      folder.write(name, "old");
      files.write(folder / name, "new");
    }
    const int watch = inotify_init1(IN_NONBLOCK);
    REQUIRE(inotify_add_watch(watch, folder.path().c_str(), IN_MOVE | IN_DELETE) >= 0);
    files.commit();
    alignas(inotify_event) char events[4096];
    const ssize_t length = read(watch, events, sizeof(events));
    close(watch);
    std::string order;
    for (const char* at = events; at < events + length;) {
      const auto* event = reinterpret_cast<const inotify_event*>(at);
      const char* name = at + sizeof(inotify_event);
      if (name[0] != '.') order += ((event->mask & IN_MOVED_TO) != 0 ? "+" : "-") + std::string(name);
      at = name + event->len;
    }
    return order;
  };
  CHECK(renames({"graph", "weights"}) == "-graph-weights+graph+weights");
  CHECK(renames({"graph"}) == "+graph");
  CHECK(entries_in(folder) == 2);
}

TEST_CASE("there may be more outputs than file descriptors") {
  const test::ScratchFolder folder;
  CHECK(status_of_child([&] {
          const rlimit limit{32, 32};
          setrlimit(RLIMIT_NOFILE, &limit);
          OutputFiles files;
          for (int i = 0; i < 40; ++i) files.write(folder / std::to_string(i), "x");
          files.commit();
          return true;
        }) == 0);
  CHECK(entries_in(folder) == 40);
}

TEST_CASE("a bad destination is found before any work") {
  const test::ScratchFolder folder;
  const std::vector inputs{folder.write("input", "precious")};
  std::filesystem::create_symlink(inputs[0], folder / "link");
  CHECK_THROWS_WITH(check_destination(folder / "link", inputs), Catch::Contains("also an input"));
  CHECK_THROWS_AS(OutputFiles(inputs).open(folder / "./input"), InputError);
  CHECK_THROWS_AS(OutputFiles(inputs).open(folder / "absent/../input"), InputError);
  CHECK_THROWS_WITH(check_destination(folder.path()), Catch::Contains("is a folder"));
  CHECK_THROWS_AS(check_destination(folder / "input/model"), InputError);
  check_destination(folder / "new/model", inputs);
  CHECK(entries_in(folder) == 2);

  OutputFiles files;
  files.write(folder / "twice", "");
  CHECK_THROWS_AS(files.open(folder / "./twice"), InputError);
}

}  // namespace bitfold
