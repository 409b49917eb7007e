#include "tests/compiler/Term.h"

#include <fmt/format.h>

#include <algorithm>
#include <bit>

namespace attnc::test {
namespace {

using Wide = __int128_t;

int64_t narrow(Wide value, DType type) {
  if (value != (type == DType::I64 ? static_cast<int64_t>(value) : static_cast<int32_t>(value)))
    throw Overflow();
  return static_cast<int64_t>(value);
}

Wide floorDivide(Wide a, Wide b) { return a / b - (a % b != 0 && (a < 0) != (b < 0)); }

/// Gives a number the type of the other term.
std::pair<Term, Term> typed(const Term& a, const Term& b) {
  if (!a.listing) return {Term::constant(*b.listing, a.number, b.type), b};
  return {a, b.listing ? b : Term::constant(*a.listing, b.number, a.type)};
}

Term binary(const Term& left, const Term& right, std::string_view onIntegers,
            std::string_view onFloats, const std::function<Wide(Wide, Wide)>& apply) {
  const auto [a, b] = typed(left, right);
  return {
      *a.listing,
      a.listing->define(fmt::format("{} {}, {} : {}", a.type == DType::F32 ? onFloats : onIntegers,
                                    a.name, b.name, nameOf(a.type))),
      a.type, [apply, x = a.at, y = b.at, type = a.type](const Position& p) {
        return narrow(apply(x(p), y(p)), type);
      }};
}

} // namespace

std::string Listing::define(const std::string& definition) {
  std::string name = newName();
  text += fmt::format("  {} = {}\n", name, definition);
  return name;
}

Term Term::constant(Listing& listing, double number, DType type) {
  if (type == DType::F32)
    return {listing,
            listing.define(fmt::format("arith.constant 0x{:08X} : f32",
                                       std::bit_cast<uint32_t>(static_cast<float>(number)))),
            type};
  const auto whole = static_cast<int64_t>(number);
  return {listing, listing.define(fmt::format("arith.constant {} : {}", whole, nameOf(type))), type,
          [whole](const Position&) { return whole; }};
}

Term operator+(const Term& a, const Term& b) {
  return binary(a, b, "arith.addi", "arith.addf", std::plus());
}
Term operator-(const Term& a, const Term& b) {
  return binary(a, b, "arith.subi", "arith.subf", std::minus());
}
Term operator*(const Term& a, const Term& b) {
  return binary(a, b, "arith.muli", "arith.mulf", std::multiplies());
}
Term operator/(const Term& a, const Term& b) {
  return binary(a, b, "arith.floordivsi", "arith.divf", floorDivide);
}
Term operator%(const Term& a, const Term& b) {
  return binary(a, b, "attn.remainder", "",
                [](Wide x, Wide y) { return x - y * floorDivide(x, y); });
}
Term operator&(const Term& a, const Term& b) {
  return binary(a, b, "arith.andi", "", std::bit_and());
}
Term operator|(const Term& a, const Term& b) {
  return binary(a, b, "arith.ori", "", std::bit_or());
}
Term operator^(const Term& a, const Term& b) {
  return binary(a, b, "arith.xori", "", std::bit_xor());
}
Term operator~(const Term& condition) { return condition ^ 1; }

Term min(const Term& a, const Term& b) {
  return binary(a, b, "arith.minsi", "arith.minnumf",
                [](Wide x, Wide y) { return std::min(x, y); });
}
Term max(const Term& a, const Term& b) {
  return binary(a, b, "arith.maxsi", "arith.maxnumf",
                [](Wide x, Wide y) { return std::max(x, y); });
}

Term abs(const Term& integer) {
  Term result = math("absi", integer);
  result.at = [x = integer.at, type = integer.type](const Position& p) {
    const Wide value = x(p);
    return narrow(std::max(value, -value), type);
  };
  return result;
}

Term compare(const Term& a, const std::string& predicate, const Term& b) {
  const bool less = predicate[0] == 'l' || predicate == "ne";
  const bool greater = predicate[0] == 'g' || predicate == "ne";
  const bool equal = predicate[1] != 't' && predicate != "ne";
  Term result = binary(a, b, fmt::format("arith.cmpi {}{},", less == greater ? "" : "s", predicate),
                       fmt::format("arith.cmpf o{},", predicate), [=](Wide x, Wide y) {
                         return x < y ? less : x > y ? greater : equal;
                       });
  result.type = DType::Bool;
  return result;
}

Term select(const Term& condition, const Term& a, const Term& b) {
  Listing& listing = *condition.listing;
  const auto [yes, no] =
      typed(a.listing || b.listing ? a : Term::constant(listing, a.number, DType::F32), b);
  return {listing,
          listing.define(fmt::format("arith.select {}, {}, {} : {}", condition.name, yes.name,
                                     no.name, nameOf(yes.type))),
          yes.type, [is = condition.at, x = yes.at, y = no.at](const Position& p) {
            const int64_t first = x(p),
                          second = y(p); // Both are computed, and neither may overflow.
            return is(p) != 0 ? first : second;
          }};
}

Term convert(const Term& a, DType to) {
  if (a.type == to) return a;
  const bool isBit = a.type == DType::Bool;
  const char* op = to == DType::F32   ? (isBit ? "uitofp" : "sitofp")
                   : isBit            ? "extui"
                   : to == DType::I64 ? "extsi"
                                      : "trunci";
  return {*a.listing,
          a.listing->define(
              fmt::format("arith.{} {} : {} to {}", op, a.name, nameOf(a.type), nameOf(to))),
          to, [x = a.at, to](const Position& p) { return narrow(x(p), to); }};
}

Term math(const std::string& function, const Term& a) {
  return {*a.listing,
          a.listing->define(fmt::format("math.{} {} : {}", function, a.name, nameOf(a.type))),
          a.type};
}

} // namespace attnc::test
