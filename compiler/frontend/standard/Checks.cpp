// What only the device can see to be wrong with a request. RequestCheck.cpp names the same faults.
#include "compiler/frontend/standard/Parts.h"

namespace attnc::graph {
namespace {

/// The conditions that a request and its key %j must meet.
class Conditions {
public:
  Conditions(Text& out, Region& region) : out_(out), graph_(out.graph), region_(region) {}

  /// Gives their conjunction.
  std::string write() {
    if (graph_.packsQueries) onQueries();
    if (graph_.keyLayout == KeyLayout::Packed) add(region_.hasSoundKeys());
    if (graph_.hasCache()) onCache();
    if (graph_.packsNewKeys) onNewKeys();
    if (graph_.rotary != Rotary::None) onAngles();
    if (graph_.keyLayout == KeyLayout::Paged)
      require("%pageExists", "ult", writePage(out_, region_), dim("%poolSize", 'C'));
    return all_;
  }

private:
  void add(const std::string& holds) {
    all_ = all_.empty() ? holds : region_.both(holds + "Too", all_, holds);
  }
  void require(const std::string& name, std::string_view how, std::string_view a,
               std::string_view b) {
    add(region_.compare(name, how, a, b));
  }
  std::string dim(const std::string& name, char symbol) {
    return region_.define(name, fmt::format("attn.dim \"{}\"", symbol));
  }

  /// Offsets that fall leave a request no rows to spoil, so the next one, which starts there,
  /// fails.
  void onQueries() {
    const std::string start = region_.given("%queryStart", "query_starts"),
                      tokens = dim("%tokens", 'M');
    require("%queriesBegin", "ule", start, tokens);
    require("%queriesEnd", "ule", region_.given("%queryEnd", "query_ends"), tokens);
    const std::string before = region_.integer(
        "%previous", "maxsi",
        region_.integer("%oneLess", "subi", region_.index('b'), region_.constant(1)),
        region_.constant(0));
    auto earlier = [&](const std::string& name, std::string_view table) {
      return region_.define(name, fmt::format("attn.lookup %{}[{}] : [B] i32", table, before));
    };
    const std::string end = earlier("%previousEnd", "query_ends");
    const std::string rises =
        region_.compare("%rises", "sge", end, earlier("%previousStart", "query_starts"));
    add(region_.define("%follows", fmt::format("arith.ori {}, {} : i1", rises,
                                               region_.compare("%apart", "ne", end, start))));
    if (!graph_.hasUsedQueries) return;
    const std::string span = region_.querySpan();
    require("%queriesFit", "ule", region_.given("%queriesUsed", "queries_used"), span);
  }

  void onNewKeys() {
    const std::string end = region_.given("%newEnd", "new_ends");
    require("%newKeysRise", "ule", region_.given("%newStart", "new_starts"), end);
    require("%newKeysEnd", "ule", end, dim("%newTokens", 'S'));
  }

  void onCache() {
    const std::string capacity = region_.capacity(), held = region_.heldKeys();
    if (graph_.keyLengths == KeyLengths::Offsets)
      require("%keysBegin", "sge", region_.given("%offset", "key_starts"), region_.constant(0));
    require("%lengthFits", "ule", region_.givenLength(), capacity);
    if (graph_.appends) require("%appendFits", "sle", region_.grownLength(), capacity);
    if (graph_.hasLeftPads)
      require("%padFits", "ule", region_.given("%keyStart", "left_pads"), held);
    if (graph_.hasSlots)
      require("%slotExists", "ult", region_.slot(), dim("%slotCount", graph_.pageSize ? 'R' : 'C'));
  }

  void onAngles() {
    const std::string queries = region_.queryCount();
    std::string needed = graph_.hasCache()
                             ? region_.keyEnd()
                             : region_.integer("%longer", "maxsi", queries, region_.keyCount());
    if (graph_.appends && !graph_.holdsQueryPositions)
      needed = region_.integer("%positions", "maxsi", needed,
                               region_.integer("%asking", "addi", region_.heldKeys(), queries));
    require("%anglesExist", "sle", needed, dim("%angleCount", 'P'));
  }

  Text& out_;
  const StandardGraph& graph_;
  Region& region_;
  std::string all_;
};

} // namespace

Tensor writeChecks(Text& out, const Tensor& logits) {
  const StandardGraph& graph = out.graph;
  if (graph.keyLayout == KeyLayout::Chosen ||
      (graph.keyLayout == KeyLayout::Dense && !graph.packsQueries && graph.rotary == Rotary::None))
    return logits;
  Tensor checked = logits.with({.name = "%checked"});
  openMap(out, checked, {{"%s", logits}});
  Region region(out, Region::Kind::Map);
  const std::string holds = Conditions(out, region).write();
  out.line("    %never = arith.constant 0xFF800000 : f32");
  out.line("    %isHidden = arith.cmpf oeq, %s, %never : f32");
  out.line("    %passes = arith.ori {}, %isHidden : i1", holds);
  out.line("    %nan = arith.constant 0x7FC00000 : f32");
  out.line("    %loud = arith.select %passes, %s, %nan : f32");
  out.yield("%loud");
  return checked;
}

} // namespace attnc::graph
