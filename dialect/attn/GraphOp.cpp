// attn.graph: its syntax, its verifier, and what it says about its inputs.
#include "dialect/attn/Attn.h"
#include "dialect/attn/ScalarOps.h"

#include <llvm/ADT/SetVector.h>
#include <llvm/ADT/StringSet.h>

using namespace mlir;

namespace attnc::attn {
namespace {

constexpr size_t kMaxTensors = 64, kMaxSymbols = 64, kMaxScalars = 128;
constexpr StringLiteral kDefault = "default", kPositive = "positive";

/// input ::= ssa-name `:` (tensor-type | type) attribute-dictionary?
ParseResult parseInput(OpAsmParser& parser, OpAsmParser::Argument& input) {
  if (parser.parseOperand(input.ssaName, /*allowResultNumber=*/false) || parser.parseColon())
    return failure();
  const OptionalParseResult scalar = parser.parseOptionalType(input.type);
  if (scalar.has_value() ? failed(*scalar) : !(input.type = TensorType::parse(parser)))
    return failure();
  NamedAttrList traits;
  if (parser.parseOptionalAttrDict(traits)) return failure();
  input.attrs = traits.getDictionary(parser.getContext());
  return parser.parseOptionalLocationSpecifier(input.sourceLoc);
}

std::optional<double> numberIn(Attribute attribute) {
  if (auto real = dyn_cast_if_present<FloatAttr>(attribute)) return real.getValueAsDouble();
  auto whole = dyn_cast_if_present<IntegerAttr>(attribute);
  if (!whole || whole.getValue().getBitWidth() > 64 || isa<BoolAttr>(whole)) return std::nullopt;
  return static_cast<double>(whole.getValue().getSExtValue());
}

bool isInt32(double value) {
  return value == std::trunc(value) && value >= INT32_MIN && value <= INT32_MAX;
}

/// Prints `{name = 1, flag}`, with no types.
void printDictionary(OpAsmPrinter& printer, DictionaryAttr entries) {
  printer << " {";
  llvm::interleaveComma(entries, printer, [&](NamedAttribute entry) {
    printer.printKeywordOrString(entry.getName());
    if (isa<UnitAttr>(entry.getValue())) return;
    printer << " = ";
    auto real = dyn_cast<FloatAttr>(entry.getValue());
    if (real && !real.getValue().isFinite())
      printer << real; // hexadecimal, which needs its type
    else
      printer.printAttributeWithoutType(entry.getValue());
  });
  printer << '}';
}

LogicalResult verifyInput(GraphOp graph, BlockArgument input) {
  const unsigned index = input.getArgNumber();
  const auto traits = cast<DictionaryAttr>(graph.getInputTraits()[index]);
  auto error = [&] {
    return emitError(input.getLoc()) << "input " << graph.getInputNames()[index] << ' ';
  };
  if (isa<TensorType>(input.getType()))
    return traits.empty() ? success() : error() << "is a tensor, and takes nothing in braces";
  if (!input.getType().isF32() && !input.getType().isSignlessInteger(32))
    return error() << "must be a tensor, an f32 or an i32, not " << input.getType();
  for (const NamedAttribute trait : traits) {
    const bool known = trait.getName() == kDefault
                           ? numberIn(trait.getValue()).has_value()
                           : trait.getName() == kPositive && isa<UnitAttr>(trait.getValue());
    if (!known)
      return error() << "can't have " << trait.getName()
                     << ": a scalar takes `default = NUMBER` and `positive`";
  }
  const std::optional<double> value = graph.getDefault(index);
  if (value && !input.getType().isF32() && !isInt32(*value))
    return error() << "is an i32, so its default must be one";
  if (value && graph.isPositive(index) && !(*value > 0))
    return error() << "is promised positive but its default isn't; drop `positive`";
  return success();
}

/// No region sees an 8-bit element, and no op but a scatter makes one.
LogicalResult verifyByteUses(Operation* op) {
  auto holdsBytes = [](Type type) {
    auto tensor = dyn_cast<TensorType>(type);
    return tensor && isByte(tensor.getElementType());
  };
  if (isa<DequantizeOp, GatherOp, ScatterOp, AttentionOp, SelectionOp>(op) ||
      (op->getName().getDialectNamespace() == "tile" &&
       op->getName().stripDialect() != "summary") ||
      (llvm::none_of(op->getOperandTypes(), holdsBytes) &&
       llvm::none_of(op->getResultTypes(), holdsBytes)))
    return success();
  return op->emitOpError("can't work on an 8-bit tensor; read it with attn.dequantize, and write "
                         "it with attn.scatter");
}

/// A scatter into an input writes to the caller's memory, and so may the kernels that it becomes.
bool onlyComputes(Operation& op) {
  auto scatter = dyn_cast<ScatterOp>(op);
  return scatter ? !scatter.getTarget() : op.getName().getDialectNamespace() != "tile";
}

} // namespace

ParseResult GraphOp::parse(OpAsmParser& parser, OperationState& state) {
  Builder& builder = parser.getBuilder();
  Properties& properties = state.getOrAddProperties<Properties>();
  SmallVector<OpAsmParser::Argument> inputs;
  if (parser.parseSymbolName(properties.name) ||
      parser.parseCommaSeparatedList(AsmParser::Delimiter::Paren,
                                     [&] { return parseInput(parser, inputs.emplace_back()); }))
    return failure();

  SmallVector<Attribute> outputNames;
  auto parseOutputName = [&]() -> ParseResult {
    std::string name;
    if (parser.parseKeywordOrString(&name)) return failure();
    outputNames.push_back(builder.getStringAttr(name));
    return success();
  };
  const bool named = succeeded(parser.parseOptionalArrow());
  if (named && parser.parseCommaSeparatedList(AsmParser::Delimiter::Paren, parseOutputName))
    return failure();
  properties.hints = builder.getDictionaryAttr({});
  if (succeeded(parser.parseOptionalKeyword("hints")) && parser.parseAttribute(properties.hints))
    return failure();
  if (succeeded(parser.parseOptionalKeyword("batch_invariant")))
    properties.batchInvariant = builder.getUnitAttr();
  if (succeeded(parser.parseOptionalKeyword("deterministic")))
    properties.deterministic = builder.getUnitAttr();
  if (succeeded(parser.parseOptionalKeyword("products")) &&
      parser.parseAttribute(properties.products))
    return failure();
  if (succeeded(parser.parseOptionalKeyword("requires")) &&
      parser.parseAttribute(properties.conditions))
    return failure();
  Region* body = state.addRegion();
  if (parser.parseRegion(*body, inputs)) return failure();

  if (!named && !body->empty() && !body->front().empty())
    for (unsigned n = 0; n < body->front().back().getNumOperands(); ++n)
      outputNames.push_back(builder.getStringAttr(n == 0 ? "out" : "out" + std::to_string(n)));
  SmallVector<Attribute> inputNames, traits;
  for (const OpAsmParser::Argument& input : inputs) {
    inputNames.push_back(builder.getStringAttr(input.ssaName.name.drop_front()));
    traits.push_back(input.attrs);
  }
  properties.inputNames = builder.getArrayAttr(inputNames);
  properties.inputTraits = builder.getArrayAttr(traits);
  properties.outputNames = builder.getArrayAttr(outputNames);
  return success();
}

void GraphOp::print(OpAsmPrinter& printer) {
  auto continueLine = [&] {
    printer.printNewline();
    printer << "    ";
  };
  printer << ' ';
  printer.printSymbolName(getName());
  printer << '(';
  for (const BlockArgument input : getBody()->getArguments()) {
    if (input.getArgNumber() != 0) printer << ',';
    continueLine();
    printer << input << ": ";
    if (auto tensor = dyn_cast<TensorType>(input.getType()))
      tensor.print(printer);
    else
      printer << input.getType();
    const auto traits = cast<DictionaryAttr>(getInputTraits()[input.getArgNumber()]);
    if (!traits.empty()) printDictionary(printer, traits);
  }
  printer << ')';
  continueLine();
  printer << "-> (";
  llvm::interleaveComma(getOutputNames().getAsValueRange<StringAttr>(), printer,
                        [&](StringRef name) { printer.printKeywordOrString(name); });
  printer << ')';
  if (!getHints().empty()) {
    printer << " hints";
    printDictionary(printer, getHints());
  }
  printer << (getBatchInvariant() ? " batch_invariant" : "")
          << (getDeterministic() ? " deterministic" : "");
  if (getProducts()) printer << " products " << *getProducts();
  if (getConditions()) {
    continueLine();
    printer << "requires " << getConditionsAttr();
  }
  printer << ' ';
  printer.printRegion(getBodyRegion(), /*printEntryBlockArgs=*/false);
}

void GraphOp::getAsmBlockArgumentNames(Region& region, OpAsmSetValueNameFn setName) {
  for (auto [input, name] :
       llvm::zip(region.getArguments(), getInputNames().getAsValueRange<StringAttr>()))
    if (!name.empty() && !llvm::isDigit(name.front())) setName(input, name);
}

LogicalResult GraphOp::verify() {
  const size_t inputs = getBody()->getNumArguments();
  if (getInputNames().size() != inputs || getInputTraits().size() != inputs)
    return emitOpError("needs a name and traits for each input");
  if (getProducts() && !isa<Float32Type, FloatTF32Type>(*getProducts()))
    return emitOpError("has products in f32 or tf32");
  auto end = getBody()->empty() ? nullptr : dyn_cast<ReturnOp>(getBody()->back());
  if (!end || (end.getOutputs().empty() && llvm::all_of(*getBody(), onlyComputes)))
    return emitOpError("must end with an attn.return of at least one tensor, unless it updates an "
                       "input");
  if (end.getOutputs().size() != getOutputNames().size())
    return emitOpError() << "names " << getOutputNames().size() << " outputs but returns "
                         << end.getOutputs().size();
  const SmallVector<StringAttr> symbols = getSymbols();
  const size_t tensors = llvm::count_if(getBody()->getArgumentTypes(), llvm::IsaPred<TensorType>);
  if (tensors + end.getOutputs().size() > kMaxTensors || symbols.size() > kMaxSymbols ||
      inputs - tensors > kMaxScalars)
    return emitOpError() << "may have at most " << kMaxTensors
                         << " tensors among its inputs and outputs, " << kMaxSymbols
                         << " symbols and " << kMaxScalars << " scalars";

  llvm::StringSet<> names;
  for (const ArrayAttr list : {getInputNames(), getOutputNames()})
    for (const StringRef name : list.getAsValueRange<StringAttr>())
      if (!names.insert(name).second)
        return emitOpError() << "has two inputs or outputs named '" << name << "'; rename one";
  for (const BlockArgument input : getBody()->getArguments())
    if (failed(verifyInput(*this, input))) return failure();
  for (Operation& op : *getBody())
    if (!isa_and_present<AttnDialect>(op.getDialect()) &&
        op.getName().getDialectNamespace() != "tile" && failed(verifyScalarOp(&op)))
      return failure();
  if (getBody()
          ->walk([](Operation* op) { return WalkResult(verifyByteUses(op)); })
          .wasInterrupted())
    return failure();
  for (const NamedAttribute hint : getHints()) {
    if (!llvm::is_contained(symbols, hint.getName()))
      return emitOpError() << "has a hint for " << hint.getName() << ", which no input's type uses";
    const std::optional<double> value = numberIn(hint.getValue());
    if (!value || !isInt32(*value) || *value < 0)
      return emitOpError() << "needs a whole number from 0 to " << INT32_MAX << " as the hint for "
                           << hint.getName();
  }
  for (Operation& op : *getBody())
    for (const Type type : op.getResultTypes())
      if (auto tensor = dyn_cast<TensorType>(type))
        for (const Dim& dim : tensor.getShape())
          if (dim.symbol && !llvm::is_contained(symbols, dim.symbol))
            return op.emitOpError() << "uses the symbol " << dim.symbol << ", which no input has";
  return success();
}

SmallVector<StringAttr> GraphOp::getSymbols() {
  llvm::SmallSetVector<StringAttr, 8> symbols;
  for (const Type type : getBody()->getArgumentTypes())
    if (auto tensor = dyn_cast<TensorType>(type))
      for (const Dim& dim : tensor.getShape())
        if (dim.symbol) symbols.insert(dim.symbol);
  return {symbols.begin(), symbols.end()};
}

std::optional<int64_t> GraphOp::getHint(StringAttr symbol) {
  const std::optional<double> hint = numberIn(getHints().get(symbol));
  return hint ? std::optional(static_cast<int64_t>(*hint)) : std::nullopt;
}

std::optional<double> GraphOp::getDefault(unsigned input) {
  return numberIn(cast<DictionaryAttr>(getInputTraits()[input]).get(kDefault));
}

bool GraphOp::isPositive(unsigned input) {
  return cast<DictionaryAttr>(getInputTraits()[input]).contains(kPositive);
}

} // namespace attnc::attn
