#include "compiler/Compiler.h"
#include "compiler/Condition.h"
#include "compiler/emit/Emit.h"
#include "compiler/interpreter/Interpreter.h"
#include "compiler/passes/Passes.h"
#include "compiler/passes/Pipeline.h"
#include "compiler/support/GraphSignature.h"
#include "compiler/support/Text.h"

#include <mlir/IR/Verifier.h>

#include <mutex>

using namespace mlir;

namespace attnc {
namespace {

constexpr size_t kMaxMessageBytes = 4000;

/// Gathers diagnostics, in the form `file:line:column: error: ...`, while it lives.
class Diagnostics {
public:
  Diagnostics(llvm::SourceMgr& sources, MLIRContext& context)
      : sources_(sources), handler_(&context, [this](Diagnostic& d) { record(d); }) {}

  [[noreturn]] void raise(Error::Kind kind = Error::Kind::InvalidGraph) const {
    throw Error(kind, StringRef(text_).take_front(kMaxMessageBytes).rtrim().str());
  }

private:
  void record(const Diagnostic& diagnostic) {
    llvm::raw_string_ostream out(text_);
    const auto place = diagnostic.getLocation()->findInstanceOf<FileLineColLoc>();
    if (place)
      out << place.getFilename().getValue() << ':' << place.getLine() << ':' << place.getColumn()
          << ": ";
    out << "error: " << diagnostic << '\n';
    if (place && place.getFilename() == sources_.getMemoryBuffer(1)->getBufferIdentifier())
      quoteLine(out, place);
    for (const Diagnostic& note : diagnostic.getNotes()) out << "note: " << note << '\n';
  }

  void quoteLine(raw_ostream& out, FileLineColLoc place) const {
    constexpr size_t kLongestQuote = 200;
    const SMLoc start = sources_.FindLocForLineAndColumn(1, place.getLine(), 1);
    if (!start.isValid()) return;
    const StringRef line =
        StringRef(start.getPointer()).take_until([](char c) { return c == '\n' || c == '\r'; });
    if (line.empty() || line.size() > kLongestQuote || place.getColumn() > line.size() + 1) return;
    out << line << '\n';
    out.indent(std::max(1U, place.getColumn()) - 1) << "^\n";
  }

  llvm::SourceMgr& sources_;
  std::string text_;
  ScopedDiagnosticHandler handler_;
};

} // namespace

struct Program::State {
  MLIRContext context{MLIRContext::Threading::DISABLED};
  llvm::SourceMgr sources;
  OwningOpRef<ModuleOp> module;
  Signature signature;
  std::mutex contextMutex; ///< held by const members that create types or diagnostics

  [[nodiscard]] attn::GraphOp graph() const { return graphOf(*module); }
};

Program::Program(std::unique_ptr<State> state) : state_(std::move(state)) {}
Program::Program(Program&&) noexcept = default;
Program& Program::operator=(Program&&) noexcept = default;
Program::~Program() = default;

Program Program::parse(std::string_view text, std::string_view fileName) {
  text = screenGraphText(text, fileName);
  auto state = std::make_unique<State>();
  DialectRegistry registry;
  tile::registerDialects(registry);
  state->context.appendDialectRegistry(registry);
  state->context.loadAllAvailableDialects();
  state->context.printOpOnDiagnostic(false);
  state->sources.AddNewSourceBuffer(llvm::MemoryBuffer::getMemBufferCopy(text, fileName), SMLoc());
  {
    const Diagnostics diagnostics(state->sources, state->context);
    state->module = parseGraph(state->sources, state->context);
    if (!state->module) diagnostics.raise();
    state->signature = signatureOf(state->graph());
    try {
      verifyConditions(state->signature);
    } catch (const Error& error) {
      emitError(state->graph().getLoc(), error.what());
      diagnostics.raise();
    }
  }
  return Program(std::move(state));
}

Stage Program::stage() const { return stageOf(state_->graph()); }

const Signature& Program::signature() const { return state_->signature; }

std::string Program::print() const {
  const std::scoped_lock lock(state_->contextMutex);
  return printGraph(state_->graph());
}

void Program::differentiate(std::span<const std::string> inputs, bool deterministic) {
  if (stage() > Stage::Fused)
    throw Error(Error::Kind::InvalidArgument,
                "this IR is already tiled, so it has no backward pass; start from an earlier dump");
  lower(Stage::Fused, {});
  const attn::GraphOp graph = state_->graph();
  const Diagnostics diagnostics(state_->sources, state_->context);
  if (failed(attnc::differentiate(graph, inputs, deterministic)) || failed(verify(graph)))
    diagnostics.raise();
  state_->signature = signatureOf(graph);
}

void Program::lower(Stage target, const LoweringOptions& options) {
  const attn::GraphOp graph = state_->graph();
  const Diagnostics diagnostics(state_->sources, state_->context);
  if (!options.schedule.empty() && stage() > Stage::Fused)
    throw Error(Error::Kind::InvalidArgument,
                "this IR is already tiled, so its blocks and schedule can't be set; start from an "
                "earlier dump, or edit this one");
  for (const Pass& pass : pipeline()) {
    if (pass.result > target || !pass.isDue(graph)) continue;
    if (failed(pass.run(graph, options)) || failed(verify(graph))) diagnostics.raise();
    if (options.afterPass) options.afterPass(pass.name, printGraph(graph));
  }
}

EmittedCode Program::emit(const Gpu& gpu) const {
  const std::scoped_lock lock(state_->contextMutex);
  const Diagnostics diagnostics(state_->sources, state_->context);
  std::optional<EmittedCode> code = emitGraph(state_->graph(), gpu);
  if (!code) diagnostics.raise();
  return std::move(*code);
}

void Program::interpret(const Arguments& arguments) const {
  interpretGraph(state_->graph(), arguments);
}

} // namespace attnc
