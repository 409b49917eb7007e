#include "compiler/choose/Schedule.h"

#include <algorithm>

namespace attnc {

int paddedKeySize(const Problem& problem, const Schedule& schedule) {
  return std::max(roundUp(problem.keySize, problem.byteKeys ? 32 : 16),
                  readsKeysOnce(problem, schedule) ? paddedValueSize(problem, schedule) : 0);
}

int paddedValueSize(const Problem& problem, const Schedule& schedule) {
  return roundUp(problem.valueSize, schedule.columnSplits > 1 ? 64 * schedule.columnSplits : 16);
}

int paddedDpSize(const Problem& problem, const Schedule& schedule) {
  return roundUp(problem.dpSize, schedule.splitsWeights() ? 64 * schedule.columnSplits : 16);
}

bool readsKeysOnce(const Problem& problem, const Schedule& schedule) {
  return problem.sharesValues &&
         (schedule.family == Family::Ampere || schedule.loop != Loop::Forward);
}

} // namespace attnc
