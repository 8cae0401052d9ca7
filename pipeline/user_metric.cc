#include "pipeline/user_metric.h"

#include <fmt/format.h>
#include <sys/wait.h>

#include <cerrno>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <system_error>

#include "evaluation/text.h"
#include "pipeline/job_files.h"

namespace bitfold {
namespace {

namespace fs = std::filesystem;

class FunctionMetric final : public UserMetric {
 public:
  explicit FunctionMetric(const MetricFunction& function) : function_(function) {}

  void add(const NamedSample& reference, const NamedSample& candidate) override {
    reference_.push_back(reference);
    candidate_.push_back(candidate);
  }

  double finish() override {
    const double figure = function_(reference_, candidate_);
    require(std::isfinite(figure), "the metric gave {}; it must give a finite number", figure);
    return figure;
  }

 private:
  const MetricFunction& function_;
  std::vector<NamedSample> reference_;
  std::vector<NamedSample> candidate_;
};

std::string shell_word(const fs::path& path) {
  std::string word = "'";
  for (const char letter : fs::absolute(path).string()) word += letter == '\'' ? "'\\''" : std::string(1, letter);
  return word + "'";
}

class CommandMetric final : public UserMetric {
 public:
  CommandMetric(const Job& job, std::vector<std::string> names) : job_(job), names_(std::move(names)) {
    std::string pattern = (fs::temp_directory_path() / "bitfold-XXXXXX").string();
    if (mkdtemp(pattern.data()) == nullptr) throw std::system_error(errno, std::generic_category(), pattern);
    folder_ = pattern;
  }
  CommandMetric(const CommandMetric&) = delete;
  ~CommandMetric() override {
    std::error_code ignored;
    fs::remove_all(folder_, ignored);
  }

  void add(const NamedSample& reference, const NamedSample& candidate) override {
    save(folder_ / "reference", reference);
    save(folder_ / "candidate", candidate);
    ++added_;
  }

  double finish() override {
    const std::string output = run();
    const std::vector<std::string> lines = split_text(output, "\r\n");
    const std::optional<double> figure = lines.empty() ? std::nullopt : parse_number(lines.back());
    require(figure.has_value(), "--metric-command must print a number on its last line, and it printed '{}'",
            lines.empty() ? "" : lines.back().substr(0, 200));
    return *figure;
  }

 private:
  void save(const fs::path& folder, const NamedSample& sample) const {
    fs::create_directory(folder);
    std::ofstream file(folder / names_[added_], std::ios::binary);
    write_npz(sample, file);
    if (!file.flush()) throw std::system_error(errno, std::generic_category(), "cannot write in " + folder.string());
  }

  std::string run() const {
    const std::string line = fmt::format(
        "cd {} || exit; exec </dev/null; {} {} {}", shell_word(job_.metric_folder.empty() ? "." : job_.metric_folder),
        trimmed(job_.metric_command), shell_word(folder_ / "reference"), shell_word(folder_ / "candidate"));
    std::FILE* pipe = popen(line.c_str(), "re");  // NOLINT(cert-env33-c): running the user's command is the point
    if (pipe == nullptr) throw std::system_error(errno, std::generic_category(), "cannot start --metric-command");
    std::string output;
    for (int letter = 0; (letter = std::fgetc(pipe)) != EOF;) output += static_cast<char>(letter);
    const int status = pclose(pipe);
    require(status == 0, "--metric-command failed with exit code {}: {}",
            WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status), job_.metric_command);
    return output;
  }

  const Job& job_;
  std::vector<std::string> names_;
  fs::path folder_;
  size_t added_ = 0;
};

}  // namespace

std::function<std::unique_ptr<UserMetric>()> user_metric_of(const Job& job, const SampleSource& samples) {
  if (job.metric_function) return [&job] { return std::make_unique<FunctionMetric>(job.metric_function); };
  if (job.metric_command.empty()) return {};
  return [&job, names = sample_file_names(samples)] { return std::make_unique<CommandMetric>(job, names); };
}

}  // namespace bitfold
