// The interpreter at stage 4: small programs that keep the rules, and each way to break them.
#include "tests/compiler/Harness.h"

#include <fmt/format.h>

#include <cmath>

using namespace attnc::test;

namespace {

constexpr int64_t kRows = 128, kColumns = 16;

/// A kernel's body. A line may end in a label such as `// copy`, by which a test can replace it.
using Kernel = std::string;

/// Each of two consumers multiplies its 64 rows of %x by the transpose of the first 16, three times
/// over, as a producer sends them round a ring of two slots.
const Kernel kProducerAndConsumers = R"(
  %ring = tile.ring depth 2 bytes 16384 banks 1 readers 2 at 0 control 49152 // ring
  %scratch = tile.scratch bytes 8192 banks 2 at 32768 // scratch
  tile.start
  tile.role "consumer" count 2 warps 4 {
  ^bb0(%instance: i32):
    %port = tile.open %ring[%c0] // open
    %pingPong = tile.ping_pong
    %row = arith.muli %instance, %c64 : i32 // row
    %zero = arith.constant 0.0 : f32
    %zeros = tile.fill %zero : <64x16xf32>
    %sum = scf.for %n = %c0 to %c3 step %c1 iter_args(%old = %zeros) -> !tile.tile<64x16xf32> : i32 {
      %slot = tile.await %port
      %sent:4 = tile.fetch %port[%slot]
      %all = tile.view %port[%slot] : <128x16xf16>
      %a = tile.slice %all[%row, %c0] : !tile.shared<128x16xf16> -> !tile.shared<64x16xf16>
      %b = tile.slice %all[%c0, %c0] : !tile.shared<128x16xf16> -> !tile.shared<16x16xf16>
      tile.ping_pong_wait %pingPong // take
      %pending = tile.matmul_async %a, %b transpose_b plus %old : !tile.tile<64x16xf32>
          : !tile.shared<64x16xf16>, <16x16xf16> -> <64x16xf32>
      tile.ping_pong_signal %pingPong // pass
      %new = tile.wait %pending leaving 0 : <64x16xf32> // wait
      tile.release %port[%slot] // release
      scf.yield %new : !tile.tile<64x16xf32>
    }
    %iterationed = tile.map %sum : !tile.tile<64x16xf32> -> <64x16xf16> {
    ^bb0(%e: f32):
      tile.yield %e : f32
    }
    tile.store_async %iterationed, %target[%c0, %c0, %row, %c0] via %scratch[%instance] : <64x16xf16> // store
    tile.finish_stores // finish
  }
  tile.role "producer" count 1 warps 1 solo {
  ^bb0(%instance: i32):
    %port = tile.open %ring[%c0]
    scf.for %iteration = %c0 to %c3 step %c1 : i32 { // iterations
      %n = tile.next_work %counter of %c3 // claim
      %slot = tile.acquire %port
      tile.copy %source[%c0, %c0, %c0] to %port[%slot] as !tile.shared<128x16xf16> : !tile.tensor_map // copy
      tile.post %port[%slot](%c1, %c1, %n, %c1) // post
      tile.publish %port[%slot] // publish
    }
  })";

