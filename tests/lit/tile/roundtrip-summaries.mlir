// RUN: attnc-opt %s | attnc-opt | FileCheck %s
// RUN: attnc-opt %s --mlir-print-op-generic | attnc-opt | FileCheck %s
// A search over the summary of a table.

attn.graph @g(%q: [B, H, M, 64] f16, %ids: [B, N] i32, %n: i32) {
  // CHECK: tile.summary %{{.+}} by [1, 64] : [B, N] i32
  %cells = tile.summary %ids by [1, 64] : [B, N] i32
  tile.kernel <"h100", ""> grid %n {
    tile.role "r" count 1 warps 4 {
    ^bb0(%me: i32):
      // CHECK: tile.seek %{{.+}} to %{{.+}} {
      %next = tile.seek %me to %n {
      ^bb0(%j: i32):
        // CHECK: tile.range %{{.+}}[%n, %{{.+}}] to{{ ?}}[%n, %{{.+}}] : i32, i32
        %low, %high = tile.range %cells[%n, %j] to [%n, %j] : i32, i32
        %same = arith.cmpi eq, %low, %high : i32
        tile.yield %same : i1
      }
    }
  }
  attn.return %q : [B, H, M, 64] f16
}
