// Checks one call's tensors and scalars against a Signature. Throws Error, naming the tensor.
#pragma once

#include "compiler/Signature.h"

#include <array>
#include <cstdint>
#include <span>

namespace attnc {

struct TensorArgument {
  DType type = DType::F32;
  int rank = 0;
  TensorView view;
};

using SymbolValues = std::array<std::int64_t, kMaxArguments>;

/// A compact row-major tensor.
TensorArgument compactTensor(DType type, std::span<const std::int64_t> sizes, void* data);

/// Checks the types and shapes of the signature's first `tensors.size()` tensors, and gives the
/// symbols' values. The inputs alone are enough, so this tells what outputs to allocate.
SymbolValues inferSymbols(const Signature& signature, std::span<const TensorArgument> tensors);

/// The compact tensor that `tensor` declares, at these values of the symbols.
TensorArgument compactTensor(const Signature::Tensor& tensor, std::span<const std::int64_t> symbols,
                             void* data);

/// Checked values for Program::interpret or a Launcher. Allocates nothing. The signature must
/// outlive it.
class Binding {
public:
  /// Checks all but the addresses. Scalars left out at the end take their defaults.
  Binding(const Signature& signature, std::span<const TensorArgument> tensors,
          std::span<const double> scalars = {});

  /// Moves the tensors to other addresses, one for each.
  void setData(void* const* data);

  /// Refuses a null or misaligned address, and an output that overlaps another tensor.
  void checkAddresses() const;

  /// Valid as long as the binding.
  [[nodiscard]] Arguments arguments() const;

private:
  /// The bytes that a tensor may touch, from its first element. Both are 0 if it is empty.
  struct Reach {
    std::int64_t begin;
    std::int64_t end;
  };

  const Signature* signature_;
  SymbolValues symbols_;
  std::array<double, kMaxArguments> scalars_{};
  std::array<TensorView, kMaxArguments> tensors_;
  std::array<Reach, kMaxArguments> reaches_{};
};

} // namespace attnc
