#include "tools/attnc/launcher/Source.h"

#include "runtime/PlanFields.h"
#include "runtime/launch/Launch.h"
#include "tools/attnc/launcher/Embedded.h"
#include "tools/attnc/launcher/Header.h"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <llvm/ADT/StringExtras.h>

#include <cmath>
#include <set>

namespace attnc::cli {
namespace {

/// Values as C++ initializers. PlanFields visits a struct's members in their order.
struct Initializer {
  static constexpr std::size_t kWidth = 88;

  template <typename T> static std::string of(const T& value) {
    if constexpr (std::is_integral_v<T>) {
      return std::int64_t{value} == INT64_MIN ? "INT64_MIN" : fmt::to_string(value);
    } else if constexpr (std::is_enum_v<T>) {
      return fmt::format("{}({})", typeOf(value), static_cast<int>(value));
    } else {
      std::vector<std::string> members;
      PlanFields::fields(const_cast<T&>(value),
                         [&](const char*, const auto& field) { members.push_back(of(field)); });
      return braced(members);
    }
  }
  static std::string of(double value) {
    if (std::isnan(value)) return "NAN";
    if (std::isinf(value)) return value < 0 ? "-HUGE_VAL" : "HUGE_VAL";
    const std::string text = fmt::to_string(value); // reads back exactly
    return text.find_first_of(".e") == std::string::npos ? text + ".0" : text;
  }
  static std::string of(const std::string& text) {
    std::string literal = "\"";
    for (const char c : text)
      literal += llvm::isPrint(c) && c != '"' && c != '\\' && c != '?'
                     ? std::string(1, c)
                     : fmt::format("\\{:03o}", static_cast<unsigned char>(c));
    return literal + '"';
  }
  template <typename T> static std::string of(const std::optional<T>& value) {
    return value ? of(*value) : "std::nullopt";
  }
  template <typename T> static std::string of(const std::vector<T>& values) {
    std::vector<std::string> elements;
    elements.reserve(values.size());
    for (const T& value : values) elements.push_back(of(value));
    return braced(elements);
  }

  static std::string_view typeOf(DType) { return "DType"; }
  static std::string_view typeOf(Expression::Op) { return "Op"; }
  static std::string_view typeOf(Parameter::Kind) { return "Kind"; }

