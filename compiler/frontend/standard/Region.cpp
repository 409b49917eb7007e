#include "compiler/frontend/standard/Region.h"

namespace attnc::graph {

std::string Region::define(const std::string& name, std::string_view op) {
  if (defined_.insert(name).second) out_.line("    {} = {}", name, op);
  return name;
}

std::string Region::integer(const std::string& name, std::string_view op, std::string_view a,
                            std::string_view b) {
  return define(name, fmt::format("arith.{} {}, {} : i32", op, a, b));
}

std::string Region::compare(const std::string& name, std::string_view how, std::string_view a,
                            std::string_view b) {
  return define(name, fmt::format("arith.cmpi {}, {}, {} : i32", how, a, b));
}

std::string Region::both(const std::string& name, std::string_view a, std::string_view b) {
  return define(name, fmt::format("arith.andi {}, {} : i1", a, b));
}

std::string Region::select(const std::string& name, std::string_view condition,
                           std::string_view yes, std::string_view no) {
  return define(name, fmt::format("arith.select {}, {}, {} : i32", condition, yes, no));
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

std::string Region::given(const std::string& name, std::string_view table) {
  return define(name + "Given", fmt::format("attn.lookup %{}[{}] : [B] i32", table, index('b')));
}

std::string Region::entry(const std::string& name, std::string_view table, std::string_view low,
                          std::string_view high) {
  return integer(name, "minsi", integer(name + "Raised", "maxsi", given(name, table), low), high);
}

std::string Region::queryStart() {
  return entry("%queryStart", "query_starts", constant(0), define("%tokens", "attn.dim \"M\""));
}

std::string Region::queryCount() {
  if (out_.sharesLengths()) return "%m";
  if (!out_.graph.packsQueries) return define("%m", "attn.dim \"M\"");
  std::string span = querySpan();
  if (!out_.graph.hasUsedQueries) return span;
  const std::string used = given("%queriesUsed", "queries_used");
  return select("%m", compare("%queriesFit", "ule", used, span), used, span);
}

std::string Region::querySpan() {
  const std::string start = queryStart();
  return integer(out_.graph.hasUsedQueries ? "%querySpan" : "%m", "subi",
                 entry("%queryEnd", "query_ends", start, "%tokens"), start);
}

std::string Region::newStart() {
  if (!out_.graph.packsNewKeys) return queryStart();
  const std::string zero = constant(0);
  return entry("%newStart", "new_starts", zero, define("%newTokens", "attn.dim \"S\""));
}

std::string Region::newCount() {
  if (!out_.graph.packsNewKeys)
    return out_.graph.packsQueries ? queryCount() : define("%added", "attn.dim \"S\"");
  const std::string start = newStart();
  return integer("%added", "subi", entry("%newEnd", "new_ends", start, "%newTokens"), start);
}

std::string Region::capacity() {
  if (out_.graph.keyLayout == KeyLayout::Chosen) return define("%capacity", "attn.dim \"W\"");
  const std::int64_t page = out_.graph.pageSize.value_or(0);
  if (page == 0) return define("%capacity", "attn.dim \"N\"");
  return integer("%capacity", "muli", define("%pages", "attn.dim \"W\""), constant(page));
}

std::string Region::slot() {
  if (!out_.graph.hasSlots) return index('b');
  return define("%slot", fmt::format("attn.lookup %slots[{}] : [B] i32", index('b')));
}

std::string Region::givenLength() {
  switch (out_.graph.keyLengths) {
  case KeyLengths::Each: return given("%held", "key_lengths");
  case KeyLengths::Same: {
    const std::string isFull = compare("%isFull", "eq", "%key_length", constant(kMaxSize));
    return select("%heldGiven", isFull, capacity(), "%key_length");
  }
  case KeyLengths::Offsets: break;
  }
  const std::string start =
      integer("%offset", "maxsi", given("%offset", "key_starts"), constant(0));
  const std::string end =
      integer("%nextOffset", "maxsi", given("%nextOffset", "key_ends"), constant(-1));
  return integer("%heldGiven", "subi", end, start);
}

// A negative length counts as a full cache, so nothing is appended over its keys.
std::string Region::heldKeys() {
  const std::string length = givenLength(), most = capacity();
  return select("%held", compare("%lengthFits", "ule", length, most), length, most);
}

std::string Region::grownLength() {
  const std::string held = heldKeys();
  return integer("%grown", "addi", held, newCount());
}

std::string Region::hasSoundKeys() {
  const std::string start = given("%keyStart", "key_starts"), end = given("%keyEnd", "key_ends");
  const std::string rises = compare("%keysRise", "ule", start, end);
  std::string exist = both("%keysExist", rises, compare("%keysEnd", "ule", end, capacity()));
  if (!out_.graph.hasUsedKeys) return exist;
  const std::string used = given("%keysUsed", "keys_used"), first = keyStart();
  const std::string span = integer("%keyCount", "subi", keyEnd(), first);
  return both("%usedKeysExist", exist, compare("%keysFit", "ule", used, span));
}

std::string Region::keyStart() {
  const std::string zero =
      out_.graph.keyLayout == KeyLayout::Packed || out_.graph.hasLeftPads ? constant(0) : "";
  if (out_.graph.keyLayout == KeyLayout::Packed)
    return entry("%keyStart", "key_starts", zero, capacity());
  if (!out_.graph.hasLeftPads) return "";
  const std::string pad = given("%keyStart", "left_pads");
  return select("%keyStart", compare("%padFits", "ule", pad, heldKeys()), pad, zero);
}

std::string Region::keyEnd() {
  if (out_.graph.keyLayout == KeyLayout::Packed) {
    const std::string start = keyStart();
    return entry("%keyEnd", "key_ends", start, capacity());
  }
  if (!out_.graph.appends) return heldKeys();
  const std::string grown = grownLength();
  return integer("%keyEnd", "minsi", grown, capacity());
}

std::string Region::keyCount() {
  if (out_.sharesLengths()) return "%n";
  if (out_.graph.keyLayout == KeyLayout::Dense) return define("%n", "attn.dim \"N\"");
  if (out_.graph.keyLayout == KeyLayout::Chosen) {
    std::string all = capacity();
    if (!out_.graph.hasUsedKeys) return all;
    if (out_.graph.isLikeFlashMla) return entry("%n", "keys_used", constant(0), all);
    const std::string used = given("%keysUsed", "keys_used");
    return select("%n", compare("%keysFit", "ule", used, all), used, all);
  }
  const std::string end = keyEnd(), start = keyStart();
  if (out_.graph.keyLayout != KeyLayout::Packed)
    return start.empty() ? end : integer("%n", "subi", end, start);
  const std::string count = out_.graph.hasUsedKeys ? given("%keysUsed", "keys_used")
                                                   : integer("%keyCount", "subi", end, start);
  const std::string queries = queryCount();
  const std::string token = integer("%anyQuery", "minsi", queries, constant(1));
  return select("%n", hasSoundKeys(), count, token);
}

std::string Region::ownKey(std::string_view query) {
  if (!out_.graph.isBottomRight()) return std::string(query);
  const std::string keys = keyCount();
  std::string shift = integer("%shift", "subi", keys, queryCount());
  // Wrong offsets leave a request one key, which all of its rows must see to become NaN.
  if (out_.graph.keyLayout == KeyLayout::Packed) {
    const std::string isSound = hasSoundKeys();
    shift = select("%soundShift", isSound, shift, constant(0));
  }
  return integer("%own", "addi", query, shift);
}

} // namespace attnc::graph
