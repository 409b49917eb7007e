#include "compiler/support/GraphSignature.h"

#include "dialect/tile/Tile.h"

using namespace mlir;

namespace attnc {
namespace {

bool isUpdated(Value tensor) {
  return llvm::any_of(tensor.getUsers(), [&](Operation* user) {
    if (auto scatter = dyn_cast<attn::ScatterOp>(user)) return scatter.getTarget() == tensor;
    return isa<attn::GatherOp>(user) ? isUpdated(user->getResult(0)) : isa<tile::StoreOp>(user);
  });
}

} // namespace

DType dtypeOf(Type elementType) {
  if (elementType.isF16()) return DType::F16;
  if (elementType.isBF16()) return DType::BF16;
  if (elementType.isF32()) return DType::F32;
  if (isa<Float8E4M3FNType>(elementType)) return DType::E4M3;
  if (isa<Float8E5M2Type>(elementType)) return DType::E5M2;
  if (elementType.isInteger(8)) return elementType.isUnsignedInteger() ? DType::U8 : DType::I8;
  if (elementType.isInteger(1)) return DType::Bool;
  return elementType.isInteger(32) ? DType::I32 : DType::I64;
}

int signatureIndexOf(BlockArgument input) {
  return static_cast<int>(llvm::count_if(
      input.getOwner()->getArguments().take_front(input.getArgNumber()), [&](Value earlier) {
        return isa<attn::TensorType>(earlier.getType()) == isa<attn::TensorType>(input.getType());
      }));
}

Signature signatureOf(attn::GraphOp graph) {
  Signature signature{.name = graph.getName().str()};
  const SmallVector<StringAttr> symbols = graph.getSymbols();
  for (const StringAttr symbol : symbols)
    signature.symbols.push_back({symbol.str(), graph.getHint(symbol)});

  auto addTensor = [&](StringRef name, attn::TensorType type, bool isOutput) {
    Signature::Tensor tensor{name.str(), dtypeOf(type.getElementType()), {}, isOutput};
    for (const attn::Dim& dim : type.getShape()) {
      const auto symbol = dim.symbol ? llvm::find(symbols, dim.symbol) - symbols.begin() : -1;
      tensor.shape.push_back({dim.factor, static_cast<int>(symbol)});
    }
    signature.tensors.push_back(std::move(tensor));
  };
  for (auto [input, name] : llvm::zip(graph.getBody()->getArguments(),
                                      graph.getInputNames().getAsValueRange<StringAttr>())) {
    const unsigned index = input.getArgNumber();
    if (auto type = dyn_cast<attn::TensorType>(input.getType())) {
      addTensor(name, type, false);
      signature.tensors.back().isUpdated = isUpdated(input);
    } else {
      signature.scalars.push_back(
          {name.str(), dtypeOf(input.getType()), graph.getDefault(index), graph.isPositive(index)});
    }
  }
  for (auto [type, name] : llvm::zip(graph.getBody()->getTerminator()->getOperandTypes(),
                                     graph.getOutputNames().getAsValueRange<StringAttr>()))
    addTensor(name, cast<attn::TensorType>(type), true);
  if (const ArrayAttr conditions = graph.getConditionsAttr())
    for (const StringRef condition : conditions.getAsValueRange<StringAttr>())
      signature.conditions.push_back(condition.str());
  return signature;
}

} // namespace attnc
