# The inner loops. They are kept apart from the IR, and are the only code here that is built for
# speed.
add_library(attnc_interpreter_loops OBJECT
  Array.cpp Elementwise.cpp Product.cpp Rows.cpp Tables.cpp Tensor.cpp)
target_link_libraries(attnc_interpreter_loops PRIVATE attnc_llvm)
target_compile_options(attnc_interpreter_loops PRIVATE
  $<$<CONFIG:Release>:-O3> -ffp-contract=fast -fno-math-errno -fno-trapping-math)

add_library(attnc_interpreter STATIC
  GraphOps.cpp Instance.cpp Interpreter.cpp Launch.cpp Layouts.cpp Lists.cpp Merge.cpp Narrow.cpp
  Parallel.cpp Reference.cpp Ring.cpp Scalars.cpp Scope.cpp Selection.cpp Sums.cpp Task.cpp
  TileTask.cpp
  $<TARGET_OBJECTS:attnc_interpreter_loops>)
target_link_libraries(attnc_interpreter PUBLIC attnc_dialect)
target_precompile_headers(attnc_interpreter PRIVATE ${PROJECT_SOURCE_DIR}/dialect/tile/Tile.h)
target_compile_options(attnc_interpreter PRIVATE ${ATTNC_PASS_OPTIONS})
