// As much of C++20, fmt and LLVM as the code below uses, for a launcher that has none of them.
#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>
#include <cstdint>
#include <iterator>
#include <string>
#include <string_view>
#include <type_traits>
#include <vector>

template <typename T> class Span {
public:
  Span(T* data = nullptr, std::size_t size = 0) : data_(data), size_(size) {}
  template <typename Range>
  Span(const Range& range) : data_(std::data(range)), size_(std::size(range)) {}

  T* begin() const { return data_; }
  T* end() const { return data_ + size_; }
  std::size_t size() const { return size_; }
  T& operator[](std::size_t index) const { return data_[index]; }
  Span first(std::size_t count) const { return {data_, count}; }

private:
  T* data_;
  std::size_t size_;
};
template <typename Range> Span(const Range&) -> Span<const typename Range::value_type>;

namespace llvm {

inline std::uint64_t divideCeil(std::uint64_t a, std::uint64_t b) { return (a + b - 1) / b; }
inline std::uint64_t alignTo(std::uint64_t a, std::uint64_t b) { return divideCeil(a, b) * b; }
inline std::uint64_t alignToPowerOf2(std::uint64_t a, std::uint64_t b) { return (a + b - 1) & -b; }

/// Allocates only for more than N elements.
template <typename T, std::size_t N> class SmallVector {
public:
  void resize_for_overwrite(std::size_t size) {
    if (size > N && large_.empty()) large_.assign(small_.begin(), small_.begin() + size_);
    if (size > std::max(N, large_.size())) large_.resize(size);
    if (size > N) data_ = large_.data();
    size_ = size;
  }
  void push_back(const T& value) {
    resize_for_overwrite(size_ + 1);
    data_[size_ - 1] = value;
  }

  SmallVector() = default;
  SmallVector(const SmallVector&) = delete;

  T* data() const { return data_; }
  std::size_t size() const { return size_; }
  T& operator[](std::size_t index) const { return data_[index]; }

private:
  std::array<T, N> small_;
  std::vector<T> large_;
  T* data_ = small_.data();
  std::size_t size_ = 0;
};

} // namespace llvm

namespace fmt {

template <typename T> std::string to_string(const T& value) {
  if constexpr (std::is_floating_point_v<T>) {
    const bool isPlain = value == 0 || (std::abs(value) >= 1e-4 && std::abs(value) < 1e16);
    const auto style = isPlain ? std::chars_format::fixed : std::chars_format::scientific;
    char text[32];
    return std::string(text, std::to_chars(text, std::end(text), value, style).ptr);
  } else if constexpr (std::is_integral_v<T>) {
    return std::to_string(value);
  } else {
    return std::string(value);
  }
}

template <typename Range> std::string join(const Range& range, std::string_view separator) {
  std::string text;
  std::size_t count = 0;
  for (const auto& value : range) text.append(count++ == 0 ? "" : separator) += to_string(value);
  return text;
}

inline std::string_view runtime(std::string_view pattern) { return pattern; }

/// Each pair of braces takes the next value.
template <typename... Values>
std::string format(std::string_view pattern, const Values&... values) {
  std::string text;
  for (const std::string& value : std::vector<std::string>{to_string(values)...}) {
    text.append(pattern.substr(0, pattern.find('{'))) += value;
    pattern.remove_prefix(pattern.find('}') + 1);
  }
  return text.append(pattern);
}

} // namespace fmt
