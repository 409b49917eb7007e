// RUN: attnc-opt %s | attnc-opt | FileCheck %s
// RUN: attnc-opt %s --mlir-print-op-generic | attnc-opt | FileCheck %s
// A role that fills a ring.

attn.graph @g(%q: [B, H, M, 64] f16, %n: i32) {
  // CHECK: tile.tensor_map %{{.+}} rows 64 : [B, H, M, 64] f16
  %map = tile.tensor_map %q rows 64 : [B, H, M, 64] f16
  %counter = tile.counter
  // CHECK: tile.kernel <"h100", ""> grid %{{.+}} resident 2 shared 16448 {
  tile.kernel <"h100", ""> grid %n resident 2 shared 16448 {
    // CHECK: tile.ring depth 2 bytes 8192 banks 1 readers 1 at 0 control 16384
    %ring = tile.ring depth 2 bytes 8192 banks 1 readers 1 at 0 control 16384
    tile.start
    // CHECK: tile.role "producer" count 1 warps 4 registers 40 solo {
    tile.role "producer" count 1 warps 4 registers 40 solo {
    ^bb0(%me: i32):
      %port = tile.open %ring[%me]
      // CHECK: tile.next_work %{{.+}} of %{{.+}}
      %index = tile.next_work %counter of %n
      // CHECK: tile.acquire %{{.+}}
      %slot = tile.acquire %port
      // CHECK: tile.post %{{.+}}[%{{.+}}] (%{{.+}}, %{{.+}}, %{{.+}}, %{{.+}})
      tile.post %port[%slot] (%index, %n, %n, %n)
      // CHECK: tile.copy {{.+}} as !tile.shared<64x64xf16> : !tile.tensor_map
      tile.copy %map[%n, %n, %n] to %port[%slot] as !tile.shared<64x64xf16> : !tile.tensor_map
      // CHECK: tile.publish %{{.+}}[%{{.+}}]
      tile.publish %port[%slot]
      // CHECK: tile.prefetch %{{.+}}[{{.+}}]
      tile.prefetch %map[%n, %n, %n]
    }
  }
  attn.return %q : [B, H, M, 64] f16
}