/// The same product, by two warps in lockstep that copy one slot ahead.
const Kernel kLockstep = R"(
  %ring = tile.ring depth 2 bytes 16384 banks 1 readers 2 lockstep at 0
  tile.role "warp" count 2 warps 1 {
  ^bb0(%instance: i32):
    %port = tile.open %ring[%c0]
    %row = arith.muli %instance, %c64 : i32
    %zero = arith.constant 0.0 : f32
    %zeros = tile.fill %zero : <64x16xf32>
    %first = tile.acquire %port
    tile.copy %x[%c0, %c0, %c0] to %port[%first] as !tile.shared<128x16xf16> : !attn<tensor[1, 1, 128, 16] f16> // copy
    tile.publish %port[%first] // publish
    %sum = scf.for %n = %c0 to %c3 step %c1 iter_args(%old = %zeros) -> !tile.tile<64x16xf32> : i32 {
      %slot = tile.await %port // await
      %next = tile.acquire %port // acquire
      tile.copy %x[%c0, %c0, %c0] to %port[%next] as !tile.shared<128x16xf16> : !attn<tensor[1, 1, 128, 16] f16>
      tile.publish %port[%next]
      %all = tile.view %port[%slot] : <128x16xf16> // view
      %own = tile.slice %all[%row, %c0] : !tile.shared<128x16xf16> -> !tile.shared<64x16xf16>
      %a = tile.read %own : <64x16xf16>
      %b = tile.slice %all[%c0, %c0] : !tile.shared<128x16xf16> -> !tile.shared<16x16xf16>
      %new = tile.matmul %a, %b transpose_b plus %old : !tile.tile<64x16xf32>
          : !tile.tile<64x16xf16>, !tile.shared<16x16xf16> -> <64x16xf32>
      tile.release %port[%slot] // release
      scf.yield %new : !tile.tile<64x16xf32>
    }
    %iterationed = tile.map %sum : !tile.tile<64x16xf32> -> <64x16xf16> {
    ^bb0(%e: f32):
      tile.yield %e : f32
    }
    tile.store %iterationed, %out[%c0, %c0, %row, %c0] : <64x16xf16>, [1, 1, 128, 16] f16 // store
  })";

/// Replaces a labelled line. In `text`, `{}` stands for the line as it was.
Kernel with(Kernel kernel, const std::string& label, std::string text) {
  const size_t end = kernel.find("// " + label + "\n");
  REQUIRE(end != Kernel::npos);
  const size_t begin = kernel.rfind('\n', end) + 1;
  for (size_t at = 0; (at = text.find("{}")) != std::string::npos;)
    text.replace(at, 2, kernel, begin, end - begin);
  return kernel.replace(begin, end - begin, text + ' ');
}

Kernel hopperWith(const std::string& label, const std::string& text) {
  return with(kProducerAndConsumers, label, text);
}

std::string onlyInFirstInstance(const std::string& text) {
  return "%isFirst = arith.cmpi eq, %instance, %c0 : i32\nscf.if %isFirst {\n" + text + "\n}";
}

Values runKernel(const Kernel& kernel) {
  return run(fmt::format(R"(
    attn.graph @scheduled(%x: [1, 1, 128, 16] f16) {{
      %c0 = arith.constant 0 : i32
      %c1 = arith.constant 1 : i32
      %c3 = arith.constant 3 : i32
      %c64 = arith.constant 64 : i32
      %out = tile.buffer : [1, 1, 128, 16] f16
      %source = tile.tensor_map %x rows 128 : [1, 1, 128, 16] f16
      %target = tile.tensor_map %out rows 16 : [1, 1, 128, 16] f16
      %counter = tile.counter
      tile.kernel <"h100", ""> grid %c1 shared 49216 {{ {}
      }}
      attn.return %out : [1, 1, 128, 16] f16
    }})",
                         kernel),
             {{}, {{"x", randomValues(kRows * kColumns, 1)}}})
      .at("out");
}

bool allNan(const Values& values) {
  return std::ranges::all_of(values, [](double x) { return std::isnan(x); });
}

} // namespace

TEST_CASE("roles cooperate through a ring") {
  const Values x = randomValues(kRows * kColumns, 1);
  Values expected;
  for (int64_t i = 0; i < kRows; ++i)
    for (int64_t j = 0; j < kColumns; ++j) {
      double dot = 0;
      for (int64_t c = 0; c < kColumns; ++c) dot += x[i * kColumns + c] * x[j * kColumns + c];
      expected.push_back(roundTo(attnc::DType::F16, 3 * dot));
    }
  CHECK(runKernel(kProducerAndConsumers) == expected);
  CHECK(runKernel(kLockstep) == expected);
}

TEST_CASE("garbage is NaN") { CHECK(allNan(runKernel(hopperWith("copy", "")))); }

TEST_CASE("a deadlock says what each instance waits for") {
  CHECK_THROWS_WITH(
      runKernel(hopperWith("release", "")),
      says("error: 'tile.kernel' reaches a deadlock") &&
          says("'tile.await' in role \"consumer\", instance 0 of CTA 0, waits for slot 2") &&
          says("'tile.await' in role \"consumer\", instance 1") &&
          says("'tile.acquire' in role \"producer\", instance 0 of CTA 0, waits for 2 of 2 "
               "readers to release slot 0"));
  CHECK_THROWS_WITH(
      runKernel(with(kLockstep, "store", onlyInFirstInstance("%last = tile.await %port"))),
      says("deadlock") && says("at a barrier"));
}

