// RUN: attnc-opt %s %{verify}
// The copy engine is driven through a descriptor of the right box.

attn.graph @g(%q: [B, H, M, 64] f16, %sc: [B, H, M, N] f32) {
  // expected-error @below {{needs an 8-bit or 16-bit tensor with rank 4 and a fixed width}}
  %map = tile.tensor_map %sc rows 64 : [B, H, M, N] f32
  attn.return %q : [B, H, M, 64] f16
}

// -----

attn.graph @g(%q: [B, H, M, 64] f16, %n: i32) {
  tile.kernel <"h100", ""> grid %n {
    %ring = tile.ring depth 2 bytes 8192 banks 1 readers 1
    tile.start
    tile.role "r" count 1 warps 4 {
    ^bb0(%me: i32):
      %port = tile.open %ring[%me]
      %slot = tile.await %port
      // expected-error @below {{or a tensor map or a gather into any other}}
      tile.copy %q[%n, %n, %n] to %port[%slot] as !tile.shared<64x64xf16>
          : !attn<tensor[B, H, M, 64] f16>
    }
  }
  attn.return %q : [B, H, M, 64] f16
}

// -----

attn.graph @g(%q: [B, H, M, 64] f16, %n: i32) {
  %map = tile.tensor_map %q rows 32 : [B, H, M, 64] f16
  tile.kernel <"h100", ""> grid %n {
    %ring = tile.ring depth 2 bytes 8192 banks 1 readers 1
    tile.start
    tile.role "r" count 1 warps 4 solo {
    ^bb0(%me: i32):
      %port = tile.open %ring[%me]
      %slot = tile.await %port
      // expected-error @below {{needs a tile.tensor_map of 64 rows}}
      tile.copy %map[%n, %n, %n] to %port[%slot] as !tile.shared<64x64xf16> : !tile.tensor_map
    }
  }
  attn.return %q : [B, H, M, 64] f16
}
