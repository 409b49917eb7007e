#include "compiler/interpreter/Scope.h"

using namespace mlir;

namespace attnc::interpreter {

Scope Scope::inner() const {
  Scope scope(*symbols_);
  scope.outer_ = this;
  return scope;
}

const Item* Scope::find(Value value) const {
  for (const Scope* scope = this; scope; scope = scope->outer_)
    if (const auto found = scope->items_.find(value); found != scope->items_.end())
      return &found->second;
  return nullptr;
}

const Item& Scope::item(Value value) const {
  if (const Item* found = find(value)) return *found;
  throw Fault("has an operand that can't be used here");
}

int64_t Scope::symbol(StringAttr name) const {
  const auto found = symbols_->find(name);
  if (found == symbols_->end()) throw Fault("uses the symbol {}, which no input has", name.str());
  return found->second;
}

Box Scope::boxOf(Value tensor) const {
  Box box;
  for (const attn::Dim& dim : cast<attn::TensorType>(tensor.getType()).getShape()) {
    const int64_t size = dim.factor * (dim.symbol ? symbol(dim.symbol) : 1);
    if (size > kMaxSize) throw Fault("has a size of {}; the limit is {}", size, kMaxSize);
    box.sizes[box.rank++] = size;
  }
  return box;
}

DType elementTypeOf(Type type) {
  if (auto tensor = dyn_cast<attn::TensorType>(type))
    type = tensor.getElementType();
  else if (!type.isIntOrFloat())
    type = tile::matrixOf(type).elementType;
  if (const auto code = dyn_cast<tile::CodeType>(type)) type = code.getNumber();
  if (isa<Float8E4M3FNType>(type)) return DType::E4M3;
  if (isa<Float8E5M2Type>(type)) return DType::E5M2;
  if (type.isInteger(8)) return type.isUnsignedInteger() ? DType::U8 : DType::I8;
  if (isa<FloatType>(type))
    return type.isF16() ? DType::F16 : type.isBF16() ? DType::BF16 : DType::F32;
  return type.isInteger(1) ? DType::Bool : type.isInteger(32) ? DType::I32 : DType::I64;
}

std::string placeOf(Operation* op) {
  for (; op; op = op->getParentOp())
    if (auto place = op->getLoc()->findInstanceOf<FileLineColLoc>())
      return fmt::format("{}:{}:{}", place.getFilename().str(), place.getLine(), place.getColumn());
  return "<unknown>";
}

Error errorAt(Operation* op, std::string_view cause, std::string_view who, Error::Kind kind) {
  return {kind,
          fmt::format("{}: error: '{}' {}{}{}{}", placeOf(op), op->getName().getStringRef().str(),
                      who.empty() ? "" : "in ", who, who.empty() ? "" : " ", cause)};
}

} // namespace attnc::interpreter