TEST_CASE("a slot is read only while it is held") {
  CHECK_THROWS_WITH(runKernel(hopperWith("take", "{}\ntile.release %port[%slot]")),
                    says("test.mlir:") &&
                        says("'tile.matmul_async' in role \"consumer\", instance 0") &&
                        says("has already released"));
  CHECK_THROWS_WITH(
      runKernel(with(kLockstep, "view", "%all = tile.view %port[%next] : <128x16xf16>")),
      says("'tile.read'") && says("hasn't awaited"));
  CHECK_THROWS_WITH(runKernel(hopperWith("release", "{}\n%late:4 = tile.fetch %port[%slot]")),
                    says("'tile.fetch'") && says("has already released"));
  CHECK_THROWS_WITH(runKernel(hopperWith("release", "{}\n{}")),
                    says("'tile.release'") && says("has already released"));
}

TEST_CASE("a slot is read as it was written") {
  CHECK_THROWS_WITH(
      runKernel(hopperWith(
          "take", "%v = tile.view %port[%slot] : <64x32xf16>\n%r = tile.read %v : <64x32xf16>")),
      says("as 64x32xf16, but it was filled as 128x16xf16"));
  CHECK_THROWS_WITH(runKernel(hopperWith("post", "")), says("nothing was posted"));
}

TEST_CASE("a slot is written only between acquire and publish") {
  for (const std::string op : {"copy", "post", "publish"})
    CHECK_THROWS_WITH(runKernel(hopperWith(op, "tile.publish %port[%slot]\n{}")),
                      says("'tile." + op + "' in role \"producer\"") && says("not acquired"));
  CHECK_THROWS_WITH(runKernel(hopperWith("copy", "{}\n{}")), says("a second time"));
  CHECK_THROWS_WITH(
      runKernel(hopperWith("publish", "%early = tile.acquire %port\ntile.publish %port[%early]")),
      says("in the order of acquiring"));
}

TEST_CASE("a ring has one writer and a fixed number of readers") {
  CHECK_THROWS_WITH(runKernel(hopperWith("open", "{}\n%mine = tile.acquire %port")),
                    says("second writer"));
  CHECK_THROWS_WITH(
      runKernel(hopperWith(
          "ring", "%ring = tile.ring depth 2 bytes 16384 banks 1 readers 1 at 0 control 49152")),
      says("one reader too many"));
}

