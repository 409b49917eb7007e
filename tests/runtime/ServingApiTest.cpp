// Serving through the public headers alone.
#include "tests/runtime/Support.h"

#include <attnc/attnc.hpp>

#include <algorithm>
#include <array>
#include <cmath>

using namespace attnc;
using namespace attnc::test;

namespace {

constexpr attnc_device kCpu{ATTNC_DEVICE_CPU, 0};
constexpr int kSize = 16;
constexpr std::uint16_t kOne = 0x3c00, kTwo = 0x4000, kThree = 0x4200, kFour = 0x4400;

/// Two requests of one query, over three pages of two keys. Q and K are zero, so a result is the
/// mean of the values that it sees: those of the pool's row r are all 2r, at a scale of 1/2.
struct Paged : PrivateCache {
  Paged() {
    options.dtype = kFloat16;
    options.head_size = kSize;
    options.causal = ATTNC_CAUSAL_BOTTOM_RIGHT;
    options.key_layout = ATTNC_KEYS_PAGED;
    options.page_size = 2;
    options.key_format.codes = options.value_format.codes = ATTNC_CODES_INT8;
    options.value_format.scales = ATTNC_SCALES_TENSOR;
    target.device = kCpu;
    for (std::size_t n = 0; n < v.size(); ++n) v[n] = static_cast<std::int8_t>(n / kSize * 2);
  }

  [[nodiscard]] Kernel kernel() const { return Kernel(Graph(options), target); }
  [[nodiscard]] Operands operands() const { return {tensors, scalars}; }

  AttentionOptions options;
  CompileOptions target;
  std::array<std::int64_t, 4> tokens{2, 1, 1, kSize}, pool{3, 1, 2, kSize}, table{2, 2};
  std::array<std::uint16_t, 2 * kSize> q{}, out{};
  std::array<std::int8_t, 6 * kSize> k{}, v{};
  std::array<std::int32_t, 2> lengths{3, 1};
  std::array<std::int32_t, 4> pages{2, 0, 1, -1};
  std::vector<double> scalars{1, 0.5};
  std::vector<attnc_tensor> tensors{{q.data(), kCpu, 4, kFloat16, tokens.data()},
                                    {k.data(), kCpu, 4, kInt8, pool.data()},
                                    {v.data(), kCpu, 4, kInt8, pool.data()},
                                    {lengths.data(), kCpu, 1, kInt32, table.data()},
                                    {pages.data(), kCpu, 2, kInt32, table.data()},
                                    {out.data(), kCpu, 4, kFloat16, tokens.data()}};
};

} // namespace

TEST_CASE_METHOD(Paged, "each request attends to its own pages") {
  kernel().launch(operands());
  CHECK(out[0] == kThree); // rows 4, 5 and 0
  CHECK(out[kSize] == kTwo);
}

TEST_CASE_METHOD(Paged, "chunks and formulas use each request's own lengths") {
  SECTION("a chunk") { options.chunk_size = 2; }
  SECTION("a mask") { options.mask_formula = "j == N - M"; }
  SECTION("a score") { options.score_formula = "s if j + 1 == N else -inf"; }
  kernel().launch(operands());
  CHECK(out[0] == 0);
  CHECK(out[kSize] == kTwo);
}

TEST_CASE_METHOD(Paged, "appending quantizes into the caller's pool") {
  options.append = 1;
  std::array<std::uint16_t, 2 * kSize> fours{};
  fours.fill(kFour);
  tensors.insert(tensors.begin() + 3, 2, {fours.data(), kCpu, 4, kFloat16, tokens.data()});
  kernel().launch(operands());
  CHECK(k[kSize] == 4);
  CHECK(v[kSize] == 8);
  CHECK(out[kSize] == kThree);
  CHECK(lengths[0] == 3);
}

TEST_CASE_METHOD(Paged, "a write quantizes each row into its slot, if the pool has that") {
  WriteOptions write;
  write.dtype = kFloat16;
  write.head_size = kSize;
  write.key_format = options.key_format;
  write.value_format = options.value_format;
  std::array<std::uint16_t, 3 * kSize> fours{};
  fours.fill(kFour);
  std::array<std::int32_t, 3> slots{-1, 1, 6};
  const std::array<std::int64_t, 4> rowSizes{1, 1, 3, kSize};
  const attnc_tensor rows{fours.data(), kCpu, 4, kFloat16, rowSizes.data()};
  const std::array<attnc_tensor, 5> all{
      {tensors[1], tensors[2], rows, rows, {slots.data(), kCpu, 2, kInt32, &rowSizes[1]}}};
  auto keys = k, values = v;
  std::fill_n(&keys[kSize], kSize, 4);
  std::fill_n(&values[kSize], kSize, 8);
  Kernel(Graph(write), target).launch(Operands(all, std::array{0.5}));
  CHECK(k == keys);
  CHECK(v == values);

  write.latent = 1;
  CHECK_REFUSED(Graph(write), "only keys");
  write.slot_dtype = kFloat32;
  CHECK_REFUSED(Graph(write), "the slots are f32");
}

