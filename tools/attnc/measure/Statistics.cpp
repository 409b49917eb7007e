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

double busyShare(std::vector<Pieces> work, int processors) {
  constexpr double kManyWaves = 100; // the last one then hardly shows
  std::ranges::sort(work, std::greater(), &Pieces::cost);
  double total = 0, count = 0;
  for (const Pieces& pieces : work) {
    total += pieces.cost * pieces.count;
    count += pieces.count;
  }
  if (total == 0) return 1;
  const double even = total / processors;
  double finish = std::max(even, work[0].cost);
  if (count > kManyWaves * processors) return even / finish;

  std::priority_queue ends{std::greater<>(), std::vector<double>(processors)};
  for (const Pieces& pieces : work) {
    for (int piece = 0; piece < pieces.count; ++piece) {
      const double end = ends.top() + pieces.cost;
      ends.pop();
      ends.push(end);
      finish = std::max(finish, end);
    }
  }
  return even / finish;
}

} // namespace attnc::cli
