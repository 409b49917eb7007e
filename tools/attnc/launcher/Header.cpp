#include "tools/attnc/launcher/Header.h"

#include "compiler/Gpu.h"
#include "compiler/Refuse.h"
#include "runtime/launch/Binding.h"
#include "runtime/launch/Launch.h"

#include <llvm/ADT/STLExtras.h>
#include <llvm/ADT/StringExtras.h>
#include <llvm/Support/DynamicLibrary.h>
#include <llvm/Support/xxhash.h>

#include <algorithm>
#include <gnu/lib-names.h>
#include <set>

namespace attnc::cli {
namespace {

constexpr std::size_t kLongestName = 200; // so that NAME.h is a file's name

/// The keywords of C and C++, and the macros in lower case that compilers and C's headers define.
constexpr llvm::StringRef kReserved =
    "alignas alignof and and_eq asm assert auto bitand bitor bool break case catch char class "
    "co_await co_return co_yield compl complex concept const const_cast consteval constexpr "
    "constinit continue contract_assert decltype default delete do double dynamic_cast else enum "
    "errno explicit export extern false float for friend goto if imaginary inline int linux long "
    "math_errhandling mutable namespace new noexcept noreturn not not_eq nullptr offsetof operator "
    "or or_eq private protected public register reinterpret_cast requires restrict return short "
    "signed sizeof static static_assert static_cast stderr stdin stdout struct switch template "
    "this thread_local throw true try typedef typeid typename typeof typeof_unqual union unix "
    "unsigned using virtual void volatile while xor xor_eq "
    "char8_t char16_t char32_t wchar_t size_t int64_t uint64_t attnc_view";

bool isReserved(llvm::StringRef name) {
  return llvm::is_contained(llvm::split(kReserved, ' '), name);
}

bool isInLibc(const std::string& name) {
  return llvm::any_of(std::array{LIBC_SO, LIBM_SO}, [&](const char* library) {
    return llvm::sys::DynamicLibrary::getPermanentLibrary(library).getAddressOfSymbol(name.c_str());
  });
}

bool isWordCharacter(char c) { return llvm::isAlnum(c) || c == '_'; }

/// Text from the graph, with nothing in it that could end a line's comment or continue the line.
std::string commentOf(std::string_view text) {
  std::string comment = printable(text, kLongestName);
  std::ranges::replace_if(comment, [](char c) { return c == '\\' || c == '?'; }, '_');
  return comment;
}

/// The members for the tensors, then the scalars. A name that needs no change gets none.
std::vector<std::string> membersOf(const Signature& signature) {
  std::vector<std::string> names;
  names.reserve(signature.tensors.size() + signature.scalars.size());
  for (const Signature::Tensor& tensor : signature.tensors) names.push_back(tensor.name);
  for (const Signature::Scalar& scalar : signature.scalars) names.push_back(scalar.name);
  const std::set<std::string> given(names.begin(), names.end());
  std::set<std::string> taken{"stamp"};
  for (std::string& name : names) {
    std::string member = llvm::StringRef(name).lower(); // most macros are in upper case
    std::ranges::replace_if(member, std::not_fn(isWordCharacter), '_');
    if (member.empty() || !llvm::isAlpha(member[0])) member.insert(0, "arg");
    while (isReserved(member) || (member != name && given.contains(member)) ||
           !taken.insert(member).second)
      member += '_';
    name = member;
  }
  return names;
}

std::string declarationsOf(const Signature& signature) {
  const std::vector<std::string> members = membersOf(signature);
  const std::size_t width = std::ranges::max(members, {}, &std::string::size).size() + 1;
  std::string text;
  auto member = members.begin();
  const auto declare = [&](std::string_view type, const std::string& name, std::string remark) {
    if (name != *member) remark += fmt::format("; the graph's '{}'", name);
    text += fmt::format("  {:10} {:{}} // {}\n", type, *member++ + ";", width, commentOf(remark));
  };
  for (const auto& [index, tensor] : llvm::enumerate(signature.tensors))
    declare("attnc_view", tensor.name,
            fmt::format("{} {}",
                        tensor.isOutput    ? "output"
                        : tensor.isUpdated ? "updated"
                                           : "input",
                        declarationOf(signature, index)));
  for (const Signature::Scalar& scalar : signature.scalars)
    declare("double", scalar.name,
            fmt::format("{}{}, {}", scalar.positive ? "positive " : "", nameOf(scalar.type),
                        scalar.defaultValue ? fmt::format("by default {:.9g}", *scalar.defaultValue)
                                            : "with no default"));
  for (const std::string& condition : signature.conditions)
    text += fmt::format("  // requires {}\n", commentOf(condition));
  return text;
}

// Launchers of any release share attnc_view, so it never changes.
static_assert(kMaxRank <= 8);
constexpr std::string_view kHeader =
    R"(// Launches the graph {graph} on a GPU of {architecture}. Emitted by attnc; it needs only CUDA.
// Any number of threads may call these functions at once.
#ifndef ATTNC_LAUNCHER_{name}_H
#define ATTNC_LAUNCHER_{name}_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {{
#endif

#ifndef ATTNC_VIEW_DEFINED
#define ATTNC_VIEW_DEFINED
// A tensor in device memory.
typedef struct attnc_view {{
  void* data;             // may be null if the tensor is empty
  int64_t shape[8];       // zero past its rank
  const int64_t* strides; // in elements, of any sign; null means compact and row-major
}} attnc_view;
#endif

typedef struct {name}_arguments {{
  uint64_t stamp; // {name}_defaults sets it
{members}}} {name}_arguments;

// Start from this, and set every tensor.
{name}_arguments {name}_defaults(void);

// The next two return 0, or 1 if they refuse the arguments or the device, or 2 for another failure.

// The bytes of device memory that a launch on these arguments needs. It depends on the tensors'
// strides and alignment too, since a view that the fast loads can't take is copied.
int {name}_workspace_size(const {name}_arguments* arguments, size_t* size);

// Checks the arguments and queues every kernel on `stream`, a cudaStream_t of the current device.
// It doesn't synchronize, or allocate or read device memory, and can be captured in a CUDA graph.
// The workspace is aligned to {alignment} bytes and may hold anything. Launches that may overlap
// must not share one.
int {name}(const {name}_arguments* arguments, void* workspace, size_t workspace_size, void* stream);

// The message of this thread's latest failure, valid until its next one. Never null.
const char* {name}_last_error(void);

#ifdef __cplusplus
}}
#endif

