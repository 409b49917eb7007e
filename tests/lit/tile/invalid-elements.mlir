// RUN: attnc-opt %s %{verify}
// Ops that need one kind of tile.

attn.graph @g(%q: [B, H, M, 64] f16, %f: f32) {
  tile.kernel <"h100", ""> {
    // expected-error @below {{gives an f32 tile}}
    %t = tile.fill %f : <64x64xf16>
  }
  attn.return %q : [B, H, M, 64] f16
}

// -----

attn.graph @g(%q: [B, H, M, 64] f16) {
  tile.kernel <"h100", ""> {
    %zero = arith.constant 0.0 : f32
    %t = tile.fill %zero : <64x64xf32>
    // expected-error @below {{needs tiles of one shape: of f32, rounded to 16 bits, and a bf16 residue}}
    %rest = tile.residue %t, %t : <64x64xf32>, <64x64xf32> -> <64x64xbf16>
  }
  attn.return %q : [B, H, M, 64] f16
}

// -----

attn.graph @g(%q: [B, H, M, 64] f16, %n: i32) {
  tile.kernel <"h100", ""> {
    // expected-error @below {{gives one row or one column of i32}}
    %t = tile.iota %n : <64x64xi32>
  }
  attn.return %q : [B, H, M, 64] f16
}

// -----

attn.graph @g(%q: [B, H, M, 64] f16, %f: f32) {
  tile.kernel <"h100", ""> {
    %t = tile.fill %f : <64x64xf32>
    // expected-error @below {{needs i1}}
    %any = tile.any %t : <64x64xf32>
  }
  attn.return %q : [B, H, M, 64] f16
}

// -----

attn.graph @g(%q: [B, H, M, 64] f16, %n: i32) {
  tile.kernel <"h100", ""> {
    %a = tile.load %q[%n, %n, %n] : [B, H, M, 64] f16 -> <64x64xf16>
    // expected-error @below {{a row reduction needs an f32 tile}}
    %max = tile.row_max %a : <64x64xf16>
  }
  attn.return %q : [B, H, M, 64] f16
}
