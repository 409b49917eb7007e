#include "compiler/explain/Explanation.h"
#include "tools/attnc/report/Document.h"

#include <fmt/format.h>
#include <llvm/ADT/StringExtras.h>
#include <llvm/Support/JSON.h>

#include <algorithm>
#include <cmath>

namespace attnc::cli::document {
namespace {

constexpr std::string_view kHead = R"(<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<style>
:root { color-scheme: light dark; --line: #8885; --faint: #8882; --blue: #2f74d0; }
body { font: 15px/1.5 system-ui, sans-serif; max-width: 60rem; margin: auto; padding: 1rem; }
h1, h2, p, summary { overflow-wrap: anywhere; }
h1 { font-size: 1.6rem; }
h2 { margin-top: 2.2rem; border-bottom: 1px solid var(--line); font-size: 1.3rem; }
.wide { overflow-x: auto; margin: 1rem 0; }
table { border-collapse: collapse; font-size: 14px; }
th, td { padding: .2rem 1.2rem .2rem 0; text-align: left; vertical-align: top; }
td { border-top: 1px solid var(--faint); white-space: nowrap; }
td.long { white-space: normal; min-width: 18rem; }
.meter { display: flex; flex-wrap: wrap; gap: 0 1rem; align-items: center; margin: .4rem 0; }
.meter b { width: 9rem; }
.meter svg { width: 11rem; height: .7rem; background: var(--faint); }
.figure { display: block; width: 100%; max-width: 28rem; margin: 1rem 0; }
.figure text { font-size: 13px; fill: currentColor; }
.visible { fill: var(--blue); } .mixed { fill: #f0a030; }
.hidden { fill: var(--faint); } .unknown { fill: #a58bd0; }
.key { white-space: nowrap; margin-right: 1rem; } .key svg { width: .8rem; height: .8rem; }
summary { cursor: pointer; padding: .2rem 0; }
pre { font-size: 12px; overflow: auto; max-height: 80vh; border: 1px solid var(--line); }
pre code { display: inline-block; min-width: 100%; }
ins, del { display: block; text-decoration: none; }
ins { background: #2ea04333; } del { background: #f8514933; }
</style>
)";

std::string escaped(std::string_view text) {
  std::string result;
  llvm::raw_string_ostream stream(result);
  llvm::printHTMLEscaped(plain(text), stream);
  return result;
}

const char* classOf(char tile) {
  return tile == TileMap::kHidden    ? "hidden"
         : tile == TileMap::kMixed   ? "mixed"
         : tile == TileMap::kVisible ? "visible"
                                     : "unknown";
}

struct HtmlWriter {
  std::string out;

  void operator()(const Heading& heading) {
    out += fmt::format("<h{0}>{1}</h{0}>\n", heading.level, escaped(heading.text));
  }

  void operator()(const Paragraph& paragraph) {
    out += fmt::format("<p>{}</p>\n", escaped(paragraph.text));
  }

  void operator()(const Table& table) {
    constexpr std::size_t kLongestUnwrapped = 32;
    out += "<div class=wide><table>\n";
    for (const auto& row : table.rows) {
      out += "<tr>";
      for (const std::string& cell : row)
        out += fmt::format("<{0}{1}>{2}</{0}>", &row == table.rows.data() ? "th" : "td",
                           cell.size() > kLongestUnwrapped ? " class=long" : "", escaped(cell));
      out += "</tr>\n";
    }
    out += "</table></div>\n";
  }

  void operator()(const Meter& meter) {
    out += fmt::format("<div class=meter><b>{}</b><svg><rect class=visible width='{:.1f}%' "
                       "height='100%'/></svg><span>{}</span></div>\n",
                       escaped(meter.label), 100 * std::clamp(meter.share, 0.0, 1.0),
                       escaped(meter.text));
  }

  void operator()(const Picture& picture) {
    constexpr std::size_t kFewestColumns = 16; // so that a few tiles aren't drawn huge
    out += fmt::format("<svg class=figure role=img aria-label='Tiles' viewBox='0 0 {} {}'>",
                       10 * std::max({picture.rows[0].size(), picture.rows.size(), kFewestColumns}),
                       10 * picture.rows.size());
    for (std::size_t y = 0; y < picture.rows.size(); ++y)
      for (std::size_t x = 0; x < picture.rows[y].size(); ++x)
        out += fmt::format("<rect class={} x={} y={} width=9 height=9 />",
                           classOf(picture.rows[y][x]), 10 * x, 10 * y);
    out += "</svg>\n<p>";
    for (const char tile :
         {TileMap::kVisible, TileMap::kMixed, TileMap::kHidden, TileMap::kUnknown})
      out += fmt::format(
          "<span class=key><svg><rect class={} width=16 height=16 /></svg> {}</span> ",
          classOf(tile), tile == TileMap::kUnknown ? "depends on a launch" : classOf(tile));
    out += "</p>\n";
  }

  /// Both axes are logarithmic, and run from 0.1 to 100,000.
  void operator()(const Roofline& roof) {
    auto along = [](double value) { return (std::log10(std::clamp(value, 0.1, 1e5)) + 1) / 6; };
    auto x = [&](double intensity) { return 60 + 360 * along(intensity); };
    auto y = [&](double flops) { return 220 - 270 * along(flops / 1e12); };
    out += "<svg class=figure role=img aria-label='Roofline' viewBox='0 0 450 265'>";
    for (int tick = 1; tick <= 10000; tick *= 10) {
      out += fmt::format("<path d='M{0:.0f} 10V220' stroke='#8884'/>"
                         "<text x={0:.0f} y=238 text-anchor=middle>{1}</text>",
                         x(tick), tick);
      if (tick <= 1000)
        out += fmt::format("<path d='M60 {0:.0f}H420' stroke='#8884'/>"
                           "<text x=54 y={0:.0f} dy=4 text-anchor=end>{1}</text>",
                           y(tick * 1e12), tick);
    }
    const double left = std::max(0.1, 1e11 / roof.peakBytes);
    out += fmt::format(
        "<path d='M{:.0f} {:.0f}L{:.0f} {:.0f}H420' fill=none stroke=currentColor stroke-width=2 />"
        "<circle class=visible cx={:.0f} cy={:.0f} r=6 />"
        "<text x=240 y=258 text-anchor=middle>FLOP for each byte; the dot is the estimate</text>"
        "<text transform='translate(12 115) rotate(-90)' text-anchor=middle>TFLOP/s</text></svg>\n",
        x(left), y(left * roof.peakBytes), x(roof.peakFlops / roof.peakBytes), y(roof.peakFlops),
        x(roof.intensity), y(roof.flops));
  }

  void operator()(const Listing& listing) {
    out += fmt::format("<details><summary>{}</summary><p>{}</p><pre><code>", escaped(listing.title),
                       escaped(listing.summary));
    for (const DiffLine& line : listing.lines)
      out += line.mark == ' ' ? fmt::format("  {}\n", escaped(line.text))
                              : fmt::format("<{0}>{1} {2}</{0}>", line.mark == '+' ? "ins" : "del",
                                            line.mark, escaped(line.text));
    out += "</code></pre></details>\n";
  }
};

} // namespace

std::string plain(std::string_view text) {
  std::string result = llvm::json::isUTF8(text) ? std::string(text) : llvm::json::fixUTF8(text);
  std::ranges::replace_if(result, [](unsigned char c) { return c < ' ' || c == 0x7f; }, '?');
  return result;
}

std::string asHtml(const Document& document) {
  HtmlWriter writer{fmt::format("{}<title>attnc explain</title>\n", kHead)};
  for (const Block& block : document) std::visit(writer, block);
  return writer.out + "</html>\n";
}

} // namespace attnc::cli::document