TEST_CASE_METHOD(Paged, "options for another layout are refused") {
  SECTION("used queries") { options.used_queries = 1; }
  SECTION("used keys") { options.used_keys = 1; }
  CHECK_REFUSED(Graph(options), "take counts of those in use");
}

TEST_CASE_METHOD(Paged, "a kernel lists its tensors and scalars") {
  options.append = 1;
  const Kernel compiled = kernel();
  const std::vector<attnc_parameter> all = compiled.parameters();
  std::string listed;
  for (const attnc_parameter& parameter : all)
    listed += parameter.name + (":" + std::to_string(parameter.role)) + " ";
  CHECK(listed ==
        "q:0 k:1 v:1 k_new:0 v_new:0 key_lengths:0 page_table:0 out:2 scale:3 v_scale:3 ");
  CHECK(all[1].dtype.bits == 8);
  CHECK(all[1].ndim == 4);
  CHECK(all[1].shape[0].symbol == std::string("C"));
  CHECK((all[1].shape[2].symbol == nullptr && all[1].shape[2].factor == 2));
  CHECK(all[8].default_value == 0.25);
  attnc_parameter beyond{};
  CHECK(attnc_kernel_parameter(compiled.get(), all.size(), &beyond) == ATTNC_INVALID_ARGUMENT);
}

TEST_CASE_METHOD(Paged, "a parameter is written up to the size that the caller gives") {
  const Kernel compiled = kernel();
  struct {
    attnc_parameter known;
    std::int64_t added = -1, beyond = -1;
  } later;
  const auto read = [&](std::size_t size) {
    detail::check(attnc_kernel_parameter_sized(compiled.get(), 1, &later.known, size));
  };
  read(sizeof later.known);
  CHECK((later.known.name == std::string("k") && later.added == -1));
  read(sizeof later.known + sizeof later.added);
  CHECK((later.known.ndim == 4 && later.added == 0 && later.beyond == -1));
  const std::size_t wrong = GENERATE(0, 8, 1 << 20);
  CHECK_REFUSED(read(wrong), "sizeof of attnc_parameter");
}

TEST_CASE_METHOD(Paged, "a format of a later version is refused") {
  SECTION("codes") {
    options.key_format.codes = ATTNC_CODES_INT4 + 1;
    CHECK_REFUSED(Graph(options), "codes");
  }
  SECTION("scales") {
    options.key_format.scales = ATTNC_SCALES_BLOCK + 1;
    CHECK_REFUSED(Graph(options), "scales");
  }
}

TEST_CASE_METHOD(Paged, "checking names the request, and skips pages that no query sees") {
  const Kernel compiled = kernel();
  CHECK_NOTHROW(compiled.checkRequests(options, operands()));
  pages[0] = 3;
  CHECK_REFUSED(compiled.checkRequests(options, operands()), "request 0: entry 0 of its page");
  options.chunk_size = 2;
  CHECK_NOTHROW(kernel().checkRequests(options, operands()));
  lengths[1] = 5;
  CHECK_REFUSED(kernel().checkRequests(options, operands()), "request 1: it has 5 keys");
  options.packed_queries = 1;
  CHECK_REFUSED(compiled.checkRequests(options, operands()), "the kernel has no 'query_starts'");
}

TEST_CASE_METHOD(Paged, "values that no enum has are refused") {
  SECTION("layout") { options.key_layout = 5; }
  SECTION("lengths") { options.key_lengths = -1; }
  SECTION("codes") { options.key_format.codes = 6; }
  SECTION("scales") { options.value_format.scales = 6; }
  CHECK_REFUSED(Graph(options), "use one of the ATTNC_");
}

TEST_CASE_METHOD(Paged, "parts with equal LSEs merge into their mean") {
  MergeOptions merge;
  merge.dtype = kFloat16;
  merge.value_size = kSize;
  std::array<std::uint16_t, 2 * kSize> twos{};
  twos.fill(kTwo);
  std::array<float, 2> equal{}, joint{};
  const attnc_tensor lse{equal.data(), kCpu, 3, kFloat32, tokens.data()};
  const std::array<attnc_tensor, 6> all{{tensors[0],
                                         lse,
                                         {twos.data(), kCpu, 4, kFloat16, tokens.data()},
                                         lse,
                                         tensors.back(),
                                         {joint.data(), kCpu, 3, kFloat32, tokens.data()}}};
  Kernel(Graph(merge), target).launch(Operands(all));
  CHECK(out[kSize] == kOne);
  CHECK(std::abs(joint[1] - 0.693147) < 1e-4);
}
