#include "tools/attnc/Problem.h"

#include "tools/attnc/Messages.h"
#include "tools/attnc/ModelOptions.h"
#include "tools/attnc/RandomInputs.h"
#include "tools/attnc/RunArguments.h"

#include <llvm/ADT/StringRef.h>

namespace attnc::cli {
namespace {

/// What the file calls an input: its own name, or else that name in another case or spelled out.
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

/// The flags, with the shapes and the type of the file's q, k and v in place of what they leave
/// open.
GraphOptions withShapesOf(const SafetensorsFile& file, GraphOptions options) {
  const auto shapeOf = [&](const std::string& name) {
    Shape shape = file.shapeOf(storedName(file, name));
    if (shape.size() != 4)
      refuse("tensor '{}' in {} has the shape {}; save it as [batch, heads, seq, dim]", name,
             file.path(), printable(formatShape(shape)));
    return shape;
  };
  const Shape q = shapeOf("q");
  const Shape k = shapeOf("k");
  const Shape v = shapeOf("v");
  const bool sharesHeads = k[1] != 0 && q[1] != 0 && q[1] % k[1] == 0 && k[1] == v[1];
  if (q[0] != k[0] || q[0] != v[0] || !sharesHeads || k[2] != v[2] || q[3] != k[3])
    refuse("the shapes in {} don't fit together: q is {}, k is {} and v is {}; save them as "
           "[batch, heads, seq, dim], "
           "[batch, kv-heads, kv-seq, dim] and [batch, kv-heads, kv-seq, v-dim], with heads a "
           "multiple of kv-heads",
           file.path(), formatShape(q), formatShape(k), formatShape(v));

  const auto take = [&](std::string_view flag, Size& value, std::int64_t stored) {
    if (value && *value != stored)
      refuse("{}{} is {}, but {} in {}; leave the flag out, or use other inputs",
             options.model ? "with this --model, " : "", flag, *value, stored, file.path());
    if (stored != 0 || flag.ends_with("dim")) value = stored; // an empty length gives no hint
  };
  take("--batch", options.batch, q[0]);
  take("--heads", options.heads, q[1]);
  take("--kv-heads", options.kvHeads, k[1]);
  take("--seq", options.seq, q[2]);
  take("--kv-seq", options.kvSeq, k[2]);
  take("--head-dim", options.headDim, q[3]);
  take("--v-dim", options.valueDim, v[3]);
  return options;
}

std::vector<GraphSource> sourcesOf(GraphOptions flags, const SafetensorsFile* file) {
  if (flags.file) {
    refuseFlagsBesideFile(flags, /*whenRunning=*/true);
    return {readGraph(*flags.file)};
  }
  if (file != nullptr)
    if (const DType stored = file->typeOf(storedName(*file, "q"));
        !flags.type && byteSize(stored) == 2)
      flags.type = stored;
  std::vector<GraphSource> sources;
  for (const GraphOptions& graph : withModel(flags))
    sources.push_back(
        buildStandardGraph(file != nullptr ? withShapesOf(*file, graph) : graph, kSizesToRun));
  return sources;
}

bool has(const SafetensorsFile& file, const std::string& name) {
  return file.entries().contains(storedName(file, name));
}

/// Of a standard graph's table that has usual values, from q and k. Cos and sin come as a pair.
std::optional<Shape> shapeIfLeftOut(const SafetensorsFile& file, const Signature::Tensor& table) {
  if (!hasUsualValues(table) || has(file, table.name)) return std::nullopt;
  const Shape& q = file.shapeOf(storedName(file, "q"));
  if (table.shape.size() == 1) return Shape{q[1]};
  if (has(file, "cos") || has(file, "sin")) return std::nullopt;
  return Shape{std::max(q[2], file.shapeOf(storedName(file, "k"))[2]), table.shape[1].factor};
}

/// A look-up past a table's end would read its last row.
void checkAngleRows(const Signature& signature, const std::vector<Shape>& shapes) {
  const std::int64_t positions = std::max(shapes[0][2], shapes[1][2]);
  for (std::size_t index = 0; index < shapes.size(); ++index)
    if (signature.tensors[index].name == "cos" && shapes[index][0] < positions)
      refuse("cos and sin have {} rows, and there are {} positions; give a row for each",
             shapes[index][0], positions);
}

/// The symbols' values that the file's tensors give. A floating-point tensor is rounded to the
/// graph's type if it is fp32, or if `--dtype` asked for that type.
SymbolValues symbolsOf(const SafetensorsFile& file, const Signature& signature,
                       const GraphOptions& flags) {
  const bool typeWasAsked = flags.type.has_value();
  std::vector<TensorArgument> arguments;
  for (const Signature::Tensor& tensor : signature.tensors) {
    if (tensor.isOutput) break;
    if (const auto shape = flags.file ? std::nullopt : shapeIfLeftOut(file, tensor)) {
      note(fmt::format("{} has no '{}': using the usual values", file.path(), tensor.name));
      arguments.push_back(compactTensor(tensor.type, *shape, nullptr));
      continue;
    }
    const std::string name = storedName(file, tensor.name);
    const DType stored = file.typeOf(name);
    const bool mayRound =
        isFloat(stored) && isFloat(tensor.type) && (stored == DType::F32 || typeWasAsked);
    const bool widens = isFloat(stored) && tensor.type == DType::F32;
    if (stored != tensor.type && !mayRound && !widens)
      refuse("tensor '{}' in {} is {}, and the graph takes {}; save it as that", name, file.path(),
             nameOf(stored), nameOf(tensor.type));
    if (stored != tensor.type && !typeWasAsked && !widens)
      note(fmt::format("tensor '{}' is {}: rounding it to {}", name, nameOf(stored),
                       nameOf(tensor.type)));
    const Shape& shape = file.shapeOf(name);
    if (shape.size() != tensor.shape.size())
      refuse("tensor '{}' in {} has the shape {}, and the graph takes {} dimensions; reshape it",
             name, file.path(), printable(formatShape(shape)), tensor.shape.size());
    arguments.push_back(compactTensor(tensor.type, shape, nullptr));
  }
  return inferSymbols(signature, arguments);
}

} // namespace

std::vector<Problem> Problem::allOf(const RunOptions& options) {
  const File file = options.inputs ? std::make_shared<SafetensorsFile>(*options.inputs) : nullptr;
  std::vector<Problem> problems;
  for (GraphSource& source : sourcesOf(options.graph, file.get()))
    problems.push_back({options, file, std::move(source)});
  return problems;
}

Problem::Problem(const RunOptions& options, File file, GraphSource source)
    : file_(std::move(file)), seed_(options.seed.value_or(0)), source_(std::move(source)),
      program_(Program::parse(source_.text, source_.name)),
      scalars_(chooseScalars(signature(), options)) {
  if (file_ && options.seed)
    refuse("--seed is for random inputs, and --inputs gives real ones; drop one of them");
  std::optional<SymbolValues> stored;
  if (file_) stored = symbolsOf(*file_, signature(), options.graph);
  const SymbolValues symbols = chooseSymbols(signature(), options, stored);
  for (const Signature::Tensor& tensor : signature().tensors) {
    Shape& shape = shapes_.emplace_back();
    for (const Extent& extent : tensor.shape)
      shape.push_back(extent.factor * (extent.symbol < 0 ? 1 : symbols[extent.symbol]));
  }
  if (!options.graph.file) checkAngleRows(signature(), shapes_);
}

std::vector<HostTensor> Problem::makeInputs() const {
  std::vector<HostTensor> inputs;
  std::mt19937_64 random(seed_);
  for (const Signature::Tensor& tensor : signature().tensors) {
    if (tensor.isOutput) break;
    if (file_ && has(*file_, tensor.name)) {
      HostTensor stored = file_->load(storedName(*file_, tensor.name));
      inputs.push_back(stored.type == tensor.type ? std::move(stored)
                                                  : stored.roundedTo(tensor.type));
    } else {
      inputs.push_back(makeInput(tensor, shapes_[inputs.size()], random));
    }
  }
  return inputs;
}

std::vector<HostTensor> Problem::makeOutputs() const {
  std::vector<HostTensor> outputs;
  for (std::size_t index = 0; index < shapes_.size(); ++index)
    if (const Signature::Tensor& tensor = signature().tensors[index]; tensor.isOutput)
      outputs.push_back(HostTensor::unwritten(tensor.name, tensor.type, shapes_[index]));
  return outputs;
}

} // namespace attnc::cli
