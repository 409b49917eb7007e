add_subdirectory(interpreter)

file(GLOB templates CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/templates/*.cuh)
add_custom_command(
  OUTPUT Templates.cpp
  COMMAND ${CMAKE_COMMAND} -DTEMPLATES=${PROJECT_SOURCE_DIR}/templates -DOUTPUT=Templates.cpp
          -P ${PROJECT_SOURCE_DIR}/cmake/EmbedTemplates.cmake
  DEPENDS ${templates} ${PROJECT_SOURCE_DIR}/cmake/EmbedTemplates.cmake)

# What needs no MLIR.
add_library(attnc_targets STATIC
  Condition.cpp Gpu.cpp
  choose/AmpereSpec.cpp choose/Choice.cpp choose/Fields.cpp choose/HopperSpec.cpp
  choose/Schedule.cpp choose/Search.cpp choose/SelectionSpec.cpp choose/Spec.cpp
  cost/CostModel.cpp
  emit/LaunchComment.cpp
  ${CMAKE_CURRENT_BINARY_DIR}/Templates.cpp)
target_link_libraries(attnc_targets PUBLIC attnc_base)

add_library(attnc_frontend STATIC
  frontend/formula/Arithmetic.cpp frontend/formula/Formula.cpp frontend/formula/Tokens.cpp
  frontend/formula/Vocabulary.cpp
  frontend/standard/Checks.cpp frontend/standard/Chosen.cpp frontend/standard/Formats.cpp frontend/standard/Inputs.cpp
  frontend/standard/Layouts.cpp frontend/standard/Merge.cpp frontend/standard/Narrow.cpp
  frontend/standard/Ops.cpp frontend/standard/Region.cpp frontend/standard/Rotary.cpp
  frontend/standard/Scores.cpp frontend/standard/StandardGraph.cpp frontend/standard/Write.cpp)
target_link_libraries(attnc_frontend PUBLIC attnc_targets PRIVATE attnc_llvm)

add_library(attnc_compiler STATIC
  Program.cpp
  analysis/FiniteMasks.cpp analysis/FusedPasses.cpp analysis/Intervals.cpp
  analysis/MaskBounds.cpp analysis/RealIntervals.cpp analysis/Separation.cpp
  choose/Attribute.cpp choose/Narrowing.cpp choose/Selections.cpp choose/Shortlist.cpp
  cost/Prediction.cpp cost/WorkItems.cpp
  emit/ControlFlow.cpp emit/Emit.cpp emit/Kernels.cpp emit/LayoutOps.cpp emit/ListOps.cpp
  emit/NarrowOps.cpp emit/Planner.cpp emit/Scalars.cpp emit/Source.cpp emit/SumOps.cpp
  emit/SelectionOps.cpp emit/TileOps.cpp emit/Wgmma.cpp
  explain/Explanation.cpp explain/Tiles.cpp
  fusion/Algebra.cpp fusion/Expr.cpp fusion/Reader.cpp fusion/Selection.cpp fusion/Streaming.cpp
  fusion/Writer.cpp
  gradient/AttentionGradient.cpp gradient/Derivative.cpp gradient/RowsGradient.cpp
  gradient/Sequences.cpp gradient/Sink.cpp gradient/Slopes.cpp gradient/Tape.cpp
  passes/AssignSharedMemory.cpp passes/Canonicalize.cpp passes/ChooseSchedule.cpp
  passes/Differentiate.cpp passes/FuseAttention.cpp passes/Pipeline.cpp passes/ScheduleKernels.cpp
  passes/TileAttention.cpp
  schedule/Ampere.cpp schedule/Band.cpp schedule/Counters.cpp schedule/Instructions.cpp
  schedule/RowStatistics.cpp schedule/Selection.cpp
  schedule/KernelParts.cpp schedule/ListedFacts.cpp schedule/Overlaps.cpp
  schedule/Plans.cpp schedule/Pointwise.cpp schedule/WorkOrder.cpp
  schedule/hopper/Backward.cpp schedule/hopper/BesideDq.cpp schedule/hopper/Consumer.cpp
  schedule/hopper/DkDvSplit.cpp schedule/hopper/DqWarpgroup.cpp schedule/hopper/Forward.cpp
  schedule/hopper/Gradients.cpp schedule/hopper/Hopper.cpp schedule/hopper/Interleaving.cpp
  schedule/hopper/Producer.cpp schedule/hopper/SharedP.cpp
  support/Builder.cpp support/GraphSignature.cpp support/LseResidual.cpp support/Names.cpp
  support/PackedRows.cpp support/Places.cpp support/Text.cpp
  tiling/Attention.cpp tiling/ChunkedSoftmax.cpp tiling/FaintBlocks.cpp tiling/Fp8Softmax.cpp
  tiling/Gradient.cpp tiling/Hoisting.cpp tiling/ItemKernel.cpp tiling/KeyBlocks.cpp
  tiling/KeyCheck.cpp tiling/KeyChunks.cpp tiling/Layouts.cpp tiling/LazySoftmax.cpp
  tiling/OuterAccumulator.cpp tiling/PartialSums.cpp tiling/Recurrence.cpp tiling/Rows.cpp
  tiling/Selection.cpp tiling/Softmax.cpp tiling/Splitting.cpp tiling/WorkList.cpp)
target_link_libraries(attnc_compiler
  PUBLIC attnc_targets
  PRIVATE attnc_dialect attnc_interpreter MLIRAsmParser MLIRTransforms)
target_precompile_headers(attnc_compiler PRIVATE
  ${PROJECT_SOURCE_DIR}/dialect/tile/Tile.h <fmt/format.h> <llvm/ADT/SetVector.h>
  <mlir/IR/Matchers.h>)
target_compile_options(attnc_compiler PRIVATE ${ATTNC_PASS_OPTIONS})
