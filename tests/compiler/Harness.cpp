#include "tests/compiler/Harness.h"

#include <llvm/ADT/APFloat.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <deque>
#include <random>

namespace attnc::test {
namespace {

using llvm::APFloat;

/// Null for integers.
const llvm::fltSemantics* semanticsOf(DType type) {
  if (type == DType::F16) return &APFloat::IEEEhalf();
  if (type == DType::BF16) return &APFloat::BFloat();
  if (type == DType::E4M3) return &APFloat::Float8E4M3FN();
  if (type == DType::E5M2) return &APFloat::Float8E5M2();
  return type == DType::F32 ? &APFloat::IEEEsingle() : nullptr;
}

class HostTensor {
public:
  HostTensor(const Signature::Tensor& tensor, std::span<const int64_t> symbols, bool strided)
      : type_(tensor.type) {
    const int rank = static_cast<int>(tensor.shape.size());
    int64_t stride = strided ? 2 : 1;
    for (int n = 0; n < rank; ++n) {
      const int axis = strided ? n : rank - 1 - n;
      const Extent extent = tensor.shape[axis];
      view.sizes[axis] = extent.factor * (extent.symbol < 0 ? 1 : symbols[extent.symbol]);
      view.strides[axis] = (strided ? -stride : stride);
      stride *= view.sizes[axis];
    }
    memory_.assign((stride + 2 * kMargin) * byteSize(type_), kGarbage);
    view.data = memory_.data() + (kMargin + (strided ? stride : 0)) * byteSize(type_);
    for (int axis = 0; axis < rank; ++axis) {
      std::vector<int64_t> longer;
      for (const int64_t offset : offsets_)
        for (int64_t i = 0; i < view.sizes[axis]; ++i)
          longer.push_back(offset + i * view.strides[axis]);
      offsets_ = std::move(longer);
    }
  }

  void set(const Values& values) {
    if (values.size() != offsets_.size()) throw std::logic_error("an input has the wrong size");
    for (size_t i = 0; i < values.size(); ++i) {
      const uint64_t bits = encode(type_, values[i]);
      std::memcpy(element(i), &bits, byteSize(type_));
    }
  }

  Values take() {
    Values values;
    for (size_t i = 0; i < offsets_.size(); ++i) {
      uint64_t bits = 0;
      std::memcpy(&bits, element(i), byteSize(type_));
      std::memset(element(i), kGarbage, byteSize(type_));
      values.push_back(decode(type_, bits));
    }
    if (std::ranges::any_of(memory_, [](uint8_t byte) { return byte != kGarbage; }))
      throw std::logic_error("memory outside an output was written");
    return values;
  }

  TensorView view;

private:
  static constexpr int64_t kMargin = 1024;
  static constexpr uint8_t kGarbage = 0xff;

  uint8_t* element(size_t i) {
    return static_cast<uint8_t*>(view.data) + offsets_[i] * byteSize(type_);
  }

  DType type_;
  std::vector<uint8_t> memory_;
  std::vector<int64_t> offsets_{0};
};

} // namespace

NamedValues run(const Program& program, const Call& call) {
  const Signature& signature = program.signature();
  std::vector<int64_t> symbols(signature.symbols.size());
  std::ranges::transform(signature.symbols, symbols.begin(), [&](const Signature::Symbol& symbol) {
    return call.symbols.at(symbol.name);
  });
  Values scalars(signature.scalars.size());
  std::ranges::transform(signature.scalars, scalars.begin(), [&](const Signature::Scalar& scalar) {
    return call.inputs.contains(scalar.name) ? call.inputs.at(scalar.name).at(0)
                                             : scalar.defaultValue.value();
  });
  std::deque<HostTensor> tensors;
  std::vector<TensorView> views;
  for (const Signature::Tensor& tensor : signature.tensors) {
    views.push_back(tensors.emplace_back(tensor, symbols, call.strided).view);
    if (!tensor.isOutput) tensors.back().set(call.inputs.at(tensor.name));
  }

  program.interpret({symbols, views, scalars});

  NamedValues outputs;
  for (size_t n = 0; n < tensors.size(); ++n)
    if (signature.tensors[n].isOutput || signature.tensors[n].isUpdated)
      outputs[signature.tensors[n].name] = tensors[n].take();
  return outputs;
}

NamedValues run(const std::string& text, const Call& call) {
  return run(Program::parse(text, "test.mlir"), call);
}

Values randomValues(int64_t count, unsigned seed) {
  std::mt19937 random(seed);
  Values values(count);
  for (double& value : values) value = static_cast<double>(random() % 257) / 64 - 2;
  return values;
}

uint64_t encode(DType type, double value) {
  if (!semanticsOf(type)) return static_cast<int64_t>(value);
  APFloat number(value);
  bool inexact = false;
  number.convert(*semanticsOf(type), APFloat::rmNearestTiesToEven, &inexact);
  return number.bitcastToAPInt().getZExtValue();
}

double decode(DType type, uint64_t bits) {
  const llvm::APInt word(8 * byteSize(type), bits, /*isSigned=*/false, /*implicitTrunc=*/true);
  if (semanticsOf(type)) return APFloat(*semanticsOf(type), word).convertToDouble();
  return type == DType::U8 ? static_cast<double>(word.getZExtValue())
                           : static_cast<double>(word.getSExtValue());
}

double roundTo(DType type, double value) { return decode(type, encode(type, value)); }

bool same(double a, double b) { return a == b || (std::isnan(a) && std::isnan(b)); }

void requireRowsClose(const Values& actual, const Values& expected, int64_t width,
                      double tolerance) {
  REQUIRE(actual.size() == expected.size());
  // A row that is small by cancellation still has the errors of the terms that it sums.
  const double floor = width == 1 ? 1 : 0.05 * std::sqrt(width);
  for (size_t row = 0; row * width < expected.size(); ++row) {
    double error = 0, norm = 0;
    for (size_t i = row * width; i < (row + 1) * width; ++i) {
      if (actual[i] != expected[i]) error = std::hypot(error, actual[i] - expected[i]);
      if (std::isfinite(expected[i])) norm = std::hypot(norm, expected[i]);
    }
    const double bound = norm == 0 && width > 1 ? 0 : tolerance * (norm + floor);
    if (!(error <= bound))
      FAIL("row " << row << " is off by " << error << ", more than " << bound << "; it starts with "
                  << actual[row * width] << " for " << expected[row * width]);
  }
}

} // namespace attnc::test
