#ifndef ATTNC_TILE_ENUMS_TD
#define ATTNC_TILE_ENUMS_TD

include "mlir/IR/EnumAttr.td"

def Tile_StoreWay : I32EnumAttr<"StoreWay", "how a tile goes through a gather", [
    I32EnumAttrCase<"Elements", 0, "elements">, I32EnumAttrCase<"Codes", 1, "codes">,
    I32EnumAttrCase<"Shuffled", 2, "shuffled">]> {
  let cppNamespace = "::attnc::tile";
}

#endif
