// RUN: attnc-opt %s | attnc-opt | FileCheck %s
// RUN: attnc-opt %s --mlir-print-op-generic | attnc-opt | FileCheck %s
// A role that multiplies from a ring, in a ping-pong.

attn.graph @g(%q: [B, H, M, 64] f16, %n: i32) {
  %out = tile.buffer : [B, H, M, 64] f16
  %map = tile.tensor_map %out rows 16 : [B, H, M, 64] f16
  tile.kernel <"h100", ""> grid %n {
    %ring = tile.ring depth 2 bytes 8192 banks 2 readers 1
    // CHECK: tile.scratch bytes 8192 banks 2
    %staging = tile.scratch bytes 8192 banks 2
    tile.start
    tile.role "r" count 2 warps 4 {
    ^bb0(%me: i32):
      %port = tile.open %ring[%me]
      %slot = tile.await %port
      // CHECK: tile.ping_pong
      %turns = tile.ping_pong
      // CHECK: tile.view %{{.+}}[%{{.+}}] : <64x64xf16>
      %b = tile.view %port[%slot] : <64x64xf16>
      // CHECK: tile.ping_pong_wait %{{.+}}
      tile.ping_pong_wait %turns
      // CHECK: tile.matmul_async %{{.+}}, %{{.+}} : !tile.shared<64x64xf16>, <64x64xf16> -> <64x64xf32>
      %soon = tile.matmul_async %b, %b : !tile.shared<64x64xf16>, <64x64xf16> -> <64x64xf32>
      // CHECK: tile.ping_pong_signal %{{.+}}
      tile.ping_pong_signal %turns
      // CHECK: tile.wait %{{.+}} leaving 0 : <64x64xf32>
      %p = tile.wait %soon leaving 0 : <64x64xf32>
      // CHECK: tile.read %{{.+}} : <64x64xf16>
      %a = tile.read %b : <64x64xf16>
      // CHECK: tile.release %{{.+}}[%{{.+}}]
      tile.release %port[%slot]
      // CHECK: tile.store_async %{{.+}}, %{{.+}}[{{.+}}, %{{.+}}] via %{{.+}}[%{{.+}}] : <64x64xf16>
      tile.store_async %a, %map[%n, %n, %n, %n] via %staging[%me] : <64x64xf16>
      // CHECK: tile.finish_stores
      tile.finish_stores
    }
  }
  attn.return %q : [B, H, M, 64] f16
}
