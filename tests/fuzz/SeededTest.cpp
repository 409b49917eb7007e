// The fuzz targets on a fixed series of inputs, with no instrumentation.
#include "tests/Catch.h"
#include "tests/fuzz/Mutator.h"

#include <cstdlib>

using namespace attnc::fuzz;

namespace {

/// ATTNC_FUZZ_FACTOR makes a longer series.
void fuzz(const Target& target, int runs) {
  if (const char* factor = std::getenv("ATTNC_FUZZ_FACTOR")) runs *= std::stoi(factor);
  for (const std::string& seed : target.seeds) {
    INFO(seed);
    REQUIRE(target.accepts(seed));
  }
  const Mutator mutator(target);
  std::mt19937_64 random(1);
  int accepted = 0;
  for (int run = 0; run < runs; ++run) {
    const std::string input = mutator.mutate(target.seeds[run % target.seeds.size()], random);
    INFO(input);
    REQUIRE_NOTHROW(accepted += target.accepts(input) ? 1 : 0);
  }
  // A run that never gets past the parser, or never troubles it, shows little.
  CHECK(accepted > runs / 40);
  CHECK(accepted < runs - runs / 20);
}

} // namespace

TEST_CASE("a damaged formula is refused with a caret, or verifies") { fuzz(formulaTarget(), 6000); }

TEST_CASE("damaged IR of any stage is refused, or compiles") { fuzz(graphTarget(), 1500); }

TEST_CASE("a damaged bundle is refused, or launches") { fuzz(bundleTarget(), 1500); }

TEST_CASE("a damaged request is refused, or keeps its key") { fuzz(listTarget(), 3000); }

TEST_CASE("a damaged cache entry is a miss") { fuzz(cacheTarget(), 1000); }

TEST_CASE("a damaged tuning file is ignored, and takes a winner") { fuzz(tuningTarget(), 300); }

TEST_CASE("a damaged safetensors file is refused, or loads") { fuzz(safetensorsTarget(), 2000); }

TEST_CASE("a damaged config is refused, or makes sense") { fuzz(configTarget(), 500); }
