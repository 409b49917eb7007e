// RUN: attnc-opt %s %{verify}
// A slice is an aligned part of its input.

attn.graph @g(%q: [B, H, M, 64] f16, %n: i32, %f: f32) {
  tile.kernel <"h100", ""> {
    %t = tile.fill %f : <64x64xf32>
    // expected-error @below {{must give a matrix of the kind that it takes}}
    %part = tile.slice %t[%n, %n] : !tile.tile<64x64xf32> -> !tile.tile<64x32xf16>
  }
  attn.return %q : [B, H, M, 64] f16
}

// -----

attn.graph @g(%q: [B, H, M, 64] f16, %n: i32, %f: f32) {
  tile.kernel <"h100", ""> {
    %t = tile.fill %f : <64x64xf32>
    // expected-error @below {{needs constant offsets in registers}}
    %part = tile.slice %t[%n, %n] : !tile.tile<64x64xf32> -> !tile.tile<64x32xf32>
  }
  attn.return %q : [B, H, M, 64] f16
}

// -----

attn.graph @g(%q: [B, H, M, 64] f16, %f: f32) {
  %c8 = arith.constant 8 : i32
  tile.kernel <"h100", ""> {
    %t = tile.fill %f : <64x64xf32>
    // expected-error @below {{is misaligned, or reaches outside its input}}
    %part = tile.slice %t[%c8, %c8] : !tile.tile<64x64xf32> -> !tile.tile<32x32xf32>
  }
  attn.return %q : [B, H, M, 64] f16
}

// -----

attn.graph @g(%q: [B, H, M, 64] f16, %n: i32, %f: f32) {
  %c0 = arith.constant 0 : i32
  tile.kernel <"h100", ""> grid %n {
    tile.role "r" count 1 warps 1 {
    ^bb0(%me: i32):
      %t = tile.fill %f : <64x64xf32>
      // expected-error @below {{can't cut rows that warps share}}
      %part = tile.slice %t[%c0, %c0] : !tile.tile<64x64xf32> -> !tile.tile<32x64xf32>
    }
  }
  attn.return %q : [B, H, M, 64] f16
}
