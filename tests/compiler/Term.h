// Scalar code for generated graphs, written as C++ expressions.
#pragma once

#include "tests/compiler/Attention.h"

#include <stdexcept>

namespace attnc::test {

/// Lines of IR, each of which defines a new value.
class Listing {
public:
  std::string newName() { return "%x" + std::to_string(names_++); }
  /// Adds `%name = definition`, and gives the name.
  std::string define(const std::string& definition);

  std::string text;

private:
  int names_ = 0;
};

/// Thrown on evaluating a term whose exact value its type can't hold.
struct Overflow : std::runtime_error {
  Overflow() : std::runtime_error("an integer overflows") {}
};

/// A value in a region, or a number that takes the type of the value that it meets.
struct Term {
  using Evaluate = std::function<std::int64_t(const Position&)>;

  Term(double number) : number(number) {}
  Term(Listing& listing, std::string name, DType type, Evaluate at = {})
      : listing(&listing), name(std::move(name)), type(type), at(std::move(at)) {}

  static Term constant(Listing& listing, double number, DType type);

  double number = 0;
  Listing* listing = nullptr;
  std::string name;
  DType type = DType::F32;
  /// An integer's or a condition's value, by plain C++ that shares nothing with attnc.
  Evaluate at;
};

Term operator+(const Term& a, const Term& b);
Term operator-(const Term& a, const Term& b);
Term operator*(const Term& a, const Term& b);
/// For integers, these two are as in Python.
Term operator/(const Term& a, const Term& b);
Term operator%(const Term& a, const Term& b);
Term operator&(const Term& a, const Term& b);
Term operator|(const Term& a, const Term& b);
Term operator^(const Term& a, const Term& b);
Term operator~(const Term& condition);
Term min(const Term& a, const Term& b);
Term max(const Term& a, const Term& b);
Term abs(const Term& integer);

/// `predicate` is one of `eq`, `ne`, `lt`, `le`, `gt` and `ge`.
Term compare(const Term& a, const std::string& predicate, const Term& b);
/// A choice between two numbers is an f32.
Term select(const Term& condition, const Term& a, const Term& b);
/// From an integer or a condition.
Term convert(const Term& a, DType to);
/// A `math` op on a float.
Term math(const std::string& function, const Term& a);

} // namespace attnc::test
