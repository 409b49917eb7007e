// attnc-opt: MLIR's opt driver, with attnc's dialects and one flag for each of its passes.
#include "compiler/passes/Pipeline.h"

#include <mlir/Pass/Pass.h>
#include <mlir/Pass/PassRegistry.h>
#include <mlir/Tools/mlir-opt/MlirOptMain.h>

using namespace mlir;

namespace {

class GraphPass : public PassWrapper<GraphPass, OperationPass<ModuleOp>> {
public:
  MLIR_DEFINE_EXPLICIT_INTERNAL_INLINE_TYPE_ID(GraphPass)

  explicit GraphPass(const attnc::Pass& pass) : pass_(pass) {}
  GraphPass(const GraphPass& other) : PassWrapper(other), pass_(other.pass_) {}

  [[nodiscard]] StringRef getArgument() const override { return pass_.name; }
  [[nodiscard]] StringRef getName() const override { return pass_.name; }
  [[nodiscard]] StringRef getDescription() const override { return pass_.summary; }
  void getDependentDialects(DialectRegistry& registry) const override {
    registry.insert<attnc::tile::TileDialect>();
  }

private:
  void runOnOperation() override {
    try {
      const attnc::LoweringOptions options{
          .gpu = gpu_.empty() ? nullptr : &attnc::findGpu(gpu_.getValue()), .schedule = schedule_};
      for (const attnc::attn::GraphOp graph : getOperation().getOps<attnc::attn::GraphOp>())
        if (pass_.isDue(graph) && failed(pass_.run(graph, options))) signalPassFailure();
    } catch (const attnc::Error& error) {
      emitError(getOperation().getLoc(), error.what());
      signalPassFailure();
    }
  }

  const attnc::Pass& pass_;
  Option<std::string> gpu_{*this, "gpu", llvm::cl::desc("The GPU to schedule for")};
  Option<std::string> schedule_{*this, "schedule", llvm::cl::desc("Fields to fix: name=value,...")};
};

} // namespace

int main(int argc, char** argv) {
  for (const attnc::Pass& pass : attnc::pipeline())
    registerPass([&pass] { return std::make_unique<GraphPass>(pass); });
  DialectRegistry registry;
  attnc::tile::registerDialects(registry);
  return asMainReturnCode(MlirOptMain(argc, argv, "attnc's passes, one at a time\n", registry));
}
