#include "tools/attnc/inputs/Problem.h"

#include "runtime/launch/RequestCheck.h"
#include "tools/attnc/flags/RunArguments.h"
#include "tools/attnc/flags/StoredOptions.h"
#include "tools/attnc/inputs/RandomInputs.h"
#include "tools/attnc/model/ModelOptions.h"
#include "tools/attnc/report/Messages.h"

#include <algorithm>

namespace attnc::cli {
namespace {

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
  for (const GraphOptions& graph : withModel(flags, kSizesToRun.seq))
    sources.push_back(
        buildStandardGraph(file != nullptr ? withShapesOf(*file, graph) : graph, kSizesToRun));
  return sources;
}

/// Of a standard graph's table that has usual values, from q and k. Cos and sin come as a pair.
std::optional<Shape> shapeIfLeftOut(const SafetensorsFile& file, const Signature::Tensor& table,
                                    const GraphOptions& flags) {
  if (!hasUsualValues(table) || has(file, table.name)) return std::nullopt;
  const Shape& q = file.shapeOf(storedName(file, "q"));
  if (table.shape.size() == 1) return Shape{q[1]};
  if (has(file, "cos") || has(file, "sin")) return std::nullopt;
  std::int64_t keys = file.shapeOf(storedName(file, "k"))[2];
  if (flags.serving.pageSize)
    keys *= std::min(file.shapeOf(storedName(file, "page_table"))[1], kMaxSize);
  return Shape{std::max(q[2], keys), table.shape[1].factor};
}

/// A look-up past a table's end would read its last row.
void checkAngleRows(const Signature& signature, const std::vector<Shape>& shapes,
                    std::int64_t positions) {
  for (std::size_t index = 0; index < shapes.size(); ++index)
    if (signature.tensors[index].name == "cos" && shapes[index][0] < positions)
      refuse("cos and sin have {} rows, and there are {} positions; give a row for each",
             shapes[index][0], positions);
}

/// Scales by block have a size of their own. Random ones get as many as the tokens need.
void fitBlockScales(const StandardGraph& graph, const Signature& signature, bool areGiven,
                    SymbolValues& symbols) {
  const std::array formats{graph.queryFormat, graph.keyFormat, graph.valueFormat};
  for (std::size_t index = 0; index < formats.size(); ++index) {
    if (formats[index].scales != CacheFormat::Scales::Block) continue;
    const Signature::Tensor& codes = signature.tensors[index];
    const auto scales =
        std::ranges::find(signature.tensors, codes.name + "_scales", &Signature::Tensor::name);
    const std::int64_t tokens = symbols[codes.shape[2].symbol],
                       block = formats[index].groupSize.value_or(1),
                       needed = (tokens + block - 1) / block;
    std::int64_t& count = symbols[scales->shape.back().symbol];
    if (areGiven && count != needed)
      refuse(
          "{} has {} scales for each head, and {} tokens in blocks of {} need {}; correct it, or "
          "--scale-block",
          scales->name, count, tokens, block, needed);
    count = needed;
  }
}

/// The symbols' values that the file's tensors give. A floating-point tensor is rounded to the
/// graph's type if it is fp32, or if `--dtype` asked for that type.
SymbolValues symbolsOf(const SafetensorsFile& file, const Signature& signature,
                       const GraphOptions& flags) {
  const bool typeWasAsked = flags.type.has_value();
  std::vector<TensorArgument> arguments;
  for (const Signature::Tensor& tensor : signature.tensors) {
    if (tensor.isOutput) break;
    if (const auto shape = flags.file ? std::nullopt : shapeIfLeftOut(file, tensor, flags)) {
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
  for (GraphSource& source : sourcesOf(options.graph, file.get())) {
    RunOptions own = options; // a model may choose keys in only some of its layers
    const bool chooses = source.standard && source.standard->keyLayout == KeyLayout::Chosen;
    own.graph.serving.topK = chooses ? source.standard->keyLengthHint : std::nullopt;
    problems.push_back({own, file, std::move(source)});
  }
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
  symbols_ = chooseSymbols(signature(), options, stored);
  if (source_.standard) fitBlockScales(*source_.standard, signature(), file_ != nullptr, symbols_);
  if (const RequestSymbols requests(signature()); !file_ && requests.batch >= 0) {
    requests_.emplace(requests, symbols_,
                      source_.standard ? source_.standard->keyLengthHint : options.graph.kvSeq,
                      seed_);
    requests_->resize(symbols_);
  }
  for (const Signature::Tensor& tensor : signature().tensors) {
    Shape& shape = shapes_.emplace_back();
    for (const Extent& extent : tensor.shape)
      shape.push_back(extent.factor * (extent.symbol < 0 ? 1 : symbols_[extent.symbol]));
  }
  if (source_.standard && source_.standard->keyLayout == KeyLayout::Dense)
    checkAngleRows(signature(), shapes_, std::max(shapes_[0][2], shapes_[1][2]));
}

void Problem::checkTables(std::vector<HostTensor>& inputs) const {
  if (!source_.standard || source_.standard->keyLayout == KeyLayout::Dense) return;
  std::vector<TensorView> views;
  views.reserve(inputs.size());
  for (HostTensor& input : inputs) views.push_back(input.argument().view);
  checkRequests(*source_.standard, signature(), {symbols_, views, scalars_}, std::nullopt);
  if (source_.standard->keyLayout != KeyLayout::Packed) return;
  for (const char* kind : {"query", "key"})
    for (const auto& [start, end] : spansOf(inputs, kind))
      checkAngleRows(signature(), shapes_, end - start);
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
      inputs.push_back(makeInput(signature(), tensor, shapes_[inputs.size()], random));
      if (tensor.name == "indices" && tensor.type == DType::I32 && tensor.shape.size() == 3 &&
          shapes_[1].size() == 4)
        fillLists(inputs.back(), shapes_[1][0] * shapes_[1][2], random);
      if (requests_) requests_->fill(inputs.back(), random);
    }
    inputs.back().name = tensor.name;
  }
  checkTables(inputs);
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
