#include "tools/attnc/inputs/Safetensors.h"

#include "runtime/Json.h"
#include "tools/attnc/inputs/Files.h"
#include "tools/attnc/report/Messages.h"

#include <fmt/ranges.h>
#include <llvm/Support/Endian.h>
#include <llvm/Support/MathExtras.h>
#include <llvm/Support/MemoryBuffer.h>

#include <algorithm>
#include <filesystem>

namespace attnc::cli {
namespace {

constexpr std::size_t kLengthBytes = 8;

struct StoredType {
  std::string_view name;
  int bits;
  std::optional<DType> type; ///< a tensor of another type may lie in the file, unread
};

constexpr std::array<StoredType, 20> kStoredTypes{{
    {"F16", 16, DType::F16},
    {"BF16", 16, DType::BF16},
    {"F32", 32, DType::F32},
    {"I32", 32, DType::I32},
    {"I64", 64, DType::I64},
    {"BOOL", 8, DType::Bool},
    {"F64", 64},
    {"C64", 64},
    {"U64", 64},
    {"U32", 32},
    {"U16", 16},
    {"I16", 16},
    {"U8", 8, DType::U8},
    {"I8", 8, DType::I8},
    {"F8_E4M3", 8, DType::E4M3},
    {"F8_E5M2", 8, DType::E5M2},
    {"F8_E8M0", 8},
    {"F6_E2M3", 6},
    {"F6_E3M2", 6},
    {"F4", 4},
}};

const StoredType* storedType(std::string_view name) {
  const auto* found = std::ranges::find(kStoredTypes, name, &StoredType::name);
  return found == kStoredTypes.end() ? nullptr : found;
}

/// What a file is, where that is something that people mistake for safetensors.
void refuseOtherFormats(std::string_view file) {
  constexpr std::array<std::pair<std::string_view, std::string_view>, 4> kMagics{{
      {"PK\x03\x04", "a zip archive, as torch.save and numpy.savez write"},
      {"\x93NUMPY", "a NumPy array"},
      {"GGUF", "a GGUF model"},
      {"version https://git-lfs", "a Git LFS pointer, whose data `git lfs pull` brings"},
  }};
  for (const auto& [magic, what] : kMagics)
    if (file.starts_with(magic)) refuse("it is {}", what);
}

Shape naturalNumbers(const llvm::json::Object& entry, const char* field, const std::string& name) {
  const llvm::json::Array* array = entry.getArray(field);
  if (array == nullptr) refuse("tensor '{}' has no list '{}'", name, field);
  Shape numbers;
  for (const llvm::json::Value& value : *array) {
    numbers.push_back(value.getAsInteger().value_or(-1));
    if (numbers.back() < 0)
      refuse("'{}' of tensor '{}' holds {}, not a whole number from 0 up", field, name,
             describe(value));
  }
  return numbers;
}

SafetensorsFile::Entry readEntry(const std::string& name, const llvm::json::Value& value,
                                 std::string_view data) {
  const llvm::json::Object* entry = value.getAsObject();
  if (entry == nullptr)
    refuse("tensor '{}' is described by {}, not an object", name, describe(value));
  const std::string typeName = entry->getString("dtype").value_or("").str();
  const StoredType* type = storedType(typeName);
  if (type == nullptr) refuse("tensor '{}' has the unknown dtype '{}'", name, printable(typeName));

  Shape shape = naturalNumbers(*entry, "shape", name);
  const Shape offsets = naturalNumbers(*entry, "data_offsets", name);
  if (offsets.size() != 2 || offsets[0] > offsets[1])
    refuse("'data_offsets' of tensor '{}' is not a start and an end", name);
  if (std::cmp_greater(offsets[1], data.size()))
    refuse("it is truncated: tensor '{}' ends at byte {} of the data, of which there are {}", name,
           offsets[1], data.size());

  const std::string_view bytes = data.substr(offsets[0], offsets[1] - offsets[0]);
  std::uint64_t bits = type->bits;
  for (const std::int64_t size : shape) bits = llvm::SaturatingMultiply<std::uint64_t>(bits, size);
  if (bits != 8 * bytes.size())
    refuse("tensor '{}' has {} bytes, which don't match its shape {} of {}", name, bytes.size(),
           printable(formatShape(shape)), typeName);
  return {typeName, std::move(shape), bytes};
}

/// The format wants each byte of the data in exactly one tensor.
void checkCoverage(const std::map<std::string, SafetensorsFile::Entry>& entries,
                   std::string_view data) {
  std::vector<std::tuple<const char*, std::size_t, std::string>> spans;
  spans.reserve(entries.size());
  for (const auto& [name, entry] : entries)
    spans.emplace_back(entry.bytes.data(), entry.bytes.size(), printable(name));
  std::ranges::sort(spans);
  const char* covered = data.data();
  for (const auto& [start, size, name] : spans) {
    if (start < covered) refuse("tensor '{}' overlaps another", name);
    if (start > covered)
      refuse("{} bytes before tensor '{}' belong to no tensor", start - covered, name);
    covered += size;
  }
  if (const auto rest = data.data() + data.size() - covered; rest != 0)
    refuse("its last {} bytes belong to no tensor", rest);
}

} // namespace

SafetensorsFile::SafetensorsFile(std::string path) : path_(std::move(path)) {
  if (std::error_code error; path_ == "-" || std::filesystem::is_other(path_, error))
    refuse("tensors can't come from a pipe or a device ({}); save them to a file", path_);
  auto buffer =
      llvm::MemoryBuffer::getFile(path_, /*IsText=*/false, /*RequiresNullTerminator=*/false);
  if (!buffer)
    refuse("can't read {}: {}; give the path of a .safetensors file", path_,
           buffer.getError().message());
  buffer_ = std::move(*buffer);
  try {
    readHeader();
  } catch (const Error& error) {
    refuse("{} is not a valid safetensors file: {}; write it again with safetensors' save_file",
           path_, error.what());
  }
}

SafetensorsFile::~SafetensorsFile() = default;

void SafetensorsFile::readHeader() {
  std::string_view file = buffer_->getBuffer();
  if (file.size() < kLengthBytes) refuse("it has only {} bytes, too few for a header", file.size());
  const std::uint64_t headerBytes = llvm::support::endian::read64le(file.data());
  if (headerBytes > kMaxSafetensorsHeaderBytes) {
    refuseOtherFormats(file);
    refuse("its header claims {} bytes, over the limit of {}", headerBytes,
           formatBytes(kMaxSafetensorsHeaderBytes));
  }
  file.remove_prefix(kLengthBytes);
  if (headerBytes > file.size())
    refuse("it is truncated: its header claims {} bytes, and {} follow", headerBytes, file.size());

  const std::string_view data = file.substr(headerBytes);
  for (const auto& [key, value] : parseJsonObject(file.substr(0, headerBytes)))
    if (key.str() != "__metadata__")
      entries_[key.str()] = readEntry(printable(key.str()), value, data);
  checkCoverage(entries_, data);
}

const SafetensorsFile::Entry& SafetensorsFile::find(const std::string& name) const {
  if (const auto found = entries_.find(name); found != entries_.end()) return found->second;
  constexpr std::size_t kShown = 8;
  std::vector<std::string> names;
  for (const auto& entry : entries_)
    if (names.size() <= kShown)
      names.push_back(names.size() < kShown ? printable(entry.first) : "...");
  refuse("{} has no tensor named '{}' (it has: {}); save each input under its name in the graph",
         path_, printable(name), names.empty() ? "none" : fmt::to_string(fmt::join(names, ", ")));
}

DType SafetensorsFile::typeOf(const std::string& name) const {
  const Entry& entry = find(name);
  if (const auto type = storedType(entry.type)->type) return *type;
  refuse("tensor '{}' in {} is {}, which attnc doesn't read; save it as F16, BF16 or F32, codes as "
         "F8_E4M3, F8_E5M2, I8 or U8, or a "
         "table as BOOL, I32 or I64",
         printable(name), path_, entry.type);
}

HostTensor SafetensorsFile::load(const std::string& name) const {
  const Entry& entry = find(name);
  HostTensor tensor{name, typeOf(name), entry.shape, {entry.bytes.begin(), entry.bytes.end()}};
  if (tensor.type == DType::Bool)
    for (char& byte : tensor.bytes) byte = static_cast<char>(byte != 0);
  return tensor;
}

void writeSafetensors(const std::string& path, std::span<const HostTensor> tensors) {
  // Wider types go first, so that every tensor is aligned.
  std::vector<const HostTensor*> ordered;
  for (const HostTensor& tensor : tensors) ordered.push_back(&tensor);
  std::ranges::sort(ordered, std::greater(), [](const HostTensor* t) { return byteSize(t->type); });

  llvm::json::Object entries;
  std::vector<std::string_view> pieces(1);
  std::size_t offset = 0;
  for (const HostTensor* tensor : ordered) {
    const auto* stored =
        std::ranges::find(kStoredTypes, std::optional(tensor->type), &StoredType::type);
    entries[tensor->name] = llvm::json::Object{
        {"dtype", std::string(stored->name)},
        {"shape", llvm::json::Array(tensor->shape)},
        {"data_offsets", llvm::json::Array{offset, offset + tensor->bytes.size()}}};
    offset += tensor->bytes.size();
    pieces.emplace_back(tensor->bytes.data(), tensor->bytes.size());
  }

  std::string header(kLengthBytes, '\0');
  llvm::raw_string_ostream(header) << llvm::json::Value(std::move(entries));
  header.resize(llvm::alignTo(header.size(), kLengthBytes), ' ');
  llvm::support::endian::write64le(header.data(), header.size() - kLengthBytes);
  pieces[0] = header;
  writeOutput(path, pieces);
}

} // namespace attnc::cli
