#include "tools/attnc/measure/Statistics.h"

#include <algorithm>
#include <functional>
#include <numeric>
#include <queue>

namespace attnc::cli {

Latency latencyOf(std::vector<double> seconds) {
  std::ranges::sort(seconds);
  const std::size_t count = seconds.size();
  const auto percentile = [&](std::size_t rank) { return seconds[(rank * count + 99) / 100 - 1]; };
  return {count, seconds[0], percentile(50), percentile(99),
          std::reduce(seconds.begin(), seconds.end()) / count};
}

double busyShare(std::vector<WorkItems> work, int processors) {
  constexpr double kManyWaves = 100; // the last one then hardly shows
  std::ranges::sort(work, std::greater(), &WorkItems::cost);
  double total = 0, count = 0;
  for (const WorkItems& items : work) {
    total += items.cost * items.count;
    count += items.count;
  }
  if (total == 0) return 1;
  const double even = total / processors;
  double finish = std::max(even, work[0].cost);
  if (count > kManyWaves * processors) return even / finish;

  std::priority_queue ends{std::greater<>(), std::vector<double>(processors)};
  for (const WorkItems& items : work) {
    for (int item = 0; item < items.count; ++item) {
      const double end = ends.top() + items.cost;
      ends.pop();
      ends.push(end);
      finish = std::max(finish, end);
    }
  }
  return even / finish;
}

} // namespace attnc::cli
