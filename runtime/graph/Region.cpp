#include "runtime/graph/Region.h"

namespace attnc::graph {

std::string Region::define(const std::string& name, std::string_view op) {
  if (defined_.insert(name).second) out_.line("    {} = {}", name, op);
  return name;
}

std::string Region::integer(const std::string& name, std::string_view op, std::string_view a,
                            std::string_view b) {
  return define(name, fmt::format("arith.{} {}, {} : i32", op, a, b));
}

std::string Region::constant(std::int64_t value) {
  return define(fmt::format("%{}{}", value < 0 ? "minus" : "c", std::abs(value)),
                fmt::format("arith.constant {} : i32", value));
}

std::string Region::index(char letter) {
  std::string name = fmt::format("%{}", letter);
  if (kind_ == Kind::Indexed) return name;
  const std::string_view axes = kind_ == Kind::Map ? "bhij" : "bhji";
  return define(name, fmt::format("attn.index {}", axes.find(letter)));
}

std::string Region::entry(const std::string& name, std::string_view table, std::string_view low,
                          std::string_view high) {
  const std::string given =
      define(name + "Given", fmt::format("attn.lookup %{}[{}] : [B] i32", table, index('b')));
  return integer(name, "minsi", integer(name + "Raised", "maxsi", given, low), high);
}

std::string Region::queryStart() {
  return entry("%queryStart", "query_starts", constant(0), define("%tokens", "attn.dim \"M\""));
}

std::string Region::queryCount() {
  if (out_.sharesLengths()) return "%m";
  if (!out_.graph.packsQueries) return define("%m", "attn.dim \"M\"");
  const std::string start = queryStart();
  return integer("%m", "subi", entry("%queryEnd", "query_ends", start, "%tokens"), start);
}

std::string Region::capacity() {
  const std::int64_t page = out_.graph.pageSize.value_or(0);
  if (page == 0) return define("%capacity", "attn.dim \"N\"");
  return integer("%capacity", "muli", define("%pages", "attn.dim \"W\""), constant(page));
}

std::string Region::slot() {
  if (!out_.graph.hasSlots) return index('b');
  return define("%slot", fmt::format("attn.lookup %slots[{}] : [B] i32", index('b')));
}

std::string Region::heldKeys() {
  const std::string zero = constant(0), most = capacity();
  switch (out_.graph.keyLengths) {
  case KeyLengths::Each: return entry("%held", "key_lengths", zero, most);
  case KeyLengths::Same:
    return integer("%held", "minsi", integer("%heldRaised", "maxsi", "%key_length", zero), most);
  case KeyLengths::Offsets: break;
  }
  const std::string largest = constant(INT32_MAX);
  const std::string start = entry("%offset", "key_starts", zero, largest);
  const std::string end = entry("%nextOffset", "key_ends", start, largest);
  return integer("%held", "minsi", integer("%span", "subi", end, start), most);
}

std::string Region::keyStart() {
  if (out_.graph.keyLayout == KeyLayout::Packed)
    return entry("%keyStart", "key_starts", constant(0), capacity());
  return out_.graph.hasLeftPads ? entry("%keyStart", "left_pads", constant(0), keyEnd()) : "";
}

std::string Region::keyEnd() {
  const StandardGraph& graph = out_.graph;
  if (graph.keyLayout == KeyLayout::Packed)
    return entry("%keyEnd", "key_ends", keyStart(), capacity());
  std::string held = heldKeys();
  if (!graph.appends) return held;
  const std::string added = graph.packsQueries ? queryCount() : define("%added", "attn.dim \"S\"");
  return integer("%keyEnd", "minsi", integer("%grown", "addi", held, added), capacity());
}

std::string Region::keyCount() {
  if (out_.sharesLengths()) return "%n";
  if (out_.graph.keyLayout == KeyLayout::Dense) return define("%n", "attn.dim \"N\"");
  const std::string end = keyEnd(), start = keyStart();
  return start.empty() ? end : integer("%n", "subi", end, start);
}

std::string Region::ownKey(std::string_view query) {
  if (!out_.graph.isBottomRight()) return std::string(query);
  const std::string keys = keyCount();
  return integer("%own", "addi", query, integer("%shift", "subi", keys, queryCount()));
}

} // namespace attnc::graph
