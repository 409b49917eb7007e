// Between the caller's layouts and tensors that have a batch for each request.
#include "compiler/frontend/standard/Parts.h"

namespace attnc::graph {
namespace {

Region openGather(Text& out, const Tensor& source, const Tensor& result) {
  out.line("  {} = attn.gather {} : {} -> {} {{", result.name, source.name, source.type(),
           result.type());
  out.line("  ^bb0(%b: i32, %h: i32, %row: i32):");
  return {out, Region::Kind::Indexed};
}

Region openScatter(Text& out, const Tensor& input, const Tensor& result,
                   std::string_view target = "") {
  out.line("  {} = attn.scatter {}{}{} : {} -> {} {{", result.name, input.name,
           target.empty() ? " zeros" : " into ", target, input.type(), result.type());
  out.line("  ^bb0(%b: i32, %h: i32, %row: i32):");
  return {out, Region::Kind::Indexed};
}

struct Place {
  std::string batch, row;
};

void closeWith(Text& out, const Place& place, std::string_view head = "%h",
               std::string_view length = "") {
  out.line("    attn.place {}, {}, {}{}{}", place.batch, head, place.row,
           length.empty() ? "" : " of ", length);
  out.line("  }}");
}

/// Makes `place` one that doesn't exist, unless `test` holds.
void requireOf(Place& place, Region& region, const std::string& name, std::string_view test) {
  const std::string holds = region.define(name, fmt::format("arith.cmpi {} : i32", test));
  place.batch = region.define(name + "Batch", fmt::format("arith.select {}, {}, {} : i32", holds,
                                                          place.batch, region.constant(-1)));
}

std::string pageAt(const Text& out, Region& region, const std::string& position) {
  const std::string size = region.constant(out.graph.pageSize.value_or(0)), slot = region.slot();
  const std::string entry = region.integer("%entry", "floordivsi", position, size);
  return region.define(
      "%page", fmt::format("attn.lookup %page_table[{}, {}] : {}", slot, entry, out.pageTable()));
}

/// Of a position that counts from the start of the request's cache, or of the packed keys.
Place placeOfKey(const Text& out, Region& region, const std::string& position) {
  const StandardGraph& graph = out.graph;
  if (graph.keyLayout == KeyLayout::Packed) return {region.constant(0), position};
  if (graph.keyLayout != KeyLayout::Paged) return {region.slot(), position};
  Place place{pageAt(out, region, position),
              region.define("%inPage", fmt::format("attn.remainder {}, {} : i32", position,
                                                   region.constant(graph.pageSize.value_or(0))))};
  if (graph.hasSlots) // a look-up would clamp it, and find another request's pages
    requireOf(
        place, region, "%listed",
        fmt::format("ult, {}, {}", region.slot(), region.define("%slotCount", "attn.dim \"R\"")));
  return place;
}

std::string positionOf(Region& region, const std::string& key) {
  const std::string start = region.keyStart();
  return start.empty() ? key : region.integer("%position", "addi", start, key);
}

Place placeOfRow(const Text& out, Region& region) {
  return placeOfKey(out, region, positionOf(region, "%row"));
}

Place placeOfPacked(const Text& out, Region& region, Rows rows) {
  if (rows == Rows::Keys) return placeOfRow(out, region);
  return {region.constant(0),
          region.integer("%token", "addi",
                         rows == Rows::Queries ? region.queryStart() : region.newStart(), "%row")};
}

Tensor writeAppended(Text& out, const Tensor& input, const Tensor& cache) {
  Tensor updated = cache.with({.name = cache.name + "Updated"});
  Region region = openScatter(out, input, updated, cache.name);
  Place place =
      placeOfKey(out, region, region.integer("%position", "addi", region.heldKeys(), "%row"));
  if (out.graph.keyLayout == KeyLayout::Paged)
    requireOf(place, region, "%fits", "slt, %position, " + region.capacity());
  closeWith(out, place, "%h", out.packs(Rows::NewKeys) ? region.newCount() : "");
  return updated;
}

/// Rotates packed rows, and packs them again, so that the result is no larger.
Tensor writePackedRotary(Text& out, const Tensor& packed, Rows rows) {
  if (out.graph.rotary == Rotary::None) return packed;
  const Tensor unpacked = writeUnpacked(out, packed, packed.name + "Given", rows);
  return writePacked(out, writeRotary(out, unpacked, rows), packed.name + "Packed", rows);
}

} // namespace

Tensor writeUnpacked(Text& out, const Tensor& packed, std::string name, Rows rows) {
  Tensor unpacked = packed.with({.name = std::move(name), .batch = "B"});
  Region region = openGather(out, packed, unpacked);
  closeWith(out, placeOfPacked(out, region, rows));
  return unpacked;
}

Tensor writePacked(Text& out, const Tensor& unpacked, std::string name, Rows rows) {
  Tensor packed = unpacked.with({.name = std::move(name), .batch = "1"});
  Region region = openScatter(out, unpacked, packed);
  const Place place = placeOfPacked(out, region, rows);
  closeWith(out, place, "%h", rows == Rows::Keys ? region.keyCount() : region.queryCount());
  return packed;
}

std::string writePage(const Text& out, Region& region) {
  return pageAt(out, region, positionOf(region, region.index('j')));
}

Tensor writeByRequest(Text& out, const Tensor& input, std::string name, Rows rows,
                      const std::function<Tensor(const Tensor&, std::string)>& work) {
  if (!out.packs(rows)) return work(input, std::move(name));
  const Tensor result = work(writeUnpacked(out, input, name + "Given", rows), name + "Unpacked");
  return writePacked(out, result, std::move(name), rows);
}

Tensor writeQueries(Text& out) {
  const Tensor given = writeDequantized(out, {out.query()}, out.queries);
  if (out.graph.packsQueries)
    return writeUnpacked(out, writePackedRotary(out, given, Rows::Queries), "%queries",
                         Rows::Queries);
  return writeRotary(out, given, Rows::Queries);
}

Tensor writePool(Text& out, const Operand& operand) {
  const StandardGraph& graph = out.graph;
  const bool areKeys = &operand == &out.keys;
  Quantized pool{out.stored(operand)};
  if (operand.format.hasRowScales()) pool.scales = out.rowScales(operand);
  if (areKeys && graph.keyLayout == KeyLayout::Dense)
    pool.codes = writeRotary(out, pool.codes, Rows::Keys);
  if (!areKeys && operand.format.scales == CacheFormat::Scales::Block)
    pool.scales = writeScalesByRow(out, operand);
  if (areKeys && graph.keyLayout == KeyLayout::Packed)
    pool.codes = writePackedRotary(out, pool.codes, Rows::Keys);
  if (graph.appends) {
    Tensor fresh = out.fresh(operand);
    if (out.packs(Rows::NewKeys))
      fresh = writeUnpacked(out, fresh, operand.name("Fresh"), Rows::NewKeys);
    if (areKeys && graph.rotary != Rotary::None &&
        operand.format.codes != CacheFormat::Codes::Plain) {
      // Keys are rounded once, to their codes.
      out.line("  %kExact = attn.cast {} : {} to f32", fresh.name, fresh.type());
      fresh = fresh.with({.name = "%kExact", .element = "f32"});
    }
    if (areKeys) fresh = writeRotary(out, fresh, Rows::Keys);
    // Each group's maximum would compile its own copy of the rotation.
    if (areKeys && graph.rotary != Rotary::None && operand.format.groupSize)
      fresh = writeStored(out, fresh, "%kTurned", "f32");
    const auto [codes, scales] = writeQuantized(out, fresh, operand);
    pool.codes = writeAppended(out, codes, pool.codes);
    if (scales) pool.scales = writeAppended(out, *scales, out.rowScales(operand));
  }
  return writeDequantized(out, pool, operand);
}

Tensor writeGathered(Text& out, const Tensor& pool, std::string name) {
  const StandardGraph& graph = out.graph;
  if (graph.keyLayout == KeyLayout::Chosen) return writeChosenRows(out, pool, std::move(name));
  const bool isNarrow =
      graph.hasInt8Products || graph.queryFormat.codes != CacheFormat::Codes::Plain;
  if (graph.keyLayout == KeyLayout::Dense && !graph.isLatent &&
      (isNarrow || (graph.keyFormat == CacheFormat() && graph.valueFormat == CacheFormat())))
    return pool;
  Tensor gathered = pool.with({.name = std::move(name), .batch = "B", .rows = out.capacity()});
  Region region = openGather(out, pool, gathered);
  closeWith(out, placeOfRow(out, region));
  return gathered;
}

Tensor writeSeenKeys(Text& out, const Tensor& pool) {
  const StandardGraph& graph = out.graph;
  Tensor seen =
      pool.with({.name = "%seenKeys", .batch = "B", .heads = out.heads(1), .rows = out.capacity()});
  Region region = openGather(out, pool, seen);
  Place place = placeOfRow(out, region);
  requireOf(place, region, "%used", "slt, %row, " + region.keyCount());
  if (graph.windowLeft)
    requireOf(place, region, "%recent",
              "sge, %row, " +
                  region.integer("%first", "subi", region.ownKey(region.constant(0)), "%left"));
  if (graph.chunkSize) {
    const std::string size = region.constant(*graph.chunkSize);
    const std::string chunk =
        region.integer("%chunk", "floordivsi", region.ownKey(region.constant(0)), size);
    requireOf(place, region, "%started",
              "sge, %row, " + region.integer("%start", "muli", chunk, size));
  }
  closeWith(out, place,
            region.integer("%head", "floordivsi", "%h", region.constant(out.keys.group)));
  return seen;
}

} // namespace attnc::graph
