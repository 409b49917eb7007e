// The tensor cores. A warp's instruction multiplies 16 rows of A by B, over 32 bytes of each row.
//
// A kernel copies a product in flight from one variable to another, so a wait can't write to its
// registers. `wgmma` leaves tokens in them instead, which `pin` redeems once they have been
// awaited.
#include "tests/simulator/Machine.h"

#include <bit>
#include <cstring>

namespace sim {
namespace {

constexpr u32 kRows = 16, kStepBytes = 32, kMostColumns = 256;

u32 bytesOf(Type type) {
  return type == Type::tf32 ? 4 : type == Type::f16 || type == Type::bf16 ? 2 : 1;
}

u32 wordAt(const void* word) {
  u32 bits = 0;
  std::memcpy(&bits, word, sizeof bits);
  return bits;
}

/// A's rows, or B's columns. Sums of s8 products over one step are exact in a float.
class Operand {
public:
  Operand(Type type, u32 lines) : type_(type), lines_(lines), size_(bytesOf(type)) {}

  /// The element at `byte` of a line, from the low bits.
  void set(u32 line, u32 byte, u32 bits) {
    values_[byte / size_ * lines_ + line] = decode(type_, bits);
  }
  void setWord(u32 line, u32 byte, u32 word) {
    for (u32 n = 0; n < 4; n += size_) set(line, byte + n, word >> 8 * n);
  }
  void setFragmentOfA(u32 lane, Registers a) {
    for (u32 n = 0; n < 4; ++n)
      setWord(lane / 4 + n % 2 * 8, lane % 4 * 4 + n / 2 * 16, wordAt(a.begin()[n]));
  }

  /// Adds its product with `b` to `sums`, which are the lanes' accumulators one after another.
  void multiply(const Operand& b, std::span<u32> sums) const {
    for (u32 row = 0; row < kRows; ++row) {
      std::array<float, kMostColumns> terms; // NOLINT: only as many as b has are set and used
      std::fill_n(terms.begin(), b.lines_, 0);
      for (u32 k = 0; k < kStepBytes / size_; ++k)
        for (u32 n = 0; n < b.lines_; ++n)
          terms[n] += values_[k * kRows + row] * b.values_[k * b.lines_ + n];
      for (u32 n = 0; n < b.lines_; ++n) {
        const u32 lane = row % 8 * 4 + n % 8 / 2;
        u32& sum = sums[lane * b.lines_ / 2 + n / 8 * 4 + row / 8 * 2 + n % 2];
        sum = type_ == Type::s8 ? sum + static_cast<int>(terms[n])
                                : std::bit_cast<u32>(std::bit_cast<float>(sum) + terms[n]);
      }
    }
  }

  /// Through a descriptor, from its line `first` on. It adds the units that it reads to `units`.
  void read(u64 descriptor, u32 first, bool transposed, std::vector<u32>& units) {
    const auto field = [&](int bit) { return static_cast<u32>(descriptor >> bit & 0x3fff) << 4; };
    const u32 start = field(0), leading = field(16), stride = field(32), mode = descriptor >> 62;
    if (mode > 1 || (mode == 0 && transposed) || (descriptor >> 49 & 7) != 0)
      fail("this layout of a wgmma descriptor isn't modelled");
    const auto unitAt = [&](u32 address) {
      return block().shared.startReading(
          units.emplace_back(mode == 1 ? swizzled(address) : address));
    };
    for (u32 line = 0; line < lines_; line += transposed ? 8 : 1) {
      const u32 n = first + line;
      for (u32 k = 0; transposed && k < 16; ++k) {
        const char* unit =
            unitAt(start + n / 64 * leading + k / 8 * stride + k % 8 * 128 + n % 64 * 2);
        for (u32 i = 0; i < 8; ++i) set(line + i, 2 * k, wordAt(unit + i / 2 * 4) >> i % 2 * 16);
      }
      for (u32 half = 0; !transposed && half < 2; ++half) {
        const char* unit =
            unitAt(start + n / 8 * stride +
                   (mode == 1 ? n % 8 * 128 + half * 16 : n % 8 * 16 + half * leading));
        for (u32 byte = 0; byte < 16; byte += 4)
          setWord(line, 16 * half + byte, wordAt(unit + byte));
      }
    }
  }

private:
  Type type_;
  u32 lines_, size_;
  std::array<float, kStepBytes * kMostColumns> values_; // NOLINT: likewise
};

/// A signalling NaN, which no arithmetic gives, with a product's number and a register's.
struct Token {
  static constexpr u32 kMark = 0x7fa50000;
  u32 bits;

