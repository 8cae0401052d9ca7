#include "evaluation/report_charts.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "evaluation/text.h"

namespace bitfold {
namespace {

constexpr double kPlotLeft = 64;
constexpr double kPlotRight = 1090;
constexpr double kPlotTop = 12;
constexpr double kPlotBottom = 200;

// Maps figures onto a stretch of the drawing.
struct ChartAxis {
  double low;
  double high;
  double start;
  double end;

  double operator()(double value) const {
    return high > low ? start + (std::clamp(value, low, high) - low) / (high - low) * (end - start) : (start + end) / 2;
  }
};

std::string grid_line(double y, std::string_view label) {
  return fmt::format(
      R"(<line class="grid" x1="{0}" x2="{1}" y1="{2:.1f}" y2="{2:.1f}"/><text x="{3}" y="{4:.1f}" text-anchor="end">{5}</text>)",
      kPlotLeft, kPlotRight, y, kPlotLeft - 8, y + 4, label);
}

std::string axis_label(double x, std::string_view anchor, std::string_view label) {
  return fmt::format(R"(<text x="{:.1f}" y="{}" text-anchor="{}">{}</text>)", x, kPlotBottom + 20, anchor, label);
}

std::string chart_dot(double x, double y, std::string_view style, std::string_view title) {
  return fmt::format(R"(<circle class="{}" cx="{:.1f}" cy="{:.1f}" r="4"><title>{}</title></circle>)", style, x, y,
                     escape_markup(title));
}

std::string framed_chart(std::string_view description, std::string_view shapes) {
  return fmt::format(R"(<svg class="chart" viewBox="0 0 1100 228" role="img" aria-label="{}">{}</svg>)", description,
                     shapes);
}

}  // namespace

std::string error_chart(const CandidateReport& candidate) {
  constexpr double kHighestDrawn = 80;
  const std::vector<LayerReport>& layers = candidate.layers;
  double low = kHighestDrawn;
  double high = 0;
  for (const LayerReport& layer : layers) {
    if (!layer.own_sqnr) continue;
    low = std::min({low, *layer.own_sqnr, *layer.accumulated_sqnr});
    high = std::max({high, *layer.own_sqnr, *layer.accumulated_sqnr, 10.0});
  }
  if (high == 0) return "";
  const ChartAxis y{std::clamp(10 * std::floor(low / 10), -20.0, kHighestDrawn - 10),
                    std::min(10 * std::ceil(high / 10), kHighestDrawn), kPlotBottom, kPlotTop};
  const ChartAxis x{0, static_cast<double>(layers.size() - 1), kPlotLeft + 12, kPlotRight - 12};
  std::string shapes = axis_label(kPlotLeft, "start", "first layer") + axis_label(kPlotRight, "end", "last layer");
  for (auto level = static_cast<int>(y.low); level <= y.high; level += 10)
    shapes += grid_line(y(level), fmt::format("{} dB", level));
  std::string line;
  std::string dots;
  for (size_t i = 0; i < layers.size(); ++i) {
    const LayerReport& layer = layers[i];
    if (!layer.own_sqnr) continue;
    const double across = x(static_cast<double>(i));
    line += fmt::format("{:.1f},{:.1f} ", across, y(*layer.accumulated_sqnr));
    dots += chart_dot(
        across, y(*layer.own_sqnr), std::ranges::count(candidate.worst_layers, i) > 0 ? "marked" : "dot",
        fmt::format("{}: own {:.1f} dB, accumulated {:.1f} dB", layer.name, *layer.own_sqnr, *layer.accumulated_sqnr));
  }
  return framed_chart("SQNR along the network",
                      fmt::format(R"({}<polyline class="trend" points="{}"/>{})", shapes, line, dots));
}

std::string histogram_chart(const LayerReport& layer) {
  constexpr double kWidth = 144;
  constexpr double kHeight = 28;
  const auto& [span, counts] = layer.histogram;
  if (counts.empty()) return "";
  const Range range = layer.range.value_or(span);
  const ChartAxis x{std::min(span.min, range.min), std::max(span.max, range.max), 1, kWidth - 1};
  // Counts are on a log scale, since the tails are what a range cuts off.
  const ChartAxis y{0, std::log1p(static_cast<double>(*std::ranges::max_element(counts))), kHeight, 2};
  std::string outline = fmt::format("M{:.1f} {}", x(span.min), kHeight);
  const double step = (double{span.max} - span.min) / static_cast<double>(counts.size());
  for (size_t i = 0; i < counts.size(); ++i) {
    outline += fmt::format("V{:.0f}H{:.1f}", y(std::log1p(static_cast<double>(counts[i]))),
                           x(span.min + step * static_cast<double>(i + 1)));
  }
  std::string title = fmt::format("values {:.3g} to {:.3g}", span.min, span.max);
  std::string band;
  if (layer.range) {
    title += fmt::format("; codes cover {:.3g} to {:.3g}", range.min, range.max);
    band = fmt::format(R"(<rect x="{:.1f}" y="0.5" width="{:.1f}" height="{}"/>)", x(range.min),
                       x(range.max) - x(range.min), kHeight - 1);
  }
  return fmt::format(
      R"(<svg class="histogram" width="{0}" height="{1}" role="img"><title>{2}</title>{3}<path d="{4}V{1}Z"/></svg>)",
      kWidth, kHeight, title, band, outline);
}

std::string search_chart(const std::vector<SearchPoint>& points) {
  if (points.empty()) return "";
  const auto decade = [](const SearchPoint& point) { return std::log10(std::clamp(point.error, 1e-9, 1e9)); };
  const auto [smallest, largest] = std::ranges::minmax(points, {}, &SearchPoint::bytes);
  const auto [best, worst] = std::ranges::minmax(points, {}, &SearchPoint::error);
  const ChartAxis x{static_cast<double>(smallest.bytes), static_cast<double>(largest.bytes), kPlotLeft + 40,
                    kPlotRight - 40};
  const ChartAxis y{std::floor(decade(best)), std::floor(decade(worst)) + 1, kPlotBottom, kPlotTop};
  std::string shapes = axis_label(x(x.low), "middle", format_bytes(smallest.bytes)) +
                       axis_label(x(x.high), "middle", format_bytes(largest.bytes));
  for (auto level = static_cast<int>(y.low); level <= y.high; ++level)
    shapes += grid_line(y(level), fmt::format("{:g}", std::pow(10.0, level)));
  for (const SearchPoint& point : points) {
    shapes += chart_dot(x(static_cast<double>(point.bytes)), y(decade(point)), point.chosen ? "marked" : "dot",
                        fmt::format("{}: error {:.3g}", format_bytes(point.bytes), point.error));
  }
  return framed_chart("Size against error", shapes);
}

}  // namespace bitfold
