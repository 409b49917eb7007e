// attnc-model: the compiler's model of time, as a function of its constants, for `bench.py fit`.
//
// Each line of input gets a line of output, and both are JSON. The first is an array of cases, each
// with "gpu", "graph", "backward" and "schedule". Its answer has the built-in "constants", and how
// many of those are for the "ranking". Each later line is an array of constants, and its answer has
// the seconds of each case.
#include "compiler/Refuse.h"
#include "compiler/cost/Prediction.h"

#include <llvm/Support/JSON.h>
#include <llvm/Support/ThreadPool.h>

#include <array>
#include <bit>
#include <iostream>

namespace attnc {
namespace {

namespace json = llvm::json;

using Values = std::array<double, sizeof(Constants) / sizeof(double)>;

struct Case {
  std::string gpu, graph, schedule;
  bool backward = false;
};

bool fromJSON(const json::Value& value, Case& to, json::Path path) {
  json::ObjectMapper object(value, path);
  return object && object.map("gpu", to.gpu) && object.map("graph", to.graph) &&
         object.map("schedule", to.schedule) && object.map("backward", to.backward);
}

template <typename T> std::vector<T> parseArray(const std::string& line) {
  llvm::Expected<std::vector<T>> parsed = json::parse<std::vector<T>>(line, "the input");
  if (!parsed) refuse("{}", llvm::toString(parsed.takeError()));
  return std::move(*parsed);
}

void answer(const json::Value& value) {
  llvm::outs() << value << "\n";
  llvm::outs().flush();
}

Explanation factsOf(const Case& given) {
  Program program = Program::parse(given.graph, "graph");
  if (given.backward) program.differentiate(std::array<std::string, 3>{"q", "k", "v"});
  return explainTime(std::move(program), findGpu(given.gpu), given.schedule);
}

std::vector<Explanation> factsOf(const std::vector<Case>& cases) {
  llvm::DefaultThreadPool pool;
  std::vector<std::future<Explanation>> futures;
  futures.reserve(cases.size());
  for (const Case& given : cases) { // a task carries an Error back from its thread
    auto task = std::make_shared<std::packaged_task<Explanation()>>([&] { return factsOf(given); });
    futures.push_back(task->get_future());
    pool.async([task] { (*task)(); });
  }
  std::vector<Explanation> all;
  all.reserve(futures.size());
  for (std::future<Explanation>& future : futures) all.push_back(future.get());
  return all;
}

void serve() {
  std::string line;
  std::getline(std::cin, line);
  const auto cases = parseArray<Case>(line);
  std::vector<Explanation> facts = factsOf(cases);
  auto values = std::bit_cast<Values>(Constants());
  answer(json::Object{{"constants", json::Array(values)},
                      {"ranking", offsetof(Constants, scale) / sizeof(double)}});
  while (std::getline(std::cin, line)) {
    const auto given = parseArray<double>(line);
    if (given.size() != values.size())
      refuse("{} constants were given, and the model has {}", given.size(), values.size());
    std::ranges::copy(given, values.begin());
    json::Array seconds;
    for (std::size_t index = 0; index < cases.size(); ++index) {
      predictTime(facts[index], findGpu(cases[index].gpu), std::bit_cast<Constants>(values));
      seconds.push_back(facts[index].seconds);
    }
    answer(std::move(seconds));
  }
}

} // namespace
} // namespace attnc

int main() {
  try {
    attnc::serve();
  } catch (const std::exception& error) {
    std::cerr << "attnc-model: error: " << error.what() << "\n";
    return 1;
  }
}