#endif
)";

} // namespace

void checkLauncherName(std::string_view name) {
  const auto refuseName = [&](std::string_view reason) {
    refuse("a launcher can't be named '{}': {}; give another --name, such as my_attention",
           printable(name), reason);
  };
  if (name.empty() || llvm::isDigit(name[0]) || !std::ranges::all_of(name, isWordCharacter))
    refuseName("a C identifier has only letters, digits and _, and doesn't begin with a digit");
  if (name.size() > kLongestName)
    refuseName(fmt::format("it is longer than {} characters", kLongestName));
  const bool isCompilers =
      name[0] == '_' && (name.size() == 1 || name[1] == '_' || llvm::isUpper(name[1]));
  if (isReserved(name) || isCompilers || name == "main" || name == "std" || name == "NULL")
    refuseName("C or C++ reserves it");
  if (isInLibc(std::string(name))) refuseName("the C library has a function of that name");
  if (name == "attnc" || name.starts_with("attnc_launcher_"))
    refuseName("attnc's own names would clash with it");
}

std::uint64_t stampOf(const Signature& signature) {
  std::string layout = llvm::join(membersOf(signature), " ");
  for (const Signature::Tensor& tensor : signature.tensors) layout += nameOf(tensor.type);
  return llvm::xxh3_64bits(layout) | 1;
}

std::string launcherHeader(std::string_view name, const Signature& signature, int capability) {
  return fmt::format(
      fmt::runtime(kHeader), fmt::arg("name", name), fmt::arg("graph", commentOf(signature.name)),
      fmt::arg("architecture", architectureName(capability)),
      fmt::arg("members", declarationsOf(signature)), fmt::arg("alignment", kWorkspaceAlignment));
}

} // namespace attnc::cli
