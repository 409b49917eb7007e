// The integers that a region knows of its request. Each is written when it is first asked for, and
// those from the caller's tables are clamped, so that no sum of them overflows. A wrong one
// still leaves its queries a key to see, through which Checks.cpp makes them NaN.
#pragma once

#include "compiler/frontend/standard/Text.h"

#include <set>

namespace attnc::graph {

class Region {
public:
  enum class Kind : std::uint8_t {
    Indexed,    ///< its indices are its arguments
    Map,        ///< an attn.map whose rows are queries
    SwappedMap, ///< or whose rows are keys, and whose columns are queries
  };

  Region(Text& out, Kind kind) : out_(out), kind_(kind) {}

  /// Writes `name = op`, unless the region has that name already.
  std::string define(const std::string& name, std::string_view op);
  /// An `arith` op on two i32.
  std::string integer(const std::string& name, std::string_view op, std::string_view a,
                      std::string_view b);
  std::string compare(const std::string& name, std::string_view how, std::string_view a,
                      std::string_view b);
  std::string both(const std::string& name, std::string_view a, std::string_view b);
  std::string select(const std::string& name, std::string_view condition, std::string_view yes,
                     std::string_view no);
  std::string constant(std::int64_t value);
  /// `%b`, `%h`, `%i` or `%j`.
  std::string index(char letter);

  /// This request's entry of a table, as it is. `name` is that of the clamped one.
  std::string given(const std::string& name, std::string_view table);
  std::string givenLength();  ///< of what the cache holds
  std::string grownLength();  ///< `heldKeys` and the new ones, which may not fit
  std::string hasSoundKeys(); ///< whether those in use lie within the packed keys, in order
  std::string querySpan();    ///< its packed queries, in use or not
  std::string newStart();     ///< in the packed new keys
  std::string newCount();

  std::string queryStart(); ///< in the packed queries
  std::string queryCount(); ///< %m
  std::string keyStart();   ///< in the packed keys, or in the cache; empty if always 0
  std::string keyEnd();     ///< likewise, after appending
  std::string keyCount();   ///< %n
  std::string heldKeys();   ///< in the cache before appending, with the left pad
  std::string capacity();
  std::string slot();
  /// The key at which `query` stands.
  std::string ownKey(std::string_view query);

private:
  /// This request's entry of a table, from `low` to `high`.
  std::string entry(const std::string& name, std::string_view table, std::string_view low,
                    std::string_view high);

  Text& out_;
  Kind kind_;
  std::set<std::string> defined_;
};

} // namespace attnc::graph
