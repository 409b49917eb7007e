// All that the runtime and the CLI see of the compiler. Free of MLIR.
#pragma once

#include "compiler/Error.h"
#include "compiler/Gpu.h"
#include "compiler/Plan.h"
#include "compiler/Signature.h"

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <string_view>

namespace attnc {

inline constexpr std::size_t kMaxGraphBytes = std::size_t{1} << 20;
inline constexpr int kMaxGraphNesting = 64; ///< brackets of any kind

enum class Stage : std::uint8_t { Graph = 1, Fused, Tiled, Scheduled };

struct LoweringOptions {
  const Gpu* gpu = nullptr; ///< needed past Stage::Fused
  /// Fields of the schedule to fix, as in `blockM=128,blockN=64,stages=4`. The rest are chosen.
  std::string schedule;
  /// Called with the IR after each pass.
  std::function<void(std::string_view pass, std::string_view ir)> afterPass;
  /// For the schedule of a stored request. Otherwise a field that no kernel takes is refused.
  bool skipsUnusedFields = false;
};

struct EmittedCode {
  std::string cuda; ///< compiles on its own, with NVRTC or nvcc, as C++17
  Plan plan;
};

/// One graph at some stage. Every member throws Error on bad input. Const members may be called
/// from many threads at once.
class Program {
public:
  /// Reads IR of any stage. `fileName` appears in diagnostics.
  static Program parse(std::string_view text, std::string_view fileName);
  Program(Program&&) noexcept;
  Program& operator=(Program&&) noexcept;
  ~Program();

  [[nodiscard]] Stage stage() const;
  [[nodiscard]] const Signature& signature() const;
  [[nodiscard]] std::string print() const;

  /// Turns a graph of stage 1 or 2 into its backward pass, at stage 2. That takes the inputs, the
  /// outputs, and `d_NAME` for each output, and gives `d_NAME` for each of `inputs`.
  void differentiate(std::span<const std::string> inputs, bool deterministic = false);

  /// Runs the passes that are still due, up to the end of `target`.
  void lower(Stage target, const LoweringOptions& options);

  /// Needs Stage::Scheduled, and a schedule that fits `gpu`.
  [[nodiscard]] EmittedCode emit(const Gpu& gpu) const;

  /// Runs the IR as it stands, on host memory.
  void interpret(const Arguments& arguments) const;

private:
  struct State;
  explicit Program(std::unique_ptr<State> state);
  std::unique_ptr<State> state_;
};

} // namespace attnc
