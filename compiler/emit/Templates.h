// The text of templates/, embedded at build time.
#pragma once

#include <string_view>

namespace attnc::templates {

extern const std::string_view tiles, memory, tables, ampere, hopper, codes, layouts, gathering,
    splits, lists, spare, sums, sharing, narrow, reserve;

} // namespace attnc::templates
