// RUN: attnc-opt %s %{verify}
// A kernel reads through one gather, within bounds on its rows.

attn.graph @g(%q: [B, H, M, 64] f16, %n: i32) {
  %rows = attn.gather %q : [B, H, M, 64] f16 -> [B, H, M, 64] f16 {
  ^bb0(%b: i32, %h: i32, %i: i32):
    attn.place %b, %h, %i
  }
  tile.kernel <"h100", ""> {
    // expected-error @below {{needs bounds on the rows of a gathered tensor}}
    %t = tile.load %rows[%n, %n, %n] : [B, H, M, 64] f16 -> <64x64xf16>
  }
  attn.return %q : [B, H, M, 64] f16
}

// -----

attn.graph @g(%q: [B, H, M, 64] f16, %n: i32) {
  tile.kernel <"h100", ""> {
    // expected-error @below {{and of no other}}
    %t = tile.load %q[%n, %n, %n] within [%n, %n] : [B, H, M, 64] f16 -> <64x64xf16>
  }
  attn.return %q : [B, H, M, 64] f16
}

// -----

attn.graph @g(%q: [B, H, M, 64] f16, %codes: [B, H, M, 64] i8, %n: i32) {
  %keys = attn.dequantize %codes : [B, H, M, 64] i8 to f16
  tile.kernel <"h100", ""> {
    // expected-error @below {{can read a dequantized tensor only through a gather}}
    %t = tile.load %keys[%n, %n, %n] : [B, H, M, 64] f16 -> <64x64xf16>
  }
  attn.return %q : [B, H, M, 64] f16
}

// -----

attn.graph @g(%q: [B, H, M, 64] f16, %n: i32) {
  %rows = attn.gather %q : [B, H, M, 64] f16 -> [B, H, M, 64] f16 {
  ^bb0(%b: i32, %h: i32, %i: i32):
    attn.place %b, %h, %i
  }
  %again = attn.gather %rows : [B, H, M, 64] f16 -> [B, H, M, 64] f16 {
  ^bb0(%b: i32, %h: i32, %i: i32):
    attn.place %b, %h, %i
  }
  tile.kernel <"h100", ""> {
    // expected-error @below {{can't go through a gather of a gather}}
    %t = tile.load %again[%n, %n, %n] within [%n, %n] : [B, H, M, 64] f16 -> <64x64xf16>
  }
  attn.return %q : [B, H, M, 64] f16
}

// -----

attn.graph @g(%q: [B, H, M, 64] f16, %n: i32) {
  tile.kernel <"h100", ""> grid %n {
    %ring = tile.ring depth 2 bytes 8192 banks 1 readers 1
    tile.start
    tile.role "r" count 1 warps 4 solo {
    ^bb0(%me: i32):
      // expected-error @below {{needs bounds on the rows of a gathered tensor, and of no other}}
      tile.prefetch_rows %q[%n, %n, %n] within [%n, %n] count 64 : [B, H, M, 64] f16
    }
  }
  attn.return %q : [B, H, M, 64] f16
}