TEST_CASE("matmuls and stores must complete") {
  CHECK_THROWS_WITH(runKernel(hopperWith("wait", "tile.release %port[%slot]\n{}")),
                    says("'tile.release'") && says("matmul in flight"));
  CHECK_THROWS_WITH(
      runKernel(hopperWith("wait", "%new = tile.wait %pending leaving 1 : <64x16xf32>")),
      says("'tile.wait'") && says("it can leave at most 0"));
  CHECK_THROWS_WITH(runKernel(hopperWith("finish", "")),
                    says("'tile.store_async'") && says("no tile.finish_stores"));
  const Kernel abandoning = with(
      hopperWith("iterations",
                 "%c4 = arith.constant 4 : i32\nscf.for %iteration = %c0 to %c4 step %c1 : i32 {"),
      "claim", "%n = arith.addi %iteration, %c0 : i32");
  CHECK_NOTHROW(runKernel(abandoning));
  CHECK_THROWS_WITH(runKernel(with(abandoning, "finish", R"({}
      %last = tile.await %port
      %square = tile.view %port[%last] : <128x16xf16>
      %b = tile.slice %square[%c0, %c0] : !tile.shared<128x16xf16> -> !tile.shared<16x16xf16>
      %lost = tile.matmul_async %iterationed, %b : !tile.tile<64x16xf16>, <16x16xf16> -> <64x16xf32>
      %never = arith.constant false
      scf.if %never {
        %found = tile.wait %lost leaving 0 : <64x16xf32>
      })")),
                    says("'tile.matmul_async'") && says("still in flight when the role ends"));
}

TEST_CASE("instances wait equally often in the ping-pong") {
  const std::string again = "tile.ping_pong_wait %pingPong\ntile.ping_pong_signal %pingPong\n";
  CHECK_THROWS_WITH(runKernel(hopperWith("finish", "{}\n" + onlyInFirstInstance(again))),
                    says("gives 4 of the ping-pong's 7 signals") && says("wait equally often"));
  CHECK_THROWS_WITH(runKernel(hopperWith("finish", "{}\n" + onlyInFirstInstance(again + again))),
                    says("deadlock") && says("wait equally often"));
  CHECK_THROWS_WITH(runKernel(hopperWith("take", "")), says("without having waited"));
  CHECK_THROWS_WITH(runKernel(hopperWith("pass", "")), says("again before it has signalled"));
}

TEST_CASE("a launch takes all of its work indices") {
  CHECK_THROWS_WITH(runKernel(hopperWith("claim", "%n = tile.next_work %counter of %c64")),
                    says("takes 3 of 64 work indices"));
  CHECK_THROWS_WITH(runKernel(hopperWith("claim", "%n = tile.next_work %counter of %c1")),
                    says("more than the total of 1"));
}

TEST_CASE("banks and slices are in range") {
  CHECK_THROWS_WITH(runKernel(hopperWith("open", "%port = tile.open %ring[%instance]")),
                    says("instance 1") && says("bank 1, which is out of range"));
  CHECK_THROWS_WITH(
      runKernel(hopperWith("scratch", "%scratch = tile.scratch bytes 8192 banks 1 at 32768")),
      says("'tile.store_async'") && says("out of range"));
  CHECK_THROWS_WITH(
      runKernel(hopperWith("store", "tile.store_async %iterationed, %target[%c0, %c0, "
                                    "%row, %c0] via %scratch[%c0] : <64x16xf16>")),
      says("also uses"));
  CHECK_THROWS_WITH(runKernel(hopperWith("row", "%row = arith.addi %c64, %c64 : i32")),
                    says("'tile.slice'") && says("out of range"));
  CHECK_THROWS_WITH(runKernel(hopperWith("row", "%row = arith.addi %c1, %c1 : i32")),
                    says("misaligned"));
}

TEST_CASE("areas of shared memory lie apart, inside the kernel's") {
  CHECK_THROWS_WITH(
      runKernel(hopperWith("scratch", "%scratch = tile.scratch bytes 8192 banks 2 at 31744")),
      says("overlap"));
  CHECK_THROWS_WITH(
      runKernel(hopperWith(
          "ring", "%ring = tile.ring depth 2 bytes 16384 banks 1 readers 2 at 0 control 49168")),
      says("pass its total"));
}

TEST_CASE("a lockstep slot is acquired a barrier after its release") {
  CHECK_THROWS_WITH(runKernel(with(kLockstep, "release", "{}\n%soon = tile.acquire %port")),
                    says("'tile.acquire'") && says("before the last barrier"));
  CHECK_THROWS_WITH(runKernel(with(kLockstep, "release", onlyInFirstInstance("{}"))),
                    says("not every instance had released"));
}

TEST_CASE("a lockstep await covers its slot") {
  CHECK_THROWS_WITH(runKernel(with(kLockstep, "await", "%slot = tile.await %port leaving 1")),
                    says("'tile.await'") && says("it can leave at most 0"));
  CHECK_THROWS_WITH(runKernel(with(kLockstep, "publish", "")), says("hasn't published"));
}

TEST_CASE("instances in lockstep copy together") {
  CHECK_THROWS_WITH(runKernel(with(kLockstep, "copy", onlyInFirstInstance("{}"))),
                    says("only 1 of 2 instances copied"));
  CHECK_THROWS_WITH(
      runKernel(with(kLockstep, "copy",
                     "tile.copy %x[%c0, %c0, %row] to %port[%first] as !tile.shared<128x16xf16> "
                     ": !attn<tensor[1, 1, 128, 16] f16>")),
      says("differs from another copy"));
}