  [[nodiscard]] bool isValid() const { return (bits & 0xffffc000) == kMark; }
  [[nodiscard]] u32 product() const { return bits >> 8 & 0x3f; }
  [[nodiscard]] u32 valueIn(const Warp& warp, u32 lane) const {
    const std::vector<u32>& words = warp.products.at(product()).words;
    return words.at(lane * words.size() / kLanes + (bits & 0xff));
  }
};

struct Wgmma {
  Type type;
  Registers d, a; ///< `a` is empty if it has a descriptor
  u64 aDescriptor, bDescriptor;
  WgmmaFlags flags;
};

void issue(Warp& warp) {
  const Wgmma& first = warp.operands<Wgmma>(0);
  if (!warp.isFenced) fail("a wgmma has no wgmma.fence before it");
  const u32 count = first.d.size();
  std::vector<u32> units, sums(kLanes * count);
  Operand a(first.type, kRows), b(first.type, 2 * count);
  b.read(first.bDescriptor, 0, first.flags.transposesB, units);
  if (first.a.size() == 0)
    a.read(first.aDescriptor, warp.index % 4 * kRows, first.flags.transposesA, units);

  const Token head{first.flags.add ? wordAt(*first.d.begin()) : 0};
  const u32 number = head.isValid() ? head.product() : warp.productCount++ % warp.products.size();
  for (u32 lane = 0; lane < kLanes; ++lane) {
    const Wgmma& own = warp.operands<Wgmma>(lane);
    if (own.a.size() != 0) a.setFragmentOfA(lane, own.a);
    for (u32 n = 0; n < count; ++n) {
      const Token old{first.flags.add ? wordAt(own.d.begin()[n]) : 0},
          next{Token::kMark | number << 8 | n};
      sums[lane * count + n] = old.isValid() ? old.valueIn(warp, lane) : old.bits;
      std::memcpy(own.d.begin()[n], &next, sizeof next);
    }
  }
  a.multiply(b, sums);
  Product& product = warp.products.at(number);
  product.words = std::move(sums);
  ++product.inFlight;
  warp.matmuls.add([units = std::move(units), &product, &memory = warp.block->shared] {
    for (const u32 unit : units) memory.endReading(unit);
    --product.inFlight;
  });
}

} // namespace

void mma(Type type, Registers d, Registers a, Registers b, Registers c) {
  struct Operands {
    Type type;
    Registers d, a, b, c;
  } own{type, d, a, b, c};
  together(
      [](Warp& warp) {
        const Type type = warp.operands<Operands>(0).type;
        Operand a(type, kRows), b(type, 8);
        std::array<u32, 4 * kLanes> sums{};
        for (u32 lane = 0; lane < kLanes; ++lane) {
          const auto& each = warp.operands<Operands>(lane);
          a.setFragmentOfA(lane, each.a);
          for (u32 n = 0; n < 2; ++n)
            b.setWord(lane / 4, lane % 4 * 4 + 16 * n, wordAt(each.b.begin()[n]));
          for (u32 n = 0; n < 4; ++n) sums[4 * lane + n] = wordAt(each.c.begin()[n]);
        }
        a.multiply(b, sums);
        for (u32 n = 0; n < sums.size(); ++n)
          std::memcpy(warp.operands<Operands>(n / 4).d.begin()[n % 4], &sums[n], 4);
      },
      &own);
}

void wgmmaFence() {
  together([](Warp& warp) { warp.isFenced = true; }, nullptr);
}

void wgmma(Type type, Registers d, Registers a, u64 b, WgmmaFlags flags) {
  Wgmma own{type, d, a, 0, b, flags};
  together(issue, &own);
}

void wgmma(Type type, Registers d, u64 a, u64 b, WgmmaFlags flags) {
  Wgmma own{type, d, {}, a, b, flags};
  together(issue, &own);
}

void commitMatmuls() {
  together(
      [](Warp& warp) {
        warp.matmuls.commit();
        warp.isFenced = false;
      },
      nullptr);
}

void waitForMatmuls(u32 leaving) {
  together(
      [](Warp& warp) {
        warp.wait = {
            [] { return "its matmuls"; },
            [&, leaving = warp.operands<u32>(0)] { return warp.matmuls.committed() <= leaving; },
            [&] { return warp.matmuls.finishOldest(), true; }};
      },
      &leaving);
}

void pin(void* word) {
  const Token token{wordAt(word)};
  if (!token.isValid()) return;
  const Warp& warp = *thread().warp;
  if (warp.products.at(token.product()).inFlight != 0)
    fail("a product is used before it is awaited");
  const u32 value = token.valueIn(warp, thread().index % kLanes);
  std::memcpy(word, &value, sizeof value);
}

} // namespace sim