  /// Fills lines, and indents all but the first.
  static std::string braced(const std::vector<std::string>& items) {
    std::string text;
    std::size_t used = 0;
    for (const std::string& item : items) {
      if (!text.empty()) text += used + item.size() > kWidth ? (used = 0, ",\n ") : ", ";
      text += llvm::join(llvm::split(item, '\n'), "\n ");
      used += item.size() + 2;
    }
    return "{" + text + "}";
  }
};

/// The kernels as one part of a program. They get C++ linkage, so that a namespace sets them apart
/// from any other launcher's, and their macros end with them. nvcc also reads them for the host and
/// for the program's other architectures, and there they have no body.
std::string kernelsOf(llvm::StringRef cuda, int capability) {
  cuda = cuda.substr(cuda.find("\n\n")).trim(); // past the comment on launching them by hand
  std::string text, directives;
  std::set<llvm::StringRef> macros;
  enum class Place : std::uint8_t { Outside, Parameters, Body } place = Place::Outside;
  for (llvm::StringRef line : llvm::split(cuda, '\n')) {
    if (line.consume_front("extern \"C\" ")) place = Place::Parameters;
    if (place == Place::Body && line == "}") {
      text += "#else\n  __trap();\n#endif\n";
      place = Place::Outside;
    }
    text += llvm::join(llvm::split(line, "__CUDA_ARCH__"), std::to_string(10 * capability)) + '\n';
    if (place == Place::Parameters && line.ends_with("{")) {
      text += "#if IS_TARGET\n";
      place = Place::Body;
    }
    if (line.consume_front("namespace "))
      directives += fmt::format("using namespace {};\n", line.rtrim(" {").str());
    else if (line.consume_front("#define "))
      macros.insert(line.take_until([](char c) { return c == ' ' || c == '('; }));
  }
  text += '\n' + directives;
  for (const llvm::StringRef macro : macros) text += fmt::format("#undef {}\n", macro.str());
  return text;
}

/// The preprocessor's condition that it is compiling for this architecture.
std::string isTarget(int capability) {
  return architectureName(capability).ends_with('a')
             ? fmt::format("defined(__CUDA_ARCH_FEAT_SM{}_ALL)", capability)
             : fmt::format("__CUDA_ARCH__ == {}0", capability);
}

/// Of the kernels of steps, or of stagings.
std::string addressesOf(const auto& launches) {
  std::vector<std::string> addresses;
  addresses.reserve(launches.size());
  for (const auto& launch : launches)
    addresses.push_back(fmt::format("reinterpret_cast<const void*>(&kernels::{})", launch.kernel));
  return fmt::format("{{{}}}", fmt::join(addresses, ",\n       "));
}

/// The members of the header's struct after its stamp.
std::string defaultsOf(const Signature& signature) {
  std::vector<std::string> members(signature.tensors.size(), "{}");
  for (const Signature::Scalar& scalar : signature.scalars)
    members.push_back(Initializer::of(scalar.defaultValue.value_or(NAN)));
  return llvm::join(members, ", ");
}

constexpr std::string_view kSource =
    R"(// The launcher {name}, emitted by attnc. Call it through {name}.h, and build this file with
//   nvcc -std=c++17 -O2 -arch={architecture} -c
// It holds the kernels, that header, attnc's code for launching a plan, and these kernels' plan.

namespace {space}::kernels {{

#if defined(__CUDA_ARCH__) && {isTarget}
#define IS_TARGET 1
#else
#define IS_TARGET 0
#endif

#ifdef __CUDA_ARCH_LIST__
template <int... Architectures> constexpr bool kHasTarget = ((Architectures == {capability}0) || ...);
static_assert(kHasTarget<__CUDA_ARCH_LIST__>, "build this file for {architecture}");
#endif

// Never launched. Its bounds tell the host whether the code that a device has loaded is the target's.
__global__ void __launch_bounds__(IS_TARGET ? 1024 : 32) attnc_probe() {{}}

{kernels}#undef IS_TARGET

}} // namespace {space}::kernels

{header}
{includes}

#pragma GCC visibility push(hidden)
namespace {space} {{
{code}
namespace attnc {{

constexpr std::uint64_t kStamp = {stamp:#x};

const Standalone& launcher() {{
  using Op = Expression::Op;
  using Kind = Parameter::Kind;
  // Never destroyed, since a thread may launch during the exit.
  static const Standalone* const kLauncher = new Standalone(
      kStamp, {capability}, reinterpret_cast<const void*>(&kernels::attnc_probe),
      {steps},
      {stagings},
      Plan{plan});
  return *kLauncher;
}}

}} // namespace attnc
}} // namespace {space}
#pragma GCC visibility pop

{name}_arguments {name}_defaults(void) {{
  return {{{space}::attnc::kStamp, {defaults}}};
}}

int {name}_workspace_size(const {name}_arguments* arguments, size_t* size) {{
  namespace own = {space}::attnc;
  return own::statusOf([&] {{
    if (size == nullptr) own::refuse("the address for the workspace's size is null");
    *size = own::launcher().workspaceBytes(arguments);
  }});
}}

int {name}(const {name}_arguments* arguments, void* workspace, size_t size, void* stream) {{
  namespace own = {space}::attnc;
  return own::statusOf([&] {{ own::launcher().launch(arguments, workspace, size, stream); }});
}}

const char* {name}_last_error(void) {{ return {space}::attnc::lastError().data(); }}
)";

} // namespace

std::string launcherSource(std::string_view name, const EmittedCode& code, int capability) {
  const Plan& plan = code.plan;
  std::ignore = PlanNumbers(plan); // refuses now what each launch would
  return fmt::format(
      fmt::runtime(kSource), fmt::arg("name", name),
      fmt::arg("space", fmt::format("attnc_launcher_{}", name)),
      fmt::arg("architecture", architectureName(capability)),
      fmt::arg("isTarget", isTarget(capability)),
      fmt::arg("kernels", kernelsOf(code.cuda, capability)),
      fmt::arg("header", launcherHeader(name, plan.signature, capability)),
      fmt::arg("includes", embedded::includes), fmt::arg("code", embedded::code),
      fmt::arg("stamp", stampOf(plan.signature)), fmt::arg("capability", capability),
      fmt::arg("steps", addressesOf(plan.steps)), fmt::arg("stagings", addressesOf(plan.stagings)),
      fmt::arg("plan", llvm::join(llvm::split(Initializer::of(plan), '\n'), "\n          ")),
      fmt::arg("defaults", defaultsOf(plan.signature)));
}

} // namespace attnc::cli
