// Schedules in the tuning files, recorded lists and bundles of release 0.1.
#pragma once

#include <string>
#include <string_view>

namespace attnc {

/// Replaces `joins`, `adder`, `relay` and `inOrder` by the loops that they allow, and drops
/// `columnSplits`. Any other text stays as it is.
std::string upgradedSchedule(std::string_view stored);

} // namespace attnc
