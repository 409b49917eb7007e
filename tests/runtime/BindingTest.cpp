#include "tests/runtime/SamplePlan.h"

#include <cmath>

using namespace attnc;
using namespace attnc::test;

namespace {

struct Sample {
  Signature signature = sampleSignature();
  std::vector<TensorArgument> tensors = sampleTensors(3, 2, 10);
  std::vector<double> scalars;

  void bind(const void* workspace = nullptr) const {
    Binding(signature, tensors, scalars).checkAddresses(workspace, 64);
  }
};

} // namespace

TEST_CASE_METHOD(Sample, "a binding gives the symbols and fills in default scalars") {
  scalars = {2};
  const Binding binding(signature, tensors, scalars);
  const Arguments arguments = binding.arguments();
  CHECK(std::ranges::equal(arguments.symbols, std::array{3, 2, 10}));
  CHECK(std::ranges::equal(arguments.scalars, std::array{2.0, 7.0}));
  CHECK(arguments.tensors[2].data == fakeAddress(2));
}

TEST_CASE_METHOD(Sample, "a binding meets the graph's conditions, by Python's arithmetic") {
  signature.conditions = {"N > B * H + 3",          "(N - 17) // 2 == -4",
                          "-N % %width == 4",       "N / 4 - 2 >= %scale",
                          "min(B, H) != max(B, H)", "pow(abs(B - N), 2) < 4.95e1"};
  CHECK_NOTHROW(bind());
  signature.conditions.emplace_back("N + N <= %width");
  CHECK_REFUSED(bind(), "requires N + N <= %width, but this call has %width = 7 and N = 10");
}

TEST_CASE_METHOD(Sample, "the inputs alone give an output's shape") {
  const SymbolValues symbols = inferSymbols(signature, std::span(tensors).first(2));
  const TensorView out = compactTensor(signature.tensors[2], symbols, nullptr).view;
  CHECK(out.sizes == std::array<std::int64_t, kMaxRank>{3, 4, 10, 20});
  CHECK(out.strides == std::array<std::int64_t, kMaxRank>{800, 200, 20, 1});
}

TEST_CASE_METHOD(Sample, "tensors unlike the signature are refused by name") {
  SECTION("count") {
    tensors.pop_back();
    CHECK_REFUSED(bind(), "got 2 tensors, but the graph has 3: x, y, out");
  }
  SECTION("type") {
    tensors[1].type = DType::F16;
    CHECK_REFUSED(bind(), "'y' is [3, 2, 10, 20] f16, but the graph declares [B, H, N, 20] bf16");
  }
  SECTION("rank") {
    tensors[0].rank = 3;
    CHECK_REFUSED(bind(), "'x' is [3, 4, 10] bf16");
  }
  SECTION("fixed size") {
    tensors[2].view.sizes[3] = 19;
    CHECK_REFUSED(bind(), "'out' is [3, 4, 10, 19]");
  }
  SECTION("factor") {
    tensors[0].view.sizes[1] = 5;
    CHECK_REFUSED(bind(), "5 is not a multiple of 2");
  }
  SECTION("symbol") {
    tensors[1].view.sizes[2] = 11;
    CHECK_REFUSED(bind(), "'x' makes N = 10");
  }
  SECTION("size out of range") {
    tensors[0].view.sizes[2] = GENERATE(as<std::int64_t>(), -1, kMaxSize + 1);
    CHECK_REFUSED(bind(), "sizes must be from 0 to 536870912");
  }
  SECTION("stride out of range") {
    tensors[0].view.strides[0] = GENERATE(INT64_MAX, INT64_MIN);
    CHECK_REFUSED(bind(), "'x' spans more than");
  }
}

TEST_CASE_METHOD(Sample, "scalars unlike the signature are refused by name") {
  SECTION("not positive") {
    scalars = {GENERATE(as<double>(), 0, -1, 1e-60, NAN, INFINITY)};
    CHECK_REFUSED(bind(), "declares it positive");
  }
  SECTION("not an i32") {
    scalars = {1, GENERATE(0.5, 3e9)};
    CHECK_REFUSED(bind(), "declares it i32");
  }
  SECTION("too many") {
    scalars = {1, 2, 3};
    CHECK_REFUSED(bind(), "got 3 scalars");
  }
  SECTION("no default") {
    signature.scalars[1].defaultValue.reset();
    CHECK_REFUSED(bind(), "'width' has no default");
  }
}

TEST_CASE_METHOD(Sample, "bad addresses are refused") {
  constexpr std::size_t kEndOfY = 2 * ((3 * 2 * 10 - 1) * 24 + 20);
  SECTION("null") {
    tensors[1].view.data = nullptr;
    CHECK_REFUSED(bind(), "'y' is not empty, but its address is null");
  }
  SECTION("within an element") {
    tensors[0].view.data = fakeAddress(0, 1);
    CHECK_REFUSED(bind(), "multiple of 2");
  }
  SECTION("an output on an input's last element") {
    tensors[2].view.data = fakeAddress(1, kEndOfY - 2);
    CHECK_REFUSED(bind(), "'out' overlaps the address range of 'y'");
    tensors[2].view.data = fakeAddress(1, kEndOfY);
    CHECK_NOTHROW(bind());
  }
  SECTION("an input that runs backward into an output") {
    tensors[1].view.data = fakeAddress(2, 8000);
    CHECK_NOTHROW(bind());
    tensors[1].view.strides[0] *= -2;
    CHECK_REFUSED(bind(), "'out' overlaps the address range of 'y'");
  }
  SECTION("an output on itself") {
    tensors[2].view.strides[2] = GENERATE(0, 19, -19);
    CHECK_REFUSED(bind(), "'out' overlaps itself");
  }
  SECTION("the workspace on a tensor") {
    CHECK_REFUSED(bind(fakeAddress(0, 256)), "workspace overlaps tensor 'x'");
  }
}

TEST_CASE_METHOD(Sample, "inputs may overlap, and empty tensors may be anywhere") {
  tensors[1].view.data = tensors[0].view.data;
  tensors[1].view.strides = {};
  CHECK_NOTHROW(bind());
  tensors = sampleTensors(3, 2, 0);
  for (TensorArgument& tensor : tensors) tensor.view = {.sizes = tensor.view.sizes};
  CHECK_NOTHROW(bind());
}
