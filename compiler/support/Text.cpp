#include "compiler/support/Text.h"

#include "compiler/Compiler.h"
#include "compiler/support/Names.h"

#include <fmt/format.h>
#include <mlir/AsmParser/AsmParser.h>
#include <mlir/AsmParser/AsmParserState.h>
#include <mlir/IR/AsmState.h>

using namespace mlir;

namespace attnc {
namespace {

/// The name in `%scores_3`, less what the printer added to make it unique.
StringRef nameAt(SMRange range) {
  if (!range.isValid()) return {};
  StringRef name(range.Start.getPointer(), range.End.getPointer() - range.Start.getPointer());
  if (!name.consume_front("%") || name.empty() || llvm::isDigit(name.front())) return {};
  for (;;) {
    const auto [stem, suffix] = name.rsplit('_');
    if (stem.empty() || suffix.empty() || !llvm::all_of(suffix, llvm::isDigit)) break;
    name = stem;
  }
  const bool automatic = name.starts_with("arg") && llvm::all_of(name.substr(3), llvm::isDigit);
  return automatic ? StringRef() : name;
}

void keepNames(const AsmParserState& parsed) {
  for (const AsmParserState::OperationDefinition& op : parsed.getOpDefs())
    if (!op.resultGroups.empty() && !isa<arith::ConstantOp>(op.op))
      op.op->setLoc(named(nameAt(op.resultGroups.front().definition.loc), op.op->getLoc()));
  for (const AsmParserState::BlockDefinition& block : parsed.getBlockDefs()) {
    // A graph has its inputs' whole names, which callers and conditions go by.
    const bool areInputs = isa_and_present<attn::GraphOp>(block.block->getParentOp());
    for (auto [argument, definition] : llvm::zip(block.block->getArguments(), block.arguments))
      setName(argument, areInputs ? StringRef() : nameAt(definition.loc));
  }
}

/// How deep the parser would recurse: brackets, and runs of prefix operators.
int nestingOf(std::string_view text) {
  int depth = 0, deepest = 0;
  for (size_t at = 0; at < text.size() && deepest <= kMaxGraphNesting; ++at) {
    const char c = text[at];
    if (text.substr(at, 2) == "//") {
      at = std::min(text.find_first_of("\r\n", at), text.size());
    } else if (c == '"') {
      for (++at; at < text.size() && text[at] != '"' && text[at] != '\n'; ++at)
        at += static_cast<size_t>(text[at] == '\\');
    } else if (text.substr(at, 2) == "->") {
      ++at;
    } else if (StringRef("([{<").contains(c)) {
      deepest = std::max(deepest, ++depth);
    } else if (StringRef(")]}>").contains(c)) {
      depth = std::max(0, depth - 1);
    } else if (text.substr(at, 7) == "affine_" && text.substr(at + 10, 1) == "<") {
      return kMaxGraphNesting + 1; // affine expressions nest without brackets, and no op takes one
    }
  }
  return deepest;
}

} // namespace

std::string_view screenGraphText(std::string_view text, std::string_view fileName) {
  auto refuse = [&](std::string_view reason) {
    throw Error(Error::Kind::InvalidGraph, fmt::format("{}: error: {}", fileName, reason));
  };
  if (text.starts_with("\xEF\xBB\xBF")) text.remove_prefix(3);
  if (text.size() > kMaxGraphBytes)
    refuse(fmt::format("the graph has {} bytes; the limit is {}", text.size(), kMaxGraphBytes));
  if (text.starts_with("\xFF\xFE") || text.starts_with("\xFE\xFF"))
    refuse("the graph is in UTF-16; save it as UTF-8");
  if (text.find('\0') != std::string_view::npos)
    refuse("this is a binary file; a graph is MLIR text, such as `attnc graph` prints");
  if (nestingOf(text) > kMaxGraphNesting)
    refuse(fmt::format("the graph nests too deeply; the limit is {} levels", kMaxGraphNesting));
  return text;
}

OwningOpRef<ModuleOp> parseGraph(const llvm::SourceMgr& sources, MLIRContext& context) {
  const StringRef fileName =
      sources.getMemoryBuffer(sources.getMainFileID())->getBufferIdentifier();
  OwningOpRef<ModuleOp> module = ModuleOp::create(FileLineColLoc::get(&context, fileName, 1, 1));
  AsmParserState parsed;
  if (failed(parseAsmSourceFile(sources, module->getBody(), ParserConfig(&context), &parsed)))
    return nullptr;
  keepNames(parsed);

  if (llvm::hasSingleElement(*module->getBody()))
    if (auto inner = dyn_cast<ModuleOp>(module->getBody()->front())) {
      inner->remove();
      module = inner;
    }
  Block& body = *module->getBody();
  if (llvm::hasSingleElement(body) && isa<attn::GraphOp>(body.front())) return module;
  emitError(body.empty() ? module->getLoc() : body.back().getLoc(),
            "a file holds exactly one attn.graph; `attnc graph` prints one to start from");
  return nullptr;
}

attn::GraphOp graphOf(ModuleOp module) { return cast<attn::GraphOp>(module.getBody()->front()); }

std::string printGraph(attn::GraphOp graph) {
  std::string text;
  llvm::raw_string_ostream stream(text);
  graph->print(stream, OpPrintingFlags().printNameLocAsPrefix().useLocalScope().assumeVerified());
  return text + "\n";
}

} // namespace attnc
