#include "evaluation/labels.h"

#include <utf8proc.h>

#include <algorithm>
#include <array>
#include <cctype>
#include <cmath>
#include <cstdlib>
#include <map>
#include <memory>
#include <set>

#include "converter/import/unreadable.h"
#include "converter/json_file.h"
#include "evaluation/data.h"
#include "evaluation/data_files.h"
#include "evaluation/text.h"

namespace bitfold {
namespace {

constexpr std::string_view kLabelSeparators = " \t,;|";
constexpr int64_t kAmbiguousLabel = -1;
constexpr size_t kFileNameKey = 2;

struct LabelLine {
  size_t number = 0;
  std::string file;  // empty on a line that holds a class alone
  int64_t label = 0;
};

std::optional<int64_t> parse_class(std::string_view text) {
  const std::optional<double> number = parse_number(text);
  if (!number || *number != std::floor(*number) || *number < 0 || *number > 1e9) return std::nullopt;
  return static_cast<int64_t>(*number);
}

// Takes off the separators and quotes that spreadsheets put around a cell.
std::string_view bare_cell(std::string_view text) {
  constexpr std::string_view kWrapping = " \t,;|\"'";
  text.remove_prefix(std::min(text.find_first_not_of(kWrapping), text.size()));
  return text.substr(0, text.find_last_not_of(kWrapping) + 1);
}

bool is_class_cell(const std::string& cell) { return parse_class(bare_cell(cell)).has_value(); }

// One spelling for letter cases, and for accents, which macOS stores apart from their letters.
std::string folded_name(const std::string& name) {
  const std::unique_ptr<utf8proc_uint8_t, decltype(&std::free)> folded(
      utf8proc_NFKC_Casefold(reinterpret_cast<const utf8proc_uint8_t*>(name.c_str())), std::free);
  return folded ? reinterpret_cast<const char*>(folded.get()) : name;
}

// What follows the last dot may be no extension: the rest of the name in "scan.001", or a second class in "a.png,3".
std::string without_extension(const std::filesystem::path& path) {
  const std::string tail = path.extension().string();
  const bool is_extension = tail.size() > 1 && std::isalpha(static_cast<unsigned char>(tail[1])) != 0 &&
                            std::ranges::none_of(split_text(tail, kLabelSeparators), is_class_cell);
  return (is_extension ? path.stem() : path.filename()).string();
}

// The ways to name a file, the most exact first: its path, then in any case, without folders, without extension.
std::array<std::string, 4> label_keys(std::string name) {
  std::ranges::replace(name, '\\', '/');
  const std::filesystem::path path = std::filesystem::path(name).lexically_normal();
  const std::string parent = path.parent_path().filename().string();
  return {path.string(), folded_name(parent + "/" + path.filename().string()), folded_name(path.filename().string()),
          folded_name(without_extension(path))};
}

// A spreadsheet's row with more columns: a sample's name, and after it only one cell that can be a class.
std::optional<LabelLine> parse_wide_row(std::string_view line, std::string_view separators,
                                        const std::set<std::string>& file_names) {
  const std::vector<std::string> cells = split_text(line, separators);
  const auto file = std::ranges::find_if(cells, [&](const std::string& cell) {
    return cells.size() > 2 && file_names.contains(label_keys(std::string(bare_cell(cell)))[kFileNameKey]);
  });
  if (file == cells.end()) return std::nullopt;
  if (std::count_if(file + 1, cells.end(), is_class_cell) != 1) return std::nullopt;
  return LabelLine{.file = std::string(bare_cell(*file)),
                   .label = *parse_class(bare_cell(*std::find_if(file + 1, cells.end(), is_class_cell)))};
}

// File names may hold spaces and commas, so the class is split off one end.
std::optional<LabelLine> parse_label_line(std::string_view line) {
  if (const auto alone = parse_class(line)) return LabelLine{.label = *alone};
  const size_t last = line.find_last_of(kLabelSeparators);
  if (last == std::string_view::npos) return std::nullopt;
  if (const auto label = parse_class(bare_cell(line.substr(last)))) {
    return LabelLine{.file = std::string(bare_cell(line.substr(0, last))), .label = *label};
  }
  const size_t first = line.find_first_of(kLabelSeparators);
  if (const auto label = parse_class(bare_cell(line.substr(0, first)))) {
    return LabelLine{.file = std::string(bare_cell(line.substr(first))), .label = *label};
  }
  return std::nullopt;
}

// Titles, headings and comments have no class, so they fall away. A sample whose line does is reported later.
std::vector<LabelLine> parse_label_lines(std::string_view text, const SampleSource& samples) {
  std::set<std::string> file_names;
  for (size_t index = 0; index < samples.size(); ++index)
    file_names.insert(label_keys(samples.name(index))[kFileNameKey]);
  std::vector<LabelLine> lines;
  for (size_t number = 1; !text.empty(); ++number) {
    const size_t end = std::min(text.find_first_of("\r\n"), text.size());
    std::optional<LabelLine> line = parse_wide_row(text.substr(0, end), "\t,;|", file_names);
    if (!line) line = parse_label_line(bare_cell(text.substr(0, end)));
    if (!line) line = parse_wide_row(text.substr(0, end), kLabelSeparators, file_names);
    if (line) {
      line->number = number;
      lines.push_back(std::move(*line));
    }
    text.remove_prefix(std::min(end + (text.substr(end).starts_with("\r\n") ? 2 : 1), text.size()));
  }
  return lines;
}

std::vector<int64_t> labels_by_name(const std::vector<LabelLine>& lines, const SampleSource& samples) {
  std::array<std::map<std::string, int64_t>, 4> tables;
  for (const LabelLine& line : lines) {
    const auto keys = label_keys(line.file);
    for (size_t way = 0; way < keys.size(); ++way) {
      int64_t& label = tables[way].try_emplace(keys[way], line.label).first->second;
      if (label != line.label) label = kAmbiguousLabel;
    }
  }
  std::vector<int64_t> labels;
  for (size_t index = 0; index < samples.size(); ++index) {
    const std::string name = samples.name(index);
    const auto keys = label_keys(name);
    size_t way = 0;
    while (way < keys.size() && !tables[way].contains(keys[way])) ++way;
    if (way == keys.size()) return labels;
    labels.push_back(tables[way][keys[way]]);
    require(labels.back() != kAmbiguousLabel, "gives more than one class for '{}'", name);
  }
  return labels;
}

std::vector<int64_t> labels_from_text(std::string_view text, const SampleSource& samples) {
  std::vector<LabelLine> lines = parse_label_lines(text, samples);
  require(!lines.empty(), "has no line of the form 'file class', with a whole number from 0 as the class");
  const auto alone = static_cast<size_t>(std::ranges::count(lines, "", &LabelLine::file));
  const bool unnamed = alone * 2 > lines.size();
  std::erase_if(lines, [&](const LabelLine& line) { return line.file.empty() != unnamed; });

  std::vector<int64_t> labels = unnamed ? std::vector<int64_t>() : labels_by_name(lines, samples);
  if (labels.size() == samples.size()) return labels;
  // Rows of an array have no file names, so their lines count in order.
  const std::string missing = samples.name(labels.size());
  const bool in_order = unnamed || (labels.empty() && (missing.ends_with(']') || missing.starts_with("sample ")));
  require(in_order,
          "has no class for '{}': no line names it beside one whole number (line {} was read as class {} for '{}'){}",
          missing, lines[0].number, lines[0].label, lines[0].file,
          utf8proc_decompose(reinterpret_cast<const utf8proc_uint8_t*>(text.data()), std::ssize(text), nullptr, 0,
                             UTF8PROC_STABLE) < 0
              ? "; the file is not UTF-8, so save it as that"
              : "");
  for (const LabelLine& line : lines) labels.push_back(line.label);
  return labels;
}

std::vector<int64_t> labels_from_numpy(const std::filesystem::path& path, size_t samples) {
  const std::vector<NumpyArray> arrays = read_numpy(path);
  const auto found = arrays.size() == 1 ? arrays.begin() : std::ranges::find(arrays, "labels", &NumpyArray::name);
  require(found != arrays.end(), "has several arrays, and none is named 'labels'");
  require(static_cast<size_t>(found->whole.size()) == samples,
          "has shape {}; give one class number for each of the {} samples", to_string(found->whole.shape()), samples);
  const Tensor values = found->whole.load().cast(DType::F64);
  for (const double value : values.values<double>()) {
    require(value >= 0 && value == std::floor(value), "holds {}, and classes are whole numbers from 0", value);
  }
  return values.to_ints();
}

}  // namespace

std::vector<int64_t> read_labels(const std::filesystem::path& path, const SampleSource& samples) {
  return in_context(path.string(), [&] {
    const bool is_numpy = is_numpy_file(path);
    refuse_placeholder(MappedFile(path));
    std::vector<int64_t> labels =
        is_numpy ? labels_from_numpy(path, samples.size()) : labels_from_text(read_text_file(path), samples);
    require(labels.size() == samples.size(), "has {} classes for {} samples", labels.size(), samples.size());
    return labels;
  });
}

std::vector<int64_t> labels_from_folders(const SampleSource& samples) {
  std::vector<std::string> folders;
  std::map<std::string, int64_t> classes;
  for (size_t index = 0; index < samples.size(); ++index) {
    const std::string name = samples.name(index);
    folders.push_back(name.find('/') == std::string::npos ? "" : name.substr(0, name.find('/')));
    if (!folders.back().empty()) classes[folders.back()] = 0;
  }
  const bool numbered =
      std::ranges::all_of(classes, [](const auto& entry) { return parse_class(entry.first).has_value(); });
  if (classes.size() < (numbered ? 1U : 2U)) return {};
  int64_t place = 0;
  for (auto& [folder, label] : classes) label = numbered ? *parse_class(folder) : place++;
  std::vector<int64_t> labels;
  for (const std::string& folder : folders) labels.push_back(folder.empty() ? kNoLabel : classes[folder]);
  return labels;
}

}  // namespace bitfold
