set(generated)
macro(generate output)
  attnc_tablegen(${output} ${ARGN})
  list(APPEND generated ${CMAKE_CURRENT_BINARY_DIR}/${output})
endmacro()

foreach(Dialect Attn Tile)
  string(TOLOWER ${Dialect} name)
  set(stem ${name}/${Dialect})
  generate(${stem}Dialect.h.inc ${stem}.td -gen-dialect-decls -dialect=${name})
  generate(${stem}Dialect.cpp.inc ${stem}.td -gen-dialect-defs -dialect=${name})
  generate(${stem}Types.h.inc ${stem}.td -gen-typedef-decls -typedefs-dialect=${name})
  generate(${stem}Types.cpp.inc ${stem}.td -gen-typedef-defs -typedefs-dialect=${name})
  generate(${stem}Ops.h.inc ${stem}Ops.td -gen-op-decls)
  generate(${stem}Ops.cpp.inc ${stem}Ops.td -gen-op-defs)
endforeach()
generate(attn/AttnEnums.h.inc attn/AttnOps.td -gen-enum-decls)
generate(attn/AttnEnums.cpp.inc attn/AttnOps.td -gen-enum-defs)
generate(tile/TileEnums.h.inc tile/Enums.td -gen-enum-decls)
generate(tile/TileEnums.cpp.inc tile/Enums.td -gen-enum-defs)
generate(tile/TileAttributes.h.inc tile/Tile.td -gen-attrdef-decls -attrdefs-dialect=tile)
generate(tile/TileAttributes.cpp.inc tile/Tile.td -gen-attrdef-defs -attrdefs-dialect=tile)
add_custom_target(attnc_dialect_headers DEPENDS ${generated})

add_library(attnc_dialect STATIC
  attn/AttnDialect.cpp attn/AttnOps.cpp attn/FusedOps.cpp attn/GraphOp.cpp
  attn/LayoutOps.cpp attn/ScalarOps.cpp attn/SelectionOps.cpp
  tile/CountOps.cpp tile/ListOps.cpp tile/NarrowOps.cpp tile/ScheduledOps.cpp tile/SumOps.cpp
  tile/SelectionOps.cpp tile/TileDialect.cpp tile/TiledOps.cpp)
add_dependencies(attnc_dialect attnc_dialect_headers)
target_link_libraries(attnc_dialect PUBLIC
  attnc_llvm MLIRArithDialect MLIRIR MLIRInferTypeOpInterface MLIRMathDialect MLIRSCFDialect)
target_precompile_headers(attnc_dialect PRIVATE tile/Tile.h)
# Generated code and compiler passes run for milliseconds, so they are built small and quickly.
set(ATTNC_PASS_OPTIONS $<$<CONFIG:Release>:-O1> CACHE INTERNAL "")
target_compile_options(attnc_dialect PRIVATE ${ATTNC_PASS_OPTIONS})
