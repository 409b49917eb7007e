// C++ text being written: its lines, its scopes, and what each value is called in it.
#pragma once

#include "dialect/tile/Tile.h"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <llvm/ADT/StringSet.h>

namespace attnc {

/// The letters and digits of `text`, in lower camel case. No text can break out through it.
std::string identifier(llvm::StringRef text);

/// What a scalar, tile or slot type is in C++.
std::string cppType(mlir::Type type);

class Source {
public:
  using Names = llvm::SmallVector<std::string>;
  /// The words that the text uses but doesn't declare: the templates' and CUDA's, whichever they
  /// are.
  using Vocabulary = llvm::StringSet<>;

  /// A draft, which is written to learn the vocabulary. Its own names end in an underscore.
  Source() = default;
  explicit Source(const Vocabulary& vocabulary) : vocabulary_(&vocabulary) {}

  void addWordsTo(Vocabulary& vocabulary) const;

  template <typename... Args> void line(fmt::format_string<Args...> format, Args&&... args) {
    append(fmt::format(format, std::forward<Args>(args)...));
  }
  /// Writes a line that opens a brace, and begins a scope.
  template <typename... Args> void open(fmt::format_string<Args...> format, Args&&... args) {
    line(format, std::forward<Args>(args)...);
    scopes_.emplace_back();
  }
  /// Ends a scope with `text`. If that opens another brace, a new scope begins.
  void close(llvm::StringRef text = "}");

  /// Moves names from the enclosing scope into this one, such as those of a lambda's parameters.
  void adopt(llvm::ArrayRef<std::string> names);

  /// A name after `wanted` that means nothing yet, neither here, nor in C++, nor in the vocabulary.
  std::string fresh(llvm::StringRef wanted);
  /// Gives `value` a fresh name, after its own or else `fallback`.
  std::string declare(mlir::Value value, llvm::StringRef fallback = "t");
  /// Says how `value` is written: a name, a literal or an expression in parentheses.
  void bind(mlir::Value value, std::string text) { texts_[value] = std::move(text); }

  /// `value` as an operand of an operator.
  [[nodiscard]] std::string operand(mlir::Value value) const;
  /// `value` where it needs no parentheses.
  [[nodiscard]] std::string operator[](mlir::Value value) const;
  [[nodiscard]] std::string list(mlir::ValueRange values) const;

  [[nodiscard]] const std::string& text() const { return text_; }

private:
  void append(llvm::StringRef line);

  const Vocabulary* vocabulary_ = nullptr;
  std::string text_;
  llvm::SmallVector<llvm::StringSet<>> scopes_{1};
  llvm::DenseMap<mlir::Value, std::string> texts_;
};

} // namespace attnc
