// The findings of `attnc explain`, for programs.
#include "runtime/Json.h"
#include "tools/attnc/commands/Explain.h"

namespace attnc::cli {
namespace {

using llvm::json::Array;
using llvm::json::Object;
using llvm::json::Value;

template <typename Items, typename Convert> Array each(const Items& items, Convert convert) {
  Array array;
  for (const auto& item : items) array.push_back(convert(item));
  return array;
}

Value text(const std::string& given) {
  return llvm::json::isUTF8(given) ? given : llvm::json::fixUTF8(given);
}

Value trafficJson(const std::vector<Traffic>& ops) {
  if (ops.empty()) return nullptr;
  return Object{{"bytes", bytesOf(ops)}, {"ops", each(ops, [](const Traffic& op) {
                                            return Object{{"op", op.op},
                                                          {"reads", each(op.reads, text)},
                                                          {"writes", each(op.writes, text)},
                                                          {"bytes", op.bytes}};
                                          })}};
}

Value groupJson(const CandidateGroup& group) {
  const Candidate& best = group.best;
  return Object{{"best", toString(best.schedule, /*inFull=*/true)},
                {"chosen", group.isChosen},
                {"cycles", best.rejection ? Value(nullptr) : best.cycles},
                {"misfit", best.rejection ? Value(best.rejection->reason) : nullptr},
                {"lost", Object{{"slower", group.slower},
                                {"shape", group.misshapen},
                                {"shared_memory", group.tooMuchShared},
                                {"registers", group.tooManyRegisters}}}};
}

Value tilesJson(const TileMap& tiles) {
  return Object{{"tile_rows", tiles.tileRows},
                {"tile_columns", tiles.tileColumns},
                {"hidden", tiles.hidden},
                {"mixed", tiles.mixed},
                {"visible", tiles.visible},
                {"unknown", tiles.unknown},
                {"step", tiles.step},
                {"span", tiles.span},
                {"picture", tiles.picture},
                {"depends_on", each(tiles.dependsOn, text)},
                {"varies_by_head", tiles.variesByHead}};
}

Value attentionJson(const AttentionFacts& facts, const Gpu& gpu) {
  const Schedule& schedule = facts.schedule;
  const Times times(facts, gpu);
  return Object{{"name", text(facts.name)},
                {"schedule", toString(schedule, /*inFull=*/true)},
                {"candidates", facts.candidates.size()},
                {"groups", each(groupsOf(facts), groupJson)},
                {"shared_bytes", specOf(schedule.family).sharedBytes(facts.problem, schedule)},
                {"tile_registers", specOf(schedule.family).tileRegisters(facts.problem, schedule)},
                {"tile_register_budget",
                 specOf(schedule.family).registerBudget(facts.problem, schedule, gpu)},
                {"tiles", tilesJson(facts.tiles)},
                {"flops", facts.flops},
                {"bytes", facts.bytes},
                {"arithmetic_seconds", times.arithmetic},
                {"memory_seconds", times.memory},
                {"predicted_seconds", facts.seconds}};
}

Value kernelJson(const KernelUsage& kernel) {
  return Object{{"name", kernel.name},
                {"threads", kernel.threads},
                {"shared_bytes", kernel.sharedBytes},
                {"registers", kernel.registers},
                {"spill_store_bytes", kernel.spillStores},
                {"spill_load_bytes", kernel.spillLoads}};
}

Array passesJson(const std::vector<PassFacts>& passes) {
  return each(passes, [&](const PassFacts& pass) {
    const PassFacts& before = &pass == passes.data() ? pass : (&pass)[-1];
    return Object{{"name", pass.name},
                  {"lines", each(diffLines(before.ir, pass.ir), [](const DiffLine& line) {
                     return text(line.mark + line.text);
                   })}};
  });
}

Value findingsJson(const Findings& findings) {
  const Explanation& explanation = findings.explanation;
  const Gpu& gpu = *findings.gpu;
  Object sizes;
  for (const auto& [name, size] : explanation.sizes) sizes[name] = size;
  return Object{
      {"name", text(findings.graph)},
      {"source", text(findings.source)},
      {"gpu", Object{{"name", std::string(gpu.name)},
                     {"shared_bytes_per_block", gpu.sharedPerBlock},
                     {"registers_per_processor", gpu.registersPerProcessor},
                     {"teraflops", gpu.teraflops},
                     {"gigabytes_per_second", gpu.gigabytesPerSecond}}},
      {"sizes", std::move(sizes)},
      {"assumed_sizes", explanation.assumed},
      {"unfused", trafficJson(explanation.unfused)},
      {"fused", trafficJson(explanation.fused)},
      {"attentions", each(explanation.attentions,
                          [&](const AttentionFacts& facts) { return attentionJson(facts, gpu); })},
      {"predicted_seconds", explanation.fused.empty() ? Value(nullptr) : explanation.seconds},
      {"kernels", each(findings.kernels, kernelJson)},
      {"not_compiled", findings.notCompiled.empty() ? nullptr : text(findings.notCompiled)},
      {"passes", passesJson(explanation.passes)}};
}

} // namespace

std::string asJson(const std::vector<Findings>& all) {
  return jsonText(Object{{"graphs", each(all, findingsJson)}}) + "\n";
}

} // namespace attnc::cli
