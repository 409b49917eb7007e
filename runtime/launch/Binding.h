// Checks one call's tensors and scalars against a Signature. Throws Error, naming the tensor.
#pragma once

#include "compiler/Signature.h"

#include <llvm/ADT/SmallVector.h>

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string>

namespace attnc {

struct TensorArgument {
  DType type = DType::F32;
  int rank = 0;
  TensorView view;
};

using SymbolValues = std::array<std::int64_t, kMaxArguments>;

/// A tensor's type as a graph spells it: `[B, 4*H, M, 128] bf16`.
std::string declarationOf(const Signature& signature, std::size_t tensor);

/// A compact row-major tensor.
TensorArgument compactTensor(DType type, std::span<const std::int64_t> sizes, void* data);

/// Refuses any count but that of the inputs and outputs together.
void checkTensorCount(const Signature& signature, std::size_t count);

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

  /// Says that the workspace holds the lists of work that these arguments would give.
  void setPlanned() { isPlanned_ = true; }

  /// Refuses a null or misaligned address, and an output or workspace that overlaps a tensor.
  /// Updated inputs may interleave, as keys and values do in one pool.
  void checkAddresses(const void* workspace = nullptr, std::size_t workspaceBytes = 0) const;

  /// Valid as long as the binding.
  [[nodiscard]] Arguments arguments() const;

  /// The bytes that a tensor may touch, from its first element. Both are 0 if it is empty.
  struct Reach {
    std::int64_t begin;
    std::int64_t end;
  };

  [[nodiscard]] Reach reach(std::size_t tensor) const { return reaches_[tensor]; }

private:
  static Reach reachOf(const Signature::Tensor& tensor, const TensorView& view);

  const Signature* signature_;
  SymbolValues symbols_;
  llvm::SmallVector<double, kMaxScalars> scalars_;
  llvm::SmallVector<TensorView, kMaxArguments> tensors_;
  llvm::SmallVector<Reach, kMaxArguments> reaches_;
  bool isPlanned_ = false;
};

} // namespace attnc
