// The text of templates/, embedded at build time.
#pragma once

#include <string_view>

namespace attnc::templates {

extern const std::string_view tiles, memory, tables, biases, ampere, hopper, tma, codes, coded,
    layouts, gathering, splits, plans, lists, folding, merging, spare, sums, tiled, counts,
    statistics, sharing, exchange, narrow, transposing, accumulation, floats, selection;

} // namespace attnc::templates
