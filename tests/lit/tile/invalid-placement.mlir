// RUN: attnc-opt %s %{verify}
// Which ops may stand in a kernel, with and without a grid.

attn.graph @g(%q: [B, H, M, 64] f16, %f: f32) {
  // expected-error @below {{must be in a tile.kernel}}
  %t = tile.fill %f : <64x64xf32>
  attn.return %q : [B, H, M, 64] f16
}

// -----

attn.graph @g(%q: [B, H, M, 64] f16) {
  tile.kernel <"h100", ""> {
    // expected-error @below {{needs a kernel with a grid}}
    %block = tile.cta
  }
  attn.return %q : [B, H, M, 64] f16
}

// -----

attn.graph @g(%q: [B, H, M, 64] f16) {
  tile.kernel <"h100", ""> {
    // expected-error @below {{can't be in a kernel}}
    scf.execute_region {
      scf.yield
    }
  }
  attn.return %q : [B, H, M, 64] f16
}

// -----

attn.graph @g(%q: [B, H, M, 64] f16, %n: i32) {
  tile.kernel <"h100", ""> grid %n {
    tile.role "r" count 1 warps 4 {
    ^bb0(%me: i32):
      // expected-error @below {{can't be in a kernel with a grid}}
      %a = tile.load %q[%n, %n, %n] : [B, H, M, 64] f16 -> <64x64xf16>
    }
  }
  attn.return %q : [B, H, M, 64] f16
}

// -----

attn.graph @g(%q: [B, H, M, 64] f16, %n: i32, %f: f32) {
  tile.kernel <"h100", ""> grid %n {
    // expected-error @below {{holds a tile outside a role's warps}}
    %t = tile.fill %f : <64x64xf32>
  }
  attn.return %q : [B, H, M, 64] f16
}

// -----

attn.graph @g(%q: [B, H, M, 64] f16, %n: i32, %f: f32) {
  tile.kernel <"h100", ""> grid %n {
    tile.role "r" count 1 warps 4 {
    ^bb0(%me: i32):
      // expected-error @below {{has 32 rows, which 4 warps can't share}}
      %t = tile.fill %f : <32x64xf32>
    }
  }
  attn.return %q : [B, H, M, 64] f16
}
