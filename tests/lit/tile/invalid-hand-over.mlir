// RUN: attnc-opt %s %{verify}
// Only a warpgroup's tiles are handed over, and they fit their slot.

attn.graph @g(%q: [B, H, M, 64] f16, %n: i32) {
  tile.kernel <"h100", ""> grid %n {
    %ring = tile.ring depth 1 bytes 8192 banks 1 readers 1
    tile.start
    tile.role "r" count 1 warps 1 {
    ^bb0(%me: i32):
      %port = tile.open %ring[%me]
      %slot = tile.await %port
      // expected-error @below {{needs a role of whole warpgroups}}
      %t = tile.get %port[%slot] : !tile.tile<64x64xf16>
    }
  }
  attn.return %q : [B, H, M, 64] f16
}

// -----

attn.graph @g(%q: [B, H, M, 64] f16, %n: i32) {
  tile.kernel <"h100", ""> grid %n {
    %ring = tile.ring depth 1 bytes 8192 banks 1 readers 1
    tile.start
    tile.role "r" count 1 warps 4 {
    ^bb0(%me: i32):
      %port = tile.open %ring[%me]
      %slot = tile.await %port
      // expected-error @below {{which fit a slot together}}
      %t = tile.get %port[%slot] : !tile.tile<64x64xf32>
    }
  }
  attn.return %q : [B, H, M, 64] f16
}
