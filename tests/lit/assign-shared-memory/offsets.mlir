// RUN: attnc-opt %s --assign-shared-memory | FileCheck %s
// Buffers come first, in order, and then 32 bytes of control words for each slot.

// CHECK: tile.kernel {{.+}} shared 12512
// CHECK-NEXT: tile.ring {{.+}} at 0 control 12288
// CHECK-NEXT: tile.scratch {{.+}} at 4096
// CHECK-NEXT: tile.ring {{.+}} at 7168 control 12352

attn.graph @g(%q: [B, H, M, 64] f16, %n: i32) {
  tile.kernel <"h100", ""> grid %n {
    %first = tile.ring depth 1 bytes 2048 banks 2 readers 1
    %staging = tile.scratch bytes 1024 banks 3
    %second = tile.ring depth 5 bytes 1024 banks 1 readers 1
    tile.start
    tile.role "idle" count 1 warps 4 {
    ^bb0(%me: i32):
    }
  }
  attn.return %q : [B, H, M, 64] f16
}
