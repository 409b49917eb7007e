// A report as data, which is shown as text or as a page. Every string in it is plain text.
#pragma once

#include "tools/attnc/report/LineDiff.h"

#include <variant>

namespace attnc::cli::document {

struct Heading {
  int level = 1;
  std::string text;
};

struct Paragraph {
  std::string text;
};

struct Table {
  std::vector<std::vector<std::string>> rows; ///< first the header
};

struct Meter {
  std::string label, text;
  double share = 0;
};

/// As TileMap::picture.
struct Picture {
  std::vector<std::string> rows;
};

struct Roofline {
  double peakFlops = 0, peakBytes = 0; ///< in a second
  double intensity = 0, flops = 0;     ///< the kernel's place
};

struct Listing {
  std::string title, summary;
  std::vector<DiffLine> lines;
};

using Block = std::variant<Heading, Paragraph, Table, Meter, Picture, Roofline, Listing>;
using Document = std::vector<Block>;

/// A listing is only its title, unless `withListings`.
std::string asText(const Document& document, bool withListings);

/// One page, with no script, that loads nothing.
std::string asHtml(const Document& document);

/// Valid UTF-8, with `?` for each control character.
std::string plain(std::string_view text);

} // namespace attnc::cli::document
