#include "runtime/bundle/Bundle.h"

#include "runtime/bundle/Codec.h"
#include "runtime/bundle/PlanJson.h"
#include "runtime/bundle/RequestJson.h"

#include <llvm/Support/Endian.h>
#include <llvm/Support/xxhash.h>

#include <cstring>
#include <filesystem>
#include <fstream>
#include <map>

namespace attnc {
namespace {

namespace fs = std::filesystem;

/// Its line ends and high byte show a transfer in text mode.
constexpr std::string_view kMagic = "\x89"
                                    "attnc\r\n";
enum HeaderField : std::uint8_t { kFormatAt = 8, kSizeAt = 16, kChecksumAt = 24, kBodyAt = 32 };

/// `request`, `plan` and `cubin` are numbers of blobs.
struct Entry {
  std::string gpu;
  int capability = 0, nvrtc = 0;
  bool lineInfo = false;
  std::size_t request = 0, plan = 0, cubin = 0;
};

struct Index {
  std::string maker;
  std::vector<std::size_t> blobSizes;
  std::vector<Entry> kernels;
};

struct Schema {
  static void fields(Entry& entry, const auto& visit) {
    visit("gpu", entry.gpu), visit("capability", entry.capability), visit("nvrtc", entry.nvrtc);
    visit("line_info", entry.lineInfo);
    visit("request", entry.request), visit("plan", entry.plan), visit("cubin", entry.cubin);
  }
  static void fields(Index& index, const auto& visit) {
    visit("attnc", index.maker), visit("blobs", index.blobSizes), visit("kernels", index.kernels);
  }
};

std::uint64_t numberAt(std::string_view file, HeaderField field) {
  return llvm::support::endian::read64le(&file[field]);
}

std::uint64_t checksumOf(std::string_view body) {
  return llvm::xxh3_64bits(llvm::arrayRefFromStringRef(body));
}

[[noreturn]] void refuseBundle(std::string_view name, std::string_view reason) {
  refuse("can't load the bundle {}: {}", name, reason);
}

/// Needs only the start of the file, so that a wrong one is never read whole.
void checkHeader(std::string_view start, std::uint64_t size, std::string_view name) {
  const auto fail = [&](std::string_view reason) {
    refuseBundle(name, fmt::format("{}; copy it again, or make it with `attnc bundle`", reason));
  };
  if (size == 0) fail("it is empty");
  if (start.starts_with("version https://git-lfs"))
    refuseBundle(name, "it is a Git LFS pointer, whose data `git lfs pull` brings");
  if (!kMagic.starts_with(start.substr(0, kMagic.size())))
    fail(start.starts_with(kMagic.substr(0, 6)) ? "it was altered: its line ends were converted"
                                                : "it is not a bundle");
  if (start.size() < kBodyAt) fail("it is truncated, within its header");
  const std::uint64_t format = numberAt(start, kFormatAt);
  if (format == 0) fail("it was altered: there is no format 0");
  if (format > Bundle::kFormat)
    refuseBundle(name, fmt::format("it has format {}, which is newer than the format {} that this "
                                   "attnc reads; update attnc, or make the bundle with this one",
                                   format, Bundle::kFormat));
  if (const std::uint64_t written = numberAt(start, kSizeAt); written != size)
    fail(fmt::format("it {}: it has {} bytes, and should have {}",
                     size < written ? "is truncated" : "was altered", size, written));
}

std::string readStart(std::istream& file) {
  std::string start(kBodyAt, '\0');
  start.resize(file.read(start.data(), kBodyAt).gcount());
  return start;
}

[[noreturn]] void refuseContents(std::string_view name, std::string_view maker,
                                 const Error& error) {
  refuseBundle(name, fmt::format("{}. It says that attnc {} made it; if that is newer than this "
                                 "one, update attnc, and else make it again with `attnc bundle`",
                                 error.what(), maker));
}

} // namespace

std::shared_ptr<const Bundle> Bundle::read(const std::string& path) {
  std::error_code error;
  if (!fs::is_regular_file(path, error))
    refuseBundle(path, (error ? error.message() : "it is not a file") +
                           "; give the path of a file that `attnc bundle` wrote");
  const std::uint64_t size = fs::file_size(path, error);
  // It is read and not mapped, so that overwriting it can't harm a running program.
  std::ifstream file(path, std::ios::binary);
  if (!file) refuseBundle(path, fmt::format("{}; check its permissions", std::strerror(errno)));
  checkHeader(readStart(file), size, path);
  std::string bytes(size, '\0');
  bytes.resize(file.seekg(0).read(bytes.data(), std::ssize(bytes)).gcount());
  return std::make_shared<const Bundle>(std::move(bytes), path);
}

Bundle::Bundle(std::string bytes, std::string name)
    : bytes_(std::move(bytes)), name_(std::move(name)), maker_("(unknown)") {
  checkHeader(bytes_, bytes_.size(), name_);
  if (checksumOf(std::string_view(bytes_).substr(kBodyAt)) != numberAt(bytes_, kChecksumAt))
    refuseBundle(name_, "it was altered: its checksum doesn't match; copy it again, or make it "
                        "with `attnc bundle`");
  try {
    readIndex();
  } catch (const Error& error) {
    refuseContents(name_, maker_, error);
  }
}

void Bundle::readIndex() {
  auto [line, rest] = llvm::StringRef(bytes_).substr(kBodyAt).split('\n');
  const llvm::json::Object json = parseJsonObject(line);
  if (const auto maker = json.getString("attnc")) maker_ = printable(*maker);
  Index index;
  Codec<Schema>::decodeFields(json, index);

  std::vector<std::string_view> blobs;
  for (const std::size_t size : index.blobSizes) {
    if (size > rest.size()) refuse("blob {} ends past the file's end", blobs.size());
    blobs.push_back(rest.take_front(size));
    rest = rest.drop_front(size);
  }
  if (!rest.empty()) refuse("{} bytes belong to no blob", rest.size());
  if (index.kernels.empty()) refuse("it has no kernels");
  for (const Entry& entry : index.kernels) {
    if (std::max({entry.request, entry.plan, entry.cubin}) >= blobs.size())
      refuse("kernel {} names a blob that isn't there", kernels_.size());
    if (!blobs[entry.cubin].starts_with("\177ELF")) refuse("blob {} is no cubin", entry.cubin);
    const KernelRequest request = parseRequest(blobs[entry.request]);
    kernels_.push_back({request, keyOf(request), printable(entry.gpu), entry.capability,
                        entry.nvrtc, entry.lineInfo, blobs[entry.plan], blobs[entry.cubin]});
  }
}

std::uint64_t Bundle::format() const { return numberAt(bytes_, kFormatAt); }

Plan Bundle::planOf(const Kernel& kernel) const {
  try {
    return parsePlan(kernel.plan);
  } catch (const Error& error) {
    refuseContents(name_, maker_, error);
  }
}

std::string writeBundle(std::span<const BundledKernel> kernels, std::string_view maker) {
  std::map<std::tuple<int, std::string_view, std::string, std::string>, const BundledKernel*>
      sorted;
  for (const BundledKernel& kernel : kernels)
    sorted.try_emplace({kernel.compiled.target.capability, kernel.compiled.target.gpu->name,
                        describe(kernel.request), lineOf(kernel.request)},
                       &kernel);

  Index index{.maker = std::string(maker)};
  std::string blobs;
  std::map<std::string, std::size_t> numbers;
  const auto add = [&](const std::string& blob) {
    const auto [place, isNew] = numbers.try_emplace(blob, numbers.size());
    if (isNew) {
      index.blobSizes.push_back(blob.size());
      blobs += blob;
    }
    return place->second;
  };
  for (const auto& [order, kernel] : sorted) {
    const Compiled& compiled = kernel->compiled;
    index.kernels.push_back({std::string(compiled.target.gpu->name), compiled.target.capability,
                             compiled.binary->version, kernel->hasLineInfo,
                             add(lineOf(kernel->request)), add(jsonOf(compiled.code->plan)),
                             add(compiled.binary->cubin)});
  }
  return sealBundle(jsonText(Codec<Schema>::encode(index)) + '\n' + blobs);
}

std::string sealBundle(std::string_view body) {
  std::string file(kMagic);
  file.resize(kBodyAt);
  llvm::support::endian::write64le(&file[kFormatAt], Bundle::kFormat);
  llvm::support::endian::write64le(&file[kSizeAt], kBodyAt + body.size());
  llvm::support::endian::write64le(&file[kChecksumAt], checksumOf(body));
  file += body;
  return file;
}

bool isBundle(const std::string& path) {
  std::error_code ignored;
  if (!fs::is_regular_file(path, ignored)) return false;
  std::ifstream file(path, std::ios::binary);
  return readStart(file).starts_with(kMagic.substr(0, 6));
}

} // namespace attnc
