#include "tools/attnc/flags/StoredOptions.h"

#include "tools/attnc/report/Messages.h"

#include <llvm/ADT/StringRef.h>

namespace attnc::cli {
namespace {

using Codes = CacheFormat::Codes;
using Scales = CacheFormat::Scales;

Shape shapeOf(const SafetensorsFile& file, const std::string& name, std::size_t rank = 4,
              std::string_view axes = "[batch, heads, seq, dim]") {
  Shape shape = file.shapeOf(storedName(file, name));
  if (shape.size() != rank)
    refuse("tensor '{}' in {} has the shape {}; save it as {}", name, file.path(),
           printable(formatShape(shape)), axes);
  return shape;
}

/// Codes that the flags and the file disagree on are refused later, by their type or their size.
void takeFormat(const SafetensorsFile& file, ServingOptions& options, std::int64_t size) {
  const DType type = file.typeOf(storedName(file, "k"));
  if (!options.type) {
    if (type == DType::E4M3) options.type = {Codes::E4M3};
    if (type == DType::E5M2) options.type = {Codes::E5M2};
    if (type == DType::I8) options.type = {Codes::Int8};
    if (type == DType::U8)
      options.type = {shapeOf(file, "k")[3] * 2 == size ? Codes::Int4 : Codes::Int6};
  }
  options.fp8 |= file.typeOf(storedName(file, "q")) == DType::E4M3;
  if ((!options.type && !options.scales) || options.scaleBlock || !has(file, "k_scales")) return;
  const std::string name = storedName(file, "k_scales");
  if (const Shape& shape = file.shapeOf(name); !options.scales && shape.size() != 4)
    options.scales = {Scales::Head};
  else if (!options.scales)
    options.scales =
        shape[3] <= 1 ? CacheScales{Scales::Token} : CacheScales{Scales::Group, size / shape[3]};
  if (!options.scaleType && options.scales->by >= Scales::Head)
    options.scaleType = file.typeOf(name);
}

/// Of a row of keys or values that has `columns` elements in the file.
std::int64_t rowSize(const ServingOptions& options, std::int64_t columns) {
  const Codes codes = options.type.value_or(CacheType()).codes;
  if (codes == Codes::Int6) return columns / 3 * 4;
  return codes == Codes::Int4 ? columns * 2 : columns;
}

} // namespace

std::string storedName(const SafetensorsFile& file, const std::string& name) {
  if (file.entries().contains(name)) return name;
  const llvm::StringRef word = name == "q"   ? "query"
                               : name == "k" ? "key"
                               : name == "v" ? "value"
                                             : name.c_str();
  for (const auto& entry : file.entries())
    if (word.equals_insensitive(entry.first) ||
        llvm::StringRef(name).equals_insensitive(entry.first))
      return entry.first;
  return name;
}

bool has(const SafetensorsFile& file, const std::string& name) {
  return file.entries().contains(storedName(file, name));
}

GraphOptions withShapesOf(const SafetensorsFile& file, GraphOptions options) {
  ServingOptions& serving = options.serving;
  const bool isLatent = serving.latent == true;
  const Shape q = shapeOf(file, "q");
  const Shape k = shapeOf(file, "k");
  const Shape v = isLatent ? k : shapeOf(file, "v");
  takeFormat(file, serving, q[3]);
  const bool sharesHeads = k[1] != 0 && q[1] != 0 && q[1] % k[1] == 0 && k[1] == v[1];
  const bool sharesBatch = q[0] == k[0] || serving.pageSize || serving.varlen || serving.topK;
  if (!sharesBatch || k[0] != v[0] || !sharesHeads || k[2] != v[2] ||
      q[3] != rowSize(serving, k[3]))
    refuse("the shapes in {} don't fit together: q is {}, k is {} and v is {}; save them as "
           "[batch, heads, seq, dim], "
           "[batch, kv-heads, kv-seq, dim] and [batch, kv-heads, kv-seq, v-dim], with heads a "
           "multiple of kv-heads{}",
           file.path(), formatShape(q), formatShape(k), formatShape(v),
           sharesBatch ? "" : ", or add --page-size if k and v are pages");

  const auto take = [&](std::string_view flag, Size& value, std::int64_t stored) {
    if (value && *value != stored)
      refuse("{}{} is {}, but {} in {}; leave the flag out, or use other inputs",
             options.model ? "with this --model, " : "", flag, *value, stored, file.path());
    if (stored != 0 || flag.ends_with("dim")) value = stored; // an empty length gives no hint
  };
  // A packed tensor's length only bounds the longest request's, which a flag may give.
  const auto takeLength = [&](std::string_view flag, Size& value, std::int64_t stored,
                              bool packed) {
    if (!packed || !value) take(flag, value, stored);
  };
  take("--batch", options.batch,
       serving.varlen ? shapeOf(file, "query_starts", 1, "[batch]")[0] : q[0]);
  take("--heads", options.heads, q[1]);
  take("--kv-heads", options.kvHeads, k[1]);
  if (!serving.varlen || !serving.decode) takeLength("--seq", options.seq, q[2], serving.varlen);
  if (serving.pageSize) {
    if (*serving.pageSize != k[2])
      refuse("--page-size is {}, but k in {} is {}; save it as [pages, kv-heads, page-size, dim]",
             *serving.pageSize, file.path(), formatShape(k));
    const std::int64_t pages =
        serving.topK ? k[0] : shapeOf(file, "page_table", 2, "[batch, pages of a request]")[1];
    takeLength("--kv-seq", options.kvSeq, std::min(pages, kMaxSize / k[2]) * k[2], true);
  } else {
    takeLength("--kv-seq", options.kvSeq, k[2], serving.varlen && !serving.hasCache());
  }
  take("--head-dim", options.headDim, q[3]);
  if (!isLatent) take("--v-dim", options.valueDim, rowSize(serving, v[3]));
  return options;
}

} // namespace attnc::cli
