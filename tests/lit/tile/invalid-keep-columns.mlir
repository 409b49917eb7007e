// RUN: attnc-opt %s %{verify}
// A range of columns is cut from scores, by bounds for each row.

attn.graph @g(%q: [B, H, M, 64] f16, %n: i32) {
  tile.kernel <"h100", ""> {
    %a = tile.load %q[%n, %n, %n] : [B, H, M, 64] f16 -> <64x64xf16>
    // expected-error @below {{needs an f32 matrix}}
    %kept = tile.keep_columns %a : <64x64xf16>
  }
  attn.return %q : [B, H, M, 64] f16
}

// -----

attn.graph @g(%q: [B, H, M, 64] f16, %n: i32, %f: f32) {
  tile.kernel <"h100", ""> {
    %t = tile.fill %f : <64x64xf32>
    %ends = tile.iota %n : <32x1xi32>
    // expected-error @below {{needs one i32 bound for each row}}
    %kept = tile.keep_columns %t to %ends : !tile.tile<32x1xi32> : <64x64xf32>
  }
  attn.return %q : [B, H, M, 64] f16
}
