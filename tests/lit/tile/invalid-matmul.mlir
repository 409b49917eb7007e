// RUN: attnc-opt %s %{verify}
// A product's operands, addend and result agree.

attn.graph @g(%q: [B, H, M, 64] f16, %f: f32) {
  tile.kernel <"h100", ""> {
    %t = tile.fill %f : <64x64xf32>
    // expected-error @below {{multiplies f32 only in a graph with `products`}}
    %p = tile.matmul %t, %t : !tile.tile<64x64xf32>, !tile.tile<64x64xf32> -> <64x64xf32>
  }
  attn.return %q : [B, H, M, 64] f16
}

// -----

attn.graph @g(%q: [B, H, M, 64] f16, %n: i32) {
  tile.kernel <"h100", ""> {
    %a = tile.load %q[%n, %n, %n] : [B, H, M, 64] f16 -> <64x64xf16>
    // expected-error @below {{can't multiply 64x64 by 64x64 into 64x32}}
    %p = tile.matmul %a, %a : !tile.tile<64x64xf16>, !tile.tile<64x64xf16> -> <64x32xf32>
  }
  attn.return %q : [B, H, M, 64] f16
}

// -----

attn.graph @g(%q: [B, H, M, 64] f16, %n: i32) {
  tile.kernel <"h100", ""> {
    %a = tile.load %q[%n, %n, %n] : [B, H, M, 64] f16 -> <64x64xf16>
    // expected-error @below {{needs an addend like its result}}
    %p = tile.matmul %a, %a plus %a : !tile.tile<64x64xf16>
        : !tile.tile<64x64xf16>, !tile.tile<64x64xf16> -> <64x64xf32>
  }
  attn.return %q : [B, H, M, 64] f16
}

// -----

attn.graph @g(%q: [B, H, M, 64] f16, %n: i32, %f: f32) {
  tile.kernel <"h100", ""> grid %n {
    tile.role "r" count 1 warps 4 {
    ^bb0(%me: i32):
      %t = tile.fill %f : <64x64xf32>
      // expected-error @below {{needs a role of single warps, `b` in shared memory, and no e4m3 `a`}}
      %p = tile.matmul %t, %t : !tile.tile<64x64xf32>, !tile.tile<64x64xf32> -> <64x64xf32>
    }
  }
  attn.return %q : [B, H, M, 64] f16
}
