// RUN: attnc-opt %s %{verify}
// The copy engine takes gathered rows in runs that divide the matrix, and decodes nothing.

attn.graph @g(%q: [B, H, M, 64] f16, %codes: [B, H, M, 64] i8) {
  %keys = attn.dequantize %codes : [B, H, M, 64] i8 to f16
  %rows = attn.gather %keys : [B, H, M, 64] f16 -> [B, H, M, 64] f16 {
  ^bb0(%b: i32, %h: i32, %i: i32):
    attn.place %b, %h, %i
  }
  // expected-error @below {{needs an 8-bit or 16-bit tensor}}
  %map = tile.tensor_map %rows rows 16 : [B, H, M, 64] f16
  attn.return %q : [B, H, M, 64] f16
}

// -----

attn.graph @g(%q: [B, H, M, 64] f16, %n: i32) {
  %rows = attn.gather %q : [B, H, M, 64] f16 -> [B, H, M, 64] f16 {
  ^bb0(%b: i32, %h: i32, %i: i32):
    attn.place %b, %h, %i
  }
  %map = tile.tensor_map %rows rows 24 : [B, H, M, 64] f16
  tile.kernel <"h100", ""> grid %n {
    %ring = tile.ring depth 2 bytes 8192 banks 1 readers 1
    tile.start
    tile.role "r" count 1 warps 4 solo {
    ^bb0(%me: i32):
      %port = tile.open %ring[%me]
      %slot = tile.acquire %port
      // expected-error @below {{needs a tile.tensor_map of 8, 16 or 32 rows}}
      tile.copy %map[%n, %n, %n] within [%n, %n] to %port[%slot] as !tile.shared<64x64xf16>
          : !tile.tensor_map
    }
  }
  attn.return %q : [B, H, M, 64] f16
}

// -----

attn.graph @g(%q: [B, H, M, 64] f16, %n: i32) {
  %rows = attn.gather %q : [B, H, M, 64] f16 -> [B, H, M, 64] f16 {
  ^bb0(%b: i32, %h: i32, %i: i32):
    attn.place %b, %h, %i
  }
  %map = tile.tensor_map %rows rows 16 : [B, H, M, 64] f16
  tile.kernel <"h100", ""> grid %n {
    %ring = tile.ring depth 2 bytes 8192 banks 1 readers 1
    tile.start
    tile.role "r" count 1 warps 4 solo {
    ^bb0(%me: i32):
      // expected-error @below {{needs bounds on the rows of a gathered tensor}}
      tile.prefetch %map[%n, %n, %n]
    }
  }
  attn.return %q : [B, H, M, 64] f16
}
