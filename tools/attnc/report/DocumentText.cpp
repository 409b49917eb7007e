#include "tools/attnc/report/Document.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <sstream>
#include <utility>

namespace attnc::cli::document {
namespace {

constexpr std::size_t kWidth = 100;
constexpr long kMeterWidth = 20;

struct TextWriter {
  bool withListings;
  std::string out;

  void operator()(const Heading& heading) {
    const std::string text = plain(heading.text);
    out += fmt::format("{}{}\n", out.empty() ? "" : "\n", text);
    if (heading.level < 3) out += std::string(text.size(), heading.level == 1 ? '=' : '-') + "\n";
  }

  void operator()(const Paragraph& paragraph) {
    std::istringstream words(plain(paragraph.text));
    std::string line = " ";
    for (std::string word; words >> word; line += " " + word)
      if (line.size() > 1 && line.size() + word.size() >= kWidth)
        out += std::exchange(line, " ") + "\n";
    out += line + "\n";
  }

  void operator()(const Table& table) {
    std::vector<std::size_t> widths(table.rows[0].size());
    for (const auto& row : table.rows)
      for (std::size_t n = 0; n < row.size(); ++n) widths[n] = std::max(widths[n], row[n].size());
    widths.back() = 0;
    for (const auto& row : table.rows) {
      out += "  ";
      for (std::size_t n = 0; n < row.size(); ++n)
        out += fmt::format("  {:{}}", plain(row[n]), widths[n]);
      out += '\n';
    }
  }

  void operator()(const Meter& meter) {
    const std::string bar(std::lround(std::clamp(meter.share, 0.0, 1.0) * kMeterWidth), '#');
    out += fmt::format("    {:16}[{:{}}] {}\n", plain(meter.label), bar, kMeterWidth,
                       plain(meter.text));
  }

  void operator()(const Picture& picture) {
    for (const std::string& row : picture.rows) out += fmt::format("    {}\n", row);
    out += "    # visible   + mixed   . hidden   ? depends on a launch\n";
  }

  void operator()(const Roofline&) {}

  void operator()(const Listing& listing) {
    out += fmt::format("  {}\n", plain(listing.title));
    if (!withListings) return;
    for (const DiffLine& line : listing.lines)
      out += fmt::format("{}   {}\n", line.mark, plain(line.text));
    out += '\n';
  }
};

} // namespace

std::string asText(const Document& document, bool withListings) {
  TextWriter writer{withListings, {}};
  for (const Block& block : document) std::visit(writer, block);
  return writer.out;
}

} // namespace attnc::cli::document
