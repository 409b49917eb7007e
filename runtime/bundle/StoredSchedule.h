// Schedules in the tuning files, recorded lists and bundles of release 0.1.
#pragma once

#include <optional>
#include <string>
#include <string_view>

namespace attnc {

/// Replaces `joins`, `adder`, `relay` and `inOrder` by the loops that they allow, and drops
/// `columnSplits`. Any other text stays as it is. Where it is known whether the graph is
/// `backward`, loops of the other direction are left out.
std::string upgradedSchedule(std::string_view stored, std::optional<bool> backward = {});

} // namespace attnc
