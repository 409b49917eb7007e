// RUN: attnc-opt %s | attnc-opt | FileCheck %s
// RUN: attnc-opt %s --mlir-print-op-generic | attnc-opt | FileCheck %s
// Loads, copies and prefetches of gathered rows.

attn.graph @g(%q: [B, H, M, 64] f16, %n: i32) {
  %rows = attn.gather %q : [B, H, M, 64] f16 -> [B, H, M, 64] f16 {
  ^bb0(%b: i32, %h: i32, %i: i32):
    attn.place %n, %h, %i
  }
  tile.kernel <"h100", ""> {
    // CHECK: tile.load {{.+}} within [%{{.+}}, %{{.+}}] : [B, H, M, 64] f16 -> <64x64xf16>
    %t = tile.load %rows[%n, %n, %n] within [%n, %n] : [B, H, M, 64] f16 -> <64x64xf16>
  }
  %map = tile.tensor_map %rows rows 16 : [B, H, M, 64] f16
  tile.kernel <"h100", ""> grid %n {
    %ring = tile.ring depth 2 bytes 8192 banks 1 readers 1
    tile.start
    tile.role "producer" count 1 warps 4 solo {
    ^bb0(%me: i32):
      %port = tile.open %ring[%me]
      %slot = tile.acquire %port
      // CHECK: tile.copy {{.+}} within [%{{.+}}, %{{.+}}] to {{.+}} : !tile.tensor_map
      tile.copy %map[%n, %n, %n] within [%me, %n] to %port[%slot] as !tile.shared<64x64xf16>
          : !tile.tensor_map
      // CHECK: tile.prefetch_rows {{.+}} within [%{{.+}}, %{{.+}}] count 64 : [B, H, M, 64] f16
      tile.prefetch_rows %rows[%n, %n, %n] within [%me, %n] count 64 : [B, H, M, 64] f16
    }
  }
  attn.return %q : [B, H, M, 64] f16
}
