#include "tools/attnc/flags/Options.h"

#include "tools/attnc/report/Messages.h"

#include <fmt/ranges.h>
#include <llvm/ADT/StringExtras.h>

#include <cmath>

namespace attnc::cli {

using llvm::StringRef;

void addScheduleFields(CompileOptions& options, std::string_view text) {
  const auto isPerKernel = [](StringRef fields) { return fields.contains(';'); };
  if (!options.schedule.empty() && (isPerKernel(text) || isPerKernel(options.schedule[0].second)))
    refuse(
        "a --schedule with a part for each kernel says all; drop the other flags that fix fields");
  if (isPerKernel(text)) return options.schedule.push_back({"", std::string(text)});
  for (auto& field : parseAssignments("--schedule", text)) {
    if (std::ranges::count(options.schedule, field.first,
                           &decltype(options.schedule)::value_type::first) != 0)
      refuse("'{}' is set twice; drop one", printable(field.first));
    options.schedule.push_back(std::move(field));
  }
}

std::string scheduleText(const CompileOptions& options) {
  std::vector<std::string> fields;
  fields.reserve(options.schedule.size());
  for (const auto& [name, value] : options.schedule)
    fields.push_back(name.empty() ? value : fmt::format("{}={}", name, value));
  return fmt::to_string(fmt::join(fields, ","));
}

std::vector<std::string> gradientNames(const BackwardOptions& options) {
  std::vector<std::string> names;
  for (const StringRef name :
       llvm::split(options.gradients.empty() ? "q,k,v" : StringRef(options.gradients), ','))
    names.push_back(name.trim().str());
  return names;
}

std::optional<DType> halfTypeNamed(std::string_view name) {
  const std::string lower = StringRef(name).trim().lower();
  StringRef key = lower;
  key.consume_front("torch.");
  if (key == "f16" || key == "fp16" || key == "float16" || key == "half") return DType::F16;
  if (key == "bf16" || key == "bfloat16") return DType::BF16;
  return std::nullopt;
}

std::int64_t parseSize(std::string_view flag, std::string_view text) {
  StringRef digits = StringRef(text).trim();
  const std::int64_t unit = digits.consume_back_insensitive("k") ? 1024 : 1;
  std::int64_t value = 0;
  if (digits.getAsInteger(10, value) || value < 1 || value > kMaxSize / unit)
    refuse("{} is '{}'; give a whole number from 1 to {}", flag, printable(text), kMaxSize);
  return value * unit;
}

double parseNumber(std::string_view flag, std::string_view text) {
  double value = 0;
  if (!llvm::to_float(StringRef(text).trim(), value) || text.empty() ||
      !std::isfinite(static_cast<float>(value)))
    refuse("{} is '{}'; give a finite number, such as 0.125", flag, printable(text));
  return value;
}

std::optional<double> parseUnlessZero(std::string_view flag, std::string_view text) {
  const double value = parseNumber(flag, text);
  return value != 0 ? std::optional(value) : std::nullopt;
}

std::uint64_t parseSeed(std::string_view flag, std::string_view text) {
  std::uint64_t value = 0;
  if (StringRef(text).trim().getAsInteger(10, value))
    refuse("{} is '{}'; give a whole number from 0 up", flag, printable(text));
  return value;
}

Window parseWindow(std::string_view flag, std::string_view text) {
  const auto side = [&](StringRef digits) -> Size {
    if (digits == "-1") return std::nullopt;
    try {
      const int sign = digits.consume_front("-") ? -1 : 1;
      return digits == "0" ? 0 : sign * parseSize(flag, digits);
    } catch (const Error&) {
      refuse("{} is '{}'; give the keys seen before a query's own and after it, each up to {} "
             "or -1 for all, as in {} 1023,0",
             flag, printable(text), kMaxSize, flag);
    }
  };
  const auto [left, right] = StringRef(text).split(',');
  return {side(left.trim()), side(right.trim())};
}

DType parseType(std::string_view flag, std::string_view text) {
  if (const auto type = halfTypeNamed(text)) return *type;
  if (llvm::is_contained({"f32", "fp32", "float32"}, text)) return DType::F32;
  refuse("{} is '{}'; use bf16 (bfloat16), f16 (fp16, float16) or f32 (fp32, float32)", flag,
         printable(text));
}

Assignments<std::string> parseAssignments(std::string_view flag, std::string_view text) {
  Assignments<std::string> result;
  for (const StringRef item : llvm::split(text, ',')) {
    if (item.trim().empty()) continue;
    const auto [name, value] = item.split('=');
    if (name.trim().empty() || value.trim().empty())
      refuse("{} has '{}'; write NAME=VALUE, with commas between", flag, printable(item));
    result.emplace_back(name.trim(), value.trim());
  }
  return result;
}

std::size_t parseChoice(std::string_view flag, std::string_view text,
                        const std::vector<std::string_view>& choices) {
  for (std::size_t index = 0; index < choices.size(); ++index)
    if (StringRef(text).trim().equals_insensitive(choices[index])) return index;
  refuse("{} is '{}'; use one of {}", flag, printable(text), fmt::join(choices, ", "));
}

} // namespace attnc::cli
