include "dialect/tile/Tile.td"
include "dialect/tile/TiledOps.td"
include "dialect/tile/ScheduledOps.td"
include "dialect/tile/SumOps.td"
