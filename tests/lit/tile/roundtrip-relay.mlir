// RUN: attnc-opt %s | attnc-opt | FileCheck %s
// RUN: attnc-opt %s --mlir-print-op-generic | attnc-opt | FileCheck %s
// Tiles that pass between warpgroups.

attn.graph @g(%q: [B, H, M, 64] f16, %n: i32) {
  tile.kernel <"h100", ""> grid %n {
    %ring = tile.ring depth 1 bytes 16384 banks 1 readers 1
    tile.start
    tile.role "r" count 1 warps 4 {
    ^bb0(%me: i32):
      %port = tile.open %ring[%me]
      %full = tile.await %port
      // CHECK: %[[TILE:.+]] = tile.get %{{.+}}[%{{.+}}] : !tile.tile<64x64xf16>
      %t = tile.get %port[%full] : !tile.tile<64x64xf16>
      %free = tile.acquire %port
      // CHECK: tile.put %{{.+}}[%{{.+}}] (%[[TILE]]) : !tile.tile<64x64xf16>
      tile.put %port[%free] (%t) : !tile.tile<64x64xf16>
    }
  }
  attn.return %q : [B, H, M, 64] f16
}
